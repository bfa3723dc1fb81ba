"""Counts, token indices and expert ids that overflow a narrow field, and more experts on a rank than a fixed table has.

The named cases run whole, so their verdict does not depend on the seed or on the machine's speed.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest

from ep.checks.case import Case
from ep.checks.catalog import sweeps
from ep.checks.catalog.design import LATENCY_VARIANT, Check, Designer, Fields, MakeCases, Unfit, in_variants
from ep.contract.config import Config
from ep.contract.rounding import ceil_div, round_up

# Sizes from the largest down: one just past each power of two, and then that power, for a backend that stops there.
_TOKENS = (4100, 4096, 2050, 2048, 1030, 1024, 520, 512, 260, 256, 130, 128, 64, 32)
_EXPERTS = (1040, 1024, 520, 512, 384, 264, 256, 136, 128, 64, 32)
_LOCAL_EXPERTS = (260, 256, 129, 128, 65, 64, 33, 32, 17)

_LOCAL_EXPERTS_ON_THE_WAY = (17, 33, 65, 129)  # a library may have another kernel for each of these ranges
_TOKENS_PAST_8_BITS = 260
_TOKENS_PAST_16_BITS = 65_540
_EXPERTS_PAST_9_BITS = 520
_SLOTS_PAST_4_BITS = 18
_MOST_ELEMENTS = 2**25  # in the rows that a rank has room for


def many_experts(designer: Designer) -> Iterator[Case]:
    """As many experts on each rank as the backend takes, and in the larger tiers some counts below that too."""
    most = _largest(designer, "num_experts", [count * designer.ranks for count in _LOCAL_EXPERTS])
    if most.num_experts <= 16 * designer.ranks:
        raise Unfit("the backend takes at most 16 experts on a rank")
    counts = [most.num_experts]
    if designer.tier != "smoke" and not designer.limits.compiles_each_shape and not designer.is_slow:
        on_the_way = [count * designer.ranks for count in _LOCAL_EXPERTS_ON_THE_WAY]
        counts = [count for count in on_the_way if count < most.num_experts] + counts
    for experts in counts:
        yield _to_every_expert(designer, experts, top_k=8)


def narrow_fields(designer: Designer) -> Iterator[Case]:
    """The most tokens for one expert, and then the highest ids in the most slots."""
    most_tokens = _TOKENS_PAST_8_BITS if designer.is_slow else max(_TOKENS)
    yield _to_one_expert(designer, _with_most_tokens(designer, most_tokens, least=_TOKENS_PAST_8_BITS))

    experts = _largest(designer, "num_experts", [round_up(count, designer.ranks) for count in _EXPERTS]).num_experts
    yield _to_every_expert(designer, experts, top_k=_SLOTS_PAST_4_BITS)

    if designer.fixed["mode"] == "throughput" and not designer.target.interpreted:
        shape = {"max_tokens": _TOKENS_PAST_16_BITS, "hidden": designer.limits.nearest_hidden(16)}
        for config in designer.configs(shape):
            if _is_small(designer, config):
                one_sender = designer.tokens_on_one_rank(rank=0, count=config.max_tokens)
                yield _to_one_expert(designer, config).with_rounds(tokens=one_sender)


def forwarded(designer: Designer) -> Iterator[Case]:
    """Two nodes of two ranks. Only in a node of several ranks does one rank pass another's rows on."""
    designer.require_one_node()
    if designer.ranks >= 4 and designer.ranks % 2 == 0:
        raise Unfit("the other checks' pretend nodes have several ranks")
    if designer.target.placement == "processes" and designer.tier != "nightly":
        raise Unfit("processes on one GPU take turns, so this is left to the nightly tier")
    four_ranks = designer.with_ranks(4)
    for variant in [LATENCY_VARIANT] if designer.is_slow else designer.variants:
        nodes = replace(four_ranks, fixed=variant | {"ranks_per_node": 2})
        if nodes.first_config({}) is None:
            continue
        yield _to_one_expert(nodes, _with_most_tokens(nodes, _TOKENS_PAST_8_BITS, least=_TOKENS_PAST_8_BITS))
        experts = _largest(nodes, "num_experts", [count for count in _EXPERTS if count <= _EXPERTS_PAST_9_BITS])
        yield _to_every_expert(nodes, experts.num_experts, top_k=8)


