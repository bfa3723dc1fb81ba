"""Keeps what a summary needs from one rank's PyTorch profiler trace: GPU work, launches and annotations."""

import math
import re
import sys
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ep.analysis.trace.stream import trace_events
from ep.contract.errors import InputError

COPY = -1  # in Trace.name: a memcpy or memset, which takes up wall time but is no kernel
_MAX_TIME_US = 1e19

_KINDS = {
    "kernel": "kernel",
    "gpu_memcpy": "copy",
    "gpu_memset": "copy",
    "cuda_runtime": "launch",  # ROCm's launches have this category too
    "cuda_driver": "launch",  # Triton's
    "user_annotation": "host range",
    "gpu_user_annotation": "gpu range",
    "Kernel": "kernel",  # the capitalised ones are those of torch 1.x
    "Memcpy": "copy",
    "Memset": "copy",
    "Runtime": "launch",
    "Operator": "operator",
    "cpu_op": "operator",
}


class NoKernelsError(InputError):
    """A valid trace in which no GPU kernel ran."""


class Range(NamedTuple):
    """An annotation. On the GPU side, `process` is the device and `thread` the stream."""

    start_us: float
    duration_us: float
    name: str
    process: int
    thread: int
    external_id: int

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


@dataclass(frozen=True, kw_only=True, eq=False)
class Trace:
    path: Path
    rank: int | None
    kernel_names: list[str]
    # GPU work, sorted by start
    start_us: np.ndarray
    duration_us: np.ndarray
    name: np.ndarray  # an index into kernel_names, or COPY
    device: np.ndarray
    stream: np.ndarray
    launch_us: np.ndarray  # when the host launched it; NaN where the trace does not say
    gpu_ranges: list[Range]
    host_ranges: list[Range]


def read_trace(path: Path) -> Trace:
    try:
        return _read(path)
    except InputError as error:
        raise type(error)(f"{path}: {error}") from None


def _read(path: Path) -> Trace:
    header: dict[str, Any] = {}
    names: dict[str, int] = {}
    ids: dict[Any, int] = {}  # process and thread ids may be text, so they are numbered
    work = array("d")  # start, duration, name, device, stream and correlation id of each kernel or copy
    launches = array("d")  # correlation id and start of each launch
    ranges: dict[str, list[Range]] = {"gpu range": [], "host range": [], "operator": []}
    for index, event in enumerate(trace_events(path, header)):
        try:
            kind = _KINDS.get(event.get("cat"))
            if kind is None or event.get("ph") != "X":
                continue
            # Old releases of torch file annotations among the operators, whose own names have a namespace.
            if kind == "operator" and (ranges["host range"] or "::" in event.get("name", "::")):
                continue
            start, duration = float(event["ts"]), float(event["dur"])
            if not (abs(start) < _MAX_TIME_US and 0 <= duration < _MAX_TIME_US):
                raise ValueError(f"ts is {start} and dur {duration}")
            args = event.get("args") or {}
            if kind == "launch":
                launches.extend((args.get("correlation", math.nan), start))
                continue
            process = ids.setdefault(event.get("pid"), len(ids))
            thread = ids.setdefault(event.get("tid"), len(ids))
            if kind in ranges:
                annotation = Range(
                    start_us=start,
                    duration_us=duration,
                    name=sys.intern(event["name"]),
                    process=process,
                    thread=thread,
                    external_id=int(args.get("External id", 0)),
                )
                ranges[kind].append(annotation)
            else:
                name = names.setdefault(sys.intern(event["name"]), len(names)) if kind == "kernel" else COPY
                work.extend((start, duration, name, process, thread, args.get("correlation", math.nan)))
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"entry {index} is not a profiler event: {_cause(event, error)}") from None
    if "traceEvents" not in header:
        if other_format := header.get("schema") or header.get("format"):
            raise InputError(f"not a PyTorch profiler trace: it is {other_format!r:.60} and has no traceEvents")
        raise InputError("not a PyTorch profiler trace: it has no traceEvents")
    if not names:
        raise NoKernelsError("has no GPU kernels; record with torch.profiler.ProfilerActivity.CUDA")
    starts, durations, name_indices, devices, streams, correlations = np.frombuffer(work).reshape(-1, 6).T
    order = np.argsort(starts, kind="stable")
    return Trace(
        path=path,
        rank=_rank(path, header),
        kernel_names=list(names),
        start_us=starts[order],
        duration_us=durations[order],
        name=name_indices[order].astype(np.int32),
        device=devices[order].astype(np.int32),
        stream=streams[order].astype(np.int32),
        launch_us=_launch_times(correlations[order], np.frombuffer(launches).reshape(-1, 2)),
        gpu_ranges=sorted(ranges["gpu range"]),
        host_ranges=sorted(ranges["host range"] or ranges["operator"]),
    )


def _cause(event: Any, error: Exception) -> str:
    if not isinstance(event, dict):
        return "it is not an object"
    if isinstance(error, KeyError):
        return f"it has no {error}"
    return str(error)[:80]


def _launch_times(correlations: np.ndarray, launches: np.ndarray) -> np.ndarray:
    """One graph launch has one correlation id for all its kernels."""
    if len(launches) == 0:
        return np.full(len(correlations), np.nan)
    launch_correlations, launch_starts = launches[np.argsort(launches[:, 0], kind="stable")].T
    nearest = np.minimum(np.searchsorted(launch_correlations, correlations), len(launches) - 1)
    return np.where(launch_correlations[nearest] == correlations, launch_starts[nearest], np.nan)


def _rank(path: Path, header: dict[str, Any]) -> int | None:
    info = header.get("distributedInfo")
    if isinstance(info, dict) and type(info.get("rank")) is int:
        return info["rank"]
    named = re.search(r"rank[-_]?(\d{1,9})", path.name, re.IGNORECASE)
    return int(named[1]) if named else None
