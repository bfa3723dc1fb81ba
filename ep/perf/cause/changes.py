"""What each kernel of a case takes on one side, and what differs between two sides."""

from collections import Counter
from dataclasses import dataclass
from math import hypot, sqrt
from statistics import median
from typing import Literal

from ep.perf.cause.steps import KernelRun, Profile
from ep.perf.cause.waiting import Wait, find_wait

_STANDARD_ERRORS = 3
_LEAST_SHARE_OF_CALL = 0.002
_LEAST_CHANGE_US = 0.2
_ERROR_OF_MEDIAN = 1.86  # times the median absolute deviation, over the root of the count
_MOST_VALUES = 4


@dataclass(frozen=True, kw_only=True)
class KernelTime:
    time_us: float  # in one call, on an average one of the ranks that run it; the median over calls
    error_us: float
    launches: float  # likewise
    only_ranks: list[int] | None  # None if all ranks run it, or if that is unknown
    setup: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class SideProfile:
    call_us: float
    idle_us: float  # of a call, in which a GPU runs no kernel
    on_gpu: bool
    ranks: int
    tells_ranks_apart: bool
    wait: Wait | None
    kernels: dict[str, KernelTime]


@dataclass(frozen=True, kw_only=True)
class KernelChange:
    name: str
    kind: Literal["slower", "faster", "appeared", "vanished", "same"]
    change_us: float
    changed: dict[str, tuple[str, str]]  # the launches, the grid, the registers and so on, before and after


def summarise(profile: Profile) -> SideProfile:
    names = dict.fromkeys(run.name for step in profile.steps for runs in step for run in runs)
    kernels = {name: timed for name in names if (timed := _time_of(name, profile))}
    idle_us = []
    for step, span_us in zip(profile.steps, profile.spans_us, strict=True):
        by_device = [[run for runs in step for run in runs]] if profile.shares_gpu else step
        idle_us.append(median(_idle_us(runs, profile, span_us) for runs in by_device))
    return SideProfile(
        call_us=median(profile.spans_us),
        idle_us=median(idle_us),
        on_gpu=profile.on_gpu,
        ranks=profile.ranks,
        tells_ranks_apart=profile.tells_ranks_apart,
        wait=find_wait(profile),
        kernels=kernels,
    )


def _idle_us(runs: list[KernelRun], profile: Profile, span_us: float) -> float:
    """On a GPU, between its first and last kernel. On a CPU, in the whole call."""
    idle_us = 0.0
    busy_until_us = min((run.start_us for run in runs), default=0.0) if profile.on_gpu else 0.0
    for run in sorted(runs, key=lambda run: run.start_us):
        idle_us += max(0.0, run.start_us - busy_until_us)
        busy_until_us = max(busy_until_us, run.end_us)
    return idle_us if profile.on_gpu else idle_us + max(0.0, span_us - busy_until_us)


def _time_of(name: str, profile: Profile) -> KernelTime | None:
    """None for a kernel that fewer than half of the calls launch, which a median time does not feel."""
    steps = [[[run for run in runs if run.name == name] for runs in step] for step in profile.steps]
    running = sorted({rank for step in steps for rank, runs in enumerate(step) if runs})
    ranks = len(running) if profile.tells_ranks_apart else profile.ranks
    by_step = [[run for runs in step for run in runs] for step in steps]
    launches = median(len(runs) for runs in by_step) / ranks
    if not launches:
        return None
    times_us = [sum(run.end_us - run.start_us for run in runs) / ranks for runs in by_step]
    time_us = median(times_us)
    deviation_us = median(abs(value - time_us) for value in times_us)
    values: dict[str, Counter[str]] = {}
    for run in max(by_step, key=len):
        for key, value in run.setup.items():
            values.setdefault(key, Counter())[value] += 1
    return KernelTime(
        time_us=time_us,
        error_us=_ERROR_OF_MEDIAN * deviation_us / sqrt(len(times_us)),
        launches=launches,
        only_ranks=running if ranks < profile.ranks else None,
        setup={key: _listed(sorted(found, key=lambda text: (len(text), text))) for key, found in values.items()},
    )


def _listed(values: list[str]) -> str:
    return " or ".join(values) if len(values) <= _MOST_VALUES else f"{values[0]} to {values[-1]}"


def kernel_changes(base: SideProfile, candidate: SideProfile) -> list[KernelChange]:
    """Every kernel of either side, the one that added the most time first."""
    least_us = max(_LEAST_CHANGE_US, _LEAST_SHARE_OF_CALL * base.call_us)
    changes = []
    for name in {**base.kernels, **candidate.kernels}:
        before, after = base.kernels.get(name), candidate.kernels.get(name)
        if before and after:
            changes.append(_change_of(name, before, after, least_us))
        elif after:
            changes.append(KernelChange(name=name, kind="appeared", change_us=after.time_us, changed={}))
        elif before:
            changes.append(KernelChange(name=name, kind="vanished", change_us=-before.time_us, changed={}))
    return sorted(changes, key=lambda change: -change.change_us)


def _change_of(name: str, before: KernelTime, after: KernelTime, least_us: float) -> KernelChange:
    old = {"launches": f"{before.launches:.3g}", **before.setup}
    new = {"launches": f"{after.launches:.3g}", **after.setup}
    changed = {key: (old[key], new[key]) for key in old if key in new and old[key] != new[key]}
    change_us = after.time_us - before.time_us
    kind: Literal["slower", "faster", "same"] = "same"
    if abs(change_us) > max(least_us, _STANDARD_ERRORS * hypot(before.error_us, after.error_us)):
        kind = "slower" if change_us > 0 else "faster"
    return KernelChange(name=name, kind=kind, change_us=change_us, changed=changed)
