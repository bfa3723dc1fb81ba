"""The local memory that each kernel's threads use, which holds spilled registers. The profiler does not record it."""

import ctypes
import gc
import sys
from collections.abc import Iterable
from typing import Any

import torch

_KERNEL_NODE = 0  # CUgraphNodeType
_LOCAL_SIZE_BYTES, _NUM_REGS = 3, 4  # CUfunction_attribute
_PARAMS_WORDS = 16  # more than CUDA_KERNEL_NODE_PARAMS, whose first word is the function


def _call(name: str, *arguments: Any) -> bool:
    """Whether this driver has the call, and it succeeded."""
    function = getattr(ctypes.CDLL("libcuda.so.1"), name, None)
    return function is not None and function(*arguments) == 0


def captured_functions() -> set[int]:
    """The kernels in the graph that the current stream is being captured into, from any library."""
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    status, graph, count = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t()
    if not _call("cuStreamGetCaptureInfo_v2", stream, ctypes.byref(status), None, ctypes.byref(graph), None, None):
        return set()
    if not graph or not _call("cuGraphGetNodes", graph, None, ctypes.byref(count)):
        return set()
    nodes = (ctypes.c_void_p * count.value)()
    _call("cuGraphGetNodes", graph, nodes, ctypes.byref(count))
    functions = set()
    for node in map(ctypes.c_void_p, nodes):
        kind, params = ctypes.c_int(), (ctypes.c_uint64 * _PARAMS_WORDS)()
        is_kernel = _call("cuGraphNodeGetType", node, ctypes.byref(kind)) and kind.value == _KERNEL_NODE
        if is_kernel and _call("cuGraphKernelNodeGetParams_v2", node, params) and params[0]:
            functions.add(params[0])
    return functions


def local_memory(functions: Iterable[int]) -> list[dict[str, Any]]:
    """The name, registers and local bytes of these kernels, and of every Triton kernel that is loaded."""
    found = []
    for function in map(ctypes.c_void_p, {*functions, *_triton_functions()}):
        name, registers, local_bytes = ctypes.c_char_p(), ctypes.c_int(), ctypes.c_int()
        if (
            _call("cuFuncGetName", ctypes.byref(name), function)
            and _call("cuFuncGetAttribute", ctypes.byref(registers), _NUM_REGS, function)
            and _call("cuFuncGetAttribute", ctypes.byref(local_bytes), _LOCAL_SIZE_BYTES, function)
        ):
            symbol = (name.value or b"").decode()
            shown = torch._C._demangle(symbol) if symbol.startswith("_Z") else symbol  # as the profiler names it
            found.append({"name": shown, "registers": registers.value, "local_bytes": local_bytes.value})
    return found


def _triton_functions() -> set[int]:
    compiler = sys.modules.get("triton.compiler")
    if compiler is None:
        return set()
    kernels = [value for value in gc.get_objects() if type(value) is compiler.CompiledKernel]
    return {kernel.function for kernel in kernels if kernel.function}
