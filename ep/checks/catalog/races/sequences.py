"""The sequences of calls in which the race checker looks for races.

A race needs no luck to be found, but it does need the calls that have it. Each round costs a block in the interpreter
for every token or so, and therefore has a purpose of its own. The cheapest and broadest cases come first.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ep.checks.case import Case
from ep.checks.catalog.design import Check, Designer, Fields, Unfit, in_variants
from ep.checks.catalog.maps_and_masks import mapped, with_replicas

# On the pretend GPU, a call of _MANY tokens has more blocks than could all signal or wait, and one of _LARGE fills it.
_MANY, _LARGE = 18, 34
_PAST_DECODE = {"pr": 136, "nightly": 520}  # tokens, past those at which libraries change to their prefill kernels
_LONG_ROW = 4224  # past the sizes at which libraries change their tiles
_PAYLOAD_BYTES = 16
_MANY_LOCAL_EXPERTS = 17
_PLANNED_BY_EXPERT = {"layout": "expert", "mode": "throughput"}  # whose plan takes several blocks soonest


def _on_ranks(designer: Designer, wanted: int) -> Designer:
    """The designer for the least rank count from `wanted` on that the backend supports."""
    if designer.target.placement != "cpu":
        raise Unfit("it runs on a CPU: use --placement cpu")
    if designer.target.hosts > 1:
        raise Unfit("it needs all ranks on one host")
    ranks = designer.least_rank_count(wanted)
    if ranks is None:
        raise Unfit(f"the backend does not support {wanted} ranks or more")
    return designer.with_ranks(ranks)


def _case(designer: Designer, wanted: Fields, *rounds: Fields, gpu: str = "own-gpu") -> Iterator[Case]:
    """The case, if a config fits. A round's `tokens` are repeated over the ranks, and cut to the backend's limit."""
    most = max(max(round_["tokens"]) for round_ in rounds)
    most = min(most, designer.limits.max_tokens or most)
    # A backend's rules may want a round number.
    max_tokens = next(
        (size for size in (most, 64, 256, 1024) if size >= most and designer.fits(**wanted, max_tokens=size)), most
    )
    config = designer.first_config(wanted | {"max_tokens": max_tokens})
    if config is None:
        return
    limits = designer.limits
    live = limits.live_borrowed if config.borrow else limits.live_results
    is_possible = {
        "exact": limits.sync_free,
        "hold": live is None or live > 1,
        "again": limits.cached_handle,
        "bias": limits.bias,
        "unused": limits.unused_slots,
        "buffer": limits.two_buffers,
        "output": limits.combine_buffer,
    }
    fitted = []
    for round_ in rounds:
        fields = {name: value for name, value in round_.items() if is_possible.get(name, True)}
        if fields.get("call") == "stream" and not limits.side_stream:
            fields["call"] = "split"
        if not limits.split:
            fields.pop("call", None)
        counts = round_["tokens"]
        tokens = tuple(min(counts[rank % len(counts)], most) for rank in range(designer.ranks))
        fitted.append(fields | {"tokens": tokens, "overwrite": True})
    yield designer.case(*fitted, config=config, races=gpu)


def _is_thorough(designer: Designer) -> bool:
    """The native backend has six variants and many kernels, so the `pr` tier has time for all cases only in one."""
    return designer.is_main_variant or designer.tier == "nightly" or not designer.target.interpreted


def calls(designer: Designer) -> Iterator[Case]:
    """Each form of call, with short rows."""
    designer = _on_ranks(designer, 2)
    is_thorough = _is_thorough(designer)
    yield from _case(
        designer,
        {},
        {"tokens": (_MANY if is_thorough or designer.fixed == _PLANNED_BY_EXPERT else 6, 3)},
        # Two handles. Their combines follow each other with no dispatch in between.
        {"tokens": (2, 4), "exact": False, "hold": 1},
        {"tokens": (1, _MANY if is_thorough else 4), "exact": False},
        {"tokens": (3, 2), "call": "split"},
        {"tokens": (2, 3), "call": "stream", "exact": False},
    )
    if is_thorough:
        # A rank that gets nothing from a peer has no data to tell it how far that peer has come.
        yield from _case(
            designer,
            {},
            {"tokens": (3, 3), "routing": "remote"},
            {"tokens": (2, 0), "routing": "local"},
            {"tokens": (0, 3), "routing": "one-rank", "target": 0, "again": True},
            {"tokens": (3, 0), "routing": "one-rank", "target": 1, "exact": False},
            {"tokens": (2, 6), "call": "split", "unused": "some"},
            {"tokens": (1, 2), "buffer": 1, "bias": True},
        )


def long_rows(designer: Designer) -> Iterator[Case]:
    """A large call and then small ones, on a GPU of the rank's own and on a shared one."""
    designer = _on_ranks(designer, 2)
    limits = designer.limits
    hidden = limits.nearest_hidden(_LONG_ROW)
    wanted = {"hidden": min(hidden, designer.widest_hidden() or hidden)}
    small: list[Fields] = [{"tokens": (1, 2), "exact": False}, {"tokens": (3, 1)}]
    if not _is_thorough(designer):
        yield from _case(designer, wanted, {"tokens": (6, 1), "exact": False}, gpu="shared-gpu")
        return
    yield from _case(designer, wanted, {"tokens": (2, _LARGE)}, small[0])
    yield from _case(designer, wanted, {"tokens": (_MANY, 16), "call": "split"}, small[1], gpu="shared-gpu")


