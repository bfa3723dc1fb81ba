"""Let a grid's blocks take turns whenever one spins, since they may be waiting for each other.

Triton's interpreter runs each block to its end before it starts the next. Here a block that spins is set aside on its
thread of the host, and another thread goes on with the blocks that have not started. Only one runs at a time.
A race check has a schedule of its own.
"""

import inspect
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
from triton.runtime.interpreter import interpreter_builder

from ep.interpreter import threads

_PLAIN_READS_OF_A_SPIN = 64  # of one address with one result; fewer may be a loop that just reloads a constant
_LONGEST_SLEEP_S = 0.02


class _Abandoned(BaseException):
    """Unwinds a block after another has failed."""


class Grid:
    """Stands in for a kernel's function. When the interpreter calls it for the first block, it runs them all."""

    def __init__(self, kernel: Callable[..., None]) -> None:
        self._kernel = kernel
        self.__signature__ = inspect.signature(kernel)
        for name in ("__name__", "__module__", "__globals__", "__annotations__"):
            setattr(self, name, getattr(kernel, name))
        self._arguments: dict[str, Any] = {}
        self._unstarted: deque[tuple[int, ...]] = deque()
        self._set_aside: deque[threading.Event] = deque()
        self._finished = threading.Event()
        self._failure: BaseException | None = None
        self._last_reads: dict[tuple[Any, int], tuple[bytes, int]] = {}  # by block and address: result and repeats
        self._progress_at = time.monotonic()
        self._idle_turns = 0

    def __call__(self, /, **arguments: Any) -> None:
        if self._finished.is_set():
            return
        self._arguments = arguments
        self._unstarted.extend(product(*map(range, interpreter_builder.grid_dim)))
        with _as_current(self):
            self._run_blocks()
            self._finished.wait()
        if self._failure:
            raise self._failure

    def _run_blocks(self) -> None:
        try:
            while self._unstarted and not self._failure:
                interpreter_builder.grid_idx = self._unstarted.popleft()
                threads.begin_block()
                with np.errstate(all="ignore"):
                    self._kernel(**self._arguments)
                self._note_progress()
        except BaseException as error:
            self._failure = self._failure or error
        (self._set_aside.popleft() if self._set_aside else self._finished).set()

    def _note_progress(self) -> None:
        self._progress_at, self._idle_turns = time.monotonic(), 0

    def note_read(self, address: int, result: bytes, is_poll: bool) -> None:
        key = interpreter_builder.grid_idx, address
        last_result, repeats = self._last_reads.get(key, (None, 0))
        repeats = repeats + 1 if result == last_result else 0
        self._last_reads[key] = result, repeats
        if repeats >= (1 if is_poll else _PLAIN_READS_OF_A_SPIN):
            self._give_way()
        elif is_poll:
            self._note_progress()

    def _give_way(self) -> None:
        self._idle_turns += 1
        if not self._unstarted and self._idle_turns > 2 * len(self._set_aside) + 1:
            # All wait for other ranks, which may need this core.
            time.sleep(min((time.monotonic() - self._progress_at) / 8, _LONGEST_SLEEP_S))
            self._idle_turns = 0
        block, turn = interpreter_builder.grid_idx, threading.Event()
        self._set_aside.append(turn)
        if self._unstarted:
            threading.Thread(target=self._run_blocks, daemon=True).start()
        else:
            self._set_aside.popleft().set()
        turn.wait()
        if self._failure:
            raise _Abandoned
        interpreter_builder.grid_idx = block


_current: Grid | None = None


@contextmanager
def _as_current(grid: Grid) -> Iterator[None]:
    global _current
    _current = grid
    try:
        yield
    finally:
        _current = None


def note_read(addresses: np.ndarray, values: np.ndarray, *, is_poll: bool) -> None:
    """A block that reads the same thing again is spinning. `is_poll` is true of atomic, ordered and volatile reads."""
    if _current and (is_poll or values.size == 1):
        _current.note_read(int(addresses.flat[0]), values.tobytes(), is_poll)
