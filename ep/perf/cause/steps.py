"""Reads the traces of one profiled case: what each rank ran in each call, and for how long."""

import gzip
import json
from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ep.contract.errors import UnavailableError
from ep.perf.measure.profiling.recording import HEADER, STEP

_GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")
_LEAST_REGISTERS = 16  # the profiler reports no fewer, although the driver does
_MARKER = "FillFunctor<short>"  # what each stream rank launches first

Event = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class KernelRun:
    """One launch of a kernel or a copy. On a CPU, one of torch's operators."""

    name: str
    start_us: float  # from the start of the step; not before the end of the stream's previous kernel
    end_us: float
    stream: int = 0
    setup: dict[str, str] = field(default_factory=dict)  # such as the grid and the registers, as they are shown


Step = list[list[KernelRun]]  # by rank, in order of starting


@dataclass(frozen=True, kw_only=True)
class Profile:
    steps: list[Step]
    spans_us: list[float]  # of each step, on the slowest rank
    ranks: int
    on_gpu: bool
    shares_gpu: bool = False  # the ranks are streams

    @property
    def tells_ranks_apart(self) -> bool:
        """Otherwise each step has one list, with the kernels of all ranks."""
        return len(self.steps[0]) == self.ranks


def read_profile(folder: Path) -> Profile:
    traces = [json.loads(gzip.decompress(path.read_bytes())) for path in folder.glob("*.json.gz")]
    if not traces:
        raise UnavailableError("the case did not run under the profiler")
    traces.sort(key=lambda trace: trace[HEADER]["rank"])
    header = traces[0][HEADER]
    read_steps = _gpu_steps if header["on_gpu"] else _cpu_steps
    steps, spans_us = [], []
    for by_process in zip(*map(read_steps, traces), strict=True):
        step = [runs for runs, _ in by_process]
        span_us = max(span_us for _, span_us in by_process)
        if header["streams"] and header["on_gpu"]:
            step = _split_by_marker(step[0], header["ranks"])
        # The profiler drops records when its buffers are full, and at its start.
        if any(step) or not header["on_gpu"]:
            steps.append(step)
            spans_us.append(span_us)
    if not steps:
        raise UnavailableError("the profiler recorded no kernel; another tool may hold CUPTI")
    if any(len(step) != header["ranks"] for step in steps):
        steps = [[[run for runs in step for run in runs]] for step in steps]
    return Profile(
        steps=steps, spans_us=spans_us, ranks=header["ranks"], on_gpu=header["on_gpu"], shares_gpu=header["streams"]
    )


def _events(trace: dict[str, Any], *categories: str) -> list[Event]:
    found = [event for event in trace["traceEvents"] if event.get("ph") == "X" and event.get("cat") in categories]
    return sorted(found, key=lambda event: (event["ts"], -event["dur"]))


def _by_step(trace: dict[str, Any], timed_events: list[tuple[float, Event]]) -> list[tuple[Event, list[Event]]]:
    """Each step's range on the host, with the events whose given times lie in it."""
    ranges = [event for event in _events(trace, "user_annotation") if event["name"] == STEP]
    starts_us = [event["ts"] for event in ranges]
    steps: list[list[Event]] = [[] for _ in ranges]
    for time_us, event in timed_events:
        index = bisect_right(starts_us, time_us) - 1
        if index >= 0 and time_us <= starts_us[index] + ranges[index]["dur"]:
            steps[index].append(event)
    return list(zip(ranges, steps, strict=True))


def _cpu_steps(trace: dict[str, Any]) -> list[tuple[list[KernelRun], float]]:
    steps = []
    for step, events in _by_step(trace, [(event["ts"], event) for event in _events(trace, "cpu_op")]):
        runs: list[KernelRun] = []
        for event in events:
            start_us = event["ts"] - step["ts"]
            is_nested = runs and start_us < runs[-1].end_us
            if event["tid"] == step["tid"] and not is_nested:
                runs.append(KernelRun(name=event["name"], start_us=start_us, end_us=start_us + event["dur"]))
        steps.append((runs, step["dur"]))
    return steps


def _gpu_steps(trace: dict[str, Any]) -> list[tuple[list[KernelRun], float]]:
    """A kernel belongs to the step that launched it, or launched its graph."""
    launched_us = {event["args"].get("correlation"): event["ts"] for event in _events(trace, *_LAUNCHES)}
    work = [(launched_us.get(event["args"].get("correlation"), -1.0), event) for event in _events(trace, *_GPU_WORK)]
    local_bytes: dict[tuple[str, int], set[int]] = {}
    for kernel in trace[HEADER]["kernels"]:
        registers = max(kernel["registers"], _LEAST_REGISTERS)
        local_bytes.setdefault((kernel["name"], registers), set()).add(kernel["local_bytes"])

    steps = []
    for _, events in _by_step(trace, work):
        runs = []
        busy_until_us: dict[int, float] = {}
        for event in events:
            stream, start_us = event["args"].get("stream", 0), event["ts"] - events[0]["ts"]
            end_us = start_us + event["dur"]
            # A dependent launch starts early, and spends that time waiting for the kernel before it.
            start_us = min(max(start_us, busy_until_us.get(stream, 0.0)), end_us)
            busy_until_us[stream] = max(end_us, busy_until_us.get(stream, 0.0))
            setup = _setup(event, local_bytes)
            runs.append(KernelRun(name=event["name"], start_us=start_us, end_us=end_us, stream=stream, setup=setup))
        steps.append((runs, max(busy_until_us.values(), default=0.0)))
    return steps


def _setup(event: Event, local_bytes: dict[tuple[str, int], set[int]]) -> dict[str, str]:
    args = event["args"]
    if event["cat"] != "kernel":
        return {"bytes": str(args["bytes"])} if "bytes" in args else {}
    setup = {name: _dimensions(args[name]) for name in ("grid", "block") if name in args}
    for name, key in (("registers", "registers per thread"), ("shared bytes", "shared memory")):
        if key in args:
            setup[name] = str(args[key])
    sizes = local_bytes.get((event["name"], args.get("registers per thread")), set())
    if len(sizes) == 1:  # otherwise two variants have this name and these registers
        setup["spilled bytes"] = str(min(sizes))
    return setup


def _dimensions(sizes: list[int]) -> str:
    return "x".join(map(str, sizes)).removesuffix("x1").removesuffix("x1")


def _split_by_marker(runs: list[KernelRun], ranks: int) -> Step:
    """Each rank's kernels follow its marker on one stream, and a higher rank's marker has a larger grid."""
    markers: dict[int, KernelRun] = {}
    for run in runs:
        if _MARKER in run.name:
            markers.setdefault(run.stream, run)
    others = [run for run in runs if run is not markers.get(run.stream)]
    if len(markers) != ranks or any(run.stream not in markers for run in others):
        return [others]
    in_rank_order = sorted(markers.values(), key=lambda marker: int(marker.setup["grid"]))
    return [[run for run in others if run.stream == marker.stream] for marker in in_rank_order]
