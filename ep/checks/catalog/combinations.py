"""Features together. A fault that needs two of them at once must not depend on a seed that happens to draw both."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ep.checks.case import Case
from ep.checks.catalog.design import Designer, Fields, in_variants
from ep.checks.expectation import expectation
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


def combinations(designer: Designer) -> Iterator[Case]:
    for config in designer.configs(*_config_fields(designer)):
        first = designer.case({"values": "spread"}, config=config)
        first = _with_supported(designer, first, _FIRST_ROUND_OPTIONS)
        first_rank_idle = (0, *designer.ragged_tokens(config)[1:])
        second = first.with_rounds(tokens=first_rank_idle, seed=designer.seed + 1)
        second = _with_supported(designer, second, _SECOND_ROUND_OPTIONS)
        yield replace(first, rounds=first.rounds + second.rounds)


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


COMBINATIONS = in_variants("combinations", combinations, tier="pr", essential=True)
