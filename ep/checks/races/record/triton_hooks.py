"""Send the launches and the memory operations of Triton's interpreter to the recording device.

Block pointers and descriptors need no hook, since the interpreter turns them into masked loads and stores.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from ep.checks.races.record.patching import Patches
from ep.checks.races.record.recording_device import RecordingDevice
from ep.checks.races.record.sites import current_site
from ep.checks.races.record.trace import Trace
from ep.interpreter import device
from ep.interpreter.stand_ins import without_repeated_work

_SEMS = {"ACQUIRE": "acquire", "RELEASE": "release", "RELAXED": "relaxed", "ACQUIRE_RELEASE": "acq_rel"}
_SCOPES = {"CTA": "cta", "GPU": "gpu", "SYSTEM": "sys"}
_OPERATIONS = {"FADD": "add", "UMIN": "min", "UMAX": "max", "XCHG": "exch"}
_FIRST_THREAD = np.zeros(1, dtype=np.int64)
# From 3.9 on, the compiler puts a barrier before each release and after each acquire.
_ORDERS_WHOLE_BLOCK = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)


def hook_triton(patches: Patches, trace: Trace, recorder: RecordingDevice) -> None:
    builder = interpreter.interpreter_builder
    patches.wrap(interpreter.GridExecutor, "__call__", partial(_launch, trace, recorder))
    patches.replace(builder, "create_masked_load", _load)
    patches.replace(builder, "create_masked_store", _store)
    patches.replace(builder, "create_atomic_rmw", partial(_atomic_rmw, recorder))
    patches.replace(builder, "create_atomic_cas", partial(_atomic_cas, recorder))
    patches.replace(builder, "create_atomic_load", partial(_atomic_load, recorder))
    patches.replace(builder, "create_atomic_store", partial(_atomic_store, recorder))
    patches.replace(builder, "create_atomic_poll", partial(_atomic_poll, recorder))
    patches.replace(builder, "create_barrier", device.barrier)

    def after_exchange(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        recorder.exchange()
        return original(*args, **kwargs)

    patches.wrap(interpreter.ReduceOps, "apply_impl", after_exchange)
    patches.wrap(interpreter.ScanOps, "apply_impl", after_exchange)
    for name in ("create_dot", "create_trans", "create_gather", "create_histogram"):
        patches.wrap(builder, name, after_exchange)


def _launch(trace: Trace, recorder: RecordingDevice, launch: Any, executor: Any, *args: Any, **kwargs: Any) -> None:
    """The interpreter prepares the arguments and the grid. In place of its first block, all of them then run."""
    builder, kernel = interpreter.interpreter_builder, executor.fn
    set_grid_dim = builder.set_grid_dim
    if not callable(executor.grid):
        executor.grid = tuple(executor.grid)  # a GPU takes a list too
    trace.addresses.refresh()
    trace.kernel_modules.add(kernel.__module__)
    named = {**dict(zip(executor.arg_names, args, strict=False)), **kwargs}

    def run_all_blocks(**arguments: Any) -> None:
        executor.fn = lambda **_: None
        with recorder.launching(
            kernel.__name__,
            grid=tuple(map(int, builder.grid_dim)),
            warps=kwargs.get("num_warps") or device.DEFAULT_WARPS,
            dependent=bool(kwargs.get("launch_pdl")),
            arguments=tuple(_tensor_ranges(trace, named)),
        ) as grid:
            grid.run(partial(kernel, **arguments), enter=lambda index: builder.set_grid_idx(*index))

    def take_over(*grid: Any) -> None:
        set_grid_dim(*grid)
        executor.fn = run_all_blocks

    with Patches() as patches, trace.pausing(), np.errstate(all="ignore"), without_repeated_work():
        patches.replace(builder, "set_grid_dim", take_over)
        launch(executor, *args, **kwargs)


def _tensor_ranges(trace: Trace, arguments: dict[str, Any]) -> Iterator[tuple[str, int, int]]:
    for name, tensor in arguments.items():
        if isinstance(tensor, torch.Tensor) and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            start = trace.addresses.translate(tensor.data_ptr())
            yield name, start, start + (last + 1) * tensor.itemsize


def _mask(mask: Any, pointers: Any) -> np.ndarray:
    """A block pointer's mask is a bare array."""
    data = mask if isinstance(mask, np.ndarray) else mask.data
    return data if data.shape == pointers.data.shape else np.broadcast_to(data, pointers.data.shape)


