"""Megatron-Core's all-to-all and all-gather token dispatchers. It translates and never repairs.

Megatron routes by a boolean [tokens, experts] map, with a weight for each entry. The weights travel with the rows,
and the experts apply them. A dispatcher keeps its routing in itself, so it has one live result.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch.nn.functional import pad

from ep.backends.adapting import OwnHandle, admit, require_room, still_open
from ep.backends.libraries.frameworks import FRAMEWORK_LIMITS, SLOTS_SENT_DIRECTLY, transport_of, with_counts
from ep.backends.libraries.installed import Api, Library
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.wire import Direction, Wire

_MODULE = "megatron.core.transformer.moe.token_dispatcher"
LIBRARY = Library(
    name="Megatron-Core",
    apis=(Api(_MODULE, "ProcessGroupCollection", "0.15 to 0.21"),),
    install="pip install megatron-core",
    least_capability=8,
    subpackage="megatron.core",
)


@dataclass(kw_only=True, eq=False)
class MegatronResult(OwnHandle):
    rows: torch.Tensor
    tokens_per_expert: torch.Tensor
    """On the host."""
    probs: torch.Tensor
    tokens: int


class Megatron:
    """`MoEAlltoAllTokenDispatcher` in dropless training, where it takes every token to have top-k experts."""

    limits: ClassVar[Limits] = replace(
        FRAMEWORK_LIMITS,
        placements=("processes", "gpus"),
        repeated_ids=False,
        row_order="source",
        rounding_steps=1,
        weights_applied_by="caller",
        delivers_weights=True,
        live_results=1,
    )
    dispatcher_class = "MoEAlltoAllTokenDispatcher"
    options: ClassVar[dict[str, Any]] = {"moe_token_dispatcher_type": "alltoall"}
    """Fields of Megatron's `TransformerConfig`. A subclass may add others, such as `moe_permute_fusion`."""

    @staticmethod
    def unavailable() -> str | None:
        return LIBRARY.unavailable()

    @staticmethod
    def preload() -> None:
        LIBRARY.api()

    def __init__(self, group: Group, config: Config) -> None:
        self.group, self.config = Group.of(group), config
        group = self.group
        admit(self, self.limits, group, config)
        from megatron.core.transformer.moe import token_dispatcher

        self.library = token_dispatcher
        layer = token_dispatcher.TransformerConfig(
            num_layers=1,
            num_attention_heads=1,
            hidden_size=config.hidden,
            num_moe_experts=config.num_experts,
            moe_ffn_hidden_size=config.hidden,
            moe_router_topk=config.top_k,
            moe_router_pre_softmax=True,  # the router's affair, but top-1 is refused without it
            expert_model_parallel_size=group.size,
            add_bias_linear=False,
            **self.options,
        )
        groups = token_dispatcher.ProcessGroupCollection(
            ep=group.process_group, tp_ep=group.process_group, expt_tp=None
        )
        local_experts = config.num_experts // group.size
        first = group.rank * local_experts
        self.dispatcher = getattr(token_dispatcher, self.dispatcher_class)(
            local_experts, list(range(first, first + local_experts)), config=layer, pg_collection=groups
        )

    def describe(self) -> dict[str, str]:
        return {"library": LIBRARY.describe(), "module": self.library.__file__, "transport": transport_of(self.group)}

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        return SLOTS_SENT_DIRECTLY

    def dispatch(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> MegatronResult:
        return self._dispatch(x, *self._routing_map(topk_ids, topk_weights), tokens=len(x))

    def to_contract(self, result: MegatronResult) -> Dispatched:
        dispatched = with_counts(result.rows, result.tokens_per_expert.to(self.group.device), handle=result)
        dispatched.topk_weights = result.probs[:, None]
        return dispatched

    def combine(self, y: torch.Tensor, handle: MegatronResult) -> torch.Tensor:
        dispatcher = still_open(self.dispatcher)
        returned = dispatcher.token_combine(dispatcher.combine_preprocess(y))
        out: torch.Tensor = dispatcher.combine_postprocess(returned)
        return out

    def close(self) -> None:
        self.dispatcher = None

    def _routing_map(self, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The map and the weights, as Megatron's router gives them. Unused slots land in a column that is cut off."""
        experts = self.config.num_experts
        columns = topk_ids.long().where(topk_ids >= 0, experts)
        probs = topk_weights.new_zeros(len(topk_ids), experts + 1).scatter(1, columns, topk_weights)
        routing_map = torch.zeros_like(probs, dtype=torch.bool).scatter_(1, columns, True)
        return routing_map[:, :experts].contiguous(), probs[:, :experts].contiguous()

    def _dispatch(self, x: torch.Tensor, routing_map: torch.Tensor, probs: torch.Tensor, tokens: int) -> MegatronResult:
        dispatcher = still_open(self.dispatcher)
        rows, probs = dispatcher.dispatch_preprocess(x, routing_map, probs)
        rows, probs = dispatcher.token_dispatch(rows, probs)
        rows, tokens_per_expert, probs = dispatcher.dispatch_postprocess(rows, probs)
        return MegatronResult(rows=rows, tokens_per_expert=tokens_per_expert, probs=probs, tokens=tokens)


class MegatronDropping(Megatron):
    """The same dispatcher when the router drops tokens at a capacity. A dropped slot is an unused one.

    Only the router applies the capacity. The dispatcher just counts the map's entries once a factor is set.
    """

    limits: ClassVar[Limits] = replace(Megatron.limits, unused_slots=True)
    options: ClassVar[dict[str, Any]] = Megatron.options | {"moe_expert_capacity_factor": 1.0}


class MegatronAllGather(Megatron):
    """`MoEAllGatherTokenDispatcher`. Every rank must have as many tokens, so batches are padded to `max_tokens`."""

    limits: ClassVar[Limits] = replace(Megatron.limits, unused_slots=True)
    dispatcher_class = "MoEAllGatherTokenDispatcher"
    options: ClassVar[dict[str, Any]] = {"moe_token_dispatcher_type": "allgather"}

    def __init__(self, group: Group, config: Config) -> None:
        super().__init__(group, config)
        from megatron.core import parallel_state

        # It gathers into the one buffer of the process, which `initialize_model_parallel` would have made.
        if parallel_state._GLOBAL_MEMORY_BUFFER is None:
            parallel_state._set_global_memory_buffer()

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        return Wire(scale_up="padded", scale_out="padded", forwards=False)

    def dispatch(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> MegatronResult:
        require_room(self.config, x)
        routing_map, probs = self._routing_map(topk_ids, topk_weights)
        below = (0, 0, 0, self.config.max_tokens - len(x))
        return self._dispatch(pad(x, below), pad(routing_map, below), pad(probs, below), tokens=len(x))

    def combine(self, y: torch.Tensor, handle: MegatronResult) -> torch.Tensor:
        return super().combine(y, handle)[: handle.tokens]
