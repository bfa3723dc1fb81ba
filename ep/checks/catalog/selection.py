"""Every check of a run, in the order in which they run."""

from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from ep.checks.case import read_case
from ep.checks.catalog.built_in_workloads.models import MODEL_SHAPES
from ep.checks.catalog.built_in_workloads.routings import PRODUCTION_ROUTINGS
from ep.checks.catalog.combinations import COMBINATIONS, ON_THREE_RANKS
from ep.checks.catalog.design import TIERS, Check, Designer, Fields, in_variants
from ep.checks.catalog.formats import FORMATS
from ep.checks.catalog.lifetime import ABSENCES, TEARDOWN
from ep.checks.catalog.long_runs import LONG_RUNS
from ep.checks.catalog.maps_and_masks import EXPERT_MAPS, RANK_MASKS
from ep.checks.catalog.named import EDGES
from ep.checks.catalog.own_workloads import workload_checks
from ep.checks.catalog.production import FULL_SIZE, LARGE_OFFSETS, recorded_routing
from ep.checks.catalog.races.pressure import PRESSURE
from ep.checks.catalog.races.sequences import RACES
from ep.checks.catalog.real_jobs.large_numbers import FORWARDED, LARGE_NUMBERS, LARGE_NUMBERS_BETWEEN_NODES
from ep.checks.catalog.real_jobs.promises import OLD_COUNTERS, SAME_BITS
from ep.checks.catalog.real_jobs.sub_groups import SUB_GROUPS
from ep.checks.catalog.real_jobs.training import BACKWARD, RECOMPUTATION
from ep.checks.catalog.refusals import REFUSALS
from ep.checks.catalog.strategies import PROPERTIES
from ep.checks.catalog.streams import CROSSED_STREAMS
from ep.checks.catalog.sweeps import SWEEPS
from ep.checks.catalog.topologies import OTHER_RANKS, PRETEND_NODES
from ep.checks.expectation import Target
from ep.contract.errors import InputError
from ep.contract.limits import Limits
from ep.ranks.placing import declared_limits
from ep.settings import Settings
from ep.workloads.routing import read_routing


def every_check(settings: Settings) -> list[Check]:
    """The checks of all tiers. The quick ones come first, and those that need fresh ranks last."""
    return [
        *_saved_checks(settings.regressions),
        *EDGES,
        *_routing_file_checks(settings.routing),
        *workload_checks(settings.workloads),
        *FORMATS,
        *COMBINATIONS,
        *LARGE_NUMBERS,
        *BACKWARD,
        *OLD_COUNTERS,
        *EXPERT_MAPS,
        *CROSSED_STREAMS,
        *REFUSALS,
        *TEARDOWN,
        *PRODUCTION_ROUTINGS,
        *PROPERTIES,
        *LONG_RUNS,
        *PRESSURE,
        *SWEEPS,
        *PRETEND_NODES,
        *LARGE_NUMBERS_BETWEEN_NODES,
        *MODEL_SHAPES,
        *FULL_SIZE,
        *RANK_MASKS,
        *ABSENCES,
        *FORWARDED,
        *SUB_GROUPS,
        *RECOMPUTATION,  # on the fresh ranks that follow sub-groups, where a set-up for the whole process is still due
        *SAME_BITS,
        *ON_THREE_RANKS,
        *OTHER_RANKS,
        *RACES,
        *LARGE_OFFSETS,
    ]


def checks_of_backend(settings: Settings) -> list[Check]:
    """The chosen checks for the settings' own backend, which this loads."""
    return chosen_checks(settings, declared_limits(settings))


def chosen_checks(settings: Settings, limits: Limits | None = None) -> list[Check]:
    """The checks of the settings' tier that match one of the `only` patterns, if there are any.

    With `limits`, the tier is that of such a backend. Without, it is the catalog's own, in every layout.
    """
    checks = every_check(settings)
    if limits:
        leading = leading_variants(limits, settings.ranks)
        checks = [_promoted(check, leading) for check in checks]
    in_tier = [check for check in checks if TIERS.index(check.tier) <= TIERS.index(settings.tier)]
    own = [check for check in in_tier if limits is None or check.concerns(limits)]
    if not settings.only:
        return own
    names: set[str] = set()
    for pattern in settings.only:
        # A pattern that names only checks for other backends gets those, so that the report says why they are skipped.
        matching = _matching(own, pattern) or _matching(in_tier, pattern)
        if not matching:
            raise InputError(f"no check of the {settings.tier} tier matches {pattern!r}; `ep check --list` names them")
        names.update(matching)
    return [check for check in in_tier if check.name in names]


def leading_variants(limits: Limits, ranks: int) -> list[Fields]:
    """Few variants that together have every layout and every mode that the backend supports, the main one first.

    For a backend that supports the common variants and no other layout, they are just those. `ranks` is 0 if the rank
    count is not known yet.
    """
    ranks = ranks or min((count for count in limits.rank_counts or () if count > 1), default=2)
    designer = Designer(target=Target(limits=limits, ranks=ranks, placement="cpu"), seed=0, tier="smoke")
    declared = [
        variant
        for variant in designer.variants
        if variant["layout"] in limits.layouts and variant["mode"] in limits.modes
    ]
    leading: list[Fields] = []
    for variant in designer.supported_variants() or declared:
        has_new_layout = all(variant["layout"] != other["layout"] for other in leading)
        has_new_mode = all(variant["mode"] != other["mode"] for other in leading)
        if has_new_layout or has_new_mode:
            leading.append(variant)
    return leading


def _promoted(check: Check, leading: list[Fields]) -> Check:
    variant = dict(check.fixed)
    if check.leading_tier and variant in leading:
        check = replace(check, tier=check.leading_tier, promoted_from=check.tier)
    if check.main_share and variant in leading[:1]:
        check = replace(check, share=check.main_share)
    return check


def _matching(checks: list[Check], pattern: str) -> list[str]:
    return [check.name for check in checks if matches(check.name, pattern)]


def matches(name: str, pattern: str) -> bool:
    """A pattern is a glob of the whole name, or of its leading parts."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")


def _saved_checks(folder: Path | None) -> list[Check]:
    if not folder:
        return []
    return [_saved_check(path) for path in sorted(folder.glob("*.json"))]


def _saved_check(path: Path) -> Check:
    saved = read_case(path)
    return Check(name=f"saved/{path.stem}", cases=lambda designer: [saved.case], attempts=saved.attempts)


def _routing_file_checks(path: Path | None) -> list[Check]:
    if not path:
        return []
    return in_variants("routing-file", partial(recorded_routing, read_routing(path)), uncommon_tier="pr")
