"""Which baselines and tolerances a run is held to, when the change under test can edit them."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from ep.contract.errors import InputError
from ep.perf.baselines import Baseline, Store, read_store, read_store_at
from ep.perf.results import Key
from ep.perf.tolerances import FILE_NAME, Tolerances


@dataclass(kw_only=True)
class Stored:
    """The stored reference that is in force."""

    baselines: dict[Key, Baseline] = field(default_factory=dict)
    tolerances: Tolerances = field(default_factory=Tolerances)
    protected: bool = False  # the base branch's copy was read; without it the next four stay empty
    new: set[Key] = field(default_factory=set)
    accepted: set[Key] = field(default_factory=set)
    retired: set[Key] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)


def load_stored(
    directory: Path | str, runner: str, *, base_ref: str | None = None, base_directory: Path | str | None = None
) -> Stored:
    """The baselines in `directory`, under the protection of the base branch's copy in a git commit or a folder."""
    if base_ref is not None and base_directory is not None:
        raise InputError("give the base branch's baselines as a git ref or as a folder, not both")
    own = read_store(directory, runner)
    if base_ref is not None:
        return protect(own, read_store_at(base_ref, directory, runner))
    if base_directory is not None:
        # Read as empty, a mistyped folder would make every baseline new and so turn the protection off.
        if not Path(base_directory).is_dir():
            raise InputError(f"the base branch's baselines are not at {base_directory}: no such folder")
        return protect(own, read_store(base_directory, runner))
    return Stored(baselines=own.baselines, tolerances=own.tolerances)


def protect(own: Store, trusted: Store) -> Stored:
    """The trusted copy holds, except for first baselines and for recorded acceptances and retirements."""
    stored = Stored(baselines=dict(trusted.baselines), tolerances=trusted.tolerances, protected=True)
    if own.tolerances != trusted.tolerances:
        stored.warnings.append(f"This change edits {FILE_NAME}. The base branch's tolerances hold until it is merged.")
    for key in sorted(own.baselines.keys() | trusted.baselines.keys()):
        mine, theirs = own.baselines.get(key), trusted.baselines.get(key)
        name = " ".join(key)
        if mine is None:
            if retirement := own.retired.get(key):
                del stored.baselines[key]
                stored.retired.add(key)
                stored.warnings.append(f"{name}: retired by this change: {retirement.reason}")
            else:
                stored.warnings.append(f"{name}: this change deletes the baseline with no record, so it still holds.")
        elif theirs is None:
            stored.baselines[key] = mine
            stored.new.add(key)
            if mine.accepted:
                stored.accepted.add(key)
        elif _newly_accepted(mine, theirs):
            stored.baselines[key] = mine
            stored.accepted.add(key)
        elif mine != theirs:
            stored.warnings.append(
                f"{name}: this change moves the baseline from {median(theirs.launches_us):.5g} to "
                f"{median(mine.launches_us):.5g} us with no acceptance, so the base branch's copy was used."
            )
    return stored


def _newly_accepted(mine: Baseline, theirs: Baseline) -> bool:
    """Not an acceptance that a stale branch still carries, nor launches made slower than were accepted."""
    if mine.accepted is None or mine.accepted == theirs.accepted:
        return False
    stale = theirs.accepted and mine.accepted.date < theirs.accepted.date
    return not stale and median(mine.launches_us) <= mine.accepted.to_us
