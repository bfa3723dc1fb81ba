"""Checks of what a backend must refuse."""

from collections.abc import Iterator
from dataclasses import replace

from ep.checks.case import BAD_IDS, BAD_TENSORS, Case
from ep.checks.catalog.design import BASIC_FORMATS, Check, Designer, Fields, Unfit, in_variants, scripted
from ep.contract.config import DTYPES, MODES, Config
from ep.contract.layout import EXPERT, RANK
from ep.contract.limits import Limits
from ep.contract.row_format import FP8_FP32


def outside_limits(designer: Designer) -> Iterator[Case]:
    """Configs that go past one of the backend's limits, by as little as they can."""
    base, limits = designer.config(), designer.limits
    changes = [*_neighbours(designer, base), *_past_each_maximum(limits, designer.ranks)]
    distinct = dict.fromkeys(replace(base, **change) for change in changes)
    outside = [config for config in distinct if limits.refusal(config, designer.ranks)]
    if not outside:
        raise Unfit("the backend declares no limit to go past")
    for config in outside:
        yield designer.case({"passthrough": False}, config=config)


def _neighbours(designer: Designer, base: Config) -> Iterator[Fields]:
    """Small changes to `base`, each of which some backend does not support."""
    limits = designer.limits
    for layout in (RANK, EXPERT):  # like the basic formats, the ones that every backend must know to refuse
        yield {"layout": layout.name}
    for mode in MODES:
        yield {"mode": mode}
    for dtype in DTYPES.values():
        yield {"dtype": dtype}
    for extra in (1, limits.hidden_multiple // 2, limits.hidden_multiple):
        yield {"hidden": base.hidden + extra}
    for row_format in (*BASIC_FORMATS, *designer.further_formats()):
        yield row_format.config_fields
    # Column-major scales differ from row-major ones only if a row has several.
    yield FP8_FP32.config_fields | {"scale_layout": "column", "hidden": 2 * max(base.hidden, FP8_FP32.group)}
    yield {"num_experts": base.num_experts + 1}
    yield {"top_k": base.top_k + 1}
    yield {"expert_alignment": 4}
    yield {"borrow": True}


def _past_each_maximum(limits: Limits, ranks: int) -> Iterator[Fields]:
    """The first size over each declared maximum that no other limit rules out."""
    if limits.max_hidden:
        yield {"hidden": _next_multiple(limits.max_hidden, limits.hidden_multiple)}
    if limits.max_experts:
        yield {"num_experts": _next_multiple(limits.max_experts, ranks)}
    if limits.max_tokens:
        yield {"max_tokens": limits.max_tokens + 1}
    if limits.max_top_k:
        yield {"top_k": limits.max_top_k + 1, "num_experts": _next_multiple(limits.max_top_k, ranks)}
    if limits.hidden_sizes:
        yield {"hidden": max(limits.hidden_sizes) + limits.hidden_multiple}
    if limits.top_ks:
        top_k = max(limits.top_ks) + 1
        yield {"top_k": top_k, "num_experts": _next_multiple(top_k, ranks)}


def _next_multiple(size: int, step: int) -> int:
    """The smallest multiple of `step` that is greater than `size`."""
    return (size // step + 1) * step


def too_many_tokens(designer: Designer) -> Iterator[Case]:
    tokens = designer.equal_tokens(designer.config().max_tokens + 1)
    yield designer.case({"tokens": tokens, "routing": "one-rank"})


def too_many_rows(designer: Designer) -> Iterator[Case]:
    """Every rank sends all its tokens to the next rank, which has room for one row fewer."""
    base = designer.config()
    rows = base.max_tokens * base.recv_layout.rows_per_token(base.top_k)
    one_rank_can_fill_all_slots = base.top_k * designer.ranks <= base.num_experts
    if rows < 2 or not one_rank_can_fill_all_slots:
        raise Unfit("the backend's limits leave no small case that overflows")
    round_ = {"tokens": designer.full_tokens(base), "routing": "remote", "spoil": "overflow"}
    yield designer.case(round_, config=designer.config(max_recv_rows=rows - 1))


def bad_tensors(designer: Designer) -> Iterator[Case]:
    for spoil in BAD_TENSORS:
        yield designer.case({"spoil": spoil, "routing": "remote"})


def bad_ids(designer: Designer) -> Iterator[Case]:
    for spoil in BAD_IDS:
        yield designer.case({"spoil": spoil})


def zero_qps_on_nodes(designer: Designer) -> Iterator[Case]:
    designer.require_two_ranks()
    yield designer.case(config=designer.config(num_qps=0, ranks_per_node=designer.target.ranks_per_node or 1))


def stale_handle(designer: Designer) -> Iterator[Case]:
    """A borrowed result always expires. An owned one expires only if the backend limits `live_results`."""
    wanted: list[Fields] = [{"borrow": True}]
    if designer.limits.live_results is not None:
        wanted.append({"borrow": False})
    for config in designer.configs(*wanted):
        yield designer.case(config=config, script="stale-handle")


REFUSALS = [
    Check(name="refusals/outside-limits", cases=outside_limits),
    *in_variants("refusals/too-many-tokens", too_many_tokens, essential=True),
    *in_variants("refusals/too-many-rows", too_many_rows, essential=True),
    Check(name="refusals/bad-tensors", cases=bad_tensors),
    *in_variants("refusals/bad-ids", bad_ids, uncommon_tier="pr"),
    Check(name="refusals/unequal-configs", cases=scripted("unequal-configs")),
    Check(name="refusals/zero-qps-on-nodes", cases=zero_qps_on_nodes),
    Check(name="refusals/stale-handle", cases=stale_handle),
]
