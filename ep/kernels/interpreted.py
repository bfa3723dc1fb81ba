"""Launch a kernel in Triton's interpreter, on addresses in this process's memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def interpret(kernel: Any, blocks: int, args: Iterable[Any], kinds: Iterable[Any], constants: Iterable[Any]) -> None:
    with np.errstate(all="ignore"), _without_repeated_work(), _with_true_masks():  # NaN and infinity are data
        kernel[(blocks,)](*map(_argument, args, kinds), *constants)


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
        package = fn.__module__.startswith("triton.")
        if package not in done:
            done[package] = set_up(fn)
        return done[package]

    builder.options, interpreter._patch_lang = replace(options, sanitize_overflow=False), set_up_once
    try:
        yield
    finally:
        builder.options, interpreter._patch_lang = options, set_up


@contextmanager
def _with_true_masks() -> Iterator[None]:
    """The interpreter gives a comparison its operands' type, so a scalar one broadcasts to integers: no mask in 3.9."""
    builder = interpreter.interpreter_builder
    splat = builder.create_splat

    def splat_truly(shape: Any, value: Any) -> Any:
        return splat(shape, interpreter.TensorHandle(value.data, tl.int1) if value.data.dtype == bool else value)

    builder.create_splat = splat_truly
    try:
        yield
    finally:
        del builder.create_splat
