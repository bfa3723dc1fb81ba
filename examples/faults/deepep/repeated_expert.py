"""DeepEP V2: a token that chooses one expert twice destroys the CUDA context.

Wanted: both slots count, as in V1, or else an error that the process survives. Only a device assertion in the copy
epilogue refuses this input, and the docstring of `dispatch` does not forbid it.

Run it with `python repeated_expert.py`, on one or two Hopper GPUs. It needs no NIC.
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
    x = torch.randn(1, HIDDEN, dtype=torch.bfloat16, device="cuda")
    weights = torch.ones(1, TOP_K, device="cuda")
    ids = torch.tensor([[1, 1, 4]], dtype=deep_ep.topk_idx_t, device="cuda")

    buffer.dispatch(x, ids, weights, num_experts=EXPERTS)
    torch.cuda.synchronize()
    buffer.destroy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, args=(f"file://{folder}/store",), nprocs=RANKS)
