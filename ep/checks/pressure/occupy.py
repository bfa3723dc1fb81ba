"""A kernel that keeps all but a few of a GPU's SMs full, for a bounded time."""

import torch
import triton
import triton.language as tl

_FREE_SMS = 4
_BLOCK_WARPS = 16
_WARP_THREADS = 32


@triton.jit(do_not_specialize=["free_sms", "time_ns"])
def _hold_sm(free_sms: int, time_ns: int) -> None:
    began_ns = tl.extra.cuda.globaltimer()
    # The blocks that fill a free SM leave too, but only once all blocks have their places.
    held_ns = tl.where(tl.extra.cuda.smid() < free_sms, time_ns // 64, time_ns)
    while tl.extra.cuda.globaltimer() - began_ns < held_ns:
        pass


def occupy_sms(device: torch.device, time_ns: int) -> None:
    """On the current stream."""
    gpu = torch.cuda.get_device_properties(device)
    blocks_per_sm = gpu.max_threads_per_multi_processor // (_BLOCK_WARPS * _WARP_THREADS)
    _hold_sm[(gpu.multi_processor_count * blocks_per_sm,)](_FREE_SMS, time_ns, num_warps=_BLOCK_WARPS)
