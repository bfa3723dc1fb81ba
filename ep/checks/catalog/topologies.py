"""Checks on another topology than the run's own: other rank counts, and pretend nodes."""

from collections.abc import Iterator
from functools import partial

from ep.checks.case import Case
from ep.checks.catalog.design import Check, Designer, Unfit, in_variants

# Each variant crosses nodes with another lane count. Those that are not listed leave the choice to the backend.
_LANES = {("expert", "latency"): 3, ("expert", "throughput"): 1, ("rank", "latency"): 2, ("batched", "latency"): 3}


def other_ranks(ranks: int, designer: Designer) -> Iterator[Case]:
    if ranks == designer.ranks and not designer.target.ranks_per_node:
        raise Unfit(f"every other check has {ranks} ranks")
    if ranks > 3 and designer.target.placement == "processes" and designer.tier != "nightly":
        raise Unfit("processes on one GPU take turns, so this is left to the nightly tier")
    designer = designer.with_ranks(ranks)

    # First a full call in each variant. In the main one and every third, the experts do not divide evenly.
    main_variant = designer.supported_variants()[:1]
    for number, variant in enumerate(designer.variants):
        uneven = variant | {"num_experts": 3 * ranks + 2}
        wants_uneven = designer.limits.uneven_experts and (number % 3 == 0 or variant in main_variant)
        wanted = uneven if wants_uneven and designer.fits(**uneven) else variant
        for config in designer.configs(wanted):
            yield designer.case({"tokens": designer.full_tokens(config)}, config=config)

    # Then the last rank receives everything, and after that sends nothing.
    for config in designer.configs(*designer.variants):
        incast = {"tokens": designer.full_tokens(config), "routing": "one-rank", "target": ranks - 1}
        last_rank_idle = {
            "tokens": (*designer.ragged_tokens(config)[1:], 0),
            "unused": designer.some_unused_slots(),
            "values": "integers",
        }
        yield designer.case(incast, last_rank_idle, config=config)


def pretend_nodes(designer: Designer) -> Iterator[Case]:
    designer.require_one_node()
    designer.require_two_ranks()
    lanes = _LANES.get((designer.fixed["layout"], designer.fixed["mode"]))
    config = designer.config(ranks_per_node=designer.pretend_node_size(), num_qps=lanes)
    one_token = {"tokens": designer.tokens_on_one_rank(rank=0, count=1), "routing": "skip-rank"}
    yield designer.case({}, one_token, config=config)


def _on_ranks(ranks: int, *, tier: str) -> Check:
    return Check(name=f"ranks/{ranks}", tier=tier, cases=partial(other_ranks, ranks), share=0.03)


PRETEND_NODES = in_variants("nodes", pretend_nodes, tier="pr")
OTHER_RANKS = [
    *(_on_ranks(ranks, tier="pr") for ranks in (1, 2, 3, 4, 8)),
    *(_on_ranks(ranks, tier="nightly") for ranks in (5, 7, 16)),
]
