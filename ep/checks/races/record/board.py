"""The schedule: which rank may touch shared memory now.

Each rank has a priority, and goes only while all higher ones are blocked. The order of the ranks' accesses therefore
follows from the seed, and the highest rank runs as far ahead as the protocol lets it. In lockstep, a rank instead goes
to the back with each signal that it gives. The ranks agree through a mapped file.
"""

import fcntl
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ep.checks.races.events import PRIVATE_SPACES
from ep.interpreter.device import Unmodelled

RUNNING, SPINNING, IN_HOST_CALL, FINISHED = range(4)

# Each rank's words.
_STATE, _PRIORITY, _TOKEN, _HEARTBEAT, _CHANGES, _BUSY, _PASSED_OVER, _UNSAVED_SINCE, _THREAD, _IS_EAGER = range(10)
_RANK_WORDS = 10

_SHORTEST_SLEEP_S, _LONGEST_SLEEP_S = 0.0002, 0.004
# A rank that is silent for so long in host code may be waiting in a way that no hook sees, and is passed over.
_FIRST_PATIENCE_S, _LEAST_PATIENCE_S = 1.0, 0.25
# With every rank blocked for so long, a spinning one is stuck. One that has left a collective may be slow to say so.
_STUCK_S, _STUCK_BESIDE_HOST_CALL_S = 0.1, 1.0


def create_board(path: Path, ranks: int) -> None:
    path.write_bytes(bytes(8 * (ranks * _RANK_WORDS + PRIVATE_SPACES)))


def saved_until(path: Path, ranks: int) -> int | None:
    """The stamp of the first event that some rank has not saved, if there is one."""
    words = memoryview(path.read_bytes()).cast("q")
    return min(filter(None, (words[rank * _RANK_WORDS + _UNSAVED_SINCE] for rank in range(ranks))), default=None)


