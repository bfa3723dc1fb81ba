"""Compile and launch kernels from their annotations, on a GPU or in Triton's interpreter.

Arguments are plain integers, addresses included. Nothing is specialised on a value, so a new shape compiles
nothing, and a launch skips the argument inspection that takes most of an ordinary Triton launch's host time.
"""

import inspect
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ep.kernels.interpreted import interpret

INTERPRETED: bool = triton.knobs.runtime.interpret

Int32s: Any = tl.pointer_type(tl.int32)
Int64s: Any = tl.pointer_type(tl.int64)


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
        self._tail = tuple(self.constants.values())
        self._loaded: tuple[Any, ...] | None = None
        self._loading = threading.Lock()  # stream ranks are threads, and all ask for the same kernel at once

    def compile(self, target: GPUTarget | None = None) -> Any:
        """Compile down to machine code for `target` (default: the current GPU)."""
        signature = {name: _signature(kind) for name, kind in _parameters(self.kernel).items()}
        source = ASTSource(self.kernel, signature, self.constants)
        return triton.compile(source, target=target, options=dict(self.options))

    def bind(self, blocks: int, *args: Any) -> Callable[[], None]:
        """Load the kernel, which can sync the device, and return a call that only launches it."""
        if INTERPRETED:
            return lambda: interpret(self.kernel, blocks, args, _parameters(self.kernel).values(), self._tail)
        run, stream, function, metadata, _ = self._loaded or self._load()
        # Triton's own launch, without the hooks of its profiler.
        return lambda: run(
            blocks, 1, 1, stream(self.device_index), function, metadata, None, None, None, *args, *self._tail
        )

    def _load(self) -> tuple[Any, ...]:
        with self._loading:
            if self._loaded is None:
                kernel, stream = self.compile(), triton.runtime.driver.active.get_current_stream
                kernel[1, 1, 1]  # loads the module, which lasts as long as `kernel`
                self._loaded = kernel.run, stream, kernel.function, kernel.packed_metadata, kernel
            return self._loaded


_shared_variant = cache(Variant)


def variant(
    kernel: Any, device_index: int | None, warps: int, registers: int | None, constants: dict[str, Any]
) -> Variant:
    """The process's one Variant of this kind. Constants that the kernel does not take are ignored."""
    taken = {name: constants[name] for name, kind in _parameters(kernel).items() if kind is tl.constexpr}
    return _shared_variant(kernel, device_index, warps, registers, **taken)
