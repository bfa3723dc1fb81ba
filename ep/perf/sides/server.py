"""The answering end of ep.timing_entry, which describes the messages."""

import json
import socket
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Any

from ep.backends import load
from ep.contract.errors import Error, InputError, UnavailableError, UnknownBackendError
from ep.perf.measure.bench import Bench, RankSetup
from ep.ranks import prints
from ep.ranks.job import run_job
from ep.workloads.cases import TimedWorkload, select
from ep.workloads.extra_cases import every_extra

VERSION = 1


def main(descriptor: int) -> int:
    prints.send_to(prints.RawPrints())
    connection = socket.socket(fileno=descriptor)
    connection.set_inheritable(False)
    return run_job(lambda: _serve(connection))


def _serve(connection: socket.socket) -> int:
    benches: dict[tuple[str, RankSetup], Bench] = {}  # each keeps its fork server, and so imports torch once
    try:
        for line in connection.makefile("rb"):
            try:
                answer = _answer(json.loads(line), benches)
            except Error as error:
                answer = {"error": str(error), "status": int(error.status)}
            connection.sendall(json.dumps(answer).encode() + b"\n")
    finally:
        for bench in benches.values():
            bench.close()
    return 0


def _answer(request: dict[str, Any], benches: dict[tuple[str, RankSetup], Bench]) -> dict[str, Any]:
    if request["version"] > VERSION or request["do"] not in ("describe", "launch", "profile"):
        raise UnavailableError(f"this commit's ep cannot answer {request['do']!r} of version {request['version']}")
    backend = request["backend"]
    workloads = [*select(["*"], own=_own_workloads(request)), *every_extra()]
    if request["do"] == "describe":
        return _describe(backend, workloads)
    setup = RankSetup(placement=request["placement"], ranks=request["ranks"], ranks_per_node=request["ranks_per_node"])
    if (backend, setup) not in benches:
        benches[backend, setup] = Bench(setups={backend: setup}, workloads=(), runner="", commit=None)
    benches[backend, setup].workloads = workloads
    if request["do"] == "profile":
        benches[backend, setup].profile((backend, request["cases"][0]), Path(request["folder"]))
        return {}
    return _launch(benches[backend, setup], backend, request["cases"])


def _own_workloads(request: dict[str, Any]) -> list[TimedWorkload]:
    workloads = []
    for fields in request.get("workloads", ()):
        with suppress(TypeError, InputError):  # a field or a value of a newer ep
            workloads.append(TimedWorkload.from_fields(fields))
    return workloads


def _describe(name: str, workloads: list[TimedWorkload]) -> dict[str, Any]:
    try:
        backend = load(name)
    except UnknownBackendError:
        return {"found": False}
    modules = [module for module in sys.modules.copy().values() if isinstance(module, ModuleType)]
    files = [vars(module).get("__file__") for module in modules]
    return {
        "found": True,
        "placements": list(backend.limits.placements),
        "rank_counts": backend.limits.rank_counts and list(backend.limits.rank_counts),
        "profiles": True,
        "cases": [case for workload in workloads for case in workload.cases],
        "file": getattr(sys.modules.get(backend.__module__), "__file__", None) or "",
        "files": [file for file in files if isinstance(file, str)],
    }


def _launch(bench: Bench, backend: str, cases: list[str]) -> dict[str, Any]:
    results = bench.launch([(backend, case) for case in cases], "")
    return {
        "measurements": [asdict(measurement) for measurement in results.measurements],
        "failures": [asdict(failure) for failure in results.failures],
        "software": results.software,
        "module": results.modules.get(backend),
        "skipped": {case: reason for (_, case), reason in bench.skipped.items()},
    }
