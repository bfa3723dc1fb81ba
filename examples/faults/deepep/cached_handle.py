"""DeepEP V2: a dispatch with only data and a handle raises TypeError.

Wanted: the same rows again. `num_experts` is documented as inferred from the handle, but `dispatch` passes it to
`get_theoretical_num_sms` while it is still None.

Run it with `python cached_handle.py`, on one or two Hopper GPUs. It needs no NIC.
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

    first, _, _, handle, _ = buffer.dispatch(x, ids, weights, num_experts=EXPERTS)
    try:
        second = buffer.dispatch(x, handle=handle)[0]
    finally:
        buffer.destroy()
    assert torch.equal(first, second)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, args=(f"file://{folder}/store",), nprocs=RANKS)
