"""Put this package's stand-ins in place, in a process whose ranks run on the CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
import torch.distributed._symmetric_memory as torch_symmetric_memory
from triton.runtime import autotuner, interpreter

from ep.interpreter import device, rewriting, turns
from ep.interpreter.builder import Builder
from ep.interpreter.symmetric_memory import SymmetricMemory

_OWN_KERNELS = "ep.kernels."  # no block of these waits for a later one

_tritons_run = interpreter.InterpretedFunction.run
_tritons_transform = interpreter.FunctionRewriter._transform_ast


@cache
def install() -> None:
    """It lasts for the life of the process, and must come before the first kernel runs."""
    torch_symmetric_memory._SymmetricMemory = SymmetricMemory  # type: ignore[attr-defined,assignment,misc]
    torch._C._distributed_c10d._SymmetricMemory = SymmetricMemory  # type: ignore[assignment,misc]
    torch_symmetric_memory._use_implicit_mempool = False
    torch_symmetric_memory.get_symm_mem_workspace = _workspace  # type: ignore[assignment]

    interpreter.interpreter_semantic.builder = Builder()
    interpreter.TritonSemantic = lambda builder: interpreter.interpreter_semantic  # 3.6 makes one for each builtin
    interpreter.FunctionRewriter._transform_ast = _transform
    interpreter.InterpretedFunction.run = _run
    interpreter.InterpreterOptions.num_warps = property(lambda _: device.num_threads() // device.WARP_THREADS)
    autotuner.Autotuner._bench = lambda *_, **__: [0.0]  # all configs tie, so the first is taken


def _workspace(group_name: str, min_size: int) -> SymmetricMemory | None:
    """torch's own asks CUDA for the device."""
    workspaces: dict[str, Any] = torch_symmetric_memory._group_name_to_workspace_tensor
    if group_name not in workspaces or len(workspaces[group_name]) < min_size:
        workspaces[group_name] = SymmetricMemory.empty_strided_p2p((min_size,), (1,), torch.uint8, "cpu", group_name)
    return SymmetricMemory.rendezvous(workspaces[group_name])


def _transform(rewriter: Any, source: str) -> Any:
    tree = _tritons_transform(rewriter, source)
    if rewriter.fn.__module__.startswith("triton."):
        return tree
    rewriter.fn.__globals__.update(rewriting.GLOBALS)
    return rewriting.rewrite(tree)


class _Launch(device.Device):
    def __init__(self, warps: int) -> None:
        self._warps = warps

    def num_threads(self) -> int:
        return self._warps * device.WARP_THREADS


def _run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
    if warmup or device.pretend_gpu() or kernel.fn.__module__.startswith(_OWN_KERNELS):
        return _tritons_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
    blocks = turns.Grid(kernel.rewrite())
    grid = grid if callable(grid) else tuple(grid)
    with device.replaced_by(_Launch(kwargs.get("num_warps") or device.DEFAULT_WARPS)), without_repeated_work():
        try:
            return interpreter.GridExecutor(blocks, kernel.arg_names, grid, kernel.pre_run_hooks)(*args, **kwargs)
        except interpreter.InterpreterError as error:
            cause: BaseException = error
            while cause.__cause__:  # the interpreter wraps an error once for each function that it passes
                cause = cause.__cause__
            if isinstance(cause, device.Unmodelled):
                raise cause from None
            raise


@contextmanager
def without_repeated_work() -> Iterator[None]:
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
