"""What every reader produces, and how the ranks and files of one launch become one time."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median, median_low
from typing import Any

from ep.contract.errors import InputError
from ep.perf.results import MAX_TIME_US, MIN_TIME_US, Failure, Key, Measurement

MAX_RANKS = 65_536
_MOST_SPANS = 20
GIGABYTE = 10**9
MICROSECONDS = {"ns": 1e-3, "us": 1.0, "ms": 1e3, "s": 1e6}  # in each unit
UNKNOWN_BACKEND = "imported"  # where neither the file nor --backend names one

# How each setting reads in a case name. Baselines are filed under these names, so they must never change.
_TAGS = {
    "nodes": "n{}", "ranks": "r{}", "tokens": "t{}", "hidden": "h{}", "experts": "e{}", "top_k": "k{}",
    "top_groups": "g{}", "num_sms": "sm{}", "batch": "b{}", "step": "{}", "dtype": "{}", "redop": "{}",
    "expert_alignment": "align{}", "biases": "bias{}", "size_bytes": "{}B", "place": "{}", "layout": "{}",
    "per": "per_{}",
}  # fmt: skip


@dataclass(kw_only=True, slots=True)
class Timing:
    backend: str
    name: str
    time_us: float
    settings: dict[str, Any] = field(default_factory=dict)
    dtype_if_several: str | None = None  # it enters the case's name only in a run that has another as well
    logical_bytes: int | None = None
    rank: int | None = None  # None: the time stands for the whole launch
    node: int | None = None  # the launcher's label, where each node prints a time and no rank

    @property
    def case(self) -> str:
        tags = (tag.format(self.settings[name]) for name, tag in _TAGS.items() if name in self.settings)
        return "_".join((self.name, *tags))


@dataclass(kw_only=True)
class Part:
    """One launch, or one node's share of it."""

    source: str
    timings: list[Timing] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    software: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    may_be_one_node: bool = False  # it names no rank or node, so other files may hold the rest of its launch
    ranks_seen: frozenset[str] = frozenset()  # of a table, whose one timing is that of its slowest rank
    commit: str | None = None
    date: str | None = None
    crash: str | None = None  # why the job as a whole failed; its times then count for nothing
    fingerprint: str = ""  # of the file that it came from, and the same for a copy of that file


@dataclass
class _Launch:
    sources: list[str]
    fingerprints: frozenset[str]
    timings: dict[int | None, list[Timing]]  # by the rank or node that printed them, in order


def checked_time_us(time_us: float, where: str) -> float:
    if not MIN_TIME_US <= time_us <= MAX_TIME_US:  # NaN fails this too
        raise InputError(f"{where}: a time of {time_us:g} us is outside {MIN_TIME_US:g} to {MAX_TIME_US:g}")
    return time_us


def gigabyte_us(rate_gbps: float, where: str) -> float:
    """The gate compares times, so a bare bandwidth is filed as the time that one gigabyte takes."""
    if not rate_gbps > 0:
        raise InputError(f"{where}: a bandwidth of {rate_gbps:g} GB/s is no measurement")
    return checked_time_us(1e6 / rate_gbps, where)


def bytes_moved(rate_gbps: str, time_us: str) -> int:
    return round(float(rate_gbps) * float(time_us) * 1e3)


def measure(
    parts: Sequence[Part], *, ranks: int | None = None, allow_missing_ranks: bool = False
) -> tuple[list[Measurement], list[str]]:
    """One measurement for each case, and notes on what was joined or missing."""
    _complete_settings(parts, ranks)
    _tell_dtypes_apart([timing for part in parts for timing in part.timings])
    launches: dict[Key, list[_Launch]] = defaultdict(list)
    for part in parts:
        shares: dict[Key, dict[int | None, list[Timing]]] = defaultdict(lambda: defaultdict(list))
        for timing in part.timings:
            printer = timing.node if timing.rank is None else timing.rank
            shares[timing.backend, timing.case][printer].append(timing)
        for key, timings in shares.items():
            share = _Launch(sources=[part.source], fingerprints=frozenset([part.fingerprint]), timings=dict(timings))
            _join(launches[key], share)

    measurements = []
    notes: dict[str, str] = {}  # by subject, so that what holds for every case of a file is said once
    for (backend, case), with_copies in launches.items():
        distinct, copy_notes = _without_copies(with_copies)
        notes.update({note: note for note in copy_notes})
        first = next(iter(distinct[0].timings.values()))[0]
        unit = "node" if first.rank is None else "rank"
        printers = {printer for launch in distinct for printer in launch.timings if printer is not None}
        expected = printers if first.rank is None else set(range(first.settings["ranks"]))
        for launch in distinct:
            files = " + ".join(launch.sources)
            if len(launch.sources) > 1:
                notes[files] = f"{files} were joined as one launch"
            if missing := _missing(launch, expected):
                problem = f"{files}: {unit}s missing for {case}: {_spans(missing)} (of {len(expected)})"
                if not allow_missing_ranks:
                    raise InputError(
                        f"{problem}. The log is cut off, or another node's log was left out. "
                        "Give every node's log, or pass --allow-missing-ranks to time the rest"
                    )
                notes[f"{files} {missing}"] = f"{problem}; the slowest may be among them"
        sizes = [size for launch in distinct if (size := _busiest_bytes(launch))]
        measurements.append(
            Measurement(
                backend=backend,
                case=case,
                launches_us=[_slowest_us(launch) for launch in distinct],
                logical_bytes=median_low(sizes) if sizes else None,
                settings=first.settings,
            )
        )
    return measurements, list(notes.values())


