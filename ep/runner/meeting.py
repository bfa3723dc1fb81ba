"""Examine every node of a job that torchrun or srun has started, and give all its processes one diagnosis."""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from datetime import timedelta

from ep.contract.errors import UnavailableError
from ep.contract.stored import decode
from ep.ranks.launchers import Seat, find_seat
from ep.runner.doctor import diagnose, examine_node
from ep.runner.findings import Diagnosis, Finding, Job, NodeReport

TIMEOUT_S = 120.0


def own_seat() -> Seat | None:
    """This process's place among several that a launcher has started."""
    seat = find_seat(os.environ, nodes_as_ranks="RANK" in os.environ and "LOCAL_RANK" not in os.environ)
    return seat if seat and seat.count > 1 else None


def launched_nodes() -> int | None:
    seat = own_seat()
    return -(-seat.count // seat.local_count) if seat else None


def diagnose_job(job: Job, *, probe: bool = True, timeout_s: float = TIMEOUT_S) -> Diagnosis:
    """Every launched process calls this, once. Without a launcher it examines this node."""
    seat = own_seat()
    # One process a node: two probes would each find the other on the GPU.
    report = None if seat and seat.local_index else examine_node(job, probe=probe)
    reports = exchange(report, seat, timeout_s) if seat else [report]
    return diagnose([report for report in reports if report])


def exchange(report: NodeReport | None, seat: Seat, timeout_s: float) -> list[NodeReport | None]:
    """What each process brought, in order. One that stays silent is reported as a sick node."""
    from torch import distributed as dist

    # A store of our own goes beside the job's port, which the ranks may want before this one has closed.
    port = seat.port if seat.store_exists else seat.port ^ 1
    first, limit = seat.index == 0, timedelta(seconds=timeout_s)
    try:
        serving = first and not seat.store_exists
        server = dist.TCPStore(seat.host, port, is_master=serving, timeout=limit, wait_for_workers=False)
        store = dist.PrefixStore(f"ep/doctor/{seat.attempt}", server)
        store.set(f"report/{seat.index}", json.dumps(report and asdict(report)))
        if first:
            # One process decides who came, so that all reach the same verdict.
            with suppress(dist.DistStoreError):
                store.wait([f"report/{index}" for index in range(seat.count)])
            store.set("came", json.dumps([index for index in range(seat.count) if store.check([f"report/{index}"])]))
        store.wait(["came"], 2 * limit)
        came = {index: json.loads(store.get(f"report/{index}")) for index in json.loads(store.get("came"))}
        store.set(f"done/{seat.index}", "")
        if first:
            with suppress(dist.DistStoreError):  # the store may end with this process
                store.wait([f"done/{index}" for index in came])
    except dist.DistError as error:
        raise UnavailableError(f"process {seat.index} cannot meet the others at {seat.host}:{port}: {error}") from error
    remedy = f"Read its log, and check that it can reach {seat.host}:{port}"
    silent = Finding("sick", "node-silent", f"it did not report within {timeout_s:g} s", remedy)
    return [
        came[index] and decode(NodeReport, came[index], f"process {index}")
        if index in came
        else NodeReport(host="unknown", key="", findings=[silent])
        for index in range(seat.count)
    ]
