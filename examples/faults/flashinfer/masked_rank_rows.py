"""FlashInfer 0.6.17: once a rank is masked, its last tokens seem to arrive again in every dispatch.

Wanted: `moe_a2a_sanitize_expert_ids` marks all rows of a masked rank as invalid. It goes by the count that the rank
last wrote, which nothing clears, so the experts compute on old rows and count them as load.

Run it with `python masked_rank_rows.py`, on one Hopper GPU. The two ranks are two streams.
"""

import torch
from flashinfer import comm

RANKS, EXPERTS, TOP_K, TOKENS = 2, 4, 1, 4

size = comm.moe_a2a_get_workspace_size_per_rank(RANKS, TOKENS, 4 * TOP_K, 0)
workspace = torch.empty(RANKS, size, dtype=torch.uint8, device="cuda")
metainfo = [comm.moe_a2a_initialize(workspace, rank, RANKS, TOKENS) for rank in range(RANKS)]
ids = torch.zeros(TOKENS, TOP_K, dtype=torch.int32, device="cuda")  # every token chooses rank 0's first expert
streams = [torch.cuda.Stream() for _ in range(RANKS)]
torch.cuda.synchronize()


def dispatch(rank: int, **mask: object) -> torch.Tensor:
    with torch.cuda.stream(streams[rank]):
        arguments = (workspace, metainfo[rank], TOKENS, rank, RANKS, TOP_K, EXPERTS)
        return comm.moe_a2a_dispatch(ids, [ids], *arguments, **mask)[0][0]


dispatch(0), dispatch(1)
torch.cuda.synchronize()

# Rank 1 has died, and rank 0 goes on without it.
received = dispatch(0, enable_rank_mask=True, active_rank_mask=comm.moe_a2a_active_rank_mask([0], RANKS))
torch.cuda.synchronize()
comm.moe_a2a_sanitize_expert_ids(received, workspace, metainfo[0], 0, -1)
stale = int((received[1] >= 0).sum())
assert stale == 0, f"{stale} rows seem to have come from the masked rank"
