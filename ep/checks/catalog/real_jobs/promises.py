"""Checks of what a backend may promise beyond right results: the same bits, and counters that wrap safely."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ep.checks.case import Case
from ep.checks.catalog.design import COMMON_VARIANTS, Check, Designer, Fields, Unfit, in_variants
from ep.contract.config import Config

_LEAST_RANKS = 3  # a sum of two terms is the same in either order
_RANK_COUNTS = (3, 4, 6, 8)
_LARGE_BATCH = 300
_SMALL_BATCH = 16


def determinism(designer: Designer) -> Iterator[Case]:
    """The same call again and again, while the ranks take turns at being late."""
    _require(designer, "deterministic")
    designer = _with_enough_ranks(designer)
    for config in _configs(designer):
        # A late rank costs time, so only the usual dtype on the run's own nodes has one.
        is_plain = config.dtype != torch.float32 and config.ranks_per_node == designer.target.ranks_per_node
        late: tuple[int, ...] = (0, designer.ranks - 1) if is_plain or len(designer.limits.dtypes) == 1 else ()
        rounds: list[Fields] = [{"repeats": 3}, *({"delay": rank} for rank in late)]
        case = designer.case(*rounds, config=config, script="determinism")
        yield case.with_rounds(tokens=designer.full_tokens(config))


def batch_invariance(designer: Designer) -> Iterator[Case]:
    """The first round's tokens come again on every rank, in other places, in large batches and alone."""
    _require(designer, "batch_invariant")
    designer = _with_enough_ranks(designer)
    for config in _configs(designer):
        small = designer.equal_tokens(min(_SMALL_BATCH, config.max_tokens))
        rounds: list[Fields] = [{}, {"tokens": designer.full_tokens(config)}, {"tokens": small}]
        rounds.append({"tokens": designer.equal_tokens(1), "repeats": 2})
        rounds.append({"tokens": designer.tokens_on_one_rank(rank=designer.ranks - 1, count=1), "repeats": 2})
        if designer.limits.sync_free and config.mode == "throughput":
            rounds.append({"tokens": small, "exact": False})
        yield designer.case(*rounds, config=config, script="batch-invariance")


def old_counters(designer: Designer) -> Iterator[Case]:
    """The counters wrap halfway through each case: after an odd number of round trips, and after an even one."""
    _require(designer, "age_counters")
    if designer.is_slow:  # each round trip is slow, the more so with a delay
        yield designer.case({"repeats": 3}, script="old-counters")
        return
    tokens = designer.full_tokens(designer.config())
    yield designer.case({"tokens": tokens, "repeats": 6, "delay": designer.ranks - 1}, script="old-counters")
    yield designer.case({"tokens": tokens, "repeats": 4, "vary": True, "delay": 0}, script="old-counters")


def _require(designer: Designer, promise: str) -> None:
    if not getattr(designer.limits, promise):
        raise Unfit(f"the backend does not declare {promise}")


def _with_enough_ranks(designer: Designer) -> Designer:
    if designer.ranks >= _LEAST_RANKS:
        return designer
    for ranks in _RANK_COUNTS:
        if designer.limits.rank_counts is None or ranks in designer.limits.rank_counts:
            return designer.with_ranks(ranks)
    raise Unfit(f"it needs {_LEAST_RANKS} ranks or more")


def _configs(designer: Designer) -> Iterator[Config]:
    """Each variant, with enough slots for a token to go to three ranks, and to three experts of one rank."""
    limits = designer.limits
    top_ks = [top_k for top_k in sorted(limits.top_ks or range(1, 7)) if top_k <= (limits.max_top_k or top_k)]
    top_k = next((top_k for top_k in top_ks if top_k >= 6), top_ks[-1])
    most_tokens = _SMALL_BATCH if designer.target.interpreted else _LARGE_BATCH
    shape = {"top_k": top_k, "max_tokens": min(most_tokens, limits.max_tokens or most_tokens)}
    for variant in designer.supported_variants():
        if designer.is_slow and variant not in COMMON_VARIANTS:
            continue
        config = designer.first_config(variant | shape, variant)
        if config is None:
            continue
        yield config
        if designer.is_crowded and variant not in COMMON_VARIANTS:
            continue
        others = [replace(config, dtype=torch.float32)] if config.dtype != torch.float32 else []
        if designer.target.nodes(config, designer.ranks) == 1:
            others.append(replace(config, ranks_per_node=1))
        yield from (other for other in others if not designer.target.refusal(other, designer.ranks))


OLD_COUNTERS = in_variants("old-counters", old_counters, tier="pr")
SAME_BITS = [
    Check(name="same-bits/determinism", cases=determinism, tier="pr"),
    Check(name="same-bits/batch-invariance", cases=batch_invariance, tier="pr"),
]
