"""Run a grid's blocks as a GPU might: as many as it has room for, in a seeded order, and switching when one spins.

Each block has a thread of the host, so that it can be set aside. Only one of them runs at a time.
"""

import contextvars
import random
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ep.checks.races import events
from ep.checks.races.record.spins import SpinWatch
from ep.checks.races.record.trace import Deadlock, Trace
from ep.ranks import phase

BLOCK_THREAD = "ep-block"
_FEW_BLOCKS = 8

Index = tuple[int, ...]


@dataclass(eq=False)
class Block:
    number: int  # in the trace
    index: Index
    watch: SpinWatch = field(default_factory=SpinWatch)
    resume: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))
    has_ended: bool = False


@dataclass(frozen=True, kw_only=True)
class Room:
    blocks: int  # that are resident at once
    must_not_fill: bool = False  # with spinning blocks, since what they wait for may need room on another stream


class Grid:
    """Blocks become resident in the order of their indices, which is what GPUs do."""

    def __init__(self, trace: Trace, name: str, indices: Iterable[Index], room: Room, order: random.Random) -> None:
        self._trace = trace
        self._name = name
        self._room = room
        self._order = order
        self._outside = deque(indices)
        self._unstarted: list[Index] = []  # resident
        self._spinning: list[Block] = []
        self._yielded = threading.Semaphore(0)
        self._error: BaseException | None = None
        self._is_inline = False
        self.running: Block | None = None

    def run(self, body: Callable[[], None], enter: Callable[[Index], None]) -> None:
        """`enter` is told which block runs next."""
        while self._outside or self._unstarted or self._spinning:
            while self._outside and len(self._unstarted) + len(self._spinning) < self._room.blocks:
                self._unstarted.append(self._outside.popleft())
            for block in self._next_blocks(body):
                self.running = block
                enter(block.index)
                block.resume.release()
                self._yielded.acquire()
                if self._error is not None:
                    raise self._error
                if block.has_ended:
                    self._trace.note_progress()
                    phase(f"{self._trace.call}, in {self._name}")  # the driver's timeout starts again
                else:
                    self._spinning.append(block)
        self.running = None

    def begin_inline(self) -> None:
        """In place of `run`, take the calling thread for the grid's only block."""
        index = self._outside.popleft()
        self._is_inline, self.running = True, Block(self._trace.start_block(index), index)

    def _next_blocks(self, body: Callable[[], None]) -> list[Block]:
        # A waiting block goes on as early as it can, since a flag's later value may carry more order than it needs.
        # Where many wait, though, waking them all for each step of a counter would take quadratic time.
        is_eager = len(self._spinning) <= _FEW_BLOCKS
        looked_at = self._spinning if is_eager or not self._unstarted else []
        if woken := [block for block in looked_at if block.watch.has_changed()]:
            return self._take(woken)
        if self._unstarted:
            return [self._start(self._unstarted.pop(self._order.randrange(len(self._unstarted))), body)]

        if self._outside and self._room.must_not_fill:
            self._trace.add(self._describe())
            raise Deadlock
        if self._trace.spin_until(self._has_changed, self._describe, is_eager=is_eager):
            return []
        few = self._spinning[:_FEW_BLOCKS]
        for block in few:
            block.watch.allow_tries()
        return self._take(few)

    def _has_changed(self) -> bool:
        return any(block.watch.has_changed() for block in self._spinning)

    def _take(self, blocks: list[Block]) -> list[Block]:
        taken = set(blocks)
        self._spinning = [block for block in self._spinning if block not in taken]
        return blocks

    def _start(self, index: Index, body: Callable[[], None]) -> Block:
        block = Block(self._trace.start_block(index), index)
        context = contextvars.copy_context()  # it holds NumPy's error state
        threading.Thread(
            target=context.run, args=(self._run_block, block, body), name=BLOCK_THREAD, daemon=True
        ).start()
        return block

    def _run_block(self, block: Block, body: Callable[[], None]) -> None:
        block.resume.acquire()
        try:
            body()
        except BaseException as error:
            self._error = error
        block.has_ended = True
        self._yielded.release()

    def set_aside(self, block: Block) -> None:
        """Called by a spinning block. It returns when the block is to poll again."""
        if self._is_inline:
            self._spinning = [block]
            if not self._trace.spin_until(block.watch.has_changed, self._describe):
                block.watch.allow_tries()
        else:
            self._yielded.release()
            block.resume.acquire()

    def _describe(self) -> events.Stuck:
        poll = self._spinning[0].watch.polls[0]
        return events.Stuck(
            rank=self._trace.rank,
            kernel=self._name,
            call=self._trace.call,
            site=poll.site,
            address=poll.runs.starts[0],
            waiting=len(self._spinning),
            unstarted=len(self._outside),
        )
