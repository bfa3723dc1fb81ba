"""Megatron-Core's dispatchers before they had their present interface, on CPU ranks. docs/peers.md has the commands."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer.moe import token_dispatcher
from torch.nn.functional import pad

import ep
from ep.backends.adapting import require_room
from ep.backends.libraries.frameworks import with_counts

LIMITS = ep.Limits(
    placements=("cpu",),
    layouts=("expert",),
    uneven_experts=False,
    refuses_other_ids=False,
    rounding_steps=3,
    fp32_sums=False,
    delivers_ids=False,
    delivers_weights=False,
    sub_groups=False,  # its groups are global
    autograd=True,
)


@cache
def stand_in_for_cuda():
    """Replace the device, and the three calls that a CPU or Gloo lacks: integer histc, and two uneven collectives."""
    histc, all_gather = torch.histc, dist.all_gather

    def uneven_all_gather(parts, own, group=None):
        if not own.is_floating_point():
            return all_gather(parts, own, group=group)
        parts[group.rank()].copy_(own)
        for source, part in enumerate(parts):
            dist.broadcast(part, group_src=source, group=group)

    def uneven_reduce_scatter(own, parts, group):
        whole = torch.cat(parts)
        dist.all_reduce(whole, group=group)
        own.copy_(whole.split([len(part) for part in parts])[group.rank()])

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.current_stream = lambda: SimpleNamespace(synchronize=lambda: None)
    torch.histc = lambda ids, **options: histc(ids.float(), **options)
    dist.all_gather, dist.reduce_scatter = uneven_all_gather, uneven_reduce_scatter


def layer_config(config, **sizes):
    stand_in_for_cuda()
    if not parallel_state.model_parallel_is_initialized():
        parallel_state.initialize_model_parallel(**sizes)
    layer = token_dispatcher.TransformerConfig(
        num_layers=1,
        num_attention_heads=2,
        hidden_size=2 * config.hidden,  # no dispatcher reads it, but the heads must divide it
        num_moe_experts=config.num_experts,
        add_bias_linear=False,
        sequence_parallel="tensor_model_parallel_size" in sizes,
        **sizes,
    )
    layer.moe_router_topk = config.top_k
    return layer


class AllGather:
    """February 2024, when b6ce193888 fixed a wrong gradient. Batches are padded with tokens that choose no expert."""

    limits = replace(LIMITS, top_ks=range(2, 9), rank_counts=range(2, 9), unused_slots=False)

    def __init__(self, group, config):
        self.limits.require(config, group.size)
        self.config = config
        local = config.num_experts // group.size
        held = list(range(group.rank * local, (group.rank + 1) * local))
        layer = layer_config(config, expert_model_parallel_size=group.size)
        self.dispatcher = token_dispatcher.MoEDroplessTokenDispatcher(local, held, layer)

    def dispatch(self, x, topk_ids, topk_weights):
        require_room(self.config, x)
        below = (0, 0, 0, self.config.max_tokens - len(x))
        rows, counts, *route = self.dispatcher.token_permutation(
            pad(x, below)[:, None], pad(topk_weights, below), pad(topk_ids.long(), below, value=-1)
        )
        return with_counts(rows, counts.to(x.device), (route, len(x)))

    def combine(self, y, handle):
        route, tokens = handle
        out, _ = self.dispatcher.token_unpermutation(y, *route)
        return out[:tokens, 0]

    def close(self):
        pass


class TensorParallelAllToAll:
    """March 2025, when 54d4b3ddbb fixed a wrong result. Pairs of ranks share their experts by tensor parallelism.

    Both ranks of a pair get all its rows, and their outputs are summed. Here each computes half of the pair's experts,
    and gives zeros for the other half.
    """

    limits = replace(LIMITS, rank_counts=(4,), repeated_ids=False, unused_slots=False)

    def __init__(self, group, config):
        self.limits.require(config, group.size)
        self.config = config
        pair, self.half = divmod(group.rank, 2)
        local = config.num_experts // 2
        layer = layer_config(config, expert_model_parallel_size=2, tensor_model_parallel_size=2)
        self.dispatcher = token_dispatcher.MoEAlltoAllTokenDispatcher(
            local, list(range(pair * local, (pair + 1) * local)), layer
        )

    def dispatch(self, x, topk_ids, topk_weights):
        probs = topk_weights.new_zeros(len(x), self.config.num_experts).scatter(1, topk_ids.long(), topk_weights)
        routing_map = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, topk_ids.long(), True)
        rows, counts = self.dispatcher.token_permutation(x, probs, routing_map)
        counts = counts.view(2, -1)
        halves = rows.split(counts.sum(dim=1).tolist())
        other_rows = len(halves[1 - self.half])
        return with_counts(halves[self.half], counts[self.half].to(x.device), other_rows)

    def combine(self, y, other_rows):
        zeros = (0, 0, other_rows, 0) if self.half else (0, 0, 0, other_rows)
        out, _ = self.dispatcher.token_unpermutation(pad(y, zeros))
        return out.to(y.dtype)

    def close(self):
        pass
