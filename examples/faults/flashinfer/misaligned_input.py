"""FlashInfer 0.6.17: `moe_a2a_dispatch` loses the CUDA context on a contiguous payload that is not 16-byte aligned.

Wanted: the right rows, or an error on the host. The kernel picks the width of its loads from the row's size alone.

Run it with `python misaligned_input.py`, on one Hopper GPU.
"""

import torch
from flashinfer import comm

EXPERTS, TOP_K, TOKENS, HIDDEN = 4, 2, 4, 64

size = comm.moe_a2a_get_workspace_size_per_rank(1, TOKENS, 2 * HIDDEN, 2 * HIDDEN)
workspace = torch.empty(1, size, dtype=torch.uint8, device="cuda")
metainfo = comm.moe_a2a_initialize(workspace, 0, 1, TOKENS)

ids = torch.tensor([[0, 1]], dtype=torch.int32, device="cuda")
x = torch.randn(1 + HIDDEN, dtype=torch.bfloat16, device="cuda")[1:].view(1, HIDDEN)
assert x.is_contiguous()

(rows,) = comm.moe_a2a_dispatch(ids, [x], workspace, metainfo, TOKENS, 0, 1, TOP_K, EXPERTS)[0]
torch.cuda.synchronize()  # CUDA error: misaligned address
assert torch.equal(rows[0, :1], x)
