"""JSON from other tools: the reports of pytest-benchmark and Google Benchmark, and the summary of `ep trace`."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from ep.contract.errors import InputError
from ep.perf.importers.launches import MICROSECONDS, Part, Timing, checked_time_us
from ep.perf.importers.nccl_report import read_nccl_report
from ep.schema import decode

TRACE_SCHEMA = "frontier-decode-batch-trace.v1"
_DECODE_STEP = re.compile(r"execute_.{0,100}?context_0\(.{0,100}?generation_(\d{1,9})\(")


@dataclass
class _Stats:
    median: float  # seconds


@dataclass
class _Benchmark:
    name: str
    stats: _Stats
    fullname: str | None = None
    extra_info: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Commit:
    id: str | None = None


@dataclass
class _BenchmarkReport:
    benchmarks: list[_Benchmark]
    commit_info: _Commit | None = None
    datetime: str | None = None


@dataclass
class _GoogleBenchmark:
    name: str
    real_time: float = 0.0
    time_unit: Literal["ns", "us", "ms", "s"] = "ns"
    run_name: str | None = None
    aggregate_name: str | None = None
    skipped: bool = False


@dataclass
class _GoogleReport:
    benchmarks: list[_GoogleBenchmark]


@dataclass
class _Statistics:
    mean_ms: float


@dataclass
class _Rank:
    selected_execute_annotation: str
    execute_wall: _Statistics
    gpu_kernel_busy: _Statistics
    non_kernel_gap: _Statistics
    components: dict[str, _Statistics]


@dataclass
class _Summary:
    ranks: list[_Rank]


def read_json_report(text: str, source: str) -> Part:
    try:
        document = json.loads(text)
        if failed := _failed_tests(document):
            return Part(source=source, crash="\n".join([f"{source} reports failed tests:", *failed]))
        if "results" in document and "nccl_version" in document:
            return read_nccl_report(document, source)
        if "benchmarks" in document and "context" in document:
            return _google_benchmark(decode(_GoogleReport, {"benchmarks": document["benchmarks"]}, source), source)
        if "benchmarks" in document:
            # A test's parameters may hold half a surrogate pair, which `decode` refuses even in a key that it skips.
            document = json.loads(json.dumps(document, ensure_ascii=False).encode(errors="replace"))
            return _pytest_benchmark(decode(_BenchmarkReport, document, source), source)
        if document.get("schema") == TRACE_SCHEMA:
            return _trace_summary(decode(_Summary, document, source), source)
    except InputError:
        raise
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"{source} is cut off or is not valid JSON: {error}") from None
    if "schema" in document:
        raise InputError(f"{source} has the schema {str(document['schema'])[:60]!r}, and this ep reads {TRACE_SCHEMA}")
    if "traceEvents" in document:
        raise InputError(f"{source} is a profiler trace: import the summary that `ep trace --json` makes of it")
    if document.get("format") == "ep-results":
        raise InputError(f"{source} is a results file already, and needs no import")
    raise InputError(
        f"{source} has no results: it is JSON, but neither {TRACE_SCHEMA} "
        "nor a report of pytest-benchmark, Google Benchmark or nccl-tests"
    )


def _failed_tests(document: dict[str, Any]) -> list[str]:
    """Those of a benchmark report, or of the report that pytest-json-report writes."""
    failed = []
    for key in ("benchmarks", "tests"):
        entries = document.get(key)
        if not isinstance(entries, list):
            continue
        for entry in entries:
            if not isinstance(entry, dict):
                continue
            if entry.get("has_error") or entry.get("error_occurred") or entry.get("outcome") in ("failed", "error"):
                failed.append(str(entry.get("fullname") or entry.get("name") or entry.get("nodeid"))[:200])
    return failed[:20]


def _pytest_benchmark(report: _BenchmarkReport, source: str) -> Part:
    part = Part(source=source, date=report.datetime)
    if report.commit_info and report.commit_info.id not in ("unversioned", "unknown"):
        part.commit = report.commit_info.id
    for benchmark in report.benchmarks:
        name, size = benchmark.fullname or benchmark.name, benchmark.extra_info.get("logical_bytes")
        part.timings.append(
            Timing(
                backend="pytest-benchmark",
                name=name,
                time_us=checked_time_us(benchmark.stats.median * 1e6, f"{source}, benchmark {name!r}"),
                logical_bytes=int(size) if isinstance(size, int | float) and size % 1 == 0 else None,
            )
        )
    return part


def _google_benchmark(report: _GoogleReport, source: str) -> Part:
    """A case has the median of its repetitions, which a report may hold in place of them."""
    part = Part(source=source)
    runs = [run for run in report.benchmarks if not run.skipped]
    with_median = {run.run_name for run in runs if run.aggregate_name == "median"}
    for run in runs:
        name = run.run_name or run.name
        if run.aggregate_name == ("median" if name in with_median else None):
            time_us = checked_time_us(run.real_time * MICROSECONDS[run.time_unit], f"{source}, benchmark {name!r}")
            part.timings.append(Timing(backend="google-benchmark", name=name, time_us=time_us))
    return part


def _trace_summary(summary: _Summary, source: str) -> Part:
    part = Part(source=source)
    steps = sorted({rank.selected_execute_annotation for rank in summary.ranks})
    # The long form of an annotation also holds sequence lengths, which differ from one capture to the next.
    batches = sorted({int(found[1]) for step in steps if (found := _DECODE_STEP.match(step))})
    settings: dict[str, Any] = {"ranks": len(summary.ranks)}
    if batches:
        settings["batch"] = batches[0] if len(batches) == 1 else "+".join(map(str, batches))
    else:
        settings["step"] = "+".join(steps)
    slowest_ms: dict[str, float] = {}
    for rank in summary.ranks:
        checked_time_us(rank.execute_wall.mean_ms * 1e3, f"{source}, execute_wall")
        totals = {name: getattr(rank, name) for name in ("execute_wall", "gpu_kernel_busy", "non_kernel_gap")}
        for name, statistics in (totals | rank.components).items():
            # A component that never ran has no time, and overlapping streams make the gap negative.
            if statistics.mean_ms <= 0:
                continue
            checked_time_us(statistics.mean_ms * 1e3, f"{source}, {name}")
            slowest_ms[name] = max(slowest_ms.get(name, 0), statistics.mean_ms)
    part.timings = [
        Timing(backend="trace", name=name, time_us=time_ms * 1e3, settings=settings)
        for name, time_ms in slowest_ms.items()
    ]
    return part