def _complete_settings(parts: Sequence[Part], ranks: int | None) -> None:
    """Give each rank's timing the rank count and the shape that its own log did not print."""
    ranked = [(part.source, timing) for part in parts for timing in part.timings if timing.rank is not None]
    # DeepEP's low-latency test prints no rank count.
    counted = 1 + max((timing.rank or 0 for _, timing in ranked if "ranks" not in timing.settings), default=0)
    shapes: dict[tuple[str, int], dict[str, Timing]] = defaultdict(dict)
    for source, timing in ranked:
        timing.settings = {"ranks": ranks or counted, **timing.settings}
        size = timing.settings["ranks"]
        if ranks not in (None, size):
            raise InputError(f"{source} is from {size} ranks, and --ranks says {ranks}")
        if not (timing.rank or 0) < size <= MAX_RANKS:
            raise InputError(f"{source}: rank {timing.rank} of {size} is out of range (the limit is {MAX_RANKS} ranks)")
        if "hidden" in timing.settings:
            shapes[timing.name, size][timing.case] = timing
    # A node's log may lack the header that another node's has. It is adopted only where there is no choice.
    for _, timing in ranked:
        known = shapes[timing.name, timing.settings["ranks"]]
        if "hidden" not in timing.settings and len(known) == 1:
            timing.settings = next(iter(known.values())).settings


def _tell_dtypes_apart(timings: Sequence[Timing]) -> None:
    dtypes: dict[str, set[str | None]] = defaultdict(set)
    for timing in timings:
        dtypes[timing.name].add(timing.dtype_if_several)
    for timing in timings:
        if timing.dtype_if_several and len(dtypes[timing.name]) > 1:
            timing.settings = timing.settings | {"dtype": timing.dtype_if_several}


def _join(launches: list[_Launch], share: _Launch) -> None:
    """A file completes the earliest launch that has none of its ranks, so files may go by launch or by node."""
    if None not in share.timings:
        for index, launch in enumerate(launches):
            if None not in launch.timings and launch.timings.keys().isdisjoint(share.timings):
                launches[index] = _Launch(
                    sources=launch.sources + share.sources,
                    fingerprints=launch.fingerprints | share.fingerprints,
                    timings=launch.timings | share.timings,
                )
                return
    launches.append(share)


def _without_copies(launches: list[_Launch]) -> tuple[list[_Launch], list[str]]:
    """A copy would narrow the gate's interval with no new evidence. Returns the rest, and a note for each copy."""
    originals: dict[frozenset[str], list[str]] = {}
    kept, notes = [], []
    for launch in launches:
        original = originals.setdefault(launch.fingerprints, launch.sources)
        if original == launch.sources:  # a CSV holds many launches
            kept.append(launch)
        else:
            notes.append(f"{' + '.join(launch.sources)} is a copy of {' + '.join(original)}, and was counted once")
    return kept, notes


def _missing(launch: _Launch, expected: set[int]) -> list[int]:
    if None in launch.timings:
        return []
    most = max(map(len, launch.timings.values()))
    return sorted(printer for printer in expected if len(launch.timings.get(printer, ())) < most)


def _slowest_us(launch: _Launch) -> float:
    """The median, over the times that a case was repeated, of the slowest rank."""
    slowest: dict[int, float] = defaultdict(float)
    for timings in launch.timings.values():
        for index, timing in enumerate(timings):
            slowest[index] = max(slowest[index], timing.time_us)
    return round(median(slowest.values()), 6)


def _busiest_bytes(launch: _Launch) -> int:
    return max(timing.logical_bytes or 0 for timings in launch.timings.values() for timing in timings)


def _spans(numbers: Iterable[int]) -> str:
    """Ascending numbers as 0-3, 6, 7."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    pieces = []
    for run in runs[:_MOST_SPANS]:
        if len(run) > 2:
            pieces.append(f"{run[0]}-{run[-1]}")
        else:
            pieces += [str(number) for number in run]
    if len(runs) > _MOST_SPANS:
        pieces.append("...")
    return ", ".join(pieces)
