"""results.json: the timings of one run. Measuring and judging meet only here."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import median
from typing import Any

from ep.contract.errors import InputError
from ep.files import read_document, write_document
from ep.perf.copies import are_copied, repeated_launches
from ep.schema import decode

FORMAT = "ep-results"
VERSION = 1
MAX_CASES = 10_000
MAX_NAME_LENGTH = 1000
MAX_LOOKS = 1000
MIN_TIME_US, MAX_TIME_US = 1e-6, 1e12

Key = tuple[str, str]  # backend, case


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
    # Times that put this one in context, and are not gated: a percentile's "median", an overlap's "call" and "gemm".
    beside_us: dict[str, float] | None = None

    @property
    def key(self) -> Key:
        return self.backend, self.case


@dataclass(kw_only=True)
class Failure:
    """A case that gave no time: it did not compile, hung or had a wrong result."""

    backend: str
    case: str
    message: str

    @property
    def key(self) -> Key:
        return self.backend, self.case

    @property
    def of_whole_run(self) -> bool:
        """The case "*" stands for all of the backend's cases, whichever are asked for."""
        return not self.case.strip("*")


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
    looks: int = 1  # rounds of measuring: one more each time that suspects were timed again
    imported: bool = False  # timed by another program, so `ep bench` cannot time these cases again
    card: str | None = None  # which GPUs of the runner type ran all these launches; None if unknown or several


def read_results(path: Path | str) -> Results:
    return results_from_json(read_document(path, FORMAT, VERSION), path)


def results_from_json(document: dict[str, Any], source: object) -> Results:
    """The inverse of dataclasses.asdict, with every check that a file gets."""
    results = decode(Results, document, source)
    validate(results, source)
    return results


def results_json(results: Results) -> dict[str, Any]:
    """The body of the file. A case without `beside_us` is written as the first release wrote it."""
    document = asdict(results)
    for fields in document["measurements"]:
        if fields["beside_us"] is None:
            del fields["beside_us"]
    return document


def write_results(results: Results, path: Path | str) -> None:
    validate(results, f"the results for {path}")
    write_document(path, FORMAT, VERSION, results_json(results))


