"""Profiles slower cases on both sides, in launches of their own. Nothing that goes wrong here is raised."""

import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ep.contract.errors import describe_error
from ep.contract.printable import storable
from ep.perf.cause.changes import KernelChange, SideProfile, kernel_changes, summarise
from ep.perf.cause.steps import read_profile
from ep.perf.gate.compare import Outcome
from ep.perf.gate.verdict import Verdict
from ep.perf.measure.bench import Bench
from ep.perf.results import Key

FORMAT, VERSION = "ep-profiles", 1
MOST_CASES = 3
_BUDGET_S = 120.0  # no further case is started after this long


@dataclass(kw_only=True)
class CaseProfile:
    """`sides`, `traces` and `trouble` are by side: "candidate", and "base" if there is one."""

    backend: str
    case: str
    sides: dict[str, SideProfile] = field(default_factory=dict)
    traces: dict[str, str] = field(default_factory=dict)  # folders for `ep trace`
    trouble: dict[str, str] = field(default_factory=dict)  # why a side has no profile
    changes: list[KernelChange] = field(default_factory=list)


def worst_cases(verdict: Verdict) -> list[Key]:
    """The worst regression of each operation comes first: those of one operation mostly have one cause."""
    slower = [case.key for case in verdict.cases if case.outcome == Outcome.REGRESSION]
    by_operation: dict[str, Key] = {}
    for backend, case in slower:
        by_operation.setdefault(case.partition("/")[0], (backend, case))
    return list(dict.fromkeys([*by_operation.values(), *slower]))[:MOST_CASES]


def profile_cases(keys: list[Key], candidate: Bench, base: Bench | None, folder: Path) -> list[CaseProfile]:
    benches = {"candidate": candidate, "base": base} if base else {"candidate": candidate}
    deadline = time.monotonic() + _BUDGET_S
    profiles = []
    for backend, case in keys:
        if time.monotonic() > deadline:
            break
        profile = CaseProfile(backend=backend, case=case)
        for side, bench in benches.items():
            traces = folder / case.replace("/", "_") / side
            try:
                bench.progress(f"profiling {case}")
                for stale in traces.glob("*.json.gz"):
                    stale.unlink()
                bench.profile((backend, case), traces.absolute())
                profile.sides[side] = summarise(read_profile(traces))
                profile.traces[side] = str(traces)
            except Exception as error:  # the verdict stands, whatever becomes of its explanation
                profile.trouble[side] = storable(describe_error(error))
        if profile.sides.keys() == {"candidate", "base"}:
            profile.changes = kernel_changes(profile.sides["base"], profile.sides["candidate"])
        profiles.append(profile)
    return profiles


def profiles_json(profiles: list[CaseProfile]) -> dict[str, Any]:
    return {"format": FORMAT, "version": VERSION, "cases": [asdict(profile) for profile in profiles]}
