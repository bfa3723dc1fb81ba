"""NCCL EP: each high-throughput group that is created and destroyed leaves GPU memory behind.

Wanted: the free memory stays the same. With nccl-extensions 0.1.0 and NCCL 2.30.7, it falls by 2 MiB for each group.

Run it with `python group_leak.py`, on one idle Hopper GPU.
"""

import nccl.core
import nccl.ep
import torch

CYCLES = 10

torch.cuda.set_device(0)
communicator = nccl.core.Communicator.init(1, 0, nccl.core.get_unique_id())
config = nccl.ep.GroupConfig(
    algorithm=nccl.ep.Algorithm.HIGH_THROUGHPUT,
    num_experts=4,
    max_dispatch_tokens_per_rank=16,
    max_recv_tokens_per_rank=16,
    max_token_bytes=1024,
)
free_bytes = []
for _ in range(1 + CYCLES):
    nccl.ep.Group.create(communicator, config).destroy()
    torch.cuda.synchronize()
    free_bytes.append(torch.cuda.mem_get_info()[0])
lost = (free_bytes[0] - free_bytes[-1]) // CYCLES
assert lost <= 0, f"each group leaves {lost} bytes behind"
