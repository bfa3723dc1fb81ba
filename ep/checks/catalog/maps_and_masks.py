"""Checks of where slots go: expert maps, replicas, and masks that leave ranks out."""

from collections.abc import Iterator, Sequence
from operator import attrgetter

import numpy as np

from ep.checks.case import Case
from ep.checks.catalog.design import Designer, Fields, in_variants
from ep.contract.config import Config

_EXPERTS_PER_RANK = 4
_MASK_RANKS = 3  # the fewest on which one rank is masked while two others still exchange rows

Experts = Sequence[Sequence[int]]  # each rank's


def round_robin(ranks: int) -> Experts:
    return [range(rank, _EXPERTS_PER_RANK * ranks, ranks) for rank in range(ranks)]


def shuffled(ranks: int, seed: int) -> Experts:
    """Equal counts. Whatever the seed, local ids run against the experts' own order."""
    experts = np.random.default_rng(seed).permutation(_EXPERTS_PER_RANK * ranks).reshape(ranks, -1)
    return [sorted(held, reverse=True) for held in experts.tolist()]


def lopsided(ranks: int, seed: int) -> Experts:
    """The first rank holds no expert, and the last holds twice its share."""
    first, *others = shuffled(ranks, seed)
    if not others:
        return [first]
    return [[], *others[:-1], [*others[-1], *first]]


def with_replicas(ranks: int, seed: int) -> Experts:
    """Equal counts. Expert 0 is on every rank, and each rank has a replica of one expert of the next."""
    own = [[expert + 1 for expert in held] for held in shuffled(ranks, seed)]
    by_rank = []
    for rank in range(ranks):
        held = [own[(rank + 1) % ranks][0], *own[rank][:-1]]
        held.insert(rank % len(held), 0)  # so that its local id differs from rank to rank
        by_rank.append(held)
    return _numbered_densely(by_rank)


def _numbered_densely(by_rank: Experts) -> Experts:
    used = sorted({expert for held in by_rank for expert in held})
    return [[used.index(expert) for expert in held] for held in by_rank]


def mapped(experts: Experts) -> Fields:
    """The config fields for this map."""
    return {"num_experts": len({expert for held in experts for expert in held}), "expert_map": experts}


def _hard_rounds(designer: Designer, config: Config) -> list[Fields]:
    """A full call, one with unused and repeated slots, and one in which every token chooses expert 0."""
    limits = designer.limits
    return [
        {"tokens": designer.full_tokens(config), "running_counts": limits.running_counts},
        {"unused": designer.some_unused_slots(), "repeated": limits.repeated_ids, "exact": not limits.sync_free},
        {"routing": "one-expert", "target": 0, "values": "integers", "again": limits.cached_handle},
    ]


def _with_options(designer: Designer, fields: Fields) -> Iterator[Config]:
    """The map together with each option that the backend declares and that has a code path of its own."""
    limits = designer.limits
    if limits.expert_alignment:
        yield from designer.configs(fields | {"expert_alignment": 4})
    for row_format in limits.row_formats[-1:] if designer.is_slow else limits.row_formats:
        yield from designer.configs(fields | row_format.config_fields | {"hidden": limits.nearest_hidden(256)})
    if limits.multi_node and designer.ranks > 1 and designer.target.hosts == 1:
        yield from designer.configs(fields | {"ranks_per_node": designer.pretend_node_size()})


def _map_cases(designer: Designer, maps: Sequence[Experts]) -> Iterator[Case]:
    configs = list(designer.configs(*map(mapped, maps)))
    for config in configs:
        yield designer.case(*_hard_rounds(designer, config), config=config)
        if designer.is_brief:
            return
    if designer.tier == "smoke":
        return
    for config in _with_options(designer, mapped(maps[0])):
        yield designer.case(*_hard_rounds(designer, config)[:2], config=config)
    if configs and designer.limits.autograd:
        yield designer.case(config=configs[0], script="gradients")


def expert_maps(designer: Designer) -> Iterator[Case]:
    ranks, seed = designer.ranks, designer.seed
    yield from _map_cases(designer, [shuffled(ranks, seed), round_robin(ranks), lopsided(ranks, seed)])


