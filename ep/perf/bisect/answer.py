"""Runs a search to its end, or to the end of its budget, and says what it has shown."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ep.contract.errors import Status
from ep.contract.printable import storable
from ep.perf.bisect.ancestry import Ancestry
from ep.perf.bisect.evidence import BudgetSpentError, Difference, UntestableError
from ep.perf.bisect.search import Search

FORMAT, VERSION = "ep-bisect", 1
MOST_NAMED = 10  # suspects whose subjects are given

Kind = Literal["found", "range", "spread", "unfinished", "ends agree", "ends unclear", "end untestable"]


@dataclass(kw_only=True)
class Answer:
    outcome: Kind
    good: str
    bad: str
    commit: str | None = None  # the first bad one; None unless it alone is shown to be
    parent: str | None = None  # the good commit before it, or before the suspects
    suspects: list[str] = field(default_factory=list)  # oldest first; the change lies in these
    difference: Difference | None = None  # of the last suspect from `parent`
    ends: Difference | None = None
    merges: list[str] = field(default_factory=list)  # through which the suspects came, the outermost first
    undone: list[str] = field(default_factory=list)  # bad too, but a later commit was good again
    skipped: dict[str, str] = field(default_factory=dict)
    subjects: dict[str, str] = field(default_factory=dict)

    @property
    def status(self) -> Status:
        return Status.PASSED if self.commit else Status.UNJUDGED

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "version": VERSION, "status": int(self.status), **asdict(self)}


def not_started(ancestry: Ancestry, line: list[str], error: UntestableError | BudgetSpentError) -> Answer:
    answer = Answer(outcome="unfinished", good=line[0], bad=line[-1])
    if isinstance(error, UntestableError):
        answer.outcome = "end untestable"
        answer.skipped[error.commit] = error.reason
        answer.subjects[error.commit] = storable(ancestry.subject(error.commit))
    return answer


def find_first_bad(search: Search, line: list[str]) -> Answer:
    answer = Answer(outcome="unfinished", good=line[0], bad=line[-1])
    found = None
    try:
        answer.ends = search.compare(line[0], line[-1])
        if answer.ends.outcome == "worse":
            found = search.run(line)
            answer.outcome = "spread"
            if found.is_narrowest:
                answer.outcome = "found" if len(found.commits) == 1 else "range"
        else:
            answer.outcome = "ends agree" if answer.ends.outcome == "same" else "ends unclear"
    except BudgetSpentError:
        found = search.so_far
    except UntestableError as error:
        answer.outcome = "end untestable"
        answer.skipped[error.commit] = error.reason

    if found:
        answer.parent, answer.suspects = found.good, found.commits
        answer.difference, answer.merges = found.difference, found.merges
    if answer.outcome == "found":
        (answer.commit,) = answer.suspects
    answer.undone = search.undone
    answer.skipped |= search.state.skipped
    named = [*answer.suspects[-MOST_NAMED:], *answer.merges, *answer.undone, *answer.skipped]
    answer.subjects = {commit: storable(search.ancestry.subject(commit)) for commit in named}
    search.state.finished = answer.outcome != "unfinished"
    search.save()
    return answer
