"""The batched layout, and results without ids or weights: right backends pass, and wrong forms are explained."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

import ep
from ep.backends.reference import Reference
from ep.checks.case import Case, Round
from ep.checks.drawing import draw_routing
from ep.checks.expectation import Target, expectation
from ep.checks.on_rank.scripts import run_case
from ep.perf.measure.launch import time_workload
from ep.ranks.streams import StreamGroup, ThreadBarrier
from ep.verify.compare import Mismatch
from ep.verify.round_trip import RoundTrip
from ep.workloads.cases import REHEARSAL
from ep.workloads.traffic import Exchange, traffic

FOREIGN = "ep.checks.faults.sound:Foreign"
CONFIG = ep.Config(num_experts=4, top_k=2, hidden=8, max_tokens=4, layout="batched", mode="latency", timeout_s=20)
IDS = np.array([[[0, 2], [1, 0]], [[0, 3], [-1, 2]]])


def on_ranks(ranks, function):
    barrier = ThreadBarrier(ranks)
    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(function, [StreamGroup(rank, barrier, torch.device("cpu")) for rank in range(ranks)]))


def wrong_results(backend, config, script="rounds", **round_):
    case = Case(config=config, rounds=(Round(**{"tokens": (4, 3)} | round_),), script=script)
    results = on_ranks(case.ranks, lambda group: run_case(group, backend, case, may_refuse=False))
    return [result.wrong_result.message for result in results if result.wrong_result]


def first_rank(config=CONFIG, limits=Reference.limits, ids=IDS):
    """Rank 0's RoundTrip, and what the reference dispatched to it."""

    def dispatch(group):
        trip = RoundTrip.of_routing(group, config, limits, ids)
        return trip, Reference(group, config).dispatch(trip.x, trip.topk_ids, trip.topk_weights)

    return on_ranks(2, dispatch)[0]


def test_each_batch_begins_with_its_experts_rows_by_source():
    trip, got = first_rank()
    sent = trip.inputs.rows(torch.device("cpu"))
    assert got.rows.shape == (2, 8, 8) and got.expert_counts.tolist() == [3, 1]
    assert torch.equal(got.rows[0, :3], sent[[0, 1, 2]]) and torch.equal(got.rows[1, 0], sent[1])
    assert (got.topk_ids, got.topk_weights, got.num_rows, got.expert_offsets) == (None,) * 4
    assert trip.check_dispatch(got).tolist() == [0, 1, 2, 8]
    is_dead = trip.experts(got).isnan().all(dim=2)
    assert is_dead.tolist() == [[False] * 3 + [True] * 5, [False] + [True] * 7]


@pytest.mark.parametrize(
    ("fields", "script", "round_"),
    [
        ({}, "rounds", {"repeated": True, "routing": "one-expert", "unused": "some", "strides": "wide"}),
        ({"num_experts": 2}, "rounds", {"tokens": (4, 0, 3), "strides": "columns"}),
        ({"fp8": True, "scale_layout": "column", "hidden": 300}, "rounds", {"again": True}),
        ({"fp8": True, "scale_format": "ue8m0"}, "rounds", {"passthrough": True, "call": "split"}),
        ({"mode": "throughput", "expert_alignment": 4}, "rounds", {"exact": False, "output": "rows"}),
        ({}, "gradients", {"unused": "some", "bias": True}),
    ],
)
def test_the_reference_is_right_with_each_option(fields, script, round_):
    assert wrong_results("reference", replace(CONFIG, **fields), script, **round_) == []


@pytest.mark.parametrize("values", ["normal", "integers", "spread", "extreme"])
def test_short_quantised_rows_in_any_order_are_told_apart_without_weights(values):
    config = replace(CONFIG, fp8=True, max_tokens=64)
    assert wrong_results(FOREIGN, config, tokens=(64, 64), routing="one-expert", values=values) == []


def test_a_quantised_row_that_replaces_its_lookalike_is_caught():
    config = replace(CONFIG, fp8=True, hidden=1, max_tokens=8)
    ids = np.tile([0, 2], (2, 8, 1))
    trip, got = first_rank(config, replace(Reference.limits, row_order="any"), ids)
    first, second = torch.nonzero(got.rows[0, :, 0].float() > 0)[:2, 0]
    got.scales[0, [first, second]] = got.scales[0, [second, first]]
    trip.check_dispatch(got)
    got.scales[0, first] = got.scales[0, second]
    with pytest.raises(Mismatch, match=r"local expert 0, row \d+ .*scales"):
        trip.check_dispatch(got)


