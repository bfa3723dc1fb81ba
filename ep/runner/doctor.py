"""Examine a node, and judge a job's nodes together."""

import socket
import time
from collections.abc import Sequence
from pathlib import Path

from ep.runner.copy_probe import copy_rates
from ep.runner.findings import Diagnosis, Finding, Job, NodeReport
from ep.runner.gpu_checks import check_copy_rates, check_gpus, check_passing_trouble
from ep.runner.gpus import Gpus, read_gpus
from ep.runner.key import key_of
from ep.runner.nics import read_ports
from ep.runner.stack import settings, versions

SETTLE_S = 3.0


def examine_node(job: Job, *, probe: bool = True, root: Path = Path("/")) -> NodeReport:
    """This node's fitness for `job`. Call it once a node, before any rank takes a GPU."""
    gpus, ports = _settled_gpus(job), read_ports(root)
    used = gpus.visible[: job.gpus_per_node]
    findings = list(check_gpus(job, gpus))
    if probe and used and not any(finding.severity == "sick" for finding in findings):
        findings += check_copy_rates(used, copy_rates(len(used)))
    key = key_of(job, gpus.visible, ports)
    if job.expected_key not in (None, key):
        message = f"this machine is {key}, not {job.expected_key}"
        findings.append(Finding("sick", "runner-key", message, "Correct the runner's labels, or the key asked for"))
    return NodeReport(
        host=socket.gethostname(), key=key, software=versions(gpus.driver) | settings(), findings=findings
    )


def diagnose(nodes: Sequence[NodeReport]) -> Diagnosis:
    """The verdict on a job's nodes, given in node order."""
    return Diagnosis(nodes=list(nodes))


def _settled_gpus(job: Job) -> Gpus:
    """A process that has just ended still shows in NVML, so trouble counts only if it lasts."""
    deadline = time.monotonic() + SETTLE_S
    while True:
        gpus = read_gpus()
        found = [finding for gpu in gpus.visible[: job.gpus_per_node] for finding in check_passing_trouble(gpu)]
        if all(finding.severity != "sick" for finding in found) or time.monotonic() >= deadline:
            return gpus
        time.sleep(0.5)
