"""What a search asks about commits, and what it is told. Slow commits and wrong ones answer in the same way."""

from dataclasses import dataclass
from typing import Literal, Protocol

from ep.contract.errors import UnavailableError


class UntestableError(UnavailableError):
    """This commit does not build, or cannot run the case or the check."""

    def __init__(self, commit: str, reason: str) -> None:
        super().__init__(f"{commit[:12]} cannot be tested: {reason}")
        self.commit, self.reason = commit, reason


class BudgetSpentError(UnavailableError):
    """The search may go on later, from its state file."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """A later commit against an earlier one, from fresh runs of both in alternation."""

    outcome: Literal["worse", "same", "unsure"]
    text: str  # the figures, for people
    change_percent: float | None = None
    interval_percent: tuple[float, float] | None = None


class Tester(Protocol):
    """Both methods may raise UntestableError and BudgetSpentError."""

    def compare(self, earlier: str, later: str) -> Difference:
        """To the standard of the gate. Only this can blame a commit."""

    def is_bad(self, commit: str, good: str, bad: str) -> bool:
        """Whether `commit` is like `bad` rather than `good`. This only steers the search, and so may be wrong."""