def parse_date(text: str) -> datetime:
    """A date without a zone is UTC."""
    try:
        moment = datetime.fromisoformat(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise InputError(f"the date {text[:60]!r} is not ISO 8601, such as 2026-03-14T09:30:00Z") from None


def validate(results: Results, source: object) -> None:
    try:
        _check_name("runner key", results.runner)
        if results.card is not None:
            _check_name("card", results.card)
        parse_date(results.date)
        if not 1 <= results.looks <= MAX_LOOKS:
            raise InputError(f"looks must be from 1 to {MAX_LOOKS}, got {results.looks}")
        validate_measurements(results.measurements)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def validate_measurements(measurements: Sequence[Measurement]) -> None:
    if len(measurements) > MAX_CASES:
        raise InputError(f"{len(measurements)} cases are more than the limit of {MAX_CASES}")
    seen = set()
    for measurement in measurements:
        _check_name("backend", measurement.backend)
        _check_name("case", measurement.case)
        name = f"case {measurement.case!r} of {measurement.backend!r}"
        if measurement.key in seen:
            raise InputError(f"{name} appears twice")
        seen.add(measurement.key)
        if not measurement.launches_us:
            raise InputError(f"{name} has no launches")
        for time_us in (*measurement.launches_us, *(measurement.beside_us or {}).values()):
            if not MIN_TIME_US <= time_us <= MAX_TIME_US:  # NaN fails this too
                raise InputError(f"{name} has a time of {time_us} us, outside {MIN_TIME_US:g} to {MAX_TIME_US:g}")
        for size in ("logical_bytes", "wire_bytes", "scale_up_bytes", "scale_out_bytes", "floor_us"):
            if not (getattr(measurement, size) or 0) >= 0:
                raise InputError(f"{name} has {size} of {getattr(measurement, size)}, which must be 0 or more")


def _check_name(kind: str, name: str) -> None:
    if not name.strip() or len(name) > MAX_NAME_LENGTH:
        raise InputError(f"a {kind} must have 1 to {MAX_NAME_LENGTH} characters, got {name[:60]!r}")


def without_copies(runs: Sequence[Results]) -> list[Results]:
    """The same runs, with each launch only where it first appears. A plain copy is left with no measurements."""
    distinct: list[Results] = []
    counted_us: dict[str, dict[Key, list[float]]] = {run.runner: {} for run in runs}
    for number, whole in enumerate(runs):
        run = whole
        for earlier in runs[:number]:
            if _is_copy(earlier, whole):
                run = _without_launches_of(earlier, run)
        run = _without_repeats(run, counted_us[run.runner])
        for measurement in run.measurements:
            counted_us[run.runner].setdefault(measurement.key, []).extend(measurement.launches_us)
        distinct.append(run)
    return distinct


def share_launches(first: Results, second: Results) -> bool:
    """Whether one run was copied or pooled from the other, in whole or in part."""
    _, beside_first = without_copies([first, second])
    return count_launches([beside_first]) < count_launches(without_copies([second]))


def count_launches(runs: Sequence[Results]) -> int:
    """Summed over the cases."""
    return sum(len(measurement.launches_us) for run in runs for measurement in run.measurements)


def _is_copy(first: Results, second: Results) -> bool:
    """Judged by the cases that both runs hold."""
    by_key = {measurement.key: measurement for measurement in first.measurements}
    shared = [(by_key[other.key], other) for other in second.measurements if other.key in by_key]
    if not shared or first.runner != second.runner:
        return False
    same_moment = parse_date(first.date) == parse_date(second.date)
    same_origin = same_moment and (first.commit, first.card) == (second.commit, second.card)
    if same_origin and all(one == other for one, other in shared):
        return True
    return are_copied([(one.launches_us, other.launches_us) for one, other in shared])


def _without_launches_of(earlier: Results, run: Results) -> Results:
    counted = {measurement.key: measurement.launches_us for measurement in earlier.measurements}
    measurements = []
    for measurement in run.measurements:
        left = Counter(measurement.launches_us) - Counter(counted.get(measurement.key, ()))
        if measurement.key not in counted:
            measurements.append(measurement)
        elif left:
            measurements.append(replace(measurement, launches_us=list(left.elements())))
    return replace(run, measurements=measurements)


def _without_repeats(run: Results, counted_us: dict[Key, list[float]]) -> Results:
    """A file that was imported or pooled from copies may repeat its own launches, or some that are counted already."""
    # Only where cases have equally many launches is the nth of each from the same process.
    groups: dict[tuple[int, int], list[Measurement]] = {}
    for measurement in run.measurements:
        counts = len(counted_us.get(measurement.key, ())), len(measurement.launches_us)
        groups.setdefault(counts, []).append(measurement)
    kept_us: dict[Key, list[float]] = {}
    for (first_position, _), group in groups.items():
        repeated = repeated_launches([counted_us.get(member.key, []) + member.launches_us for member in group])
        for member in group:
            launches = enumerate(member.launches_us, first_position)
            kept_us[member.key] = [time_us for position, time_us in launches if position not in repeated]
    measurements = [replace(old, launches_us=kept_us[old.key]) for old in run.measurements if kept_us[old.key]]
    return replace(run, measurements=measurements)


def merge(runs: Sequence[Results], *, fresh: bool = False) -> Results:
    """Pool the launches of runs on one runner type. The rest of the record is the last run's that states it.

    Copies of a launch count once. `fresh` says that the caller has just timed these runs, so that there are none.
    """
    if not runs:
        raise InputError("there are no results to merge")
    runners = sorted({run.runner for run in runs})
    if len(runners) > 1:
        raise InputError(f"results of different runners cannot be pooled: {', '.join(runners)}")
    pooled: dict[Key, Measurement] = {}
    floors_us: dict[Key, list[float]] = {}
    besides_us: dict[Key, list[dict[str, float]]] = {}
    for run in runs if fresh else without_copies(runs):
        for measurement in run.measurements:
            earlier = pooled.get(measurement.key)
            if earlier and earlier.settings != measurement.settings:
                raise InputError(
                    f"case {measurement.case!r} of {measurement.backend!r} was timed with different settings, "
                    f"so its launches cannot be pooled: {earlier.settings} and {measurement.settings}"
                )
            launches_us = [*(earlier.launches_us if earlier else ()), *measurement.launches_us]
            pooled[measurement.key] = replace(measurement, launches_us=launches_us)
            if measurement.floor_us:
                floors_us.setdefault(measurement.key, []).append(measurement.floor_us)
            if measurement.beside_us:
                besides_us.setdefault(measurement.key, []).append(measurement.beside_us)
    for key, besides in besides_us.items():
        pooled[key].beside_us = {name: median(of[name] for of in besides if name in of) for name in besides[-1]}
    for key, floors in floors_us.items():
        pooled[key].floor_us = median(floors)  # one slow launch's floor would put the blame on the runner
    whole = any(run.selection is None for run in runs)
    cards = {run.card for run in runs}
    return Results(
        runner=runners[0],
        date=max((run.date for run in runs), key=parse_date),
        commit=next((run.commit for run in reversed(runs) if run.commit), None),
        software={name: version for run in runs for name, version in run.software.items()},
        modules={backend: module for run in runs for backend, module in run.modules.items()},
        measurements=list(pooled.values()),
        failures=list({failure.key: failure for run in runs for failure in run.failures}.values()),
        sick=list(dict.fromkeys(finding for run in runs for finding in run.sick)),
        selection=None if whole else list(dict.fromkeys(pattern for run in runs for pattern in run.selection or ())),
        looks=max(run.looks for run in runs),
        imported=any(run.imported for run in runs),
        card=cards.pop() if len(cards) == 1 else None,
    )
