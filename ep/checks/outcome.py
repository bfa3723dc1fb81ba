"""How each check ended, and the whole run's report."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from ep.checks.edges import KINDS
from ep.contract.errors import Status
from ep.settings import Settings

FORMAT, VERSION = "ep-check", 1


@dataclass(kw_only=True)
class CheckResult:
    name: str
    state: Literal["passed", "failed", "skipped", "known"] = "passed"
    message: str = ""  # the failure, or why the check was skipped
    detail: str = ""  # a traceback or a stack
    cause: str = ""  # the failure without its case; reports show the checks that share one together
    failure_kind: str = ""  # of a failed case: wrong, exception, crash or hang
    unjudged: str = ""  # why the race checker could not judge some case; the check then cannot pass
    case_file: Path | None = None
    cases: int = 0
    refused: int = 0  # of those cases
    untested: int = 0  # of the refused ones, those whose results the check wanted to see
    trips: int = 0
    time_s: float = 0.0
    notes: list[str] = field(default_factory=list)  # what it left out, and why
    edges: Counter[str] = field(default_factory=Counter)
    avoided: list[str] = field(default_factory=list)  # edges for which a known fault left cases out

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def to_json(self) -> dict[str, Any]:
        case_file = str(self.case_file) if self.case_file else None
        stored = {name: value for name, value in asdict(self).items() if name not in ("cause", "unjudged")}
        return stored | {"edges": dict(self.edges), "case_file": case_file}


@dataclass(kw_only=True)
class Report:
    settings: Settings
    outcomes: list[CheckResult] = field(default_factory=list)
    facts: dict[str, str] = field(default_factory=dict)  # from the backend's describe()
    time_s: float = 0.0
    stopped: str = ""  # why the checks after a failed one could not run
    # False only where the user has picked the checks on the command line, and so knows what they show.
    needs_round_trip: bool = True
    out_of_reach: dict[str, str] = field(default_factory=dict)  # the edges that no case could reach, and why

    def having(self, state: str) -> list[CheckResult]:
        return [outcome for outcome in self.outcomes if outcome.state == state]

    @property
    def status(self) -> Status:
        if self.having("failed"):
            return Status.FAILED
        passed = self.having("passed")
        if self.needs_round_trip:  # refusals alone do not show that a single result is right
            passed = [outcome for outcome in passed if outcome.trips]
        return Status.PASSED if passed else Status.UNJUDGED

    @property
    def edges(self) -> dict[str, dict[str, int]]:
        """For each kind of fault, how many cases reached each of its edges, and were found right."""
        reached = sum((outcome.edges for outcome in self.outcomes), Counter[str]())
        return {kind: {edge: reached[edge] for edge in edges} for kind, edges in KINDS.items()}

    def to_json(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "format": FORMAT,
            "version": VERSION,
            "status": int(self.status),
            "time_s": self.time_s,
            "backend": settings.backend,
            "placement": settings.placement,
            "ranks": settings.ranks,
            "ranks_per_node": settings.ranks_per_node,
            "tier": settings.tier,
            "seed": settings.seed,
            "facts": self.facts,
            "edges": self.edges,
            "edges_out_of_reach": self.out_of_reach,
            "checks": [outcome.to_json() for outcome in self.outcomes],
            "stopped": self.stopped,
        }
