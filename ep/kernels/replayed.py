"""Spare Triton's interpreter the type checks that it repeats for every operation, which are most of its time.

A builtin such as `+` or `tl.load` works out types and shapes in Python, and then calls the interpreter's *builder*,
which computes with numpy. Those calls depend only on the arguments' types and on compile-time values. So they are
recorded once for each such signature, and replayed after that. The builder still does all arithmetic and all accesses.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

# The builder's methods whose result follows from their arguments, so that one of constants is a constant.
_FOLDED = ("get_", "create_splat", "create_broadcast", "create_make_range", "create_int_cast", "create_si_to_fp")
_PLAIN_VALUES = {int, bool, str, type(None)}


class _NoSignature(Exception):
    """An argument is of a kind that cannot be told from others."""


class _Step(NamedTuple):
    method: str | Callable[..., Any]  # the builder's, by name, since a race check may replace it
    arguments: list[Any]
    variables: list[tuple[int, int]]  # places in `arguments`, each with the number of the value that goes there


class _Recording(NamedTuple):
    """Values are numbered: first the handles of the tensors that were given, then the steps' results."""

    steps: list[_Step]
    result: dict[str, Any]  # the attributes of the tensor that was returned
    result_number: int | None  # of its handle; None if that is a constant


class _Recorder:
    """Stands in for the builder during one builtin."""

    def __init__(self, given: list[TensorHandle]) -> None:
        self.values: list[Any] = list(given)
        self.steps: list[_Step] = []
        self.constants: list[Any] = []
        self.is_complete = True

    def __getattr__(self, name: str) -> Any:
        member = getattr(interpreter_semantic.builder, name)
        return partial(self._record, name, member) if callable(member) else member

    def number(self, value: Any) -> int | None:
        """None for a constant."""
        if isinstance(value, list | tuple) and any(isinstance(item, TensorHandle) for item in value):
            self.is_complete = False
        if value is None or any(value is constant for constant in self.constants):
            return None
        number = next((number for number, known in enumerate(self.values) if value is known), None)
        self.is_complete &= number is not None or not isinstance(value, TensorHandle)
        return number

    def _record(self, name: str, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = method(*arguments, **options)
        self.is_complete &= not options
        numbers = [self.number(argument) for argument in arguments]
        variables = [(place, number) for place, number in enumerate(numbers) if number is not None]
        if not variables and name.startswith(_FOLDED):
            self.constants.append(result)
            return result
        constants = [argument if number is None else None for argument, number in zip(arguments, numbers, strict=True)]
        if name in ("create_splat", "create_broadcast"):
            self.steps.append(
                _Step(partial(_spread, name, variables[0][0], result.data.shape, result.dtype), constants, variables)
            )
        else:
            self.steps.append(_Step(name, constants, variables))
        self.values.append(result)
        return result


def _spread(method: str, place: int, shape: tuple[int, ...], dtype: tl.dtype, *arguments: Any) -> Any:
    """The builder's splat and broadcast, which take longer than the operations that they prepare."""
    handle = arguments[place]
    if handle.data.ndim > len(shape):  # a scalar that differs between threads, under a race check
        return getattr(interpreter_semantic.builder, method)(*arguments)
    data = np.empty(shape, handle.data.dtype)
    data[...] = handle.data
    return TensorHandle(data, dtype)


def _signature(value: Any) -> Any:
    """All that a builtin's calls of the builder can depend on, of an argument that is not a tensor."""
    kind = type(value)
    if kind in _PLAIN_VALUES:
        return kind, value
    if kind is tl.constexpr:
        return kind, _signature(value.value)
    if kind is float or isinstance(value, tl.dtype):
        return kind, str(value)
    if kind is slice:
        return kind, _signature((value.start, value.stop, value.step))
    if kind in (tuple, list, tl.tuple):
        return kind, *map(_signature, value)
    raise _NoSignature


def _type_name(tensor: tl.tensor) -> str:
    """It is kept on the tensor, and copied to each one that is replayed."""
    name = tensor.type_name = str(tensor.type)
    return name


def _record(
    builtin: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, _Recording | None]:
    given = []

    def with_own_handle(value: Any) -> Any:
        """The two sides of `x * x` must have a number each."""
        if type(value) is tl.tensor:
            value = copy(value)
            value.handle = copy(value.handle)
            given.append(value.handle)
        return value

    args = tuple(map(with_own_handle, args))
    kwargs = {name: with_own_handle(value) for name, value in kwargs.items()}
    recorder = _Recorder(given)
    result = builtin(*args, **kwargs, _semantic=type(interpreter_semantic)(recorder))
    if type(result) is not tl.tensor:
        return result, None
    _type_name(result)
    number = recorder.number(result.handle)
    attributes = vars(result) | ({} if number is None else {"handle": None})
    return result, _Recording(recorder.steps, attributes, number) if recorder.is_complete else None


def replayed(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """One of `triton.language`'s builtins, as the interpreter is to call it."""
    recordings: dict[tuple[Any, ...], _Recording | None] = {}
    tensor_type = tl.tensor

    def call(*args: Any, **kwargs: Any) -> Any:
        if "_semantic" in kwargs:  # from another builtin
            return builtin(*args, **kwargs)
        values, signature = [], [*kwargs]
        try:
            for value in (*args, *kwargs.values()) if kwargs else args:
                if type(value) is tensor_type:
                    values.append(value.handle)
                    signature.append(vars(value).get("type_name") or _type_name(value))
                else:
                    signature.append(_signature(value))
        except _NoSignature:
            return builtin(*args, **kwargs, _semantic=interpreter_semantic)
        key = tuple(signature)
        recording = recordings.get(key)
        if recording is None:
            if key in recordings:
                return builtin(*args, **kwargs, _semantic=interpreter_semantic)
            result, recordings[key] = _record(builtin, args, kwargs)
            return result

        steps, attributes, result_number = recording
        for method, constants, variables in steps:
            arguments = constants.copy()
            for place, number in variables:
                arguments[place] = values[number]
            if type(method) is str:
                method = getattr(interpreter_semantic.builder, method)
            values.append(method(*arguments))  # type: ignore[operator]
        result = object.__new__(tensor_type)
        result.__dict__ = attributes.copy()
        if result_number is not None:
            result.handle = values[result_number]
        return result

    return call
