"""Launch a kernel in Triton's interpreter, on addresses in this process's memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def interpret(
    kernel: Any,
    blocks: int,
    args: Iterable[Any],
    kinds: Iterable[Any],
    constants: Iterable[Any],
    options: dict[str, Any],
) -> None:
    with np.errstate(all="ignore"), _without_repeated_work(), _with_boolean_masks():  # NaN and infinity are data
        kernel[(blocks,)](*map(_argument, args, kinds), *constants, **options)


def _argument(value: Any, kind: Any) -> Any:
    if not isinstance(kind, tl.dtype):
        return kind(*map(_argument, value, kind.__annotations__.values()))
    dtype = "uint64" if kind.is_ptr() else kind.name
    return tl.tensor(interpreter.TensorHandle(np.array([value], dtype=dtype), kind), kind)


@contextmanager
def _without_repeated_work() -> Iterator[None]:
    """Skip, for one launch, two steps that take most of the interpreter's time and change no result.

    It computes each 32-bit sum again in 64 bits for an assertion that is switched off, and it sets the language up
    afresh for every function that a kernel calls, where once for each package is enough.
    """
    builder, set_up = interpreter.interpreter_builder, interpreter._patch_lang
    options, done = builder.options, {}

    def set_up_once(fn: Callable[..., Any]) -> Any:
        in_triton = fn.__module__.startswith("triton.")
        if in_triton not in done:
            done[in_triton] = set_up(fn)
        return done[in_triton]

    builder.options, interpreter._patch_lang = replace(options, sanitize_overflow=False), set_up_once
    try:
        yield
    finally:
        builder.options, interpreter._patch_lang = options, set_up


@contextmanager
def _with_boolean_masks() -> Iterator[None]:
    """Keep a scalar comparison boolean when it is broadcast.

    The interpreter gives it its operands' type, and Triton 3.9 does not take the resulting integers as a mask.
    """
    builder = interpreter.interpreter_builder
    splat = builder.create_splat

    def splat_booleans(shape: Any, value: Any) -> Any:
        if value.data.dtype == bool:
            value = interpreter.TensorHandle(value.data, tl.int1)
        return splat(shape, value)

    builder.create_splat = splat_booleans
    try:
        yield
    finally:
        del builder.create_splat
