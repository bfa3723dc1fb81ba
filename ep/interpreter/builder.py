"""The operations that Triton's interpreter lacks or gets wrong, in front of its own."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import TensorHandle, _get_np_dtype, interpreter_builder

from ep.interpreter import Unmodelled, device, floats, threads, turns
from ep.interpreter.ptx.memory import agreed
from ep.interpreter.ptx.run import run_inline

_FLOAT_OPERATIONS = ("fadd", "fsub", "fmul", "fdiv", "frem", "fma", "min", "max", "clampf", "fcmp", "dot")
_SPECIAL_REGISTER = "llvm.nvvm.read.ptx.sreg."
_NARROW_TYPES = floats.NARROW_TYPES


class Builder:
    """Whatever is not defined here is Triton's, and is looked up at each use, since a race check replaces some."""

    def __init__(self) -> None:
        for name in dir(interpreter_builder):
            if name.startswith(tuple(f"create_{operation}" for operation in _FLOAT_OPERATIONS)):
                setattr(self, name, partial(_with_bf16_as_fp32, getattr(interpreter_builder, name)))

    def __getattr__(self, name: str) -> Any:
        return getattr(interpreter_builder, name)

    # Numbers

    def get_bf16(self, value: float) -> Any:
        return TensorHandle(floats.narrow(np.array([value]), tl.bfloat16), tl.bfloat16)

    def _cast(self, source: Any, target: Any) -> Any:
        if source.dtype.scalar.name in _NARROW_TYPES and source.data.dtype != bool:
            source = TensorHandle(floats.widen(source.data, source.dtype.scalar), tl.float32)
        if target.scalar.name in _NARROW_TYPES:
            return TensorHandle(floats.narrow(source.data, target.scalar), target.scalar)
        return interpreter_builder.cast_impl(source, target)

    create_fp_ext = create_fp_trunc = create_si_to_fp = create_ui_to_fp = _cast

    def create_fp_to_fp(self, source: Any, target: Any, rounding: Any) -> Any:
        names = {source.dtype.scalar.name, target.scalar.name}
        if rounding == ir.ROUNDING_MODE.RTZ or not names <= {*_NARROW_TYPES, "fp16", "fp32"}:
            return interpreter_builder.create_fp_to_fp(source, target, rounding)
        return self._cast(source, target)

    def create_splat(self, block_type: Any, value: Any) -> Any:
        if threads.is_per_thread(value.data):
            value = TensorHandle(threads.same_in_all(value.data, "with a tensor"), value.dtype)
        if value.data.dtype == bool:  # the interpreter gives a comparison its operands' type
            value = TensorHandle(value.data, tl.int1)
        return interpreter_builder.create_splat(block_type, value)

    # Memory

    def create_load(self, pointers: Any, *hints: Any) -> Any:
        return self.create_masked_load(pointers, _everywhere(pointers), None, *hints)

    def create_masked_load(self, pointers: Any, mask: Any, other: Any, *hints: Any) -> Any:
        """The cache hints differ between Triton's versions. The last says whether the load is volatile."""
        cache, volatile = hints[0], hints[-1]
        if _depends_on_thread(pointers, mask, other) and _is_scalar(pointers):
            loaded = _load_in_each_thread(pointers, mask, other, volatile)
        elif threads.diverged():
            with _active_threads():
                loaded = interpreter_builder.create_masked_load(pointers, _held(mask), other, *hints)
        else:
            loaded = interpreter_builder.create_masked_load(pointers, mask, other, *hints)
        turns.note_read(pointers.data, loaded.data, is_poll=volatile or cache == ir.CACHE_MODIFIER.CV)
        return loaded

    def create_store(self, pointers: Any, values: Any, *hints: Any) -> None:
        self.create_masked_store(pointers, values, _everywhere(pointers), *hints)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *hints: Any) -> None:
        if not _depends_on_thread(pointers, values, mask):
            interpreter_builder.create_masked_store(pointers, values, mask, *hints)
            return
        pointers, values, mask = map(_of_first_thread, (pointers, values, mask))
        with _active_threads():
            interpreter_builder.create_masked_store(pointers, values, _held(mask, by_first=True), *hints)

    def create_atomic_rmw(self, operation: Any, pointers: Any, values: Any, mask: Any, sem: Any, scope: Any) -> Any:
        if _depends_on_thread(pointers, values, mask):
            pointers, values, mask = map(_of_first_thread, (pointers, values, mask))
            mask = _held(mask, by_first=True)
        with _active_threads():
            old = interpreter_builder.create_atomic_rmw(operation, pointers, values, mask, sem, scope)
        turns.note_read(pointers.data, old.data, is_poll=True)
        return old

    def create_atomic_cas(self, pointers: Any, expected: Any, values: Any, sem: Any, scope: Any) -> Any:
        if _depends_on_thread(pointers, expected, values):
            pointers, expected, values = map(_of_first_thread, (pointers, expected, values))
            if not _held(_everywhere(pointers), by_first=True).data.all():
                raise Unmodelled("tl.atomic_cas in a branch that the thread which holds its pointer does not take")
        with _active_threads():
            old = interpreter_builder.create_atomic_cas(pointers, expected, values, sem, scope)
        turns.note_read(pointers.data, old.data, is_poll=True)
        return old

    # Dependent launch, which is inline PTX before Triton 3.9

    def create_grid_dependency_wait(self) -> None:
        device.await_earlier_grids()

    def create_grid_dependency_launch_dependents(self) -> None:
        device.admit_next_grid()

    # Code that is not Triton's

    def create_inline_asm(self, text: str, constraints: str, values: Any, types: Any, is_pure: bool, pack: int) -> Any:
        results = run_inline(
            text,
            constraints=constraints,
            arguments=[value.data for value in values],
            result_types=[_get_np_dtype(result_type.scalar) for result_type in types],
            shape=tuple(map(int, types[0].shape)) if types[0].is_block() else (),
            pack=pack,
        )
        return SimpleNamespace(get_result=lambda number: TensorHandle(results[number], types[number].scalar))

    def create_extern_elementwise(self, name: str, path: str, symbol: str, values: Any, result: Any, pure: bool) -> Any:
        if not symbol.startswith(_SPECIAL_REGISTER):
            raise Unmodelled(f"the external function {symbol}")
        text = f"mov.u64 $0, %{symbol.removeprefix(_SPECIAL_REGISTER)};"
        return self.create_inline_asm(text, "=l", [], [result], pure, 1).get_result(0)


