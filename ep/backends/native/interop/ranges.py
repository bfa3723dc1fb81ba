"""Named ranges around calls, for torch's profiler and for NVTX."""

from contextlib import AbstractContextManager, nullcontext

import torch

_NO_RANGE = nullcontext()


def profiler_range(name: str) -> AbstractContextManager[object]:
    """A range if a profiler is running. Torch's own costs microseconds of host time even if none is."""
    if torch.autograd._profiler_enabled():
        return torch.profiler.record_function(name)
    return _NO_RANGE