def replicas(designer: Designer) -> Iterator[Case]:
    designer.require_two_ranks()
    ranks, seed = designer.ranks, designer.seed
    experts = range(_EXPERTS_PER_RANK * ranks)
    all_everywhere = [np.roll(experts, rank).tolist() for rank in range(ranks)]
    all_on_the_last = [*round_robin(ranks)[:-1], experts]
    yield from _map_cases(designer, [with_replicas(ranks, seed), all_everywhere, all_on_the_last])


def _masked_case(designer: Designer, config: Config, *masks: Sequence[int], script: str = "rounds") -> Case:
    """For each set of masked ranks, a full call, and then one whose tokens prefer a masked rank."""
    rounds = []
    for masked in masks:
        full, awkward, _ = _hard_rounds(designer, config)
        awkward |= {"tokens": designer.ragged_tokens(config), "routing": "one-rank", "target": max(masked, default=0)}
        for fields in (full, awkward):
            tokens = tuple(0 if rank in masked else count for rank, count in enumerate(fields["tokens"]))
            rounds.append(fields | {"tokens": tokens, "masked": tuple(sorted(masked))})
    return designer.case(*rounds, config=config, script=script)


def _mask_designers(designer: Designer) -> Iterator[Designer]:
    """The run's own ranks and, if those are too few to show much, more of them. Slow kernels get only the latter."""
    if designer.tier == "smoke":
        designer.require_two_ranks()
    if designer.ranks >= (_MASK_RANKS if designer.is_slow and designer.tier != "smoke" else 2):
        yield designer
    if designer.ranks < _MASK_RANKS and designer.tier != "smoke":
        ranks = designer.least_rank_count(_MASK_RANKS)
        if ranks is not None:
            yield designer.with_ranks(ranks)


def _mask_configs(designer: Designer) -> Iterator[Config]:
    """Plain blocks, and the richest kind of map that the backend declares."""
    yield from designer.configs({})
    if designer.limits.replicas:
        yield from designer.configs(mapped(with_replicas(designer.ranks, designer.seed)))
    elif designer.limits.expert_maps:
        yield from designer.configs(mapped(round_robin(designer.ranks)))


def _one_more_each_time(order: Sequence[int], ranks: int) -> list[Sequence[int]]:
    """No rank is masked, then the first of `order`, and so on while one rank is left."""
    return [order[:count] for count in range(min(len(order) + 1, ranks))]


def silent_ranks(designer: Designer) -> Iterator[Case]:
    if designer.is_brief:
        designer.require_two_ranks()
        masks: list[list[int]] = [[designer.ranks - 1], []] if designer.limits.masked_ranks_rejoin else [[], [0]]
        for config in list(_mask_configs(designer))[-1:]:
            yield _masked_case(designer, config, *masks)
        return
    for sized in _mask_designers(designer):
        last = sized.ranks - 1
        for config in _mask_configs(sized):
            yield _masked_case(sized, config, *_one_more_each_time([last, 0], sized.ranks))
            yield _masked_case(sized, config, [0])  # from the very first call
            if sized.limits.masked_ranks_rejoin:
                yield _masked_case(sized, config, [last], [], [0], [last], [])
        if sized is designer and designer.tier != "smoke":
            for config in _with_options(sized, {}):
                yield _masked_case(sized, config, [], [last])


def killed_ranks(designer: Designer) -> Iterator[Case]:
    """Each case costs fresh ranks, so there is one for each config. Rank 0 dies first in the first of them."""
    for sized in _mask_designers(designer):
        orders = ([0, sized.ranks - 1], [sized.ranks - 1, 0])
        for config, order in zip(_mask_configs(sized), orders, strict=False):
            yield _masked_case(sized, config, *_one_more_each_time(order, sized.ranks), script="killed-rank")
            if designer.is_brief:
                return


EXPERT_MAPS = [
    *in_variants("maps/placed", expert_maps, uncommon_tier="pr", concerns=attrgetter("expert_maps")),
    *in_variants("maps/replicas", replicas, uncommon_tier="pr", concerns=attrgetter("replicas")),
]
# These may change the rank count or kill ranks, so they come late.
RANK_MASKS = [
    *in_variants("masks/silent", silent_ranks, uncommon_tier="pr", concerns=attrgetter("rank_masks")),
    *in_variants("masks/killed", killed_ranks, tier="pr", uncommon_tier="nightly", concerns=attrgetter("rank_masks")),
]
