"""Hypothesis strategies for cases inside a backend's limits, weighted towards the edges."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hypothesis import assume
from hypothesis import strategies as st

from ep.checks.case import CHOICES, Case, Round
from ep.checks.catalog.design import BASIC_FORMATS, Check, Designer, Fields, Unfit
from ep.checks.catalog.formats import payload_fields
from ep.checks.catalog.sweeps import around
from ep.checks.expectation import expectation
from ep.contract.config import DTYPES, Config
from ep.contract.rounding import round_up
from ep.verify.replicas import LEAST_HIDDEN

_SIZES = st.one_of(st.integers(1, 40), st.sampled_from(around(8, 16, 32, 64, 128)))
_HIDDEN_SIZES = st.one_of(_SIZES, st.sampled_from([*around(256, 512, 1024, 2048), 2880]), st.integers(1, 700))

# The fields of Round that a strategy may turn on. Each list includes the one before it.
_ROUTING_OPTIONS = ("unused", "repeated", "int32_ids", "exact")
_CALL_OPTIONS = (
    *_ROUTING_OPTIONS, "values", "strides", "passthrough", "bias", "unweighted", "running_counts", "output", "dirty",
)  # fmt: skip
_SEQUENCE_OPTIONS = (*_CALL_OPTIONS, "call", "overwrite", "again", "hold", "buffer", "delay", "repeats")
_OPTION_PROBABILITY = 0.3


def _sometimes(values: st.SearchStrategy[Any], *, usually: Any) -> st.SearchStrategy[Any]:
    """One of `values` about one time in four."""
    return st.integers(0, 3).flatmap(lambda pick: values if pick == 3 else st.just(usually))


@st.composite
def configs(draw: st.DrawFn, designer: Designer, *, variants_only: bool, quantised: bool = True) -> Config:
    """A config that the backend supports. With `variants_only`, only its layout and mode are drawn."""
    variants = list(designer.configs(*designer.variants))
    if not variants:
        raise Unfit(designer.unfit[0])
    config = draw(st.sampled_from(variants))
    if variants_only or designer.limits.compiles_each_shape:
        return config

    changes = _draw_shape(draw, designer) + _draw_tuning(draw, designer, config)
    if quantised and draw(_sometimes(st.just(True), usually=False)):
        row_format = draw(st.sampled_from([*BASIC_FORMATS, *designer.further_formats()]))
        changes.append(row_format.config_fields)
        changes.append({"scale_layout": draw(st.sampled_from(["row", "column"]))})
    if quantised and designer.limits.combine_formats:
        combine_formats = st.sampled_from(sorted(designer.limits.combine_formats))
        changes.append({"combine_format": draw(_sometimes(combine_formats, usually=None))})
    if quantised and designer.limits.payloads:
        widths = draw(_sometimes(st.lists(_SIZES, min_size=1, max_size=4), usually=[]))
        changes.append(payload_fields(designer.limits, widths))
    # Each change is kept or dropped by itself, so that a backend with narrow limits still gets the others.
    for change in changes:
        candidate = replace(config, **change)
        if not designer.limits.refusal(candidate, designer.ranks):
            config = candidate
    return config


def _draw_shape(draw: st.DrawFn, designer: Designer) -> list[Fields]:
    limits = designer.limits
    experts = draw(st.integers(1, 5 * designer.ranks) | _SIZES)
    if not limits.uneven_experts:
        experts = round_up(experts, designer.ranks)
    listed_top_ks = sorted(top_k for top_k in limits.top_ks or () if top_k <= experts)
    top_k = draw(st.sampled_from(listed_top_ks) if listed_top_ks else st.integers(1, min(experts, 10)))
    if limits.hidden_sizes:
        hidden = draw(st.sampled_from(sorted(limits.hidden_sizes)))
    else:
        hidden = limits.nearest_hidden(draw(_HIDDEN_SIZES))
    return [
        {"top_k": top_k, "num_experts": experts},
        {"hidden": hidden},
        {"max_tokens": draw(_SIZES)},
        {"dtype": draw(st.sampled_from(list(DTYPES.values())))},
    ]


def _draw_tuning(draw: st.DrawFn, designer: Designer, config: Config) -> list[Fields]:
    alignment = 1
    if config.recv_layout.has_offsets:
        alignment = draw(_sometimes(st.sampled_from([2, 3, 8, 128]), usually=1))
    several_nodes = designer.target.nodes(config, designer.ranks) > 1
    lanes = st.integers(1, 4) if several_nodes else st.integers(0, 50)
    return [
        {"expert_alignment": alignment},
        {"borrow": draw(st.booleans())},
        {"num_qps": draw(_sometimes(lanes, usually=None))},
        {"num_sms": draw(_sometimes(st.integers(1, 24), usually=None))},
    ]


@st.composite
def rounds(draw: st.DrawFn, designer: Designer, config: Config, options: Sequence[str]) -> Round:
    """A round with any sizes and routing. Each of `options` is on now and then, if the backend supports it."""
    max_tokens = config.max_tokens
    token_count = st.one_of(st.integers(0, max_tokens), st.sampled_from([max_tokens, 0, 1, max_tokens - 1]))
    round_ = Round(
        tokens=draw(st.tuples(*(token_count for _ in range(designer.ranks)))),
        seed=draw(st.integers(0, 2**20)),
        routing=draw(st.sampled_from(CHOICES["routing"])),
        target=draw(st.integers(0, config.num_experts - 1)),
        passthrough=designer.limits.needs_passthrough(config),
    )
    # One generator serves all the options: a draw for each would take Hypothesis longer than a small case takes a GPU.
    rng = draw(st.randoms(use_true_random=True))
    for name in options:
        if rng.random() < _OPTION_PROBABILITY:
            candidate = replace(round_, **{name: rng.choice(_values_when_on(name, designer.ranks))})
            if expectation(Case(config=config, rounds=(candidate,)), designer.target).owed == "right":
                round_ = candidate
    return round_


def _values_when_on(option: str, ranks: int) -> Sequence[Any]:
    """Values of a field of Round other than its default."""
    if option in CHOICES:
        return CHOICES[option][1:]
    special: dict[str, Sequence[Any]] = {
        "hold": (1, 1, 2),
        "buffer": (1,),
        "delay": range(ranks),
        "repeats": (2, 3),
        "exact": (False,),
    }
    return special.get(option, (True,))


@st.composite
def round_trips(draw: st.DrawFn, designer: Designer) -> Case:
    config = draw(configs(designer, variants_only=False))
    round_ = draw(rounds(designer, config, _CALL_OPTIONS))
    return Case(config=config, rounds=(round_,), reference=True)


@st.composite
def routings(draw: st.DrawFn, designer: Designer) -> Case:
    config = draw(configs(designer, variants_only=True))
    options = (*_ROUTING_OPTIONS, "values")
    return Case(config=config, rounds=tuple(draw(rounds(designer, config, options)) for _ in range(4)))


@st.composite
def sequences(draw: st.DrawFn, designer: Designer) -> Case:
    """A whole sequence at once. A state machine would return to the driver at each step, which is a barrier."""
    config = draw(configs(designer, variants_only=draw(st.booleans())))
    sequence = draw(st.lists(rounds(designer, config, _SEQUENCE_OPTIONS), min_size=2, max_size=6))
    if draw(_sometimes(st.just(True), usually=False)):
        sequence[-1] = replace(sequence[-1], reopen=True)
    case = Case(config=config, rounds=tuple(sequence))
    if expectation(case, designer.target).owed == "right":
        return case
    # Each round is supported alone, but together they may hold more results than the backend keeps alive.
    return case.with_rounds(hold=0)


@st.composite
def gradients(draw: st.DrawFn, designer: Designer) -> Case:
    if not designer.limits.autograd:
        raise Unfit("the backend does not declare autograd")
    config = draw(configs(designer, variants_only=False, quantised=False))
    assume(config.hidden * config.max_tokens <= 2**16)
    round_ = draw(rounds(designer, config, (*_ROUTING_OPTIONS, "bias")))
    return Case(config=config, rounds=(round_,), script="gradients")


@st.composite
def placements(draw: st.DrawFn, designer: Designer) -> Case:
    """Any expert map, under a sequence of masks, as far as the backend has each."""
    limits, ranks = designer.limits, designer.ranks
    config = draw(configs(designer, variants_only=False))
    if limits.expert_maps and draw(st.booleans() if limits.rank_masks else st.just(True)):
        mapped = replace(config, expert_map=_draw_map(draw, designer, config.num_experts))
        if mapped.has_replicas:  # their rows are traced by their values
            mapped = replace(mapped, hidden=limits.nearest_hidden(max(config.hidden, LEAST_HIDDEN)))
        config = config if limits.refusal(mapped, ranks) else mapped
    sequence = []
    masked: set[int] = set()
    for _ in range(draw(st.integers(1, 3))):
        round_ = draw(rounds(designer, config, (*_ROUTING_OPTIONS, "bias", "running_counts", "again")))
        drawn = draw(st.sets(st.integers(0, ranks - 1), max_size=ranks - 1))
        wanted = drawn if limits.masked_ranks_rejoin else masked | drawn
        if len(wanted) < ranks:
            candidate = Case(config=config, rounds=(_with_mask(round_, wanted),))
            masked = wanted if expectation(candidate, designer.target).owed == "right" else masked
        sequence.append(_with_mask(round_, masked))
    return Case(config=config, rounds=tuple(sequence))


def _draw_map(draw: st.DrawFn, designer: Designer, experts: int) -> list[list[int]]:
    limits, ranks = designer.limits, designer.ranks
    rng = draw(st.randoms(use_true_random=True))
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    for turn, expert in enumerate(rng.sample(range(experts), experts)):
        by_rank[rng.randrange(ranks) if limits.uneven_experts else turn % ranks].append(expert)
    if limits.replicas and draw(st.booleans()):
        for held in by_rank:  # one more on each rank keeps an even map even
            if others := sorted(set(range(experts)) - set(held)):
                held.insert(rng.randint(0, len(held)), rng.choice(others))
    return by_rank


def _with_mask(round_: Round, masked: set[int]) -> Round:
    tokens = tuple(0 if rank in masked else count for rank, count in enumerate(round_.tokens))
    return replace(round_, tokens=tokens, masked=tuple(sorted(masked)))


PROPERTIES = [
    Check(name="properties/round-trip", strategy=round_trips, share=0.1),
    Check(name="properties/routings", strategy=routings, share=0.04),
    Check(name="properties/sequences", strategy=sequences, share=0.08),
    Check(name="properties/gradients", strategy=gradients, share=0.03, tier="pr"),
    Check(
        name="properties/placements",
        strategy=placements,
        share=0.02,
        tier="pr",
        concerns=lambda limits: limits.expert_maps or limits.rank_masks,
    ),
]
