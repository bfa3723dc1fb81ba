"""The named edge cases. They always run whole, and reach their edges whatever the seed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from ep.checks.case import Case, Trip
from ep.checks.catalog.design import VARIANTS, Check, Designer, Fields, MakeCases, in_variants
from ep.checks.drawing import draw_trip
from ep.checks.edges import WIDE_HIDDEN, is_odd_hidden
from ep.contract.config import Config
from ep.contract.layout import LAYOUTS
from ep.contract.row_format import FP8_FP32, FP8_UE8M0
from ep.verify import oracle

EDGES: list[Check] = []

_VARIANTS_WITH_OFFSETS = [variant for variant in VARIANTS if LAYOUTS[variant["layout"]].has_offsets]


def edge(
    *, all_in_smoke: bool = False, variants: Sequence[dict[str, str]] = VARIANTS
) -> Callable[[MakeCases], MakeCases]:
    """Register a function as the checks edges/ITS-NAME/LAYOUT-MODE, so the function's name is public.

    The smoke tier runs the backend's leading variants, or all of them. Plain round trips are also compared with the
    reference all-to-all.
    """

    def register(make_cases: MakeCases) -> MakeCases:
        def with_reference(designer: Designer) -> Iterator[Case]:
            for case in make_cases(designer):
                yield replace(case, reference=case.script == "rounds")

        name = "edges/" + make_cases.__name__.replace("_", "-")
        uncommon_tier = "smoke" if all_in_smoke else "pr"
        checks = in_variants(
            name, with_reference, uncommon_tier=uncommon_tier, variants=variants, essential=all_in_smoke
        )
        EDGES.extend(checks)
        return make_cases

    return register


def _usual_or_first(designer: Designer, usual: Sequence[Fields], others: Sequence[Fields]) -> list[Config]:
    """The usual configs that fit. A backend that supports none of them gets the first of `others` that fits."""
    if configs := list(designer.configs(*usual)):
        return configs
    return [designer.config(**wanted) for wanted in others if designer.fits(**wanted)][:1]


@edge(all_in_smoke=True)
def plain(designer: Designer) -> Iterator[Case]:
    yield designer.case({}, {"int32_ids": True, "values": "integers"})


@edge(all_in_smoke=True)
def zero_qps(designer: Designer) -> Iterator[Case]:
    yield designer.case(config=designer.config(num_qps=0, ranks_per_node=None))


@edge()
def lanes(designer: Designer) -> Iterator[Case]:
    """One lane, and then more lanes than tokens."""
    for config in designer.configs({"num_qps": 1}):
        yield designer.case(config=config)
    for config in designer.configs({"num_qps": 5}):
        yield designer.case({"tokens": designer.equal_tokens(1)}, config=config)


@edge(all_in_smoke=True)
def nothing_to_send(designer: Designer) -> Iterator[Case]:
    one_token = {"tokens": designer.tokens_on_one_rank(rank=0, count=1), "routing": "remote"}
    no_tokens = {"tokens": designer.equal_tokens(0)}
    first_rank_idle = {"tokens": (0, *designer.ragged_tokens(designer.config())[1:])}
    yield designer.case(one_token, no_tokens, first_rank_idle)


@edge(all_in_smoke=True)
def empty_experts(designer: Designer) -> Iterator[Case]:
    """The first expert gets no token, then one in the middle, then the last."""
    config = designer.config()
    experts = (0, max(config.num_experts // 2 - 2, 0), config.num_experts - 1)
    tokens = designer.full_tokens(config)
    rounds = [{"tokens": tokens, "routing": "skip-expert", "target": expert} for expert in experts]
    yield designer.case(*rounds)


@edge(all_in_smoke=True)
def nothing_to_receive(designer: Designer) -> Iterator[Case]:
    yield designer.case({"routing": "one-rank"}, {"routing": "skip-rank"})


@edge()
def one_peer(designer: Designer) -> Iterator[Case]:
    yield designer.case({"routing": "local"}, {"routing": "remote"})


@edge(all_in_smoke=True)
def unused_slots(designer: Designer) -> Iterator[Case]:
    yield designer.case({"unused": "some"}, {"unused": "all"})


@edge(all_in_smoke=True)
def full_capacity(designer: Designer) -> Iterator[Case]:
    """Every token goes to the first rank, and then to the last."""
    config = designer.config()
    incast = {"tokens": designer.full_tokens(config), "routing": "one-rank"}
    yield designer.case(incast | {"target": 0}, incast | {"target": designer.ranks - 1})
    if config.recv_layout.batch_per_expert:  # a batch is full only if every token chooses its expert
        incast |= {"routing": "one-expert"}
        yield designer.case(incast | {"target": 0}, incast | {"target": config.num_experts - 1})


@edge()
def tight_capacity(designer: Designer) -> Iterator[Case]:
    """`max_recv_rows` is exactly what the busiest rank needs."""
    case = designer.case()
    inputs = draw_trip(case.config, case.rounds[0], Trip(number=0, repeat=0))
    most_rows = max(len(oracle.arrivals(inputs, rank).token) for rank in range(designer.ranks))
    yield designer.case(config=designer.config(max_recv_rows=most_rows))


@edge()
def repeated_expert(designer: Designer) -> Iterator[Case]:
    config = designer.config()
    expert = min(1, config.num_experts - 1)
    token_ids = (expert,) * config.top_k
    same_in_every_slot = {"tokens": designer.equal_tokens(1), "ids": (token_ids,) * designer.ranks}
    yield designer.case(same_in_every_slot, {"repeated": True})


@edge(all_in_smoke=True)
def stale_padding(designer: Designer) -> Iterator[Case]:
    """Sync-free calls that are mostly padding, in memory that held valid ids, real rows or NaN before."""
    few = {"tokens": designer.equal_tokens(1), "exact": False}
    full = {"tokens": designer.full_tokens(designer.config()), "exact": False}
    yield designer.case(few | {"dirty": "ids"}, full, few | {"dirty": "nan"})


@edge()
def extreme_values(designer: Designer) -> Iterator[Case]:
    yield designer.case({"values": "spread"}, {"values": "extreme"}, {"values": "non-finite"})


@edge()
def dtypes(designer: Designer) -> Iterator[Case]:
    for config in designer.configs({"dtype": torch.float16}, {"dtype": torch.float32}):
        yield designer.case(config=config)


@edge()
def strides(designer: Designer) -> Iterator[Case]:
    for kind in ("wide", "offset", "columns"):
        yield designer.case({"strides": kind})


@edge()
def odd_hidden(designer: Designer) -> Iterator[Case]:
    """The usual odd sizes or, if the backend has none of them, the first that it has."""
    limits = designer.limits
    usual = [{"hidden": hidden} for hidden in (8, 133, 2880)]
    declared = sorted(limits.hidden_sizes or (limits.hidden_multiple * odd for odd in (3, 5, 1)))
    others = [{"hidden": hidden} for hidden in declared if is_odd_hidden(hidden)]
    for config in _usual_or_first(designer, usual, others):
        yield designer.case({"values": "integers"}, config=config)


@edge()
def wide_hidden(designer: Designer) -> Iterator[Case]:
    """Rows of 8192 elements, or the nearest size that the backend declares."""
    hidden = designer.limits.nearest_hidden(WIDE_HIDDEN)
    config = designer.config(hidden=min(hidden, designer.widest_hidden() or hidden))
    yield designer.case({"tokens": designer.equal_tokens(min(2, config.max_tokens))}, config=config)


@edge()
def uneven_experts(designer: Designer) -> Iterator[Case]:
    """One rank has an expert more than the others, and then one rank has none."""
    wanted = [{"num_experts": designer.ranks + 1}]
    if designer.ranks > 1:
        wanted.append({"num_experts": designer.ranks - 1})
    more_than_top_k = {"num_experts": designer.config().num_experts + 1}
    for config in _usual_or_first(designer, wanted, [more_than_top_k]):
        yield designer.case(config=config)


@edge()
def one_expert_each(designer: Designer) -> Iterator[Case]:
    """A dimension of one expert changes strides and skips sorts, and the widest jobs run so."""
    yield designer.case(config=designer.config(num_experts=designer.ranks))


@edge()
def top_k(designer: Designer) -> Iterator[Case]:
    """Each token chooses one expert, and then all of them."""
    counts = [2 * designer.ranks, *sorted(designer.limits.top_ks or ()), designer.ranks]
    usual, *others = [{"top_k": experts, "num_experts": experts} for experts in counts]
    for config in [*designer.configs({"top_k": 1}), *_usual_or_first(designer, [usual], others)]:
        yield designer.case({"routing": "one-expert"}, config=config)


@edge()
def few_sms(designer: Designer) -> Iterator[Case]:
    yield designer.case({"tokens": designer.full_tokens(designer.config())}, config=designer.config(num_sms=2))


@edge(all_in_smoke=True, variants=_VARIANTS_WITH_OFFSETS)
def alignment(designer: Designer) -> Iterator[Case]:
    config = designer.config(expert_alignment=4)
    yield designer.case({"dirty": "ids"}, {"routing": "skip-expert", "target": 1}, config=config)


@edge()
def fp8(designer: Designer) -> Iterator[Case]:
    """Each quantised row format. Five scale groups leave the last word of packed scales partly filled."""
    formats_and_scale_layouts = [(FP8_FP32, "row"), (FP8_UE8M0, "column")]
    for row_format in designer.further_formats():
        formats_and_scale_layouts += [(row_format, "row"), (row_format, "column")]
    wanted = [
        designer.quantised(row_format, scale_groups=5) | {"scale_layout": scale_layout}
        for row_format, scale_layout in formats_and_scale_layouts
    ]
    one_sender = {"tokens": designer.tokens_on_one_rank(rank=designer.ranks - 1, count=3), "routing": "one-rank"}
    for config in designer.configs(*wanted):
        yield designer.case({"values": "spread"}, one_sender, config=config)
        if not designer.limits.needs_passthrough(config):  # otherwise the case above had quantised input already
            yield designer.case({"passthrough": True}, config=config)


@edge()
def cached_handle(designer: Designer) -> Iterator[Case]:
    yield designer.case({"again": True})


@edge()
def interleaved_handles(designer: Designer) -> Iterator[Case]:
    """Two dispatches are combined in reverse order, and then two more in their own order."""
    yield designer.case({"hold": 1}, {}, {"hold": 1}, {"hold": 1})


@edge()
def two_buffers(designer: Designer) -> Iterator[Case]:
    yield designer.case({"hold": 1}, {"buffer": 1}, {"buffer": 1, "reopen": True})


@edge()
def slow_rank(designer: Designer) -> Iterator[Case]:
    """A large call, a small one and a large one, while the first rank and then the last is slow."""
    large = {"tokens": designer.full_tokens(designer.config()), "overwrite": True}
    small = {"tokens": designer.equal_tokens(1), "overwrite": True}
    last_rank = designer.ranks - 1
    yield designer.case(large | {"delay": 0}, small | {"delay": last_rank}, large | {"delay": last_rank})


@edge()
def borrowed(designer: Designer) -> Iterator[Case]:
    config = designer.config(borrow=True)
    yield designer.case({"delay": 0}, config=config)
    yield designer.case({"hold": 1}, {}, config=config)
    yield designer.case({"output": "buffer"}, {"output": "rows"}, config=config)


@edge()
def options(designer: Designer) -> Iterator[Case]:
    yield designer.case({"bias": True})
    yield designer.case({"running_counts": True})
    if designer.config().recv_layout.weighted_combine:
        yield designer.case({"unweighted": True})


@edge()
def split_calls(designer: Designer) -> Iterator[Case]:
    """The second case has two combines in a row, with no dispatch between them to hold the fast rank back."""
    split = {"call": "split", "overwrite": True}
    yield designer.case(split | {"delay": 0})
    yield designer.case(split | {"hold": 1}, split | {"delay": designer.ranks - 1})


@edge()
def side_stream(designer: Designer) -> Iterator[Case]:
    yield designer.case({"call": "stream", "repeats": 4}, {}, {"call": "stream", "overwrite": True, "repeats": 2})


@edge()
def deterministic_mode(designer: Designer) -> Iterator[Case]:
    """In this mode torch fills new memory, and that fill can race with a kernel on a side stream."""
    has_side_stream = designer.limits.side_stream and designer.target.placement != "cpu"
    round_ = {"exact": not designer.limits.sync_free, "call": "stream" if has_side_stream else "plain"}
    yield designer.case(round_, deterministic=True)


@edge()
def graph_replay(designer: Designer) -> Iterator[Case]:
    yield designer.case({"call": "graph", "exact": False, "repeats": 5}, {"exact": False})


@edge()
def gradients(designer: Designer) -> Iterator[Case]:
    """In the second round only the last rank sends and receives, but every rank must take part in the backward pass."""
    last_rank = designer.ranks - 1
    tokens = designer.tokens_on_one_rank(rank=last_rank, count=3)
    others_idle = {"tokens": tokens, "routing": "one-rank", "target": last_rank}
    yield designer.case({"unused": designer.some_unused_slots()}, others_idle, script="gradients")
