"""One rank's trace, and its part in the schedule. Every hook records through this."""

import pickle
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from ep.checks.races import events
from ep.checks.races.record.addresses import AddressMap
from ep.checks.races.record.board import Board
from ep.checks.races.record.sites import current_site
from ep.checks.races.record.spins import SpinWatch

BOARD_FILE = "board"
_STRIKES = 3  # times that a rank is found stuck, with no change to shared memory in between, before it gives up


class Deadlock(BaseException):
    """It is no Exception, so that no backend takes it for an error of its own."""


class Trace:
    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        self.rank = rank
        self.board = Board(folder / BOARD_FILE, rank, ranks)
        self.call = "construction"  # what the suite is doing
        self.round: int | None = None
        self.stream = 0  # the current one
        self.streams = {0}
        self.kernel_modules: set[str] = set()
        self.paused = False  # torch operations go unrecorded
        self._file = (folder / f"{rank}.trace").open("wb")
        self._unsaved: list[events.Event] = []
        self._blocks = count(rank, ranks)
        self._marks = count()
        self._spaces: dict[int, int] = {}
        self._strikes, self._changes_at_strike = 0, -1
        self.addresses = AddressMap(rank, self._space_of)

    def _space_of(self, file_id: int, path: str) -> int:
        if file_id not in self._spaces:
            self._spaces[file_id] = self.board.space_of(file_id)
            self.add(events.Mapped(space=self._spaces[file_id], path=path))
        return self._spaces[file_id]

    def add(self, event: events.Event) -> None:
        event.stamp = time.monotonic_ns()
        if not self._unsaved:
            self.board.set_unsaved_since(event.stamp)
        self._unsaved.append(event)
        if self.board.beat():
            line = current_site().lines[:1]
            where = f", before {line[0].file}:{line[0].number}" if line else ""
            self.add(events.Unseen(what=f"a wait on the host in {self.call}{where}", certain=False))

    def save(self) -> None:
        """A rank saves before it blocks, so that the driver can explain a deadlock or another rank's error."""
        if self._unsaved:
            pickle.dump(self._unsaved, self._file)
            self._file.flush()
            self._unsaved = []
            self.board.set_unsaved_since(0)

    def close(self) -> None:
        self.save()
        self._file.close()
        self.board.close()

    @contextmanager
    def pausing(self) -> Iterator[None]:
        before, self.paused = self.paused, True
        try:
            yield
        finally:
            self.paused = before

    def start_block(self, index: tuple[int, ...] = (0,)) -> int:
        block = next(self._blocks)
        self.add(events.BlockStart(rank=self.rank, block=block, index=index))
        return block

    def launch(self, name: str, *, stream: int | None = None, **fields: Any) -> None:
        stream = self.stream if stream is None else stream
        self.add(events.Launch(rank=self.rank, stream=stream, name=name, call=self.call, round=self.round, **fields))

    @contextmanager
    def host_launch(self, name: str, *, stream: int | None = None) -> Iterator[int]:
        """Bracket the accesses of a torch operation or a collective. It yields their block."""
        self.launch(name, stream=stream, by_host=True, is_triton=False)
        try:
            yield self.start_block()
        finally:
            self.add(events.LaunchEnd(rank=self.rank))

    def post(self, key: Hashable | None = None, *, stream: int | None = None) -> Hashable:
        """Mark the work so far of a stream, by default the current one. Without a `key`, the mark gets a new one."""
        key = ("mark", self.rank, next(self._marks)) if key is None else key
        self.add(events.Post(rank=self.rank, stream=self.stream if stream is None else stream, key=key))
        return key

    def await_marks(self, keys: list[Hashable], *, stream: int) -> None:
        self.add(events.Await(rank=self.rank, stream=stream, keys=keys))

    def synchronize(self, *streams: int) -> None:
        """The host waits for these streams."""
        self.await_marks([self.post(stream=stream) for stream in streams], stream=events.HOST)

    @contextmanager
    def in_host_call(self, token: int = 0) -> Iterator[None]:
        self.save()
        with self.board.in_host_call(token):
            yield
        self.addresses.refresh()

    def spin_until(
        self, has_changed: Callable[[], bool], describe: Callable[[], events.Stuck], *, is_eager: bool = True
    ) -> bool:
        """Block until what this rank polls has changed. If it returns False, the caller polls for a while regardless.

        A loop that only looked like a wait then comes to its end, and one that counts its tries gives up.
        """
        self.save()
        if self.board.spin_until(has_changed, is_eager=is_eager):
            return True
        changes = self.board.changes()
        self._strikes = self._strikes + 1 if changes == self._changes_at_strike else 1
        self._changes_at_strike = changes
        self.add(describe())
        self.save()
        if self._strikes >= _STRIKES:
            raise Deadlock
        return False

    def note_woken(self, watch: SpinWatch) -> None:
        for read in watch.changed():
            self.add(events.Woken(site=read.site, runs=read.runs))

    def note_progress(self) -> None:
        self._strikes = 0
