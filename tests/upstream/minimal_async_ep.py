"""torchtitan's MinimalAsyncEP, Triton kernels on symmetric memory, as it was in June and July 2026.

Upstream fixed a wrong result in f713a0254 and a 32-bit overflow in b3a13eed9. docs/peers.md has the commands.
"""

import torch
from torchtitan.distributed.minimal_async_ep import api

import ep
from ep.backends.adapting import require_room
from ep.backends.libraries.frameworks import count_slots, with_counts

for operator in (api.dispatch_op, api.combine_op):  # they are registered for CUDA alone
    operator.register_kernel("cpu")(operator._init_fn)


class MinimalAsyncEP:
    limits = ep.Limits(
        layouts=("expert",),
        dtypes=(torch.bfloat16, torch.float32),
        uneven_experts=False,
        repeated_ids=False,
        unused_slots=False,
        refuses_other_ids=False,
        strided_inputs=False,
        delivers_ids=False,
        delivers_weights=False,
        two_buffers=False,  # the process has one
        compiles_each_shape=True,
    )

    def __init__(self, group, config):
        self.limits.require(config, group.size)
        self.ranks, self.config = group.size, config
        local_experts = config.num_experts // group.size
        self.capacity = group.size * config.max_tokens * min(config.top_k, local_experts)
        api.init_buffer(
            group=group.process_group,
            hidden_dim=config.hidden,
            tokens_per_rank=config.max_tokens,
            num_local_experts=local_experts,
            top_k=config.top_k,
            dtype=config.dtype,
            device=group.device,
        )

    def dispatch(self, x, topk_ids, topk_weights):
        require_room(self.config, x)
        ids = topk_ids.long()
        slots = count_slots(ids, self.config.num_experts)
        rows, *routes, slot_of_row, row_of_slot, counts = api.dispatch_op(x, ids, slots, self.capacity, self.ranks)
        handle = (*routes, row_of_slot, slot_of_row, topk_weights.view(-1), len(x), self.config.top_k)
        return with_counts(rows[: int(counts.sum())].clone(), counts, handle)

    def combine(self, y, handle):
        return api.combine_op(y, *handle)[0]

    def close(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        api._buffer_state = None