def _load(pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
    """The cache hints differ between Triton's versions. The last argument says whether the load is volatile."""
    *hints, is_volatile = (*args, *kwargs.values())
    element = pointers.get_element_ty()
    dtype, wanted = interpreter._get_np_dtype(element), _mask(mask, pointers)
    sem = "relaxed" if is_volatile or hints[0] == ir.CACHE_MODIFIER.CV else "weak"
    values = device.load(pointers.data, wanted, dtype, sem=sem)
    if other is not None:
        np.copyto(values, other.data, casting="unsafe", where=np.logical_not(wanted))
    return TensorHandle(values, element)


def _one_thread(pointers: Any) -> np.ndarray | None:
    """Triton leaves a scalar's store or atomic to the block's first thread."""
    return _FIRST_THREAD.reshape(pointers.data.shape) if pointers.data.size == 1 else None


def _store(pointers: Any, values: Any, mask: Any, *hints: Any) -> None:
    device.store(pointers.data, values.data, _mask(mask, pointers), threads=_one_thread(pointers))


def _atomic_rmw(recorder: RecordingDevice, op: Any, pointers: Any, values: Any, mask: Any, sem: Any, scope: Any) -> Any:
    name, data = _OPERATIONS.get(op.name, op.name.lower()), values.data
    if op.name == "FADD" and data.dtype.kind != "f":  # the interpreter holds its bits as integers
        raise device.Unmodelled(f"an atomic add of {values.dtype.scalar}")
    if op.name in ("UMIN", "UMAX") or (name == "exch" and data.dtype.kind == "f"):
        data = data.view(f"u{data.itemsize}")
    old = _atomic(recorder, name, pointers, data, _mask(mask, pointers).astype(bool), sem, scope, None)
    return TensorHandle(old.view(values.data.dtype), values.dtype.scalar)


def _atomic_cas(recorder: RecordingDevice, pointers: Any, expected: Any, values: Any, sem: Any, scope: Any) -> Any:
    everywhere = np.ones(pointers.data.shape, dtype=bool)
    wanted, new = (np.broadcast_to(each.data, everywhere.shape) for each in (expected, values))
    return TensorHandle(_atomic(recorder, "cas", pointers, new, everywhere, sem, scope, wanted), expected.dtype.scalar)


def _atomic(
    recorder: RecordingDevice,
    op: str,
    pointers: Any,
    values: np.ndarray,
    mask: np.ndarray,
    sem: Any,
    scope: Any,
    compare: np.ndarray | None,
) -> np.ndarray:
    returns = current_site().uses_result
    with _ordered(recorder, pointers, sem, scope, returns=returns) as order:
        return device.atomic(op, pointers.data, values, mask, compare=compare, returns=returns, **order)


@contextmanager
def _ordered(recorder: RecordingDevice, pointers: Any, sem: Any, scope: Any, *, returns: bool) -> Iterator[Any]:
    """The barriers that the compiler puts around an ordered access. It yields the device's options for the access."""
    order = _SEMS[sem.name]
    if _ORDERS_WHOLE_BLOCK and order in ("release", "acq_rel"):
        recorder.barrier()
    yield {"sem": order, "scope": _SCOPES[scope.name], "threads": _one_thread(pointers)}
    # A result that is used goes to the other threads: a scalar's through shared memory and a barrier.
    if (returns and pointers.data.size == 1) or (_ORDERS_WHOLE_BLOCK and order in ("acquire", "acq_rel")):
        recorder.barrier()
    elif returns:
        recorder.exchange()


def _atomic_load(recorder: RecordingDevice, pointers: Any, mask: Any, sem: Any, scope: Any) -> Any:
    element = pointers.get_element_ty()
    with _ordered(recorder, pointers, sem, scope, returns=True) as order:
        values = device.load(pointers.data, _mask(mask, pointers), interpreter._get_np_dtype(element), **order)
    return TensorHandle(values, element)


def _atomic_store(recorder: RecordingDevice, pointers: Any, values: Any, mask: Any, sem: Any, scope: Any) -> None:
    with _ordered(recorder, pointers, sem, scope, returns=False) as order:
        device.store(pointers.data, values.data, _mask(mask, pointers), **order)


def _atomic_poll(recorder: RecordingDevice, pointers: Any, expected: Any, timeout: Any, sem: Any, scope: Any) -> Any:
    """It never times out, since a rank waits while the others take their turns."""
    pending = np.ones(pointers.data.shape, dtype=bool)
    while pending.any():
        pending &= _atomic_load(recorder, pointers, pending, sem, scope).data != expected.data
    return TensorHandle(~pending, tl.int1)
