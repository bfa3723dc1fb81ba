"""results.json: the timings of one run. Measuring and judging meet only here."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(kw_only=True)
class Measurement:
    """One case of one backend. Bytes are those of the busiest rank, or None where unknown."""

    backend: str
    case: str
    launches_us: list[float]  # one sample for each process launch: the median of the slowest rank's times
    logical_bytes: int | None = None  # rows received, local ones included
    wire_bytes: int | None = None  # what left or entered the rank: scale-up plus scale-out
    scale_up_bytes: int | None = None
    scale_out_bytes: int | None = None
    floor_us: float | None = None  # the least time at the copy or link rate measured in the same run
    transport: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # the shape and options that were timed


@dataclass(kw_only=True)
class Failure:
    """A case that gave no time: it did not compile, hung or had a wrong result."""

    backend: str
    case: str
    message: str


@dataclass(kw_only=True)
class Results:
    runner: str
    date: str  # ISO 8601, UTC
    commit: str | None = None
    software: dict[str, str] = field(default_factory=dict)  # driver, cuda, nccl, torch, triton, NCCL_* settings
    modules: dict[str, dict[str, str]] = field(default_factory=dict)  # backend: {"path": ..., "sha256": ...}
    measurements: list[Measurement] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    sick: list[str] = field(default_factory=list)  # the doctor's findings, if the runner was not fit to time
    selection: list[str] | None = None  # the case patterns asked for; None means the whole gated set
