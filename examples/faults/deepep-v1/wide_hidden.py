"""DeepEP V1: an intranode dispatch at hidden size 8192 destroys the CUDA context.

Wanted: the right rows, or an error from the host. Half a row and its barrier no longer fit in a warp's 8192 bytes of
shared memory, and only the device checks that.

Run it with `python wide_hidden.py`, on one or two Hopper GPUs. `python wide_hidden.py 8176` passes.
"""

import sys
import tempfile

import torch
import torch.distributed as dist

RANKS, EXPERTS = 2, 8
HIDDEN = int(sys.argv[1]) if len(sys.argv) > 1 else 8192


def run(rank: int, store: str) -> None:
    import deep_ep

    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    buffer = deep_ep.Buffer(dist.group.WORLD, num_nvl_bytes=2**28, explicitly_destroy=True)
    x = torch.randn(1, HIDDEN, dtype=torch.bfloat16, device="cuda")
    ids = torch.tensor([[0, 4]], dtype=deep_ep.topk_idx_t, device="cuda")  # an expert on each rank

    per_rank, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
    rows, _, _, _, handle, _ = buffer.dispatch(
        x,
        num_tokens_per_rank=per_rank,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=ids,
        topk_weights=torch.ones(1, 2, device="cuda"),
    )
    assert torch.equal(buffer.combine(rows, handle)[0], RANKS * x)
    buffer.destroy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, args=(f"file://{folder}/store",), nprocs=RANKS)
