"""The device that kernels run on under a race check. It does each instruction in its turn, and records it."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ep.checks.races import events
from ep.checks.races.events import EVERY_THREAD, FIRST_THREAD, SCOPES, Runs, Threads
from ep.checks.races.record.addresses import is_shared
from ep.checks.races.record.blocks import Block, Grid, Room
from ep.checks.races.record.sites import current_site
from ep.checks.races.record.spins import Read
from ep.checks.races.record.trace import Trace
from ep.interpreter.device import WARP_THREADS, Array, Device, PretendGpu

_SMALL = 1024  # elements. A larger plain load is no poll, and a larger tensor has elements in every thread.
_PLAIN_DEVICE = Device()


class _Operands(NamedTuple):
    """The elements of an access that its mask leaves."""

    flat: Array  # their positions in the tensor
    addresses: Array
    lanes: Array
    threads: Threads
    elements: int
    itemsize: int
    runs: Runs


class RecordingDevice(Device):
    def __init__(self, trace: Trace, gpu: PretendGpu, room: Room, seed: int) -> None:
        self._trace = trace
        self.gpu = gpu
        self._room = room
        self._order = random.Random(f"{seed} {trace.rank}")
        self._grid: Grid | None = None
        self._warps = 1
        self._branch: dict[int, Array] = {}  # by block: the threads inside its current branch

    # Launches

    @contextmanager
    def launching(self, name: str, *, grid: tuple[int, ...], warps: int, **fields: Any) -> Iterator[Grid]:
        trace = self._trace
        indices = (index[::-1] for index in product(*map(range, grid[::-1])))  # x changes fastest
        self._grid, self._warps = Grid(trace, name, indices, self._room, self._order), warps
        trace.launch(name, blocks=prod(grid), warps=warps, **fields)
        with trace.board.busy(), trace.pausing():
            yield self._grid
        trace.add(events.LaunchEnd(rank=trace.rank))
        self._grid = None

    @contextmanager
    def kernel(self, name: str) -> Iterator[None]:  # type: ignore[override]
        self._trace.addresses.refresh()
        with self.launching(name, grid=(1,), warps=1, is_triton=False) as grid:
            grid.begin_inline()
            yield

    @property
    def _block(self) -> Block:
        assert self._grid is not None and self._grid.running is not None, "an instruction outside any kernel"
        return self._grid.running

    def num_threads(self) -> int:
        return WARP_THREADS * self._warps

    @contextmanager
    def only_threads(self, threads: Array) -> Iterator[None]:  # type: ignore[override]
        block = self._block.number
        outer, self._branch[block] = self._branch.get(block), threads
        try:
            yield
        finally:
            if outer is None:
                del self._branch[block]
            else:
                self._branch[block] = outer

    # Memory

    def load(self, addresses: Array, mask: Array, dtype: Any, sem: str, scope: str, threads: Array | None) -> Array:
        operands = self._operands(addresses, mask, np.dtype(dtype).itemsize, sem, threads)
        if operands is None:
            return np.zeros(addresses.shape, dtype)
        with self._turn(operands):
            values = super().load(addresses, mask, dtype, sem, scope, threads)
            is_news = self._note_read(operands, values, sem, self._record(operands, sem, scope, reads=True))
        if not is_news:
            self._wait_if_spinning()
        return values

    def store(self, addresses: Array, values: Array, mask: Array, sem: str, scope: str, threads: Array | None) -> None:
        operands = self._operands(addresses, mask, values.itemsize, sem, threads)
        if operands is None:
            return
        with self._turn(operands):
            before = _peek(operands)
            super().store(addresses, values, mask, sem, scope, threads)
            self._record_write(operands, before, sem, scope)

    def atomic(
        self,
        op: str,
        addresses: Array,
        values: Array,
        mask: Array,
        sem: str,
        scope: str,
        compare: Array | None,
        threads: Array | None,
        returns: bool,
    ) -> Array:
        operands = self._operands(addresses, mask, values.itemsize, sem, threads)
        if operands is None:
            return np.zeros(addresses.shape, values.dtype)
        with self._turn(operands):
            before = _peek(operands)
            old = super().atomic(op, addresses, values, mask, sem, scope, compare, threads, returns)
            if compare is not None and (old[mask] != compare[mask]).all():  # it has failed, and so only read
                access = self._record(operands, sem, scope, reads=True)
            else:
                access = self._record_write(
                    operands, before, sem, scope, reads=True, returns=returns, replaces=op == "exch"
                )
            is_news = not returns or self._note_read(operands, old, sem, access)
        if not is_news:
            self._wait_if_spinning()
        return old

    def _operands(
        self, addresses: Array, mask: Array, itemsize: int, sem: str, threads: Array | None
    ) -> _Operands | None:
        flat = mask.ravel().nonzero()[0]
        if not len(flat):
            return None
        used = addresses.ravel()[flat]
        if threads is not None:
            lanes, elements = threads.ravel()[flat], 0
            group = self._threads(lanes)
            if group == EVERY_THREAD and sem == "weak" and (used != used[0]).any():  # each has elements of its own
                group = Threads(None, (1 << self.num_threads()) - 1)
        else:
            lanes, elements = flat, addresses.size
            group = self._holders(mask, flat)
        runs = self._trace.addresses.runs(used, lanes, itemsize)
        return _Operands(flat, used, lanes, group, elements, itemsize, runs)

    def _threads(self, thread_ids: Array) -> Threads:
        bits = sum(1 << thread for thread in set(thread_ids.tolist()))
        return EVERY_THREAD if bits == (1 << self.num_threads()) - 1 else Threads(None, bits)

    def _holders(self, mask: Array, flat: Array) -> Threads:
        """The threads that hold the unmasked elements of a scalar or a tensor."""
        if mask.size == 1:
            branch = self._branch.get(self._block.number)
            return EVERY_THREAD if branch is None else self._threads(branch)
        if flat[-1] == 0:
            return FIRST_THREAD
        if mask.size > _SMALL:
            return Threads(mask.shape, -1)
        return Threads(mask.shape, int.from_bytes(np.packbits(mask.ravel(), bitorder="little").tobytes(), "little"))

    def _turn(self, operands: _Operands) -> AbstractContextManager[None]:
        if not is_shared(operands.runs):
            return nullcontext()
        self._trace.board.take_turn()
        return self._trace.board.locked()

    def _record(self, operands: _Operands, sem: str, scope: str, **fields: Any) -> events.Access:
        access = events.Access(
            block=self._block.number,
            site=current_site(),
            threads=operands.threads,
            runs=operands.runs,
            itemsize=operands.itemsize,
            elements=operands.elements,
            sem=sem,
            scope=SCOPES[scope],
            **fields,
        )
        self._trace.add(access)
        return access

    def _record_write(self, operands: _Operands, before: Array, sem: str, scope: str, **fields: Any) -> events.Access:
        """The elements that keep their value are recorded apart, since writing what is there harms nobody."""
        keeps = _peek(operands) == before
        if not keeps.all():
            self._block.watch.note_write()
            if is_shared(operands.runs):
                self._trace.board.note_change(is_signal=sem != "weak")
            if operands.itemsize < 4 and len(keeps) > 64:  # in a row, single elements are equal by chance
                keeps &= np.roll(keeps, 1) & np.roll(keeps, 2) | np.roll(keeps, -1) & np.roll(keeps, -2)
        for part, changes in ((keeps, False), (~keeps, True)):
            if part.all():
                return self._record(operands, sem, scope, writes=True, changes=changes, **fields)
            if part.any():
                runs = self._trace.addresses.runs(operands.addresses[part], operands.lanes[part], operands.itemsize)
                access = self._record(operands._replace(runs=runs), sem, scope, writes=True, changes=changes, **fields)
        return access

    def _note_read(self, operands: _Operands, values: Array, sem: str, access: events.Access) -> bool:
        """Whether the read brings the block news."""
        runs = operands.runs
        may_be_poll = sem != "weak" or len(operands.flat) <= _SMALL
        value = values.ravel()[operands.flat].tobytes() if may_be_poll else b""
        peek = (lambda: _peek(operands).tobytes()) if value else bytes
        key = (access.site, *runs.starts, *runs.ends)
        return self._block.watch.note_read(key, Read(access.site, runs, value, peek))

    def _wait_if_spinning(self) -> None:
        block = self._block
        if block.watch.is_spinning():
            assert self._grid is not None
            for poll in block.watch.polls:
                self._trace.add(events.Spun(site=poll.site))
            self._grid.set_aside(block)
            self._trace.note_woken(block.watch)

    # Synchronisation

    def fence(self, scope: str, sem: str, threads: Array | None) -> None:
        block = self._block.number
        threads = self._branch.get(block) if threads is None else threads
        group = EVERY_THREAD if threads is None else self._threads(threads.ravel())
        self._trace.add(events.Fence(block=block, site=current_site(), threads=group, sem=sem, scope=SCOPES[scope]))

    def barrier(self) -> None:
        self._trace.add(events.Barrier(block=self._block.number))

    def exchange(self) -> None:
        self._trace.add(events.Exchange(block=self._block.number))

    def await_earlier_grids(self) -> None:
        self._trace.add(events.GridWait(block=self._block.number))

    def admit_next_grid(self) -> None:
        self._trace.add(events.GridAdmit(block=self._block.number))


def _peek(operands: _Operands) -> Array:
    """The bits that the elements hold now."""
    addresses = operands.addresses
    return _PLAIN_DEVICE.load(addresses, np.ones(len(addresses), bool), f"u{operands.itemsize}", "weak", "sys", None)
