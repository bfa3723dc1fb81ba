"""Programmatic dependent launch (PDL, from sm_90 on): a kernel is started while the one before it is still ending."""

import triton
import triton.language as tl


@triton.jit
def await_earlier(PDL: tl.constexpr) -> None:
    """Wait until the stream's earlier kernels have ended. Before this, a kernel that takes PDL may only prefetch."""
    if PDL:
        tl.extra.cuda.gdc_wait()


@triton.jit
def admit_next(PDL: tl.constexpr) -> None:
    """Let the next kernel's blocks take their places. No wait for a peer may follow, or they could keep it out."""
    if PDL:
        tl.extra.cuda.gdc_launch_dependents()