def borrowed(designer: Designer) -> Iterator[Case]:
    """The experts read the communication buffer, and write into it."""
    designer = _on_ranks(designer, 2)
    limits = designer.limits
    if not limits.borrow and not limits.combine_buffer:
        raise Unfit("the backend declares neither borrow nor combine_buffer")
    yield from _case(
        designer,
        {"borrow": limits.borrow},
        {"tokens": (3, 2), "output": "buffer", "hold": 1},
        {"tokens": (2, 4), "output": "buffer", "exact": False},
        {"tokens": (4, 2), "output": "rows", "exact": False},
        {"tokens": (2, 3), "output": "rows"},
        {"tokens": (3, 3), "output": "buffer", "exact": False},
    )


def large(designer: Designer) -> Iterator[Case]:
    """Calls of many tokens. If more blocks wait in the larger, the checker goes on to one that overfills the GPU."""
    designer = _on_ranks(designer, 2)
    if not _is_thorough(designer):
        raise Unfit("in the interpreter, this variant is left to the nightly tier")
    if designer.target.interpreted:  # it asks the pretend GPU for its size, and takes _LARGE for a prefill
        rounds = [{"tokens": tokens, "exact": False} for tokens in ((_LARGE, 16), (_LARGE, _LARGE))]
        yield from _case(designer, {}, *rounds)
        return
    most = _PAST_DECODE.get(designer.tier, _PAST_DECODE["pr"])
    yield from _case(designer, {}, {"tokens": (most, 16)}, {"tokens": (2, 1)})
    if designer.limits.sync_free and designer.fixed["mode"] == "throughput":
        yield from _case(designer, {}, {"tokens": (16, most), "exact": False}, {"tokens": (2, 1), "exact": False})


def shapes(designer: Designer) -> Iterator[Case]:
    """Libraries have kernels or branches of their own for some shapes and dtypes. Each case has several such."""
    designer = _on_ranks(designer, 2)
    if designer.is_slow:
        raise Unfit("in the interpreter, the native kernels' other shapes are left to the nightly tier")
    ranks, hidden = designer.ranks, designer.limits.nearest_hidden
    for wishes in (
        {"num_experts": ranks, "top_k": 1, "hidden": hidden(1024)},
        {"num_experts": _MANY_LOCAL_EXPERTS * ranks, "top_k": 8, "dtype": torch.float16},
        {"hidden": hidden(133), "top_k": 2, "dtype": torch.float32},
    ):
        wanted: Fields = {}
        for name, value in wishes.items():
            if designer.fits(**wanted, **{name: value}):
                wanted[name] = value
        full = {"tokens": (2, 2), "routing": "one-expert"}
        yield from _case(designer, wanted, full, {"tokens": (1, 2), "exact": False})


