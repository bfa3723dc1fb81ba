"""Each side's settings for `ep suite`, and where the candidate's cover less than the base's."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import chdir, redirect_stderr, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ep.contract.errors import Error
from ep.coverage.wording import fingerprint, listed
from ep.coverage.workloads import with_untracked_files
from ep.perf.names import default_baselines
from ep.ranks.placing import resolve_settings
from ep.settings import Settings, load_settings, project_table

if TYPE_CHECKING:
    from ep.contract.limits import Limits
    from ep.coverage.base import Base

# Compared below, or by what they lead to: the backend, the checks that run and the known faults.
# `out` and `mappings` decide nothing.
_COMPARED = {
    "backend", "ranks", "ranks_per_node", "placement", "tier", "seed", "out", "routing", "regressions", "known_faults",
    "ranks_per_domain", "timeout", "budget", "only", "runner", "baselines", "workloads", "mappings",
}  # fmt: skip


def suite_settings(start: Path, options: Mapping[str, Any]) -> Settings:
    """As `load_settings`, but the tier is smoke unless an option or the project names another."""
    settings = load_settings(start, **options)
    named = options.get("tier") is not None or "tier" in project_table(start)[1]
    return settings if named else replace(settings, tier="smoke")


def base_settings(base: "Base", options: Mapping[str, Any], empty_folder: Path) -> Settings:
    """What the same command line would mean in the base's checkout."""
    folder, table = project_table(base.here)
    theirs = {name: base.path(value) if isinstance(value, Path) else value for name, value in options.items()}
    if options.get("backend"):
        theirs["backend"] = backend_in_base(base, options["backend"])
    # Files that git does not track are not in the base's worktree, and no change can have narrowed them.
    if isinstance(saved := table.get("regressions"), str) and not (folder / saved).expanduser().is_dir():
        theirs["regressions"] = empty_folder
    settings = suite_settings(base.here, theirs)
    settings = replace(settings, workloads=with_untracked_files(base, settings.workloads))
    missing = [name for name in ("routing", "known_faults") if (path := getattr(settings, name)) and not path.exists()]
    return replace(settings, **dict.fromkeys(missing))  # type: ignore[arg-type]


def backend_in_base(base: "Base", backend: str) -> str:
    file, _, name = backend.rpartition(":")
    return f"{base.path(Path(file).expanduser())}:{name}" if file.endswith(".py") else backend


def narrowed_settings(base: "Base", old: Settings, new: Settings, limits: "Limits") -> Iterator[str]:
    """`new` is resolved, and `old` is not. Both are taken as they would run on this machine."""
    from ep.checks.case_runner import hang_timeout_s
    from ep.checks.catalog.design import TIERS
    from ep.checks.run import budget_s

    # With the same backend, a difference is the settings' doing. The base's may need a machine that this is not.
    # Resolving prints warnings and tells the job its NVLink domains, and for the base it must do neither.
    with suppress(Error), redirect_stderr(io.StringIO()):
        placed = resolve_settings(replace(old, backend=new.backend, ranks_per_domain=None))
        old = replace(old, placement=placed.placement, ranks=placed.ranks)
    on_same_ranks = replace(old, placement=new.placement)
    old_budget_s = budget_s(replace(on_same_ranks, tier=min(old.tier, new.tier, key=TIERS.index)))
    old_timeout_s, new_timeout_s = hang_timeout_s(on_same_ranks, limits), hang_timeout_s(new, limits)
    narrower = {
        "placement": _other_placement(old.placement, new.placement),
        "ranks": _fewer_ranks(old.ranks, new.ranks),
        # One node and several take different paths through a backend, so neither covers the other.
        "ranks_per_node": old.ranks_per_node != new.ranks_per_node,
        "ranks_per_domain": old.ranks_per_domain != new.ranks_per_domain,
        "tier": TIERS.index(new.tier) < TIERS.index(old.tier),
        "seed": old.seed != new.seed,
        "budget": budget_s(new) < old_budget_s,
        "timeout": new_timeout_s > old_timeout_s,
        "runner": old.runner is not None and old.runner != new.runner,
    }
    for name, is_narrower in narrower.items():
        if is_narrower:
            yield _change(name, getattr(old, name), getattr(new, name))
    yield from _moved_baselines(base, old, new)
    yield from _other_keys(base)


