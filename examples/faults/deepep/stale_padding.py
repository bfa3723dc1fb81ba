"""DeepEP V2: without a CPU sync, the unused rows of `recv_topk_idx` keep whatever the memory held.

Wanted: -1 in every unused row, as V1 gives with `num_worst_tokens`. An expert kernel that goes by the ids otherwise
computes on rows that were never sent.

Run it with `python stale_padding.py`, on one or two Hopper GPUs. It needs no NIC.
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
    ids = torch.tensor([[0, 1, 4]], dtype=deep_ep.topk_idx_t, device="cuda")

    # Leave a valid expert id in the blocks that the allocator hands out next.
    freed = [torch.ones(RANKS * TOKENS, TOP_K, dtype=ids.dtype, device="cuda") for _ in range(256)]
    del freed

    _, recv_ids, _, handle, _ = buffer.dispatch(x, ids, weights, num_experts=EXPERTS, do_cpu_sync=False)
    unused = recv_ids[int(handle.psum_num_recv_tokens_per_scaleup_rank[-1]) :]
    stale = int((unused >= 0).any(dim=1).sum())
    buffer.destroy()
    assert stale == 0, f"{stale} of {len(unused)} unused rows name an expert, such as {unused[0].tolist()}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, args=(f"file://{folder}/store",), nprocs=RANKS)
