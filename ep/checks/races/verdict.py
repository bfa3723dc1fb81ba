"""Record a function on the ranks, and say what its trace shows."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ep.checks.races import events
from ep.checks.races.analyse.conflicts import Conflicts
from ep.checks.races.analyse.ordering import Ordering
from ep.checks.races.analyse.program import Program, read_events
from ep.checks.races.analyse.report import describe_deadlock, describe_races, place
from ep.checks.races.record.board import create_board, saved_until
from ep.checks.races.record.trace import BOARD_FILE, Deadlock
from ep.ranks import RankError, Ranks

_SILENCES_OF_A_WAIT = 3  # one may be an import, but a wait of the backend's own comes in every round


@dataclass(frozen=True, kw_only=True)
class RaceVerdict:
    """With none of `report`, `unjudged` and `error`, the trace has no race."""

    program: Program
    results: list[Any]
    report: str | None = None  # of a race or a deadlock
    is_deadlock: bool = False
    unjudged: str | None = None  # why the trace shows neither that there is one nor that there is none
    error: RankError | None = None


def record_and_judge(ranks: Ranks, run: Callable[[Path], list[Any]], *, must_share: bool = True) -> RaceVerdict:
    """`run` makes the ranks record into the folder that it is given."""
    error, results = None, []
    with TemporaryDirectory(prefix="ep-races-") as name:
        folder = Path(name)
        create_board(folder / BOARD_FILE, ranks.size)
        try:
            results = run(folder)
        except RankError as raised:  # a race or a deadlock may be its cause
            error = raised
        with _without_collector():
            program = Program(read_events(folder, until=saved_until(folder / BOARD_FILE, ranks.size)))
            return RaceVerdict(program=program, results=results, **_findings(program, error, must_share))


@contextmanager
def _without_collector() -> Iterator[None]:
    """A trace is many small objects and no garbage, so looking for some is wasted time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _findings(program: Program, error: RankError | None, must_share: bool) -> dict[str, Any]:
    if not program.kernels() and error is None:
        return {"unjudged": "no Triton kernel ran, so there was nothing to check"}
    unseen = [each.what for each in program.of_kind(events.Unseen) if each.certain]
    if error is None:
        unseen += [f"the write that ends the wait at {place(each.site)}" for each in program.unexplained_wakings()]
    if unseen:
        return {"unjudged": f"the race checker has no model of {unseen[0]}"}

    if races := Conflicts(program, Ordering(program)).find():
        silences = list(program.of_kind(events.Unseen))
        if len(silences) >= _SILENCES_OF_A_WAIT:
            return {"unjudged": f"the race checker has no model of {silences[-1].what}"}
        return {"report": describe_races(program, races)}
    if error is not None and error.reply is not None and error.reply.raised_a(Deadlock):
        return {"report": describe_deadlock(program), "is_deadlock": True}
    if error is not None:
        return {"error": error}
    if must_share and not program.has_shared_memory():
        return {"unjudged": "the ranks shared no memory, so there was nothing to check"}
    return {}
