"""Checks of payloads and of FP8 combine. A backend that declares neither has none of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ep.checks.case import Case
from ep.checks.catalog.design import Designer, Fields, in_variants
from ep.checks.expectation import expectation
from ep.contract.config import Config
from ep.contract.limits import Limits
from ep.contract.rounding import round_up

# A token's bytes in each payload: every element size, odd widths, and one that is wider than the row and than 4 KiB.
_PAYLOAD_WIDTHS = ((6, 3, 20, 8), (1,), (4101, 2, 256, 7, 12, 24, 16, 5, 58))


def payload_fields(limits: Limits, widths: Sequence[int]) -> Fields:
    """The config's field for payloads that are as like these as the backend allows."""
    if not limits.payloads:
        return {}
    return {
        "payload_bytes": [round_up(width, limits.payload_bytes_multiple) for width in widths[: limits.max_payloads]]
    }


def payloads(designer: Designer) -> Iterator[Case]:
    """Rounds with consecutive seeds give each payload each of its dtypes."""
    limits = designer.limits
    for config in designer.configs(*(payload_fields(limits, widths) for widths in _PAYLOAD_WIDTHS)):
        # "spread" has rows of zeros, which only their payloads tell apart.
        yield designer.case(*_uneven_rounds(designer, config), {"values": "spread"}, config=config)
        if designer.is_brief:
            return
    usual = payload_fields(limits, _PAYLOAD_WIDTHS[0])
    for config in designer.configs(usual):
        strided = [{"strides": strides} for strides in ("wide", "offset", "columns")]
        yield from _supported(designer, config, [*strided, *_call_forms(designer)])
    with_others = [designer.quantised(row_format, scale_groups=2) for row_format in limits.row_formats]
    if limits.borrow:
        with_others.append({"borrow": True})
    if limits.expert_alignment:
        with_others.append({"expert_alignment": 4})
    if limits.multi_node and designer.ranks > 1 and designer.target.placement != "streams":
        with_others.append({"ranks_per_node": designer.pretend_node_size()})
    for config in designer.configs(*(usual | fields for fields in with_others)):
        yield designer.case(config=config)


def fp8_combine(designer: Designer) -> Iterator[Case]:
    """With FP8 combine, "spread" rows lie far above and far below e4m3's range whatever the seed."""
    limits = designer.limits
    # Three groups of 128 and a short one.
    usual: Fields = {
        "combine_format": "fp8",
        "hidden": min(limits.nearest_hidden(424), designer.widest_hidden() or 2**31),
    }
    config = designer.config(**usual)
    spread = {"values": "spread", "tokens": designer.full_tokens(config)}
    yield designer.case(spread, *_uneven_rounds(designer, config), {"values": "non-finite"}, config=config)
    if designer.is_brief:
        return
    forms = [*_call_forms(designer), {"bias": True}, {"unweighted": True}, {"strides": "wide"}]
    yield from _supported(designer, config, [spread | form for form in forms])

    with_others: list[Fields] = [{"dtype": torch.float16}, {"dtype": torch.float32}, {"top_k": 1}]
    with_others += [{"hidden": limits.nearest_hidden(hidden)} for hidden in (1, 7168)]
    with_others += [row_format.config_fields for row_format in limits.row_formats]
    if limits.borrow:
        with_others.append({"borrow": True})
    if limits.multi_node and designer.ranks > 1 and designer.target.placement != "streams":
        with_others.append({"ranks_per_node": designer.pretend_node_size()})
    for other in designer.configs(*(usual | fields for fields in with_others)):
        yield designer.case({"values": "spread"}, config=other)


def _uneven_rounds(designer: Designer, config: Config) -> list[Fields]:
    """A full buffer; then one rank that sends to another, while the rest have nothing; then unused slots."""
    one_sender = designer.tokens_on_one_rank(rank=designer.ranks - 1, count=min(3, config.max_tokens))
    return [
        {"tokens": designer.full_tokens(config), "routing": "one-rank"},
        {"tokens": one_sender, "routing": "one-rank"},
        {"unused": designer.some_unused_slots()},
    ]


def _call_forms(designer: Designer) -> list[Fields]:
    return [
        {"exact": False, "dirty": "nan"},
        {"again": True},
        {"repeated": True},
        {"overwrite": True, "delay": designer.ranks - 1, "repeats": 3, "vary": True},
        {"call": "split", "overwrite": True},
        {"call": "stream", "overwrite": True},
        {"call": "graph", "exact": False, "repeats": 3},
        {"hold": 1, "repeats": 2},
    ]


def _supported(designer: Designer, config: Config, rounds: Sequence[Fields]) -> Iterator[Case]:
    """One case with those of the rounds that the backend supports, if there are any."""
    case = designer.case(*rounds, config=config)
    kept = [
        round_
        for round_ in case.rounds
        if expectation(replace(case, rounds=(round_,)), designer.target).owed == "right"
    ]
    if kept:
        yield replace(case, rounds=tuple(kept))


FORMATS = [
    *in_variants("edges/payloads", payloads, uncommon_tier="pr", concerns=lambda limits: limits.payloads),
    *in_variants(
        "edges/fp8-combine", fp8_combine, uncommon_tier="pr", concerns=lambda limits: "fp8" in limits.combine_formats
    ),
]