def more_ranks(ranks: int, designer: Designer) -> Iterator[Case]:
    """With a third rank, a signal from one peer says nothing of another."""
    designer = _on_ranks(designer, ranks)
    variants = designer.supported_variants()
    for variant in variants if designer.tier == "nightly" else variants[ranks % 2 :][:1] or variants:
        yield from _case(
            designer,
            variant,
            {"tokens": (2, 3, 1), "hold": 1},
            {"tokens": (2, 0, 2), "routing": "skip-rank", "target": 1, "exact": False},
            {"tokens": (1, 2, 2), "routing": "one-rank", "target": 2},
        )


def one_rank(designer: Designer) -> Iterator[Case]:
    """With no peer to wait for, a kernel also loses the barriers that come with a wait."""
    designer = _on_ranks(designer, 1)
    if designer.ranks > 1:
        raise Unfit("the backend does not support a single rank")
    for variant in designer.supported_variants():
        yield from _case(designer, variant, {"tokens": (5,)}, {"tokens": (3,), "exact": False})


def nodes(designer: Designer) -> Iterator[Case]:
    if not designer.limits.multi_node:
        raise Unfit("the backend does not support several nodes")
    designer = _on_ranks(designer, 4)
    variants = designer.supported_variants()
    for variant in variants if designer.tier == "nightly" else variants[:1]:
        wanted = variant | {"ranks_per_node": designer.pretend_node_size()}
        yield from _case(designer, wanted, {"tokens": (2, 1, 0), "hold": 1}, {"tokens": (1, 0, 2), "call": "split"})
        for combine_format in designer.limits.combine_formats:
            yield from _case(designer, wanted | {"combine_format": combine_format}, {"tokens": (1, 0, 1)})


def options(designer: Designer) -> Iterator[Case]:
    """The optional features that have kernels or signals of their own."""
    designer = _on_ranks(designer, 2)
    limits = designer.limits
    rounds: list[Fields] = [{"tokens": (3, 2), "hold": 1}, {"tokens": (2, 3), "exact": False}]
    wanted: list[Fields] = []
    if limits.row_formats:
        wanted.append(designer.quantised(limits.row_formats[0], scale_groups=2))
    if limits.payloads:
        wanted.append({"payload_bytes": (_PAYLOAD_BYTES * limits.payload_bytes_multiple,)})
    for combine_format in limits.combine_formats:
        wanted.append({"combine_format": combine_format, "hidden": limits.nearest_hidden(256)})
    if limits.expert_alignment and "expert" in limits.layouts:
        wanted.append({"layout": "expert", "expert_alignment": 4})
    if limits.replicas:
        wanted.append(mapped(with_replicas(designer.ranks, designer.seed)))
    if designer.tier == "nightly":
        wanted += [designer.quantised(row_format, scale_groups=2) for row_format in limits.row_formats[1:]]
    if not wanted:
        raise Unfit("the backend declares no row format, payload, combine format, alignment or replica")
    for fields in wanted:
        yield from _case(designer, fields, *rounds)


def masks(designer: Designer) -> Iterator[Case]:
    designer = _on_ranks(designer, 3)
    last = designer.ranks - 1
    rounds = [{"tokens": (2, 1, 2)}] * (3 if designer.limits.masked_ranks_rejoin else 2)
    for case in _case(designer, {}, *rounds):
        first, second, *others = case.rounds
        second = replace(second, tokens=(*second.tokens[:last], 0), masked=(last,))
        yield replace(case, rounds=(first, second, replace(second, seed=second.seed + 100), *others))


RACES = [
    *in_variants("races/calls", calls, tier="pr"),
    *in_variants("races/borrowed", borrowed, tier="pr", uncommon_tier="nightly"),
    *in_variants("races/long-rows", long_rows, tier="pr", uncommon_tier="nightly"),
    *in_variants("races/large", large, tier="pr", uncommon_tier="nightly"),
    *in_variants("races/shapes", shapes, tier="pr", uncommon_tier="nightly"),
    Check(name="races/options", tier="pr", cases=options),
    Check(name="races/ranks/1", tier="pr", cases=one_rank),
    Check(name="races/ranks/3", tier="pr", cases=lambda designer: more_ranks(3, designer)),
    Check(name="races/masks", tier="pr", cases=masks, concerns=lambda limits: limits.rank_masks),
    Check(name="races/ranks/4", tier="pr", cases=lambda designer: more_ranks(4, designer)),
    Check(name="races/nodes", tier="pr", cases=nodes),
]
