"""The memory and synchronisation instructions of a GPU, carried out on this process's memory.

Whatever models an instruction calls the functions here. Each does its operation, and a race check also records it.

`addresses` are uint64 of any shape, and `mask` is boolean of the same shape. `sem` and `scope` are PTX's words.
`threads` has the %tid.x of each address. Without it, a single address is accessed by every thread of the block, and
several by one thread each, which is how Triton runs inline assembly.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from triton._C.libtriton import interpreter as raw

from ep.interpreter import Unmodelled as Unmodelled

WARP_THREADS = 32
DEFAULT_WARPS = 4

Array = np.ndarray

_STRICTEST = raw.MEM_SEMANTIC.ACQUIRE_RELEASE
_INTEGER_OPERATIONS = {"add": "ADD", "and": "AND", "or": "OR", "xor": "XOR", "min": "MIN", "max": "MAX", "exch": "XCHG"}
_OPERATIONS_BY_KIND = {
    "i": _INTEGER_OPERATIONS,
    "u": _INTEGER_OPERATIONS | {"min": "UMIN", "max": "UMAX"},
    "f": {"add": "FADD"},
}


@dataclass(frozen=True, kw_only=True)
class PretendGpu:
    """The GPU for which a backend lays out its grids under a race check. The names are torch's."""

    multi_processor_count: int
    sharers: int = 1  # ranks that run on it at once
    name: str = "pretend GPU"
    major: int = 9
    minor: int = 0
    total_memory: int = 80 * 2**30
    max_threads_per_multi_processor: int = 2048
    warp_size: int = WARP_THREADS


class Device:
    """Carries the instructions out, and nothing more. A race check puts a subclass in its place."""

    gpu: PretendGpu | None = None

    def load(self, addresses: Array, mask: Array, dtype: Any, sem: str, scope: str, threads: Array | None) -> Array:
        values: Array = raw.load(addresses, mask, np.zeros(addresses.shape, dtype), np.dtype(dtype))
        return values

    def store(self, addresses: Array, values: Array, mask: Array, sem: str, scope: str, threads: Array | None) -> None:
        raw.store(addresses, values, mask)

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
        old = np.zeros(addresses.shape, values.dtype)
        if compare is not None:
            old[mask] = raw.atomic_cas(addresses[mask], compare[mask], values[mask], _STRICTEST)
            return old
        name = _OPERATIONS_BY_KIND[values.dtype.kind].get(op)
        if name is None:
            raise Unmodelled(f"an atomic {op} of {values.dtype}")
        old[mask] = raw.atomic_rmw(getattr(raw.RMW_OP, name), addresses, values, mask, _STRICTEST)[mask]
        return old

    def fence(self, scope: str, sem: str, threads: Array | None) -> None:
        pass

    def barrier(self) -> None:
        pass

    def await_earlier_grids(self) -> None:
        pass

    def admit_next_grid(self) -> None:
        pass

    def num_threads(self) -> int:
        return WARP_THREADS * DEFAULT_WARPS

    def only_threads(self, threads: Array) -> AbstractContextManager[None]:
        return nullcontext()

    def kernel(self, name: str) -> AbstractContextManager[None]:
        return nullcontext()


_current = Device()


@contextmanager
def replaced_by(device: Device) -> Iterator[None]:
    global _current
    before, _current = _current, device
    try:
        yield
    finally:
        _current = before


def pretend_gpu() -> PretendGpu | None:
    """None, except under a race check."""
    return _current.gpu


def load(
    addresses: Array, mask: Array, dtype: Any, *, sem: str = "weak", scope: str = "sys", threads: Array | None = None
) -> Array:
    return _current.load(addresses, mask, dtype, sem, scope, threads)


def store(
    addresses: Array, values: Array, mask: Array, *, sem: str = "weak", scope: str = "sys", threads: Array | None = None
) -> None:
    _current.store(addresses, values, mask, sem, scope, threads)


def atomic(
    op: str,
    addresses: Array,
    values: Array,
    mask: Array,
    *,
    sem: str,
    scope: str,
    compare: Array | None = None,
    threads: Array | None = None,
    returns: bool = True,
) -> Array:
    """`atom`, or `red` without `returns`. `op` is add, and, or, xor, min, max, exch, or cas with `compare`."""
    return _current.atomic(op, addresses, values, mask, sem, scope, compare, threads, returns)


def fence(scope: str, *, sem: str = "acq_rel", threads: Array | None = None) -> None:
    _current.fence(scope, sem, threads)


def barrier() -> None:
    """A barrier of the whole block."""
    _current.barrier()


def await_earlier_grids() -> None:
    """`griddepcontrol.wait`"""
    _current.await_earlier_grids()


def admit_next_grid() -> None:
    """`griddepcontrol.launch_dependents`"""
    _current.admit_next_grid()


def num_threads() -> int:
    """Of the running block."""
    return _current.num_threads()


def only_threads(threads: Array) -> AbstractContextManager[None]:
    """Bracket a branch that only these threads of the block take."""
    return _current.only_threads(threads)


def kernel(name: str) -> AbstractContextManager[None]:
    """Bracket host code that stands for a kernel of one block on the current stream."""
    return _current.kernel(name)
