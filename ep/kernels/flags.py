"""Ordered loads and stores of flags, one flag for each thread of a block. Triton's only ordered accesses are atomics.

On a GPU, `each_thread` is a scalar that differs between threads, as in CUDA, so that a block agrees on what it has
polled in one barrier, where a tensor's reduction takes three. It may feed loads, arithmetic and the functions here,
but no branch and none of Triton's stores. In the interpreter it is a tensor, except under a race check.
"""

import triton
import triton.language as tl

from ep.kernels.launch import interpreted_as

THREADS = tl.constexpr(128)  # the fewest in a block that signals or waits


@interpreted_as(lambda: tl.arange(0, THREADS))
@triton.jit
def each_thread() -> tl.tensor:
    tl.static_assert(tl.extra.cuda.num_threads() >= THREADS)
    return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], tl.int32, is_pure=True, pack=1)


@interpreted_as(lambda condition: tl.max(condition.to(tl.int32)) != 0)
@triton.jit
def any_thread(condition: tl.tensor) -> tl.tensor:
    """A barrier, which tells every thread whether the condition held in any."""
    held = tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $1, 0; barrier.red.or.pred p, 0, p; selp.s32 $0, 1, 0, p; }",
        "=r,r", [condition.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip
    return held != 0


@interpreted_as(lambda flags, count, mask: tl.atomic_xchg(flags, count, mask))
@triton.jit
def store_release(flags: tl.tensor, count: tl.tensor, mask: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p st.release.sys.global.b64 [$1], $2; mov.u32 $0, 0; }",
        "=r,l,l,r", [flags.to(tl.int64), count, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@interpreted_as(lambda flags, count, mask: tl.atomic_xchg(flags, count, mask))
@triton.jit
def store_relaxed(flags: tl.tensor, count: tl.tensor, mask: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $3, 0; @p st.relaxed.sys.global.b64 [$1], $2; mov.u32 $0, 0; }",
        "=r,l,l,r", [flags.to(tl.int64), count, mask.to(tl.int32)], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@interpreted_as(lambda flags, mask: tl.atomic_add(flags, 0, mask))
@triton.jit
def load_acquire(flags: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; mov.b64 $0, 0; @p ld.acquire.sys.global.b64 $0, [$1]; }",
        "=&l,l,r", [flags.to(tl.int64), mask.to(tl.int32)], tl.int64, is_pure=False, pack=1,
    )  # fmt: skip
