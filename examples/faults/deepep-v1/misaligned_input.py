"""DeepEP V1: an intranode dispatch of a contiguous `x` that is not 16-byte aligned destroys the CUDA context.

Wanted: the right rows, or an error from the host, which checks that `x` is contiguous but not its address.

Run it with `python misaligned_input.py`, on one or two Hopper GPUs. `python misaligned_input.py 8` passes.
"""

import sys
import tempfile

import torch
import torch.distributed as dist

RANKS, EXPERTS, HIDDEN = 2, 8, 256
OFFSET = int(sys.argv[1]) if len(sys.argv) > 1 else 1  # of x in its storage, in elements


def run(rank: int, store: str) -> None:
    import deep_ep

    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    buffer = deep_ep.Buffer(dist.group.WORLD, num_nvl_bytes=2**28, explicitly_destroy=True)
    x = torch.randn(OFFSET + HIDDEN, dtype=torch.bfloat16, device="cuda")[OFFSET:].view(1, HIDDEN)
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
