"""Find the pairs of accesses that touch the same bytes, of which one changes them, and that nothing orders.

What could not change any result is no race: a write of the value that is there already, and two writes whose
outcome nobody reads.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ep.checks.races import events
from ep.checks.races.analyse.ordering import Ordering, Origin
from ep.checks.races.analyse.program import Program
from ep.checks.races.events import EVERY_THREAD, Access


class Race(NamedTuple):
    earlier: int  # positions in the program
    later: int
    address: int


class _Write(NamedTuple):
    makers: tuple[int, ...]  # the write, and those that then wrote the same. _INITIAL is what was there at the start.
    observers: tuple[int, ...] = ()  # polls and atomics that have returned it, and after which it has happened


_INITIAL = -1
_Reads = tuple[int, "_Reads"] | None  # a linked list, since pieces share their earlier reads


class _History(NamedTuple):
    """What a later access to a piece of memory must come after."""

    writes: tuple[_Write, ...]  # several if they are atomics in no order
    reads: _Reads = None
    spoiled_by: Race | None = None  # of two writes


_UNTOUCHED = _History((_Write((_INITIAL,)),))


class Conflicts:
    def __init__(self, program: Program, ordering: Ordering) -> None:
        self._program = program
        self._ordering = ordering
        self._races: dict[tuple[events.Site, events.Site], Race] = {}
        self._exchanged_at: dict[int, int] = {}  # by block

    def find(self) -> list[Race]:
        """The first race of each pair of places in the source."""
        program = self._program
        histories = [_UNTOUCHED] * len(program.cuts)
        for at, event in enumerate(program.events):
            if isinstance(event, events.Exchange):
                self._exchanged_at[event.block] = at
            elif isinstance(event, events.Allocation):
                (pieces,) = program.pieces[at]
                histories[pieces.start : pieces.stop] = [_UNTOUCHED] * len(pieces)
            elif isinstance(event, Access):
                after: dict[int, tuple[_History, _History]] = {}  # the old one is kept, so that its id stays its own
                for pieces in program.pieces[at]:
                    for piece in pieces:
                        old = histories[piece]
                        if id(old) not in after:
                            new = self._step(at, event, old, program.cuts[piece])
                            after[id(old)] = old, new
                            after[id(new)] = new, new
                        histories[piece] = after[id(old)][1]
        return list(self._races.values())

    def _report(self, race: Race) -> None:
        sites = self._program.access(race.earlier).site, self._program.access(race.later).site
        self._races.setdefault(sites, race)

    def _step(self, at: int, access: Access, history: _History, address: int) -> _History:
        unordered = [write for write in history.writes if not self._has_happened(write, at, address)]
        if access.reads:
            if history.spoiled_by:
                self._report(history.spoiled_by)
            for write in unordered:
                if not any(self._may_meet(maker, at) for maker in write.makers):
                    self._report(Race(write.makers[0], at, address))
        if access.changes:
            return self._change(at, access, history, address)

        writes = history.writes
        if access.writes and access.replaces:
            return history._replace(writes=tuple(self._made_again(write, at, address) for write in writes))
        if access.returns and any(self._may_meet(maker, at) for write in unordered for maker in write.makers):
            writes = tuple(_Write(write.makers, (*write.observers, at)) for write in writes)
        return _History(writes, (at, history.reads), history.spoiled_by)

    def _made_again(self, write: _Write, at: int, address: int) -> _Write:
        first, *others = write.makers
        return _Write(
            (first, *(each for each in others if not self._is_before(each, at, address)), at), write.observers
        )

    def _change(self, at: int, access: Access, history: _History, address: int) -> _History:
        for read in _each(history.reads):
            if not self._is_before(read, at, address) and not self._may_meet(at, read):
                self._report(Race(read, at, address))
        spoiled_by = None if access.replaces else history.spoiled_by
        concurrent = []
        for write in history.writes:
            if any(self._is_before(observer, at, address) for observer in write.observers):
                continue
            for maker in write.makers:
                if self._is_before(maker, at, address):
                    continue
                observes = access.reads and access.returns
                if not self._are_morally_strong(maker, at):
                    spoiled_by = Race(maker, at, address)
                    if access.reads:
                        self._report(spoiled_by)
                elif self._is_blind(at) or (self._is_blind(maker) and not observes):
                    spoiled_by = Race(maker, at, address)  # either may wipe the other out
                elif not observes:
                    concurrent.append(_Write((maker,)))
        return _History((*concurrent, _Write((at,))), None, spoiled_by)

    def _is_blind(self, at: int) -> bool:
        access = self._program.access(at)
        return access.replaces and not (access.reads and access.returns)

    def _has_happened(self, write: _Write, at: int, address: int) -> bool:
        """Whether the access at `at` is sure to find this write's value, or a later one."""
        return any(self._is_before(each, at, address) for each in (*write.makers, *write.observers))

    def _is_before(self, earlier: int, later: int, address: int) -> bool:
        if earlier == _INITIAL or self._ordering.is_before(earlier, later):
            return True
        first, second = self._program.access(earlier), self._program.access(later)
        if first.block != second.block:
            return False
        if self._program.blocks[first.block].launch.warps == 1:
            return True
        if first.writes and first.threads == EVERY_THREAD and not second.changes:
            return True
        if not first.changes and self._exchanged_at.get(first.block, -1) > earlier:
            return True  # the write may well depend on what was read
        lane = _lane(first, address)
        return lane == _lane(second, address) and (lane == 0 or first.elements == second.elements)

    def _are_morally_strong(self, first: int, second: int) -> bool:
        """Whether both are atomic or ordered accesses, each in a scope that includes the other."""
        return self._is_strong_for(first, second) and self._is_strong_for(second, first)

    def _is_strong_for(self, at: int, other_at: int) -> bool:
        program = self._program
        access, other = program.access(at), program.access(other_at)
        origin = Origin(access.scope, program.blocks[access.block].launch.rank, access.block)
        is_strong = access.sem != "weak" or program.is_host_poll(access)
        return is_strong and origin.reaches(program.blocks[other.block].launch.rank, other.block)

    def _may_meet(self, write: int, read: int) -> bool:
        """Whether a read may run at the same time as a write.

        A poll may also meet a plain write, as where the data is its own flag: Triton has no volatile store.
        """
        if write == _INITIAL or not self._is_strong_for(read, write):
            return False
        if self._program.access(write).sem == "weak":
            return self._program.is_poll(self._program.access(read))
        return self._is_strong_for(write, read)


def _each(reads: _Reads) -> Iterator[int]:
    while reads is not None:
        read, reads = reads
        yield read


def _lane(access: Access, address: int) -> int:
    runs = access.runs
    run = next(run for run, start in enumerate(runs.starts) if start <= address < runs.ends[run])
    return runs.lanes[run] + (address - runs.starts[run]) // access.itemsize
