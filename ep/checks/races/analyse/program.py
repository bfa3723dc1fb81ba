"""All ranks' events in one order, with memory cut into pieces that every access covers whole."""

import pickle
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ep.checks.races import events
from ep.checks.races.events import PRIVATE_SPACES, SPACE_SHIFT, Access, Event, Launch

Kind = TypeVar("Kind", bound=Event)


@dataclass(frozen=True, slots=True, eq=False)
class BlockFacts:
    launch: Launch
    index: tuple[int, ...]
    stream: tuple[int, int]  # the rank, and its stream


def read_events(folder: Path, *, until: int | None) -> list[Event]:
    """The ranks wrote the files, in the driver's private folder. One that was killed may have left half a batch."""
    found: list[Event] = []
    for path in sorted(folder.glob("*.trace")):
        with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:
                found += pickle.load(file)
    notes = (events.Unseen, events.Stuck, events.Spun, events.Mapped)
    kept = [event for event in found if until is None or event.stamp < until or isinstance(event, notes)]
    return sorted(kept, key=lambda event: event.stamp)


class Program:
    """An event is known by its position in `events`."""

    def __init__(self, trace: list[Event]) -> None:
        self.events = trace
        self.blocks: dict[int, BlockFacts] = {}
        launches: dict[int, Launch] = {}
        for event in trace:
            if isinstance(event, Launch):
                launches[event.rank] = event
            elif isinstance(event, events.BlockStart):
                launch = launches[event.rank]
                self.blocks[event.block] = BlockFacts(launch, event.index, (launch.rank, launch.stream))
        self.paths = {mapped.space: mapped.path for mapped in self.of_kind(events.Mapped)}
        self._spun = {spun.site for spun in self.of_kind(events.Spun)}

        ranged = {
            at: event.runs
            for at, event in enumerate(trace)
            if isinstance(event, Access | events.Allocation | events.Woken)
        }
        self.cuts = sorted({cut for runs in ranged.values() for cut in (*runs.starts, *runs.ends)})
        piece_at = {cut: piece for piece, cut in enumerate(self.cuts)}
        self.pieces = {
            at: [range(piece_at[start], piece_at[end]) for start, end in zip(runs.starts, runs.ends, strict=True)]
            for at, runs in ranged.items()
        }
        # The pieces that carry signals: some ordered read or some poll looks at them.
        signals = [at for at in ranged if isinstance(event := trace[at], Access) and self._reads_signal(event)]
        self._flags = sorted({piece for at in signals for pieces in self.pieces[at] for piece in pieces})
        self.flags = {at: flags for at in ranged if (flags := self._flags_among(self.pieces[at]))}

    def _reads_signal(self, access: Access) -> bool:
        if access.sem == "weak":
            return self.is_poll(access)
        return access.reads and (access.returns or access.sem != "relaxed")

    def _flags_among(self, ranges: list[range]) -> list[int]:
        flags = self._flags
        return [
            flag for each in ranges for flag in flags[bisect_left(flags, each.start) : bisect_left(flags, each.stop)]
        ]

    def of_kind(self, kind: type[Kind]) -> Iterator[Kind]:
        return (event for event in self.events if isinstance(event, kind))

    def access(self, at: int) -> Access:
        event = self.events[at]
        assert isinstance(event, Access)
        return event

    def is_poll(self, access: Access) -> bool:
        """Whether it is a read that a loop repeats until it finds what it is waiting for."""
        return access.reads and (access.site.feeds_loop_test or access.site in self._spun)

    def is_host_poll(self, access: Access) -> bool:
        return self.blocks[access.block].launch.by_host and self.is_poll(access) and is_shared(access.runs.starts[0])

    def kernels(self) -> set[str]:
        return {launch.name for launch in self.of_kind(Launch) if launch.is_triton}

    def polling_blocks(self) -> list[tuple[Launch, int]]:
        """For each launch that waits for a signal, the number of its blocks that do."""
        blocks = {access.block for access in self.of_kind(Access) if access.sem != "weak" and self.is_poll(access)}
        launches = [self.blocks[block].launch for block in blocks]
        counts = Counter(map(id, launches))
        return list({id(launch): (launch, counts[id(launch)]) for launch in launches}.values())

    def unexplained_wakings(self) -> list[events.Woken]:
        """The polls that have seen a change which no recorded write has made."""
        written = {
            piece
            for at, flags in self.flags.items()
            if isinstance(event := self.events[at], Access) and event.changes
            for piece in flags
        }
        return [
            event
            for at, flags in self.flags.items()
            if isinstance(event := self.events[at], events.Woken) and written.isdisjoint(flags)
        ]

    def has_shared_memory(self) -> bool:
        """Whether two ranks have accessed one space."""
        users: dict[int, set[int]] = {}
        for access in self.of_kind(Access):
            for start in access.runs.starts:
                users.setdefault(start >> SPACE_SHIFT, set()).add(self.blocks[access.block].launch.rank)
        return any(len(ranks) > 1 for ranks in users.values())


def is_shared(address: int) -> bool:
    return address >> SPACE_SHIFT < PRIVATE_SPACES
