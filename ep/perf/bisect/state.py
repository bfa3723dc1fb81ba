"""The answers that a search has had so far. It is resumed by asking the same questions again."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ep.contract.errors import InputError
from ep.files import read_document, write_document
from ep.perf.bisect.evidence import Difference
from ep.schema import decode

FORMAT, VERSION = "ep-bisect-state", 1


@dataclass(kw_only=True)
class State:
    """It holds decisions and no launches, since times from another day or card must not be compared with today's."""

    question: dict[str, Any]  # the ends, and all else that the answers depend on
    comparisons: dict[str, Difference] = field(default_factory=dict)  # by "earlier..later"
    probes: dict[str, bool] = field(default_factory=dict)  # whether it is bad, by "commit in good..bad"
    skipped: dict[str, str] = field(default_factory=dict)  # why, by commit
    finished: bool = False


def open_state(path: Path, question: dict[str, Any], *, restart: bool) -> State:
    """The unfinished search in `path`, or a new one. Another kind of file is refused, so that it is not overwritten."""
    if not path.exists():
        return State(question=question)
    stored = decode(State, read_document(path, FORMAT, VERSION), path)
    if restart or stored.finished:
        return State(question=question)
    if differing := [key for key in {**question, **stored.question} if question.get(key) != stored.question.get(key)]:
        raise InputError(
            f"{path} holds an unfinished search with another {', '.join(differing)}: give --restart, or another --state"
        )
    return stored


def save_state(state: State, path: Path) -> None:
    write_document(path, FORMAT, VERSION, asdict(state))
