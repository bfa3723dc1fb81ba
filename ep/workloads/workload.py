"""What an exchange is asked to move. Checks, benchmarks, the gate and `ep explain` all describe it this way."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ep.contract.errors import InputError
from ep.contract.layout import LAYOUTS, RANK
from ep.contract.row_format import COMBINE_FORMATS, ROW_FORMATS
from ep.workloads import patterns, routing
from ep.workloads.loads_file import read_loads
from ep.workloads.models import Model
from ep.workloads.routing_file import read_recording
from ep.workloads.routing_name import IDS, LOADS, MODEL_GATE, RoutingName
from ep.workloads.traffic import Exchange, RankIds

PREFILL_TOKENS = 4096
DECODE_TOKENS = 128

_USUAL_SKEW = 4


def usual_skew(model: Model, ranks: int, ranks_per_node: int) -> float:
    return min(_USUAL_SKEW, routing.largest_skew(ranks, model.top_k, model.num_experts, ranks_per_node))


@dataclass(frozen=True, kw_only=True)
class Workload:
    """It says nothing about the machine or the backend, and holds only plain values, so it can be sent to a rank."""

    model: Model
    tokens: int  # on each rank or, if the routing makes them differ, on the busiest
    routing: str = MODEL_GATE  # as RoutingName reads it
    # For "skewed": the first rank of each node gets this many times its share of the slots.
    # None is the usual skew, or the largest that the shape allows if that is less.
    skew: float | None = None
    seed: int = 0
    layout: str = RANK.name
    row_format: str | None = None  # a name in ROW_FORMATS; None sends rows as they are
    combine_format: str | None = None
    payload_bytes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS:
            raise InputError(f"the layout must be one of {', '.join(LAYOUTS)}, not {self.layout!r}")
        if self.row_format is not None and self.row_format not in ROW_FORMATS:
            raise InputError(f"the row format must be one of {', '.join(ROW_FORMATS)}, not {self.row_format!r}")
        if self.combine_format not in (None, *COMBINE_FORMATS):
            raise InputError(f"the combine format must be {' or '.join(COMBINE_FORMATS)}, not {self.combine_format!r}")

    @property
    def routing_name(self) -> RoutingName:
        return RoutingName.parse(self.routing)

    @property
    def recorded(self) -> bool:
        """Whether the expert ids come from a file."""
        return self.routing_name.kind == IDS

    def layer(self, ranks: int) -> Model:
        """The shape that is dispatched: the model's, unless its shared experts are fused into the exchange."""
        if self.routing_name.kind == "shared-expert":
            return patterns.with_fused_shared_experts(self.model, ranks)
        return self.model

    def shape_fields(self, ranks: int) -> dict[str, Any]:
        """The sizes, as fields of a Config."""
        model = self.layer(ranks)
        return {
            "num_experts": model.num_experts,
            "top_k": model.top_k,
            "hidden": model.hidden,
            "max_tokens": self.tokens,
        }

    @property
    def option_fields(self) -> dict[str, Any]:
        """The layout and what travels, as fields of a Config."""
        fields: dict[str, Any] = {"layout": self.layout}
        if self.row_format is not None:
            fields |= ROW_FORMATS[self.row_format].config_fields
        if self.combine_format is not None:
            fields["combine_format"] = self.combine_format
        if self.payload_bytes:
            fields["payload_bytes"] = self.payload_bytes
        return fields

    def exchange(self, ranks: int, **others: Any) -> Exchange:
        """The byte model's view of this workload. `others` are further fields of Exchange, such as the mode."""
        fields = self.option_fields | others
        return Exchange(num_experts=self.layer(ranks).num_experts, hidden=self.model.hidden, **fields)

    def expert_ids(self, ranks: int, ranks_per_node: int) -> RankIds:
        """Each rank's [tokens, top_k], the same every time. They are one array if every rank has `tokens`."""
        name, model, tokens, seed = self.routing_name, self.model, self.tokens, self.seed
        if name.kind == IDS:
            layer_ids, _ = read_recording(self.routing).least_balanced_layer()
            return routing.deal(layer_ids, ranks, tokens)
        if name.kind in (LOADS, "zipf"):
            return patterns.by_loads(ranks, tokens, model.top_k, self._loads(), seed=seed)
        if name.kind == "incast":
            return patterns.incast(ranks, tokens, model.top_k, model.num_experts, seed=seed)

        generated = name.kind if name.kind in routing.GENERATED else routing.gate_routing(model)
        skew = usual_skew(model, ranks, ranks_per_node) if self.skew is None else self.skew
        ids = routing.generate(
            generated, model, ranks=ranks, tokens=tokens, ranks_per_node=ranks_per_node, skew=skew, seed=seed
        )
        if name.kind == "dropping":
            return patterns.drop_over_capacity(ids, model.num_experts, name.number)
        if name.kind == "shared-expert":
            return patterns.fuse_shared_experts(ids, model)
        counts = self.token_counts(ranks)
        if min(counts) < tokens:
            return [rank_ids[:count] for rank_ids, count in zip(ids, counts, strict=True)]
        return ids

    def token_counts(self, ranks: int) -> list[int]:
        """Each rank's tokens. The busiest has `tokens`."""
        if self.routing_name.kind == "uneven":
            return patterns.uneven_tokens(ranks, self.tokens, seed=self.seed)
        if self.routing_name.kind == "mostly-idle":
            return patterns.mostly_idle_tokens(ranks, self.tokens, seed=self.seed)
        return [self.tokens] * ranks

    def _loads(self) -> np.ndarray:
        name, num_experts = self.routing_name, self.model.num_experts
        if name.file is None:
            return patterns.zipf_loads(num_experts, name.number, seed=self.seed)
        loads = read_loads(name.file)
        if len(loads) != num_experts:
            raise InputError(f"{name.file} has the loads of {len(loads)} experts, but the model has {num_experts}")
        return loads
