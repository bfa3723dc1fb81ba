"""The only writer of baselines. A slower time or a dropped case needs a reason, which is stored with it."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

from ep.contract.errors import Error, InputError, UnavailableError
from ep.perf.baselines import Acceptance, Baseline, Retirement, Store, read_store, write_backend
from ep.perf.results import Results, merge
from ep.perf.tolerances import matches

_LOCK_TIMEOUT_S = 30


@dataclass(frozen=True, kw_only=True)
class Change:
    runner: str
    backend: str
    case: str
    action: str  # added, updated, unchanged, accepted, retired, or slower: refused for want of a reason
    from_us: float | None
    to_us: float | None
    launches: int


class SlowerError(Error):
    """An update would loosen baselines, and no reason was given."""

    def __init__(self, changes: list[Change]) -> None:
        self.changes = changes
        count = sum(change.action == "slower" for change in changes)
        super().__init__(
            f"nothing was written, because {count} of the baselines would become slower by more than the tolerance. "
            "To accept that on the record, add --accept 'the reason'"
        )


def update_baselines(
    runs: Sequence[Results],
    directory: Path | str,
    *,
    cases: Sequence[str] = (),
    accept: str | None = None,
    prune: bool = False,
    dry_run: bool = False,
) -> list[Change]:
    """Make the pooled launches of `runs` the baselines of their cases. A refusal writes nothing."""
    runners = sorted({run.runner for run in runs})
    pooled = [merge([run for run in runs if run.runner == runner]) for runner in runners]
    _check_request(pooled, cases, accept, prune)
    with nullcontext() if dry_run else _locked(Path(directory)):
        stores = {runner: read_store(directory, runner) for runner in runners}
        changes = [change for run in pooled for change in _apply(stores[run.runner], run, cases, accept, prune)]
        if any(change.action == "slower" for change in changes):
            raise SlowerError(changes)
        if not dry_run:
            for runner, backend in sorted({(c.runner, c.backend) for c in changes if c.action != "unchanged"}):
                write_backend(stores[runner], directory, runner, backend)
    return changes


def _check_request(pooled: list[Results], cases: Sequence[str], accept: str | None, prune: bool) -> None:
    if accept is not None and not accept.strip():
        raise InputError("--accept needs the reason, which is stored with the baseline")
    if prune and accept is None:
        raise InputError("--prune stops gating cases, so it needs --accept 'the reason'")
    for run in pooled:
        if run.sick:
            raise UnavailableError(f"times from a sick runner cannot be a baseline: {'; '.join(run.sick)}")
        for failure in run.failures:
            if _selected(failure.case, cases):
                raise InputError(
                    f"{failure.backend} {failure.case} failed in this run. Fix it, or choose the others with --case"
                )
        if not run.measurements:
            raise InputError(f"the results of {run.runner} hold no measurements")
    for pattern in cases:
        if not any(matches(measurement.case, pattern) for run in pooled for measurement in run.measurements):
            raise InputError(f"no measured case matches {pattern!r}")


def _selected(case: str, patterns: Sequence[str] | None) -> bool:
    return not patterns or any(matches(case, pattern) for pattern in patterns)


def _apply(store: Store, run: Results, cases: Sequence[str], accept: str | None, prune: bool) -> Iterator[Change]:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    for measurement in run.measurements:
        if not _selected(measurement.case, cases):
            continue
        old = store.baselines.get(measurement.key)
        new = Baseline(**vars(measurement), date=run.date, commit=run.commit, software=run.software)
        new.accepted = old.accepted if old else None
        from_us, to_us = median(old.launches_us) if old else None, median(new.launches_us)
        tolerance = store.tolerances.for_case(run.runner, new.key)
        percent = tolerance.stored_percent if accept is None else tolerance.same_runner_percent
        slower = from_us is not None and to_us > from_us * (1 + percent / 100) + tolerance.floor_us
        action = "added" if old is None else "unchanged" if new == old else "slower" if slower else "updated"
        # A named case is accepted even if it is no slower than its baseline: it may be slower than the base commit.
        if accept is not None and (slower or cases) and not (new == old and new.accepted):
            new = replace(new, accepted=Acceptance(reason=accept, date=now, from_us=from_us, to_us=to_us))
            action = "accepted"
        store.baselines[new.key] = new
        store.retired.pop(new.key, None)
        yield Change(
            runner=run.runner,
            backend=new.backend,
            case=new.case,
            action=action,
            from_us=from_us,
            to_us=to_us,
            launches=len(new.launches_us),
        )
    if prune and accept is not None:
        measured = {measurement.key for measurement in run.measurements}
        backends = {backend for backend, _ in measured}
        for backend, case in sorted(store.baselines.keys() - measured):
            # A case that the run was never asked for is not gone.
            if backend in backends and _selected(case, run.selection) and _selected(case, cases):
                from_us = median(store.baselines.pop((backend, case)).launches_us)
                store.retired[backend, case] = Retirement(backend=backend, case=case, reason=accept, date=now)
                yield Change(
                    runner=run.runner,
                    backend=backend,
                    case=case,
                    action="retired",
                    from_us=from_us,
                    to_us=None,
                    launches=0,
                )


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Two updates at once must not lose one's cases. The folder itself is locked, to leave no file to commit."""
    import fcntl

    directory.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(directory, os.O_RDONLY)
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    try:
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise UnavailableError(f"another update has held {directory} for {_LOCK_TIMEOUT_S} s") from None
                time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)
