"""The check workloads/NAME: a user's model at its real shape, in every combination that its table lists."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ep.checks.case import Case
from ep.checks.catalog.design import Check, Designer, Fields, Unfit
from ep.checks.expectation import expectation
from ep.contract.config import MODES, Config
from ep.contract.layout import LAYOUTS
from ep.contract.rounding import round_up
from ep.workloads.own import OwnWorkload, Variant, read_workloads, routing_label
from ep.workloads.table import WorkloadTable
from ep.workloads.traffic import Exchange, RankIds, count_routes
from ep.workloads.workload import DECODE_TOKENS, Workload

_CPU_VALUES = 2**20  # that a rank sends: 16 tokens of DeepSeek-V3's shape
_CPU_TOKENS = 256
_CPU_RECEIVE_BYTES = 2**27  # of a rank's rows at their capacity
_MOST_LISTED_IDS = 2**22  # a case carries its ids to the ranks
_GPU_COPIES = 7  # of the received rows, between the backend, the experts and the oracle
_GPU_SPARE_BYTES = 2**30
_ROW_STEP = 1024


def workload_checks(tables: Mapping[str, WorkloadTable]) -> list[Check]:
    return [
        Check(name=own.check_name, tier=tables[own.name].tier, cases=partial(own_workload, own))
        for own in read_workloads(tables)
    ]


def own_workload(own: OwnWorkload, designer: Designer) -> Iterator[Case]:
    """A combination outside the backend's limits is noted. A listed value that is in no other combination is unmet."""
    refused: dict[Variant, str] = {}
    seen: set[Case] = set()  # with few tokens, two token counts can give one case
    for variant in own.variants():
        try:
            cases = _cases_of(own.timed(variant), variant, designer)
        except Unfit as unfit:
            refused[variant] = str(unfit)
            designer.unfit.append(f"{own.timed(variant).name} is left out: {unfit}")
            continue
        for case in cases:
            if case not in seen:
                seen.add(case)
                yield case
    designer.unmet = _unmet(own, refused)


def _unmet(own: OwnWorkload, refused: dict[Variant, str]) -> str:
    variants = own.variants()
    # What the table asks for, and the combinations of which any one would provide it.
    asked: dict[str, Sequence[Variant]] = {"its shape": variants}
    for tokens in own.tokens:
        asked[f"{tokens} tokens"] = [variant for variant in variants if variant.tokens == tokens]
    for layout in own.layouts:
        asked[f"the {layout} layout"] = [variant for variant in variants if variant.layout == layout]
    for name in own.formats:
        asked[f"the format {name}"] = [variant for variant in variants if variant.row_format == name]
    for routing in own.routing:
        asked[f"the routing {routing_label(routing)}"] = [variant for variant in variants if variant.routing == routing]
    for what, providers in asked.items():
        if all(variant in refused for variant in providers):
            return f"the workload {own.name} is outside the backend's limits, for {what}: {refused[providers[0]]}"
    return ""


def _cases_of(workload: Workload, variant: Variant, designer: Designer) -> list[Case]:
    """A case for each layout and mode that can run the workload. Raises Unfit if none can."""
    limits = designer.limits
    layouts = [variant.layout] if variant.layout else [name for name in LAYOUTS if name in limits.layouts]
    modes = [mode for mode in MODES if mode in limits.modes]
    cases: list[Case] = []
    reasons: list[str] = []
    for layout in layouts:
        before = len(cases)
        for mode in modes:
            if mode == "latency" and workload.tokens > DECODE_TOKENS and len(cases) > before:
                continue  # nobody runs a prefill in latency mode who has the other
            try:
                cases.append(_case(replace(workload, layout=layout), mode, designer))
            except Unfit as unfit:
                reasons.append(str(unfit))
    if not cases:
        raise Unfit(reasons[0] if reasons else "the backend declares no layout or no mode")
    return cases


def _case(workload: Workload, mode: str, designer: Designer) -> Case:
    """A round with the workload's own routing, then a ragged one on the same buffer."""
    # The limits are asked about the real token count, even where fewer tokens run.
    real = designer.config(**workload.shape_fields(designer.ranks), **workload.option_fields, mode=mode)
    tokens = workload.tokens
    while tokens > 1 and not _is_small_enough(real, tokens, designer):
        tokens = _power_of_two_below(tokens)
    config, ids = _sized(real, workload, tokens, designer)
    while tokens > 1 and not _has_memory(config, designer):
        tokens = _power_of_two_below(tokens)
        config, ids = _sized(real, workload, tokens, designer)
    if tokens < workload.tokens:
        designer.unfit.append(f"ran {tokens} tokens a rank in place of {workload.tokens}, to fit this machine")

    routed: Fields = {
        "tokens": tuple(len(rank_ids) for rank_ids in ids),
        "ids": tuple(tuple(token_ids) for token_ids in np.concatenate(ids).tolist()),
    }
    case = designer.case(routed, {"unused": designer.some_unused_slots()}, config=config)
    expected = expectation(case, designer.target)
    if expected.owed != "right":
        raise Unfit(expected.why)
    return case


def _power_of_two_below(count: int) -> int:
    return 1 << ((count - 1).bit_length() - 1)


def _is_small_enough(config: Config, tokens: int, designer: Designer) -> bool:
    if designer.target.placement == "cpu":
        return tokens <= _CPU_TOKENS and tokens * config.top_k * config.hidden <= _CPU_VALUES
    return designer.ranks * tokens * config.top_k <= _MOST_LISTED_IDS


def _has_memory(config: Config, designer: Designer) -> bool:
    received_bytes = config.recv_capacity(designer.ranks) * config.hidden * config.dtype.itemsize
    if designer.target.placement == "cpu":
        return received_bytes <= _CPU_RECEIVE_BYTES
    ranks_per_gpu = 1 if designer.target.placement == "gpus" else designer.ranks
    return (_GPU_COPIES * received_bytes + _GPU_SPARE_BYTES) * ranks_per_gpu <= designer.memory_bytes


def _sized(real: Config, workload: Workload, tokens: int, designer: Designer) -> tuple[Config, RankIds]:
    """The config for so many tokens a rank, and their ids."""
    ranks, target = designer.ranks, designer.target
    node_size = ranks // target.nodes(real, ranks)
    ids = replace(workload, tokens=tokens, seed=designer.seed).expert_ids(ranks, node_size)
    config = real
    # Some libraries take only certain values of max_tokens.
    for max_tokens in (tokens, *(2**power for power in range(tokens.bit_length(), real.max_tokens.bit_length()))):
        if not target.refusal(smaller := replace(real, max_tokens=max_tokens), ranks):
            config = smaller
            break
    is_prefill = config.mode == "throughput" and tokens > _CPU_TOKENS
    if is_prefill and config.recv_layout.row_per_slot and designer.limits.max_recv_rows:
        # Room for the worst case, every slot for one rank, would take too much memory.
        rows = int(count_routes(ids, Exchange.from_config(config)).rank_slots.sum(axis=0).max())
        ragged_rows = sum(designer.ragged_tokens(config)) * config.top_k
        config = replace(config, max_recv_rows=round_up(max(rows, ragged_rows), _ROW_STEP))
    return config, ids
