"""Tell the rank that failed from the ranks that were only waiting for it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from ep.contract.errors import Error, Status
from ep.contract.printable import storable
from ep.location import relative_source_path
from ep.ranks.calls import Reply

# A rank whose innermost frame is in one of these is waiting for a peer or for the device.
_WAITING_MODULES = ("ep.interpreter", "ep.kernels", "ep.transport", "ep.ranks", "ep.contract.group")
_WAITING_PATHS = ("torch/distributed", "torch/cuda", "triton", *map(relative_source_path, _WAITING_MODULES))
_FRAME = re.compile(r'^\s*File "(.*)", line', re.MULTILINE)  # as faulthandler writes it


class RankError(Error):
    """A rank raised, crashed or hung. `status` is that of the rank's own error, if it raised an ep.Error."""

    def __init__(
        self,
        message: str,
        rank: int = 0,
        phase: str = "",
        kind: Literal["exception", "crash", "hang"] = "exception",
        detail: str = "",
        status: Status = Status.FAILED,
        *,
        reply: Reply | None = None,
    ) -> None:
        super().__init__(storable(message))
        self.rank, self.phase, self.kind, self.status = rank, phase, kind, status
        self.detail = storable(detail)
        """The rank's traceback or stack, and its last output."""
        self.reply = reply
        """If the rank raised, the error's class and its own message."""


@dataclass(kw_only=True)
class RankSnapshot:
    """Where a rank was when a run failed."""

    phase: str
    marks: int  # phases marked in this run
    stack: str  # innermost frame first; empty if the process did not answer
    output: str

    @property
    def is_waiting(self) -> bool:
        innermost = _FRAME.search(self.stack)
        return innermost is not None and any(f"/{path}/" in f"{innermost[1]}/" for path in _WAITING_PATHS)


def diagnose(replies: Mapping[int, Reply], snapshots: Mapping[int, RankSnapshot], waited_s: float) -> RankError:
    """The error for a failed run. `replies` are in order of arrival."""
    if crashed := [reply for reply in replies.values() if reply.crash]:
        # Stream ranks die together; the dump of a fatal signal tells whose thread it was.
        signalled = [reply for reply in crashed if "Current thread" in snapshots[reply.rank].stack]
        reply = (signalled or crashed)[0]
        return _crash_error(reply, snapshots[reply.rank])

    # The first error that says more than that a peer went missing, or else the first of all.
    raised = min((reply for reply in replies.values() if reply.raised), key=lambda reply: reply.secondary, default=None)
    silent = [rank for rank in snapshots if rank not in replies]
    stuck = _furthest_behind(silent, snapshots)
    # A silent rank that is itself waiting would have timed out too, a moment later.
    stalled = any(not snapshots[rank].is_waiting for rank in stuck)
    if raised and not (raised.secondary and stalled):
        return _exception_error(raised, snapshots[raised.rank])

    first = snapshots[stuck[0]]
    notes = [f"rank {stuck[0]} hung in {first.phase}: no answer after {waited_s:.0f} s"]
    notes += [f"so did rank {rank} in {snapshots[rank].phase}" for rank in stuck[1:]]
    if waiting := [rank for rank in silent if rank not in stuck]:
        notes.append(f"waiting for it: {name_ranks(waiting)}")
    if returned := [reply.rank for reply in replies.values() if reply.value is not None]:
        notes.append(f"already returned: {name_ranks(returned)}")
    if raised:
        notes.append(f"rank {raised.rank} gave up with {raised.raised}")
    return RankError("; ".join(notes), rank=stuck[0], phase=first.phase, kind="hang", detail=first.stack + first.output)


def _crash_error(reply: Reply, snapshot: RankSnapshot) -> RankError:
    ended = "exited" if reply.exited else "crashed"
    message = f"rank {reply.rank} {ended} in {snapshot.phase} ({reply.crash})"
    if printed := snapshot.output.strip().splitlines():
        message += f": {printed[-1].strip()}"
    detail = snapshot.stack + snapshot.output
    return RankError(message, rank=reply.rank, phase=snapshot.phase, kind="crash", detail=detail)


def _exception_error(reply: Reply, snapshot: RankSnapshot) -> RankError:
    return RankError(
        f"rank {reply.rank} raised in {snapshot.phase}: {reply.raised}",
        rank=reply.rank,
        phase=snapshot.phase,
        kind="exception",
        detail=reply.trace + snapshot.output,
        status=reply.status,
        reply=reply,
    )


def name_ranks(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(map(str, sorted(ranks)))}"


def _furthest_behind(silent: list[int], snapshots: Mapping[int, RankSnapshot]) -> list[int]:
    """Frozen ranks; else those that are not waiting for a peer; and of these, the ones with the fewest phases."""

    def progress(rank: int) -> tuple[bool, bool, int]:
        snapshot = snapshots[rank]
        return bool(snapshot.stack), snapshot.is_waiting, snapshot.marks

    least = min(map(progress, silent), default=None)
    return [rank for rank in silent if progress(rank) == least]