def _change(name: str, before: object, after: object) -> str:
    return f"{name.replace('_', '-')} goes from {_spelled(before)} to {_spelled(after)}"


def _spelled(value: object) -> str:
    if value in (None, ""):
        return "the default"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))  # seconds are read as floats, but are shown as people type them
    return str(value)


def _other_placement(old: str, new: str) -> bool:
    """Any placement covers "cpu", and "gpus" covers any."""
    return old not in (new, "cpu") and new != "gpus"


def _fewer_ranks(old: int, new: int) -> bool:
    loses_odd_count = old > 1 and old % 2 == 1 and new % 2 == 0
    return new < old or loses_odd_count


def baselines_in_base(base: "Base", old: Settings) -> Path:
    with chdir(base.here):
        return Path(os.path.abspath(old.baselines or default_baselines()))


def _moved_baselines(base: "Base", old: Settings, new: Settings) -> Iterator[str]:
    """The gate protects the base's copy of the folder that the candidate names, so another name would escape it."""
    before, after = baselines_in_base(base, old), base.path(new.baselines or default_baselines())
    if before != after and before.exists():
        yield f"baselines goes from {base.shown(before)} to {base.shown(after)}"


def _other_keys(base: "Base") -> Iterator[str]:
    """A setting with no rule of its own counts as narrowed by any change."""
    tables = [
        {key.replace("-", "_"): value for key, value in project_table(start)[1].items()}
        for start in (base.here, Path.cwd())
    ]
    for name in (field.name for field in fields(Settings) if field.name not in _COMPARED):
        before, after = (table.get(name) for table in tables)
        if before != after:
            yield _change(name, before, after)


def narrowed_checks(old: Settings, new: Settings, limits: "Limits") -> Iterator[str]:
    """Checks, saved cases and recorded routing that the base's settings run, and the candidate's do not.

    Both sides are taken with the candidate's `limits`, since narrower limits are a narrowing of their own.
    """
    from ep.checks.catalog.design import TIERS

    old = replace(old, tier=min(old.tier, new.tier, key=TIERS.index))  # a lower tier is a narrowing of its own
    before, after = _names_run(old, limits), _names_run(new, limits)
    if dropped := [name for name in before - after if not name.startswith("saved/")]:
        yield f"checks no longer run: {listed(dropped)}"
    yield from _lost_saved_cases(old, before, new, after)
    if old.routing and new.routing and any(name.startswith("routing-file/") for name in before):
        yield from _other_routing(old.routing, new.routing)


def _names_run(settings: Settings, limits: "Limits") -> set[str]:
    from ep.checks.catalog.selection import chosen_checks, matches

    # Not through `only`, which refuses a pattern that matches nothing.
    names = {check.name for check in chosen_checks(replace(settings, only=()), limits)}
    return {name for name in names if any(matches(name, pattern) for pattern in settings.only or ("*",))}


def _lost_saved_cases(old: Settings, before: set[str], new: Settings, after: set[str]) -> Iterator[str]:
    """A saved case is known by its content, so it may be renamed or moved."""
    from ep.checks.case import SavedCase, read_case

    def saved_cases(settings: Settings, run: set[str]) -> dict[str, SavedCase]:
        paths = sorted(settings.regressions.glob("*.json")) if settings.regressions else []
        return {path.stem: read_case(path) for path in paths if f"saved/{path.stem}" in run}

    kept = saved_cases(new, after)
    lost = []
    for name, saved in saved_cases(old, before).items():
        if any(other.case == saved.case and other.attempts >= saved.attempts for other in kept.values()):
            continue
        if edited := kept.get(name):
            edit = fingerprint([repr(edited.case.to_json()), str(edited.attempts)])
            lost.append(f"{name} (edited to {edit})")
        else:
            lost.append(name)
    if lost:
        yield f"saved cases no longer run: {listed(lost)}"


def _other_routing(old: Path, new: Path) -> Iterator[str]:
    from ep.workloads.routing import read_routing

    before, after = read_routing(old).tolist(), read_routing(new).tolist()
    if after[: len(before)] != before:
        yield f"routing no longer holds the base's {len(before)} tokens [{fingerprint([repr(before), repr(after)])}]"
