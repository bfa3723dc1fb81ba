"""What a backend declares that it supports."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

import torch

from ep.contract.config import Config
from ep.contract.errors import InputError, UnsupportedError
from ep.contract.rounding import round_up
from ep.contract.row_format import ROW_FORMATS, RowFormat
from ep.contract.topology import Topology

PLACEMENTS = ("cpu", "processes", "streams", "gpus")

Rule = tuple[str, Callable[[Config, int], object]]
Weighting = Literal["combine", "caller", "nobody"]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The suite tests a backend inside these limits, and tests that it refuses cleanly outside them.

    The defaults are the basic contract: rank layout, throughput mode, any shape, no optional feature.
    """

    placements: Collection[str] = ("cpu", "processes", "gpus")
    layouts: Collection[str] = ("rank",)
    modes: Collection[str] = ("throughput",)
    dtypes: Collection[torch.dtype] = (torch.bfloat16, torch.float16, torch.float32)

    # Shapes. None is no limit.
    rank_counts: Collection[int] | None = None
    hidden_multiple: int = 1
    hidden_sizes: Collection[int] | None = None  # only these
    max_hidden: int | None = None
    top_ks: Collection[int] | None = None  # only these
    max_top_k: int | None = None
    max_experts: int | None = None
    max_tokens: int | None = None
    uneven_experts: bool = True  # num_experts need not be a multiple of the rank count
    compiles_each_shape: bool = False  # the suite then draws few configs and many routings

    # Inputs and results.
    repeated_ids: bool = True  # a token may choose one expert in several slots
    unused_slots: bool = True  # an id may be -1
    refuses_other_ids: bool = True  # ids that those two exclude give an error or a right result, and so may be tried
    strided_inputs: bool = True  # inputs need not be contiguous
    row_order: Literal["source", "any"] = "any"  # "source": by expert, source rank, token and slot
    slots_in_place: bool = True  # in the rank layout, each id and weight stays in the column that the sender gave it
    # How often combine may round a value to config.dtype, counting the result. On several nodes one more is allowed.
    rounding_steps: int = 2
    fp32_sums: bool = True  # if not, sums are kept in config.dtype, and each addition rounds once more
    weights_applied_by: Literal["combine", "caller"] = "combine"  # in the expert layout
    # Whether a result in the expert layout has these. The rank layout always needs them, and the batched one never.
    delivers_ids: bool = True  # Dispatched.topk_ids, which say no more than the offsets and the counts
    delivers_weights: bool = True  # Dispatched.topk_weights; if not, they stay at the sender until combine
    live_results: int | None = 1  # dispatches that may be awaiting their combine
    live_borrowed: int = 1  # the same with borrow=True; a borrowed result also ends at its own combine
    two_buffers: bool = True  # a second backend can be built while the first is open
    sub_groups: bool = True  # the group may be only a part of the world
    recomputation: bool = True  # with `autograd`, the calls work under activation checkpointing

    # Optional features.
    fp8: Collection[str] = ()  # the values of Config.row_format that dispatch can quantise to
    fp8_passthrough: Collection[str] = ()  # those that it takes quantised already: dispatch(x, ..., scales=)
    column_scales: bool = False
    combine_formats: Collection[str] = ()  # the values of Config.combine_format
    payloads: bool = False  # dispatch(payloads=)
    max_payloads: int | None = None  # tensors in one call
    payload_bytes_multiple: int = 1  # of a token's bytes in each
    expert_alignment: bool = False
    borrow: bool = False
    combine_buffer: bool = False  # combine_buffer(handle), which combine reads in place
    max_recv_rows: bool = False  # the limit is enforced
    sync_free: bool = False  # dispatch(exact=False)
    graphs: bool = False  # sync-free calls can be captured in a CUDA graph
    cached_handle: bool = False  # dispatch(x, handle=)
    bias: bool = False  # combine(bias=)
    unweighted: bool = False  # combine(weighted=False)
    running_counts: bool = False  # dispatch(running_counts=)
    split: bool = False  # start_dispatch and start_combine
    side_stream: bool = False  # the same, with stream=
    autograd: bool = False
    expert_maps: bool = False  # Config.expert_map, with each expert on one rank
    replicas: bool = False  # an expert map may also put an expert on several ranks
    rank_masks: bool = False  # set_active_ranks(mask)
    masked_ranks_rejoin: bool = False  # a later mask may bring back a rank that has been masked
    multi_node_masks: bool = False  # masks work between nodes too
    multi_node: bool = False
    multi_node_nvlink: bool = False  # the hosts of one NVLink domain, as in a GB200 rack, are one node to it
    checks_input: bool = False  # bad tensors, bad ids and unequal configs raise ep.Error
    bounded_waits: bool = False  # a missing peer raises ep.Error after config.timeout_s
    plain_results: bool = False  # a kernel can take the pointer of each tensor that dispatch returns
    age_counters: bool = False  # age_counters(round_trips), for tests
    # These two must hold under torch.use_deterministic_algorithms(True), which a backend may take as its switch.
    deterministic: bool = False  # the same inputs give the rows in the same order, and the same bits from combine
    batch_invariant: bool = False  # a token's bits from combine do not depend on its rank, place or neighbours

    # What the fields above cannot say.
    # Fields that are narrower above so many ranks, such as {8: {"hidden_multiple": 256}}.
    above_ranks: Mapping[int, Mapping[str, Any]] = field(default_factory=dict, hash=False)
    # What else is not supported: its name, and a function of (config, ranks) that is true of it.
    rules: Sequence[Rule] = ()

    def __post_init__(self) -> None:
        for name in ("hidden_sizes", "top_ks"):
            sizes = getattr(self, name)
            if sizes is not None and not _are_sizes(sizes):
                raise InputError(f"{name} must be None or a collection of positive integers, not {sizes!r}")
        if self.weights_applied_by == "caller" and not self.delivers_weights:
            raise InputError('weights_applied_by="caller" needs delivers_weights: the caller must have them to apply')
        for feature, basis in (
            ("replicas", "expert_maps"),
            ("masked_ranks_rejoin", "rank_masks"),
            ("multi_node_masks", "rank_masks"),
        ):
            if getattr(self, feature) and not getattr(self, basis):
                raise InputError(f"{feature}=True needs {basis}=True")
        names = {declared.name for declared in fields(self)} - {"above_ranks"}
        for ranks, changes in self.above_ranks.items():
            if type(ranks) is not int or not isinstance(changes, Mapping):
                raise InputError("above_ranks must map a rank count to fields, as in {8: {'hidden_multiple': 256}}")
            if unknown := sorted(changes.keys() - names):
                raise InputError(f"above_ranks[{ranks}] has {unknown[0]!r}, which is not a field that it can change")
        for rule in self.rules:
            if not (isinstance(rule, Sequence) and len(rule) == 2 and callable(rule[1])):
                raise InputError(f"each rule must be a pair of a text and a function of (config, ranks), not {rule!r}")

    def for_ranks(self, ranks: int) -> "Limits":
        """These limits as they are on `ranks` ranks, with `above_ranks` applied."""
        changes: dict[str, Any] = {}
        for threshold in sorted(self.above_ranks):
            if ranks > threshold:
                changes.update(self.above_ranks[threshold])
        return replace(self, **changes) if changes else self

    def nearest_hidden(self, hidden: int) -> int:
        """`hidden` rounded up to `hidden_multiple`, or else to one of `hidden_sizes`, but at most their largest."""
        if self.hidden_sizes:
            return min((size for size in self.hidden_sizes if size >= hidden), default=max(self.hidden_sizes))
        return round_up(hidden, self.hidden_multiple)

    @property
    def row_formats(self) -> list[RowFormat]:
        """The quantised formats that dispatch can deliver, whether it quantises the rows or is given them so."""
        return [row_format for name, row_format in ROW_FORMATS.items() if name in (*self.fp8, *self.fp8_passthrough)]

    def quantises(self, row_format: RowFormat) -> bool:
        """Whether dispatch can itself quantise rows to this format."""
        return row_format.name in self.fp8

    def passes_through(self, row_format: RowFormat) -> bool:
        """Whether dispatch takes rows that are in this format already, with their `scales=`."""
        return row_format.name in self.fp8_passthrough

    def needs_passthrough(self, config: Config) -> bool:
        """Whether the caller must quantise the rows for `config`, because dispatch cannot."""
        return config.quantisation is not None and not self.quantises(config.quantisation)

    def who_weights(self, config: Config, *, weighted: bool = True) -> Weighting:
        """Who multiplies the experts' output by the routing weights. `weighted` is the option of combine."""
        if weighted and config.recv_layout.weighted_combine:
            return "combine" if config.recv_layout.batch_per_expert else self.weights_applied_by
        return "nobody"

    def roundings(self, config: Config) -> int:
        """How often combine may round a value to the dtype on one node."""
        return self.rounding_steps if self.fp32_sums else self.rounding_steps + config.top_k - 1

    def routing_fields(self, config: Config) -> list[str]:
        """Which of `topk_ids` and `topk_weights` a result for `config` must have."""
        layout = config.recv_layout
        if layout.batch_per_expert:
            return []
        declared = {"topk_ids": self.delivers_ids, "topk_weights": self.delivers_weights}
        return [name for name, is_delivered in declared.items() if is_delivered or not layout.grouped_by_expert]

    def refusal(self, config: Config, ranks: int) -> str | None:
        """Why `config` on `ranks` ranks is outside these limits, or None if it is inside."""
        limits = self.for_ranks(ranks)
        if reason := limits._refusal_by_field(config, ranks):
            return reason
        for what, is_outside in limits.rules:
            if is_outside(config, ranks):
                return f"does not support {what}"
        return None

    def _refusal_by_field(self, config: Config, ranks: int) -> str | None:
        row_format, named_format = config.quantisation, ROW_FORMATS[config.scale_format]
        nodes = Topology(ranks=ranks).nodes(config.ranks_per_node)
        # Each thing that a backend might not support, and whether it is both needed here and not supported.
        is_outside = {
            f"the {config.layout} layout": config.layout not in self.layouts,
            f"{config.mode} mode": config.mode not in self.modes,
            str(config.dtype): config.dtype not in self.dtypes,
            f"{ranks} ranks": self.rank_counts is not None and ranks not in self.rank_counts,
            f"a hidden size that is no multiple of {self.hidden_multiple}": config.hidden % self.hidden_multiple,
            f"a hidden size over {self.max_hidden}": _over(config.hidden, self.max_hidden),
            f"top-k over {self.max_top_k}": _over(config.top_k, self.max_top_k),
            f"hidden sizes other than {_listed(self.hidden_sizes)}": _not_among(config.hidden, self.hidden_sizes),
            f"top-k values other than {_listed(self.top_ks)}": _not_among(config.top_k, self.top_ks),
            f"over {self.max_experts} experts": _over(config.num_experts, self.max_experts),
            f"over {self.max_tokens} tokens a rank": _over(config.max_tokens, self.max_tokens),
            "expert maps": config.expert_map is not None and not self.expert_maps,
            "replicas of an expert": config.has_replicas and not self.replicas,
            "an uneven split of experts": not self.uneven_experts and not config.experts_on(ranks).is_even,
            named_format.description: row_format and named_format not in self.row_formats,
            "column-major scales": row_format and config.scale_layout == "column" and not self.column_scales,
            f"combine_format={config.combine_format!r}": config.combine_format not in (None, *self.combine_formats),
            "payloads": config.payload_bytes and not self.payloads,
            f"over {self.max_payloads} payloads": _over(len(config.payload_bytes), self.max_payloads),
            f"a payload whose bytes are no multiple of {self.payload_bytes_multiple}": any(
                width % self.payload_bytes_multiple for width in config.payload_bytes
            ),
            "expert_alignment": config.expert_alignment > 1 and not self.expert_alignment,
            "borrowed results": config.borrow and not self.borrow,
            "max_recv_rows": config.max_recv_rows is not None and not self.max_recv_rows,
            "several nodes": nodes > 1 and not self.multi_node,
        }
        for what, outside in is_outside.items():
            if outside:
                return f"does not support {what}"
        return None

    def require(self, config: Config, ranks: int) -> None:
        """Raise ep.Error unless `config` on `ranks` ranks is inside these limits."""
        config.experts_on(ranks)  # raises if the expert map is for another rank count
        if reason := self.refusal(config, ranks):
            raise UnsupportedError(f"this backend {reason}")


def _over(value: int, limit: int | None) -> bool:
    return limit is not None and value > limit


def _not_among(value: int, allowed: Collection[int] | None) -> bool:
    return allowed is not None and value not in allowed


def _listed(values: Collection[int] | None) -> str:
    return ", ".join(map(str, sorted(values or ())))


def _are_sizes(values: object) -> bool:
    return isinstance(values, Collection) and len(values) > 0 and all(type(size) is int and size > 0 for size in values)
