"""Features together. A fault that needs two of them at once must not depend on a seed that happens to draw both."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ep.checks.case import Case
from ep.checks.catalog.design import Designer, Fields, Unfit, in_variants
from ep.checks.expectation import expectation
from ep.contract.config import Config
from ep.contract.layout import LAYOUTS
from ep.contract.row_format import FP8_FP32, FP8_UE8M0

_FIRST_ROUND_OPTIONS: Fields = {
    "again": True,
    "bias": True,
    "running_counts": True,
    "unused": "some",
    "repeated": True,
    "strides": "wide",
    "int32_ids": True,
    "overwrite": True,
}
# The second round keeps the first one's options, and makes its calls in another form.
_SECOND_ROUND_OPTIONS: Fields = {
    "exact": False,
    "call": "split",
    "unweighted": True,
    "passthrough": True,
    "dirty": "nan",
}
_PREFILL_TOKENS = 260  # past the sizes at which libraries change from their decode kernels


def combinations(designer: Designer) -> Iterator[Case]:
    for config in designer.configs(*_config_fields(designer)):
        yield _with_every_option(designer, config, designer.ragged_tokens(config))


def in_large_calls(designer: Designer) -> Iterator[Case]:
    designer.require_time_for_extras()
    tokens = min(_PREFILL_TOKENS, designer.limits.max_tokens or _PREFILL_TOKENS)
    yield from _every_feature(designer, {"max_tokens": tokens}, designer.equal_tokens(tokens))


def between_nodes(designer: Designer) -> Iterator[Case]:
    designer.require_time_for_extras()
    designer.require_two_ranks()
    designer.require_one_node()
    yield from _every_feature(designer, {"ranks_per_node": designer.pretend_node_size()})


def on_three_ranks(designer: Designer) -> Iterator[Case]:
    """Or on the least rank count above three that the backend supports."""
    designer.require_time_for_extras()
    if designer.ranks >= 3:
        raise Unfit(f"every other check has {designer.ranks} ranks")
    ranks = designer.least_rank_count(3) or 3  # with none, each config is refused, and the report says why
    yield from _every_feature(designer.with_ranks(ranks), {})


def _every_feature(designer: Designer, setting: Fields, tokens: tuple[int, ...] | None = None) -> Iterator[Case]:
    """The cases of `combinations` with these config fields, and one for each feature that those leave out."""
    limits = designer.limits
    features: list[Fields] = [{}, *_config_fields(designer), {"dtype": torch.float32}]
    if limits.payloads:
        features.append({"payload_bytes": (3 * limits.payload_bytes_multiple,)})
    for combine_format in limits.combine_formats:
        features.append({"combine_format": combine_format, "hidden": limits.nearest_hidden(256)})
    for config in designer.configs(*(setting | fields for fields in features)):
        yield _with_every_option(designer, config, tokens or designer.ragged_tokens(config))
    if limits.autograd:
        config = designer.config(**setting)
        round_ = {"tokens": tokens or designer.ragged_tokens(config), "unused": designer.some_unused_slots()}
        yield designer.case(round_, config=config, script="gradients")


def _with_every_option(designer: Designer, config: Config, tokens: tuple[int, ...]) -> Case:
    first = designer.case({"values": "spread", "tokens": tokens}, config=config)
    first = _with_supported(designer, first, _FIRST_ROUND_OPTIONS)
    second = first.with_rounds(tokens=(0, *tokens[1:]), seed=designer.seed + 1)
    second = _with_supported(designer, second, _SECOND_ROUND_OPTIONS)
    return replace(first, rounds=first.rounds + second.rounds)


def _config_fields(designer: Designer) -> Iterator[Fields]:
    """Each row format, and then plain rows, with other features of a config that the backend has."""
    limits = designer.limits
    can_align = LAYOUTS[designer.fixed["layout"]].has_offsets and limits.expert_alignment
    column_scales = {"scale_layout": "column"} if limits.column_scales else {}
    borrowed = {"borrow": limits.borrow}

    def aligned_to(rows: int) -> Fields:
        return {"expert_alignment": rows} if can_align else {}

    yield designer.quantised(FP8_FP32, scale_groups=2) | column_scales | aligned_to(4)
    yield designer.quantised(FP8_UE8M0, scale_groups=2) | borrowed
    for row_format in designer.further_formats():
        yield designer.quantised(row_format, scale_groups=2) | column_scales | borrowed | aligned_to(4)
    yield {"dtype": torch.float16, "num_qps": 3} | borrowed | aligned_to(3)


def _with_supported(designer: Designer, case: Case, options: Fields) -> Case:
    """`case` with as many of the round options as the backend supports."""
    for name, value in options.items():
        candidate = case.with_rounds(**{name: value})
        if expectation(candidate, designer.target).owed == "right":
            case = candidate
    return case


COMBINATIONS = [
    *in_variants("combinations", combinations, tier="pr", essential=True),
    *in_variants("crossed/large", in_large_calls, tier="pr", uncommon_tier="nightly"),
    *in_variants("crossed/nodes", between_nodes, tier="pr", uncommon_tier="nightly"),
]
ON_THREE_RANKS = in_variants("crossed/ranks", on_three_ranks, tier="pr", uncommon_tier="nightly")