@pytest.mark.parametrize(
    ("name", "change", "says"),
    [
        ("rows", lambda rows: rows.flatten(0, 1), r"got shape \[16, 8\], wanted .*\[2 local experts, capacity, 8\]"),
        ("rows", lambda rows: (rows, None), r"got tuple, wanted .*\[2 local experts, capacity, 8\]"),
        ("rows", lambda rows: rows.repeat(2, 1, 1), r"got shape \[4, 8, 8\], wanted \[2, 8, 8\]"),
        ("rows", lambda rows: rows[:, :2], "a capacity of 2 rows .* at least the 3 that are sent to local expert 0"),
        ("expert_counts", lambda _: None, r"expert_counts: got NoneType, wanted a tensor of shape \[2\]"),
        ("expert_counts", torch.Tensor.tolist, r"expert_counts: got list, wanted a tensor of shape \[2\]"),
        ("expert_counts", lambda counts: counts.repeat(2), r"expert_counts: got shape \[4\], wanted \[2\]"),
        ("expert_counts", lambda counts: counts + 99, "local expert 0, expert_counts: got 102, wanted 3"),
    ],
)
def test_a_wrong_field_is_explained(name, change, says):
    trip, got = first_rank()
    got = replace(got, **{name: change(getattr(got, name))})
    with pytest.raises(Mismatch, match=says):
        trip.experts(got)
        trip.check_dispatch(got)


@pytest.mark.parametrize("name", ["ids", "weights"])
def test_the_expert_layout_needs_its_routing_unless_the_limits_say_otherwise(name):
    config = replace(CONFIG, layout="expert", expert_alignment=4)
    trip, got = first_rank(config)
    without = replace(got, **{f"topk_{name}": None})
    with pytest.raises(Mismatch, match=f"topk_{name}: got NoneType.*delivers_{name}=False"):
        trip.check_dispatch(without)
    lenient, _ = first_rank(config, replace(Reference.limits, **{f"delivers_{name}": False}))
    assert lenient.check_dispatch(without).tolist() == [0, 1, 2, 4]
    assert torch.equal(lenient.ids_of(without), got.topk_ids)


def test_the_rank_layout_always_needs_its_routing():
    limits = ep.Limits(delivers_ids=False, delivers_weights=False)
    assert limits.routing_fields(replace(CONFIG, layout="rank")) == ["topk_ids", "topk_weights"]
    with pytest.raises(ep.Error, match="needs delivers_weights"):
        replace(limits, weights_applied_by="caller")


def test_drawn_repeats_fit_a_batch_and_others_are_refused():
    round_ = Round(tokens=(4, 4), routing="one-expert", repeated=True)
    _, ids = draw_routing(CONFIG, round_, 0)
    assert max(np.bincount(own.ravel()).max() for own in np.split(ids, 2)) == 4
    assert (ids[:, 0] == ids[:, 1]).any()

    too_many_slots = Case(config=replace(CONFIG, top_k=5), rounds=(round_,))
    assert expectation(too_many_slots, Target(limits=Reference.limits, ranks=2, placement="cpu")).owed == "nothing"

    def overfill(group):
        backend = Reference(group, CONFIG)
        backend.dispatch(torch.ones(4, 8).bfloat16(), torch.zeros(4, 2).long(), torch.ones(4, 2))
        backend.check()

    with pytest.raises(ep.Error, match="more rows than its batch of 8 holds"):
        on_ranks(2, overfill)


def test_weights_that_stay_at_the_sender_are_not_counted():
    moved = {
        layout: traffic(
            IDS, Exchange(num_experts=4, hidden=8, layout=layout), "dispatch", wire=ep.Wire(scale_up="slot")
        )
        for layout in ("expert", "batched")
    }
    assert moved["batched"].logical_bytes.tolist() == [4 * 16, 3 * 16]
    assert (moved["expert"].routing_bytes, moved["batched"].routing_bytes) == (8, 4)


def timed(backend, **fields):
    workload = replace(REHEARSAL, layout="batched", operations=("dispatch", "combine", "round-trip"), **fields)
    return on_ranks(2, lambda group: time_workload(group, backend, asdict(workload), None))[0]


def test_it_is_timed_and_checked_afterwards():
    assert [found["settings"]["layout"] for found in timed("reference")["measurements"]] == ["batched"] * 3
    with pytest.raises(Mismatch, match=r"^combine"):
        timed("ep.checks.faults.in_batches:BatchReorderedAfterRouting")


def test_batches_that_would_not_fit_in_memory_are_not_timed():
    huge = replace(REHEARSAL.model, hidden=2**30)
    assert "the batched layout needs about" in timed("reference", model=huge, tokens=1024)["skipped"]
