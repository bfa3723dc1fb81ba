"""torchtitan's all-to-all dispatcher under sequence parallelism, as it was in June 2026.

Upstream fixed a wrong result in 5ba439938. docs/peers.md has the commands.

The ranks are both the expert group and the sequence group. Each holds an equal part of two sequences. Combine returns a
partial sum for the whole of both, which the layer then reduces. To make the parts equal, the adapter pads them with
tokens for an extra expert on each rank, whose rows the suite never sees.
"""

import inspect

import torch.distributed as dist
from torch.nn.functional import pad
from torchtitan.models.common.token_dispatcher import AllToAllTokenDispatcher

import ep
from ep.backends.adapting import require_room
from ep.backends.libraries.frameworks import count_slots, mesh_of, with_counts
from ep.contract.rounding import ceil_div

SEQUENCES = 2


class SequenceParallel:
    limits = ep.Limits(
        layouts=("expert",),
        uneven_experts=False,
        unused_slots=False,
        refuses_other_ids=False,
        fp32_sums=False,
        delivers_ids=False,
        delivers_weights=False,
    )

    def __init__(self, group, config):
        self.limits.require(config, group.size)
        self.group, self.config = group, config
        self.local_experts = config.num_experts // group.size
        self.length = ceil_div(config.max_tokens, SEQUENCES)
        self.dispatcher = AllToAllTokenDispatcher.Config(
            num_experts=config.num_experts + group.size, top_k=config.top_k, score_before_experts=False
        ).build()
        self.dispatcher.wire_meshes(ep_mesh=mesh_of(group), tp_mesh=mesh_of(group))
        self.lengths = {"num_local_tokens_after_padding": SEQUENCES * self.length}
        if "local_seq_len_after_padding" in inspect.signature(self.dispatcher.combine).parameters:
            self.lengths["local_seq_len_after_padding"] = self.length

    def dispatch(self, x, topk_ids, topk_weights):
        require_room(self.config, x)
        below = (0, 0, 0, SEQUENCES * self.length - len(x))
        ids = pad(topk_ids.long() + topk_ids // self.local_experts, below, value=self.local_experts).contiguous()
        slots = count_slots(ids, self.dispatcher.num_experts)
        padded = pad(x, below)
        rows, counts, metadata = self.dispatcher.dispatch(padded, pad(topk_weights, below).contiguous(), ids, slots)
        *_, extra_rows = counts.tolist()
        return with_counts(rows[: len(rows) - extra_rows], counts[:-1], (metadata, padded, len(x), extra_rows))

    def combine(self, y, handle):
        metadata, padded, tokens, extra_rows = handle
        whole = self.dispatcher.combine(pad(y, (0, 0, 0, extra_rows)), metadata, padded, **self.lengths)
        dist.all_reduce(whole, group=self.group.process_group)
        own = whole.view(SEQUENCES, self.group.size, self.length, -1)[:, self.group.rank]
        return own.flatten(0, 1)[:tokens]

    def close(self):
        pass
