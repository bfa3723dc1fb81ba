"""Time a candidate, and its base if there is one, until the gate has a verdict or the budget is spent."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from ep.perf.cause.collect import CaseProfile, profile_cases, worst_cases
from ep.perf.gate.judge import settle
from ep.perf.gate.references import Stored
from ep.perf.gate.verdict import Verdict
from ep.perf.measure.bench import Bench, alternate
from ep.perf.results import Failure, Key, Results
from ep.workloads.cases import LAUNCHES

REMEASURE_S = 180.0  # no further round of launches starts after this long


@dataclass
class GatedRun:
    verdict: Verdict
    results: Results
    base: Results | None
    base_failures: list[Failure] = field(default_factory=list)
    """Cases that the base has, but gave no time for. A backend or case that it lacks is not among them."""
    profiles: list[CaseProfile] = field(default_factory=list)


def run_gated(
    candidate: Bench,
    stored: Stored,
    *,
    base: Bench | None = None,
    launches: int = LAUNCHES,
    nightly: bool = False,
    sick: list[str] | None = None,
    traces: Path | None = None,
) -> GatedRun:
    """With the folder `traces`, the worst regressions are profiled once the verdict stands."""
    sides = [candidate] if base is None else [candidate, base]

    def measure(keys: list[Key] | None) -> tuple[Results, Results | None]:
        by_side = alternate(sides, launches, keys)
        results = by_side[0]
        results.sick = sick or []
        return results, None if base is None else by_side[1]

    def measure_again(keys: list[Key]) -> tuple[Results, Results | None] | None:
        if time.monotonic() > deadline:
            return None
        candidate.progress(f"measuring {len(keys)} suspect cases again")
        return measure(keys)

    try:
        results, base_results = measure(None)
        deadline = time.monotonic() + REMEASURE_S
        verdict, results, base_results = settle(results, stored, base_results, measure_again, nightly=nightly)
        profiles = profile_cases(worst_cases(verdict), candidate, base, traces) if traces else []
        return GatedRun(verdict, results, base_results, base_results.failures if base_results else [], profiles)
    finally:
        for side in sides:
            side.close()