def sizes_between_nodes(designer: Designer) -> Iterator[Case]:
    """The sweeps of one node, which take turns, so that a short time is enough for some of each."""
    each_sweep = (sweep(designer) for sweep in (sweeps.hidden_sizes, sweeps.other_sizes, sweeps.token_counts))
    return filter(None, chain.from_iterable(zip_longest(*each_sweep)))


def _on_pretend_nodes(make_cases: MakeCases) -> MakeCases:
    def cases(designer: Designer) -> Iterator[Case]:
        designer.require_one_node()
        if designer.target.placement == "streams":
            raise Unfit("ranks that are streams are one node")
        designer.require_two_ranks()
        nodes = replace(designer, target=replace(designer.target, ranks_per_node=designer.pretend_node_size()))
        nodes.config()  # raises Unfit if the backend cannot cross nodes
        yield from make_cases(nodes)

    return cases


def _largest(designer: Designer, name: str, sizes: list[int], **others: int) -> Config:
    """A config with the first of `sizes` that fits as its field `name`, or else with that field's usual value."""
    for size in sizes:
        if designer.fits(**{name: size}, **others):
            return designer.config(**{name: size}, **others)
    return designer.config(**others)


def _is_small(designer: Designer, config: Config) -> bool:
    return config.recv_capacity(designer.ranks) * config.hidden <= _MOST_ELEMENTS


def _with_most_tokens(designer: Designer, most: int, *, least: int, **others: int) -> Config:
    """A config with the largest `max_tokens` that fits, up to `most`. Above `least` it must need little memory."""
    most = min(most, designer.limits.max_tokens or most)
    for tokens in (most, *(count for count in _TOKENS if count < most)):
        if designer.fits(max_tokens=tokens, **others):
            config = designer.config(max_tokens=tokens, **others)
            if tokens <= least or _is_small(designer, config):
                return config
    return designer.config(**others)


def _to_one_expert(designer: Designer, config: Config) -> Case:
    """Every token chooses the last expert. The first and the last rank are full, and the others send a few."""
    tokens = list(designer.ragged_tokens(config))
    tokens[0] = tokens[-1] = config.max_tokens
    round_: Fields = {"tokens": tuple(tokens), "routing": "one-expert", "target": config.num_experts - 1}
    return designer.case(round_, config=config)


def _to_every_expert(designer: Designer, experts: int, *, top_k: int) -> Case:
    """The ranks' tokens go round all experts, in as many rounds as that takes. One more round leaves most idle."""
    top_ks = [count for count in range(top_k, 0, -1) if count <= experts]
    top_k = _largest(designer, "top_k", top_ks, num_experts=experts).top_k
    tokens_needed = ceil_div(experts, top_k * designer.ranks)
    config = _with_most_tokens(designer, tokens_needed, least=16, num_experts=experts, top_k=top_k)
    slots = designer.ranks * config.max_tokens * top_k
    rounds: list[Fields] = [
        {"tokens": designer.full_tokens(config), "routing": "every-expert", "target": first}
        for first in range(0, experts, slots)
    ]
    # A flag or a count that is not cleared shows only in a later call.
    rounds.append({"routing": "one-expert", "target": experts - 1})
    return designer.case(*rounds, config=config)


LARGE_NUMBERS = [
    *in_variants("many-experts", many_experts, uncommon_tier="pr"),
    *in_variants("narrow-fields/one-node", narrow_fields, tier="pr"),
]
LARGE_NUMBERS_BETWEEN_NODES = [
    *in_variants("narrow-fields/between-nodes", _on_pretend_nodes(narrow_fields), tier="pr"),
    Check(name="sweeps/between-nodes", tier="pr", cases=_on_pretend_nodes(sizes_between_nodes), share=0.04),
]
FORWARDED = [Check(name="narrow-fields/forwarded", tier="pr", cases=forwarded)]
