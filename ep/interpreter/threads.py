"""Scalars that differ between the threads of a block, such as %tid.x, and the branches that depend on them.

Triton's interpreter runs a block as one thread. Here such a scalar holds a value for each thread, along an axis that no
tensor has, so that NumPy carries it through arithmetic. A branch on it runs each side for the threads that take it.
"""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from ep.interpreter import Unmodelled, device

_PER_THREAD_SHAPE = (-1, *[1] * 11)


class _Block(threading.local):
    """Blocks that are under way at the same time each have a thread of the host."""

    mask: np.ndarray | None = None  # the threads inside the current branch; None if that is all of them


_block = _Block()


def begin_block() -> None:
    _block.mask = None


def diverged() -> bool:
    return _block.mask is not None


def active_mask() -> np.ndarray:
    return np.ones(device.num_threads(), dtype=bool) if _block.mask is None else _block.mask


def active() -> np.ndarray:
    """The %tid.x of the threads inside the current branch."""
    return np.flatnonzero(active_mask())


def is_per_thread(data: np.ndarray) -> bool:
    return data.ndim == len(_PER_THREAD_SHAPE)


def of_each(data: np.ndarray) -> np.ndarray:
    """A scalar's value in each thread of the block."""
    return data.reshape(-1) if is_per_thread(data) else np.full(device.num_threads(), data.reshape(-1)[0])


def _all_equal(values: np.ndarray) -> bool:
    return values.tobytes() == values[:1].tobytes() * len(values)


def scalar(values: np.ndarray) -> np.ndarray:
    """The scalar that has these values in the active threads."""
    if _all_equal(values):
        return values[:1]
    data = np.zeros(device.num_threads(), dtype=values.dtype)
    data[active_mask()] = values
    return data.reshape(_PER_THREAD_SHAPE)


def same_in_all(data: np.ndarray, use: str) -> np.ndarray:
    """A scalar as Triton's interpreter has it, for a `use` that cannot take one value for each thread."""
    if is_per_thread(data):
        data = scalar(data.reshape(-1)[active_mask()])
    if is_per_thread(data):
        raise Unmodelled(f"a scalar that differs between threads, used {use}")
    return data


def active_elements(shape: tuple[int, ...]) -> np.ndarray:
    """The elements of a tensor that an active thread holds. Thread t holds element t of a small one."""
    size = int(np.prod(shape))
    if size > device.num_threads():
        raise Unmodelled("a tensor with more elements than threads, inside a branch that only some threads take")
    held = np.zeros(size, dtype=bool)
    held[active() % size] = True
    return held.reshape(shape)


def _per_thread_data(value: Any) -> np.ndarray | None:
    data = getattr(getattr(value, "handle", None), "data", None)
    return data if data is not None and is_per_thread(data) else None


def _narrow_to(mask: np.ndarray) -> None:
    _block.mask = None if mask.all() else mask


# The rest is what `rewriting` puts into kernels.


def sides(condition: Any, returns: bool) -> Iterable[bool]:
    """The sides of an `if` that some thread takes. Each runs with just those threads active."""
    data = _per_thread_data(condition)
    if data is None or returns:
        return (bool(uniform(condition, "in a branch that returns")),)
    return _diverge(data.reshape(-1) != 0)


def _diverge(holds: np.ndarray) -> Iterator[bool]:
    outer = active_mask()
    for side, mask in ((True, outer & holds), (False, outer & ~holds)):
        if mask.any():
            _narrow_to(mask)
            yield side
    _narrow_to(outer)


class Loop:
    """A `while`, which each thread leaves when its own condition fails."""

    def __init__(self) -> None:
        self._outer = _block.mask

    def goes_on(self, condition: Any) -> bool:
        data = _per_thread_data(condition)
        if data is None:
            goes_on = bool(condition)
        else:
            staying = active_mask() & (data.reshape(-1) != 0)
            _narrow_to(staying)
            goes_on = bool(staying.any())
        if not goes_on:
            _block.mask = self._outer
        return goes_on


def assigned(new: Any, old: Any) -> Any:
    """A variable after an assignment that only the active threads have made."""
    if not isinstance(new, tl.tensor) or not isinstance(old, tl.tensor) or new.type != old.type:
        return new
    if new.type.is_block():
        data = np.where(active_elements(new.handle.data.shape), new.handle.data, old.handle.data)
    else:
        data = np.where(active_mask(), of_each(new.handle.data), of_each(old.handle.data))
        data = data[:1] if _all_equal(data) else data.reshape(_PER_THREAD_SHAPE)
    return tl.tensor(TensorHandle(data, new.handle.dtype), new.type)


def uniform(value: Any, use: str) -> Any:
    data = _per_thread_data(value)
    if data is None:
        return value
    return tl.tensor(TensorHandle(same_in_all(data, use), value.handle.dtype), value.type)