def _with_bf16_as_fp32(operation: Callable[..., Any], *arguments: Any) -> Any:
    """The interpreter would compute with the bits, as integers."""
    if arguments[0].dtype.scalar.name != "bf16":
        return operation(*arguments)
    is_bf16 = [isinstance(value, TensorHandle) and value.dtype.scalar.name == "bf16" for value in arguments]
    wide = [
        TensorHandle(floats.widen(value.data, tl.bfloat16), tl.float32) if widens else value
        for value, widens in zip(arguments, is_bf16, strict=True)
    ]
    result = operation(*wide)
    if result.data.dtype == bool or is_bf16.count(True) < sum(isinstance(value, TensorHandle) for value in arguments):
        return result  # a comparison, or a product with a wider accumulator
    return TensorHandle(floats.narrow(result.data, tl.bfloat16), tl.bfloat16)


def _everywhere(pointers: Any) -> Any:
    return TensorHandle(np.ones(pointers.data.shape, dtype=bool), tl.int1)


def _depends_on_thread(*handles: Any) -> bool:
    return threads.diverged() or any(each is not None and threads.is_per_thread(each.data) for each in handles)


def _is_scalar(handle: Any) -> bool:
    return handle.data.shape == (1,) or threads.is_per_thread(handle.data)


def _of_first_thread(handle: Any) -> Any:
    return TensorHandle(handle.data.reshape(-1)[:1], handle.dtype) if threads.is_per_thread(handle.data) else handle


def _held(mask: Any, *, by_first: bool = False) -> Any:
    """`mask`, without the elements that no active thread holds. Only the first thread that holds one writes it."""
    held = threads.active_elements(mask.data.shape)
    if by_first:
        held = threads.active_mask()[: held.size].reshape(held.shape)
    return TensorHandle(mask.data.astype(bool) & held, tl.int1)


def _load_in_each_thread(pointer: Any, mask: Any, other: Any, is_volatile: bool) -> Any:
    dtype, active = pointer.get_element_ty(), threads.active()
    addresses, wanted = threads.of_each(pointer.data)[active], threads.of_each(mask.data)[active].astype(bool)
    order = "relaxed" if is_volatile else "weak"
    values = agreed(addresses, device.load(addresses, wanted, _get_np_dtype(dtype), sem=order, threads=active), wanted)
    if other is not None:
        values = np.where(wanted, values, threads.of_each(other.data)[active])
    return TensorHandle(threads.scalar(values), dtype)


def _active_threads() -> AbstractContextManager[None]:
    return device.only_threads(threads.active()) if threads.diverged() else nullcontext()