class Board:
    def __init__(self, path: Path, rank: int, ranks: int) -> None:
        self._file = os.open(path, os.O_RDWR)
        self._map = mmap.mmap(self._file, 0)
        words = memoryview(self._map).cast("q")
        rows = [words[other * _RANK_WORDS : (other + 1) * _RANK_WORDS] for other in range(ranks)]
        self._own = rows.pop(rank)
        self._others = rows
        self._spaces = words[ranks * _RANK_WORDS :]
        self._must_wake = False
        self._lockstep = False
        self._patience_s = _FIRST_PATIENCE_S
        self._silences: dict[int, tuple[int, float]] = {}  # by thread: its last heartbeat, and its own time then
        self._own[_THREAD] = threading.get_native_id()

    def close(self) -> None:
        self._wake_others()
        self._own[_STATE] = FINISHED
        os.close(self._file)

    def set_priority(self, priority: int, *, lockstep: bool) -> None:
        self._own[_PRIORITY], self._lockstep = priority, lockstep

    def reverse_priority(self) -> None:
        if not self._lockstep:
            self.take_turn()
            self._own[_PRIORITY] *= -1

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Bracket work that may be silent for long, but has no wait that the hooks miss."""
        self._own[_BUSY] = True
        try:
            yield
        finally:
            self._own[_HEARTBEAT] += 1
            self._own[_BUSY] = False

    def set_unsaved_since(self, stamp: int) -> None:
        self._own[_UNSAVED_SINCE] = stamp

    def beat(self) -> bool:
        """Show a sign of life. True if the others had stopped waiting for one."""
        own = self._own
        own[_HEARTBEAT] += 1
        was_passed_over = own[_PASSED_OVER]
        own[_PASSED_OVER] = 0
        return bool(was_passed_over)

    def space_of(self, file_id: int) -> int:
        """The number that all ranks give to this shared file."""
        with self.locked():
            for space in range(1, PRIVATE_SPACES):
                if self._spaces[space] in (0, file_id):
                    self._spaces[space] = file_id
                    return space
        raise Unmodelled(f"over {PRIVATE_SPACES - 1} shared allocations")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Turns alone do not exclude a rank that has just left a host call, or has been passed over."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def take_turn(self) -> None:
        sleep_s = _SHORTEST_SLEEP_S
        while self._rank_ahead() is not None:
            self._own[_HEARTBEAT] += 1
            sleep_s = self._sleep(sleep_s)

    def _sleep(self, sleep_s: float) -> float:
        """It returns how long to sleep next."""
        time.sleep(sleep_s)
        if sleep_s == _LONGEST_SLEEP_S:
            for other in self._others:
                if other[_STATE] == RUNNING and not other[_BUSY] and not other[_PASSED_OVER]:
                    self._pass_over_if_silent(other)
        return min(2 * sleep_s, _LONGEST_SLEEP_S)

    def _pass_over_if_silent(self, other: memoryview) -> None:
        heartbeat, now_s = other[_HEARTBEAT], _own_time_s(other[_THREAD])
        last_heartbeat, since_s = self._silences.get(other[_THREAD], (None, 0.0))
        if heartbeat != last_heartbeat:
            self._silences[other[_THREAD]] = heartbeat, now_s
        elif now_s - since_s > self._patience_s:
            other[_PASSED_OVER] = 1
            self._patience_s = max(self._patience_s / 2, _LEAST_PATIENCE_S)

    def _rank_ahead(self) -> memoryview | None:
        priority = self._own[_PRIORITY]
        for other in self._others:
            if other[_STATE] == RUNNING and other[_PRIORITY] > priority and not other[_PASSED_OVER]:
                return other
        return None

    def note_change(self, is_signal: bool) -> None:
        """This rank has changed shared memory. Spinning ranks look when it blocks, and eager ones at each signal."""
        self._own[_CHANGES] += 1
        self._must_wake = True
        if is_signal:
            for other in self._others:
                if other[_STATE] == SPINNING and other[_IS_EAGER]:
                    other[_STATE] = RUNNING
            if self._lockstep:
                self._own[_PRIORITY] = min((other[_PRIORITY] for other in self._others), default=0) - 1

    def changes(self) -> int:
        """All ranks' changes to shared memory so far."""
        return self._own[_CHANGES] + sum(other[_CHANGES] for other in self._others)

    def _wake_others(self) -> None:
        if self._must_wake:
            self._must_wake = False
            for other in self._others:
                if other[_STATE] == SPINNING:
                    other[_STATE] = RUNNING

    def spin_until(self, has_changed: Callable[[], bool], *, is_eager: bool) -> bool:
        """Let the others go until what this rank polls has changed. False if none is left that could change it."""
        self.take_turn()
        self._wake_others()
        self._own[_IS_EAGER] = is_eager
        while not has_changed():
            self._own[_STATE] = SPINNING
            is_stuck = self._sleep_until_woken(has_changed)
            self._own[_STATE] = RUNNING
            if is_stuck:
                return False
            self.take_turn()
        return True

    def _sleep_until_woken(self, has_changed: Callable[[], bool]) -> bool:
        """True if it is stuck instead."""
        sleep_s, active_at = _SHORTEST_SLEEP_S, time.monotonic()
        while self._own[_STATE] == SPINNING:
            sleep_s = self._sleep(sleep_s)
            states = [other[_STATE] for other in self._others]
            is_anyone_seen = any(other[_STATE] == RUNNING and not other[_PASSED_OVER] for other in self._others)
            if not is_anyone_seen and has_changed():  # by a write that no hook saw
                return False
            if RUNNING in states:
                active_at = time.monotonic()
            elif time.monotonic() - active_at > (_STUCK_BESIDE_HOST_CALL_S if IN_HOST_CALL in states else _STUCK_S):
                return self._own[_STATE] == SPINNING
        return False

    @contextmanager
    def in_host_call(self, token: int) -> Iterator[None]:
        """Bracket a call that may wait for other ranks. The first to leave it speaks for all with the same `token`."""
        self.take_turn()
        self._wake_others()
        self._own[_TOKEN] = token
        self._own[_STATE] = IN_HOST_CALL
        try:
            yield
        finally:
            with self.locked():
                self._own[_STATE] = RUNNING
                for other in self._others:
                    if token and other[_STATE] == IN_HOST_CALL and other[_TOKEN] == token:
                        other[_STATE] = RUNNING


def _own_time_s(thread: int) -> float:
    """A clock that stops while the thread is waiting for a core, so that a busy machine does not look like a wait."""
    queued_ns = 0
    with suppress(OSError):
        queued_ns = int(Path(f"/proc/{thread}/schedstat").read_text().split()[1])
    return time.monotonic() - queued_ns / 1e9
