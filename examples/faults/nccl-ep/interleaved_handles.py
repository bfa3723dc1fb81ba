"""NCCL EP in nccl4py 0.3.1: two low-latency handles of one group disturb each other's signals.

Wanted: both round trips are right, as they are in nccl-extensions 0.1.0. Each handle chooses between the group's two
sets of signals by its own count of calls, so the second dispatch finds the signals that the first one left.

Run it with `python interleaved_handles.py`, on one or two Hopper GPUs.
"""

import os
import tempfile

import torch
import torch.distributed as dist

RANKS, EXPERTS, TOKENS, HIDDEN = 2, 4, 4, 2048


def run(rank: int, store: str) -> None:
    os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
    import nccl.ep
    from nccl.ep import Tensor
    from nccl.ep.interop.torch import get_nccl_comm_from_group

    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    stream = torch.cuda.current_stream().cuda_stream
    config = nccl.ep.GroupConfig(
        num_experts=EXPERTS, max_dispatch_tokens_per_rank=TOKENS, max_token_bytes=2 * HIDDEN, timeout_ns=5 * 10**9
    )
    communicator = get_nccl_comm_from_group()
    group = nccl.ep.Group.create(communicator, config)

    batches = []
    for expert in (0, 3):
        x = torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16, device="cuda")
        ids = torch.full((TOKENS, 1), expert, device="cuda")
        rows = x.new_zeros(EXPERTS // RANKS, RANKS * TOKENS, HIDDEN)
        batches.append((x, ids, rows, group.create_handle(nccl.ep.Layout.EXPERT_MAJOR, Tensor(ids), stream=stream)))

    counts = torch.zeros(EXPERTS // RANKS, dtype=torch.int32, device="cuda")
    for x, _, rows, handle in batches:
        handle.dispatch(
            nccl.ep.DispatchInputs(tokens=Tensor(x)),
            nccl.ep.DispatchOutputs(tokens=Tensor(rows)),
            layout_info=nccl.ep.LayoutInfo(expert_counters=Tensor(counts)),
            config=nccl.ep.DispatchConfig(),
            stream=stream,
        )
    weights = torch.ones(TOKENS, 1, device="cuda")
    for number, (x, _, rows, handle) in enumerate(batches):
        out = torch.zeros_like(x)
        handle.combine(
            nccl.ep.CombineInputs(tokens=Tensor(rows)),
            nccl.ep.CombineOutputs(tokens=Tensor(out), topk_weights=Tensor(weights)),
            config=nccl.ep.CombineConfig(),
            stream=stream,
        )
        assert torch.equal(out, x), f"rank {rank} did not get the tokens of handle {number} back"
    dist.barrier()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, args=(f"file://{folder}/store",), nprocs=RANKS)
