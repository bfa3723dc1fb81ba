"""The JSON report that nccl-tests writes with -J."""

import re
from dataclasses import dataclass, field
from typing import Any

from ep.contract.errors import InputError
from ep.perf.importers.launches import Part, checked_time_us
from ep.perf.importers.nccl_tests import BACKEND, PLACES, UNNAMED, nccl_timing
from ep.perf.results import Failure
from ep.schema import decode


@dataclass
class _Place:
    time: float | None = None
    cpu_time: float | None = None  # in place of the time, under -C
    nwrong: float | None = None


@dataclass
class _Row:
    size: int
    type: str
    redop: str = ""
    out_of_place: _Place | None = None
    in_place: _Place | None = None


@dataclass
class _Config:
    ngpus: int = 1
    nthreads: int = 1
    devices: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class _Check:
    count: int = 0
    okay: bool | str = True  # the program writes it as text


@dataclass
class _Report:
    results: list[_Row]
    args: list[str] = field(default_factory=list)
    nccl_version: int = 0
    config: _Config = field(default_factory=_Config)
    out_of_bounds: _Check | None = None
    average_bus_bandwidth: _Check = field(default_factory=_Check)


def read_nccl_report(document: dict[str, Any], source: str) -> Part:
    report = decode(_Report, document, source)
    part = Part(source=source)
    if version := re.fullmatch(r"(\d)(\d\d)(\d\d)", str(report.nccl_version)):
        part.software["nccl"] = ".".join(str(int(number)) for number in version.groups())
    program = re.search(r"(\w{1,40})_perf[^/]*$", report.args[0][-200:]) if report.args else None
    # The report lists the first device of each process.
    ranks = len(report.config.devices) * report.config.ngpus * report.config.nthreads
    for index, row in enumerate(report.results):
        where = f"{source}, results[{index}]"
        for place in PLACES:
            result: _Place | None = getattr(row, place)
            if result is None or row.size == 0:
                continue
            time_us = result.cpu_time if result.time is None else result.time
            if time_us is None:
                raise InputError(f"{where}: {place} has no time")
            timing = nccl_timing(
                program=program[1] if program else UNNAMED,
                ranks=ranks,
                size_bytes=row.size,
                dtype=row.type,
                redop=row.redop.strip(),
                place=place,
                time_us=checked_time_us(time_us, where),
            )
            if result.nwrong:
                message = f"{where}: {result.nwrong:g} wrong values"
                part.failures.append(Failure(backend=BACKEND, case=timing.case, message=message))
            else:
                part.timings.append(timing)
    if cause := _why_it_failed(report, has_wrong_rows=bool(part.failures)):
        part.crash = f"{source}: {cause}"
    return part


def _why_it_failed(report: _Report, *, has_wrong_rows: bool) -> str | None:
    if report.out_of_bounds is None:
        return "the report ends before nccl-tests' closing checks, so the run failed or was killed"
    if (report.out_of_bounds.count or report.out_of_bounds.okay in (False, "false")) and not has_wrong_rows:
        return f"nccl-tests found wrong results ({report.out_of_bounds.count} out of bounds)"
    if report.average_bus_bandwidth.okay in (False, "false"):
        return "nccl-tests failed its own check of the bus bandwidth"
    return None
