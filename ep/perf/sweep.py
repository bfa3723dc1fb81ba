"""A sweep: one workload over token counts and limits on SMs, and the curves that its results make."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from ep.perf.results import Results
from ep.workloads.cases import TimedWorkload

NEAR_BEST_PERCENT = 5
_SMS = re.compile(r"/(\d+)-sms$")


def with_sm_limits(workloads: Sequence[TimedWorkload], limits: Sequence[int]) -> list[TimedWorkload]:
    """Each workload as it is, and then under each limit on a GPU's SMs."""
    swept = []
    for workload in workloads:
        swept += [workload, *(replace(workload, name=f"{workload.name}/{sms}-sms", total_sms=sms) for sms in limits)]
    return swept


@dataclass(frozen=True, kw_only=True)
class Point:
    backend: str
    tokens: int
    sms: int | None  # on a GPU; None is the backend's own choice
    time_us: float
    floor_us: float | None


@dataclass(frozen=True, kw_only=True)
class Fewest:
    """The smallest limit on SMs under which a backend comes near its own best time at this size."""

    backend: str
    tokens: int
    best_us: float
    sms: int | None  # None if only running without a limit does
    time_us: float


@dataclass(kw_only=True)
class Curves:
    """The points of one operation on one variant of the workload."""

    name: str  # as its cases are named, without the tokens and the SMs
    points: list[Point] = field(default_factory=list)

    def fewest_sms(self) -> list[Fewest]:
        found = []
        for tokens, backend in sorted({(point.tokens, point.backend) for point in self.points if point.sms}):
            own = [point for point in self.points if (point.tokens, point.backend) == (tokens, backend)]
            best_us = min(point.time_us for point in own)
            near = [point for point in own if point.time_us <= best_us * (1 + NEAR_BEST_PERCENT / 100)]
            least = min(near, key=lambda point: (point.sms is None, point.sms))
            found.append(Fewest(backend=backend, tokens=tokens, best_us=best_us, sms=least.sms, time_us=least.time_us))
        return found


def curves_of(results: Results) -> list[Curves]:
    """Cases that are not named `operation/workload/tokens/...` are left out."""
    curves: dict[str, Curves] = {}
    for measurement in results.measurements:
        limit = _SMS.search(measurement.case)
        parts = _SMS.sub("", measurement.case).split("/")
        if len(parts) < 4 or not parts[2].isdecimal() or int(parts[2]) == 0:
            continue
        name = "/".join([*parts[:2], *parts[3:]])
        point = Point(
            backend=measurement.backend,
            tokens=int(parts[2]),
            sms=int(limit[1]) if limit else None,
            time_us=median(measurement.launches_us),
            floor_us=measurement.floor_us,
        )
        curves.setdefault(name, Curves(name=name)).points.append(point)
    return list(curves.values())
