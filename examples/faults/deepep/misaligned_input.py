"""DeepEP V2: a dispatch of a contiguous `x` that is not 16-byte aligned destroys the CUDA context.

Wanted: the right rows, or an error from the host, which checks that `x` is contiguous but not its address. With a CPU
sync, the call can first wait for the whole of `num_cpu_timeout_secs`.

Run it with `python misaligned_input.py`, on one or two Hopper GPUs. It needs no NIC.
"""

import os
import tempfile

import torch
import torch.distributed as dist

RANKS, EXPERTS, TOP_K, TOKENS, HIDDEN = 2, 8, 3, 16, 256


def run(rank: int, store: str) -> None:
    os.environ.update(EP_DISABLE_GIN="1", NCCL_MULTI_RANK_GPU_ENABLE="1")
    import deep_ep

    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    buffer_class = getattr(deep_ep, "EPBuffer", None) or deep_ep.ElasticBuffer
    buffer = buffer_class(
        dist.group.WORLD, num_max_tokens_per_rank=TOKENS, hidden=HIDDEN, num_topk=TOP_K, explicitly_destroy=True
    )
    x = torch.randn(1 + HIDDEN, dtype=torch.bfloat16, device="cuda")[1:].view(1, HIDDEN)
    weights = torch.ones(1, TOP_K, device="cuda")
    ids = torch.tensor([[0, 1, 4]], dtype=deep_ep.topk_idx_t, device="cuda")

    buffer.dispatch(x, ids, weights, num_experts=EXPERTS, do_cpu_sync=False)
    torch.cuda.synchronize()
    buffer.destroy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, args=(f"file://{folder}/store",), nprocs=RANKS)
