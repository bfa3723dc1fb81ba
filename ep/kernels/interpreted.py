"""Launch a kernel in Triton's interpreter, on addresses in this process's memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ep.kernels.replayed import replayed

_Change = tuple[Any, str, Any]  # a module, class or object; one of its attributes; and a value for that

_ABSENT = object()
_SET_UP_ALREADY = SimpleNamespace(restore=lambda: None)
_find_numpy_dtype = interpreter._get_np_dtype
_numpy_dtypes: dict[str, Any] = {}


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
    """Skip, for one launch, the steps that take most of the interpreter's time and change no result.

    It computes each 32-bit sum again in 64 bits for an assertion that is switched off. It sets the language up afresh
    for every function that a kernel calls, builds its table of dtypes at every look-up, and checks types in every
    operation, which `ep.kernels.replayed` does only once.
    """
    builder = interpreter.interpreter_builder
    changes = [
        *_language(),
        (builder, "options", replace(builder.options, sanitize_overflow=False)),
        (interpreter, "_patch_lang", lambda fn: _SET_UP_ALREADY),
        (interpreter, "_get_np_dtype", _numpy_dtype),
    ]
    before = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in changes]
    _apply(changes)
    try:
        yield
    finally:
        _apply(before)


def _apply(changes: Iterable[_Change]) -> None:
    for owner, name, value in changes:
        if value is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, value)


@cache
def _language() -> list[_Change]:
    """What the interpreter changes in `triton.language` for a kernel, with its builtins replayed."""
    owners = (tl, tl.core, tl.math, tl.tensor, tl.dtype)
    before = [dict(vars(owner)) for owner in owners]
    # It finds the modules to change among a function's globals. Triton's own functions see `tl.core`.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    changes, undoing = [], []
    for owner, members in zip(owners, before, strict=True):
        for name, member in vars(owner).items():
            original = members.get(name, _ABSENT)
            if member is not original:
                undoing.append((owner, name, original))
            builtin = _builtin_behind(member)
            if builtin is not None:
                changes.append((owner, name, replayed(builtin)))
            elif member is not original:
                changes.append((owner, name, member))
    _apply(undoing)
    return changes


def _builtin_behind(member: Any) -> Any:
    """The builtin that the interpreter has wrapped in `member`, if it has."""
    wrapped = (getattr(member, "__kwdefaults__", None) or {}).get("member")
    return wrapped if tl.core.is_builtin(wrapped) else None


def _numpy_dtype(dtype: Any) -> Any:
    name = dtype.scalar.name
    if name not in _numpy_dtypes:
        _numpy_dtypes[name] = _find_numpy_dtype(dtype)
    return _numpy_dtypes[name]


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
