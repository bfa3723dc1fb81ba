"""Bring together the reports of a job's nodes, when torchrun or srun has started one doctor on each."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta

from ep.contract.errors import InputError, UnavailableError
from ep.contract.stored import decode
from ep.runner.findings import Finding, NodeReport

_DEFAULT_PORT = 29500  # torchrun's


def place_in_job() -> tuple[int, int]:
    """This node's number and the number of nodes; (0, 1) without a launcher."""
    # A batch script sees SLURM_NTASKS too, but is one process. Only srun sets the step's variables.
    for number, count in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if number in os.environ and count in os.environ:
            node, nodes = _whole(number), _whole(count)
            if node >= nodes:
                raise InputError(f"{number} is {node}, which is not below {count}, {nodes}")
            if os.environ.get("LOCAL_WORLD_SIZE", "1") != "1" or os.environ.get("SLURM_LOCALID", "0") != "0":
                raise InputError("start one process a node: torchrun --nproc-per-node 1, or srun --ntasks-per-node 1")
            return node, nodes
    return 0, 1


def exchange(report: NodeReport, node: int, nodes: int, timeout_s: float) -> list[NodeReport]:
    """Every node's report, in node order. A node that stays silent is reported as sick."""
    if nodes == 1:
        return [report]
    from torch import distributed as dist

    host = os.environ.get("MASTER_ADDR")
    if not host:
        raise InputError("set MASTER_ADDR to the first node's name, so that the nodes can find each other")
    port = _whole("MASTER_PORT") if "MASTER_PORT" in os.environ else _DEFAULT_PORT
    serving = node == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    limit = timedelta(seconds=timeout_s)
    try:
        server = dist.TCPStore(host, port, is_master=serving, timeout=limit, wait_for_workers=False)
        store = dist.PrefixStore("ep-doctor", server)
        store.set(f"report/{node}", json.dumps(asdict(report)))
        if node == 0:
            # One node decides who came, so that all reach the same verdict.
            with suppress(dist.DistStoreError):
                store.wait([f"report/{other}" for other in range(nodes)])
            came = [other for other in range(nodes) if store.check([f"report/{other}"])]
            store.set("came", json.dumps(came))
        store.wait(["came"], 2 * limit)
        came = json.loads(store.get("came"))
        found = {at: decode(NodeReport, json.loads(store.get(f"report/{at}")), f"node {at}") for at in came}
        store.set(f"done/{node}", "")
        if node == 0:
            with suppress(dist.DistStoreError):  # the store ends with this node
                store.wait([f"done/{other}" for other in came])
    except dist.DistError as error:
        raise UnavailableError(f"node {node} cannot meet the others at {host}:{port}: {error}") from error
    remedy = f"Read its log, and check that it can reach {host}:{port}"
    silent = Finding("sick", "node-silent", f"it did not report within {timeout_s:g} s", remedy)
    return [found.get(at) or NodeReport(host="unknown", key="", findings=[silent]) for at in range(nodes)]


def _whole(name: str) -> int:
    if not os.environ[name].isdecimal():
        raise InputError(f"{name} must be a whole number, got {os.environ[name]!r}")
    return int(os.environ[name])
