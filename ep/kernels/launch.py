"""Compile and launch kernels from their annotations, on a GPU or in Triton's interpreter.

Arguments are plain integers, addresses included. Nothing is specialised on a value, so a new shape compiles
nothing, and a launch skips the argument inspection that takes most of an ordinary Triton launch's host time.
"""

import inspect
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ep.interpreter.device import pretend_gpu
from ep.kernels.interpreted import interpret

INTERPRETED: bool = triton.knobs.runtime.interpret

Int32s: Any = tl.pointer_type(tl.int32)
Int64s: Any = tl.pointer_type(tl.int64)


def interpreted_as(stand_in: Callable[..., Any]) -> Callable[[Any], Any]:
    """Have the interpreter run a quick stand-in for a function in PTX. A race check still runs the PTX itself."""

    def decorate(function: Any) -> Any:
        if not INTERPRETED:
            return function
        return lambda *args: function(*args) if pretend_gpu() else stand_in(*args)

    return decorate


@cache
def _parameters(kernel: Any) -> dict[str, Any]:
    return {name: parameter.annotation for name, parameter in inspect.signature(kernel.fn).parameters.items()}


def _signature(kind: Any) -> Any:
    if kind is tl.constexpr:
        return "constexpr"
    if isinstance(kind, tl.pointer_type):
        return f"*{_signature(kind.element_ty)}"
    if isinstance(kind, tl.dtype):
        return f"i{kind.primitive_bitwidth}"
    return kind(*map(_signature, kind.__annotations__.values()))


Launch = Callable[[], None]
"""A kernel bound to its grid and arguments. It holds only addresses, so it keeps no tensor alive."""


class _Loaded(NamedTuple):
    run: Callable[..., None]
    current_stream: Callable[[int | None], int]
    function: int
    metadata: Any
    compiled: Any  # the loaded module lasts as long as this


class Variant:
    """A kernel with its compile-time constants fixed. Constants come last in its signature."""

    def __init__(
        self, kernel: Any, device_index: int | None, warps: int, registers: int | None, **constants: Any
    ) -> None:
        self.kernel = kernel
        self.device_index = device_index  # a loaded kernel belongs to one device
        pdl = constants.get("PDL", False)
        self.options = {"num_warps": warps, "num_stages": 1, "maxnreg": registers, "launch_pdl": pdl}
        self.constants = constants
        self._constant_values = tuple(self.constants.values())
        self._loaded: _Loaded | None = None
        self._loading = threading.Lock()  # stream ranks are threads, and all ask for the same kernel at once

    def compile(self, target: GPUTarget | None = None) -> Any:
        """Compile down to machine code for `target` (default: the current GPU)."""
        signature = {name: _signature(kind) for name, kind in _parameters(self.kernel).items()}
        source = ASTSource(self.kernel, signature, self.constants)
        # Triton would spend a fifth of its time on overflow checks that only a debug build keeps.
        return triton.compile(source, target=target, options=self.options | {"sanitize_overflow": False})

    def bind(self, blocks: int, *args: Any) -> Launch:
        """Load the kernel, which can sync the device, and return a call that only launches it."""
        if INTERPRETED:
            kinds = _parameters(self.kernel).values()
            return partial(interpret, self.kernel, blocks, args, kinds, self._constant_values, self.options)
        return partial(self._launch, self._loaded or self._load(), blocks, args)

    def _launch(self, loaded: _Loaded, blocks: int, args: tuple[Any, ...]) -> None:
        """Triton's own launch, on the stream that is current now. The three Nones leave out its profiler's hooks."""
        run, current_stream, function, metadata, _ = loaded
        stream = current_stream(self.device_index)
        run(blocks, 1, 1, stream, function, metadata, None, None, None, *args, *self._constant_values)

    def _load(self) -> _Loaded:
        with self._loading:
            if self._loaded is None:
                compiled = self.compile()
                compiled[1, 1, 1]  # asking for a launcher loads the module
                self._loaded = _Loaded(
                    run=compiled.run,
                    current_stream=triton.runtime.driver.active.get_current_stream,
                    function=compiled.function,
                    metadata=compiled.packed_metadata,
                    compiled=compiled,
                )
            return self._loaded


_shared_variant = cache(Variant)


def variant(
    kernel: Any, device_index: int | None, warps: int, registers: int | None, constants: dict[str, Any]
) -> Variant:
    """The process's one Variant of this kind. Constants that the kernel does not take are ignored."""
    taken = {name: constants[name] for name, kind in _parameters(kernel).items() if kind is tl.constexpr}
    return _shared_variant(kernel, device_index, warps, registers, **taken)
