"""The native backend's optional features, where the checks do not reach: its refusals, and the GPU's large tiles."""

import time
from dataclasses import replace

import pytest
import torch

import ep
from ep.backends.reference_quantiser import quantise
from ep.kernels.signals import HEAD_BYTES, MAX_RANKS
from ep.ranks import Ranks
from ep.verify.round_trip import RoundTrip
from ep.workloads import routing

SMALL = ep.Config(num_experts=6, top_k=2, hidden=32, max_tokens=4, timeout_s=30)


@pytest.fixture(scope="module")
def three():
    with Ranks(3, "cpu") as ranks:
        yield ranks


def inputs(group, expert, tokens=4):
    x = torch.full((tokens, 32), group.rank + 1.0, dtype=torch.bfloat16)
    return x, torch.tensor([[expert, -1]] * tokens), torch.ones(tokens, 2)


def refusal(call):
    with pytest.raises(ep.Error) as caught:
        call()
    return str(caught.value)


def refusals(group):
    x, ids, weights = inputs(group, expert=0)
    said = []
    with ep.Buffer(group, replace(SMALL, combine_format="fp8")) as buffer:
        said.append(refusal(lambda: buffer.dispatch(x, ids, weights, payloads=[ids])))
        got = buffer.dispatch(x, ids, weights)
        said.append(refusal(lambda: buffer.combine(got.rows.clone().requires_grad_(), got.handle)))
        buffer.combine(got.rows, got.handle)
        said.append(refusal(lambda: buffer.set_active_ranks([True, True])))
        buffer.set_active_ranks([rank == group.rank for rank in range(3)])
        said.append(refusal(lambda: buffer.combine(got.rows, got.handle)))
        group.barrier()
    with ep.Buffer(group, replace(SMALL, ranks_per_node=1)) as buffer:
        said.append(refusal(lambda: buffer.set_active_ranks([True] * 3)))
    with ep.Buffer(group, replace(SMALL, layout="batched")) as buffer:
        said.append(refusal(lambda: buffer.dispatch(x, ids.clamp(min=0), weights)))
        group.barrier()
    lopsided = replace(SMALL, num_experts=3000, expert_map=[range(3000), [], []])
    said.append(refusal(lambda: ep.Buffer(group, lopsided)))
    return said


def test_each_refusal_names_its_cause(three):
    causes = [
        "Config(payload_bytes=)",
        "FP8 combine carries no gradient",
        "a boolean for each of 3 ranks",
        "under another mask",
        "rank masks on several nodes",
        "an expert of rank 0 would receive 24 rows",
        "is 9000 experts",
    ]
    for said in three.run(refusals):
        for message, cause in zip(said, causes, strict=True):
            assert cause in message


def dies_in_its_next_call(group):
    """Rank 0 signals a dispatch that the others never join. Under the mask, its flags pass to rank 1, which is late."""
    with ep.Buffer(group, replace(SMALL, mode="latency")) as buffer:
        if group.rank == 0:
            endpoint = buffer._session.exchange.endpoint
            endpoint._node = endpoint._node._replace(timeout_ns=0)
            refusal(lambda: buffer.dispatch(*inputs(group, expert=4, tokens=3)))
            for peer_memory in endpoint.memory._mappings:  # as if it had died while it waited, and not given up
                flags = peer_memory[: HEAD_BYTES.value].view(torch.int64)
                flags[0], flags[MAX_RANKS.value] = 1, 0
        group.barrier()
        rows = None
        if group.rank > 0:
            buffer.set_active_ranks([False, True, True])
            if group.rank == 1:
                time.sleep(0.5)
            got = buffer.dispatch(*inputs(group, expert=4, tokens=group.rank))
            rows = got.rows[: got.num_rows, 0].tolist()
        group.barrier()
    return rows


def rejoins_after_one_dispatch(group):
    """Borrowed results take two landing areas in turn, and rank 2 has missed a turn."""
    with ep.Buffer(group, replace(SMALL, borrow=True)) as buffer:
        if group.rank < 2:
            buffer.set_active_ranks([True, True, False])
            got = buffer.dispatch(*inputs(group, expert=0))
            buffer.combine(got.rows, got.handle)
        group.barrier()
        buffer.set_active_ranks([True] * 3)
        group.barrier()
        got = buffer.dispatch(*inputs(group, expert=4, tokens=1))
        rows = got.rows[:, 0].tolist()
        buffer.combine(got.rows, got.handle)
        group.barrier()
    return rows


def test_a_dead_ranks_last_signal_does_not_stand_in_for_a_live_ranks(three):
    assert three.run(dies_in_its_next_call) == [None, [], [2, 3, 3]]


def test_a_rejoining_rank_borrows_from_the_same_landing_area(three):
    assert three.run(rejoins_after_one_dispatch) == [[], [], [1, 2, 3]]


def quantised_with_infinities(group, row_format):
    config = replace(SMALL, num_experts=group.size, hidden=64, row_format=row_format)
    x = torch.linspace(-3, 3, 64).bfloat16()[None].clone()
    x[0, [1, 20, 40]] = torch.tensor([torch.inf, torch.nan, -torch.inf]).bfloat16()
    with ep.Buffer(group, config) as buffer:
        ids = torch.tensor([[group.rank, -1]], device=group.device)
        got = buffer.dispatch(x.to(group.device), ids, torch.ones(1, 2, device=group.device))
        group.barrier()
    rows, scales = quantise(x, config.quantisation)
    assert got.scales.cpu().view(torch.uint8).equal(scales.view(torch.uint8))
    if row_format == "nvfp4":
        assert (got.rows.cpu() & 0x77).equal(rows & 0x77)  # a zero may have either sign
    else:
        torch.testing.assert_close(got.rows.cpu().float(), rows.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("row_format", ["mxfp8", "nvfp4"])
def test_a_value_that_is_not_finite_leaves_its_group_alone(three, row_format):
    three.run(quantised_with_infinities, row_format)


REVERSED = [range(15, 7, -1), range(7, -1, -1)]
LARGE = [
    {"hidden": 7168, "row_format": "mxfp8", "layout": "batched", "payload_bytes": (4, 448)},
    {"hidden": 7168, "row_format": "nvfp4", "global_scale": 5.3, "combine_format": "fp8", "layout": "expert"},
    {"hidden": 2880, "row_format": "nvfp4", "combine_format": "fp8", "expert_map": REVERSED},
]


def round_trip(group, config, tokens):
    ids = routing.uniform(group.size, tokens, config.top_k, config.num_experts)
    trip = RoundTrip.of_routing(group, config, ep.Buffer.limits, ids)
    with ep.Buffer(group, config) as buffer:
        got = buffer.dispatch(trip.x, trip.topk_ids, trip.topk_weights, payloads=trip.payloads, exact=False)
        out = buffer.combine(trip.experts(got), got.handle)
        buffer.check()
        group.barrier()
        trip.check_dispatch(got)
        trip.check_combine(out)
    return int(got.expert_counts.sum())


@pytest.mark.gpu
def test_every_element_is_right_in_the_large_tiles():
    with Ranks(2, "streams") as ranks:
        for row_format in ("mxfp8", "nvfp4"):
            ranks.run(quantised_with_infinities, row_format)
        for options in LARGE:
            config = ep.Config(num_experts=16, top_k=4, max_tokens=1100, **options)
            for tokens in (1100, 12):
                assert sum(ranks.run(round_trip, config, tokens)) == 2 * tokens * 4


def together(ranks, **options):
    """All features in one config. A row and its scales end inside a word."""
    expert_map = [range(rank, 4 * ranks, ranks) for rank in range(ranks)]
    features = {"layout": "batched", "row_format": "nvfp4", "combine_format": "fp8", "payload_bytes": (3, 8)}
    return ep.Config(
        num_experts=4 * ranks, top_k=3, hidden=203, max_tokens=9, expert_map=expert_map, **features, **options
    )


def test_the_features_work_together(three):
    for ranks_per_node in (None, 1):
        assert sum(three.run(round_trip, together(3, ranks_per_node=ranks_per_node), 9)) == 3 * 9 * 3


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "each"), [(2, None), (2, 1), (4, 2)])
def test_the_features_work_together_between_processes(size, each):
    with Ranks(size, "processes") as ranks:
        assert sum(ranks.run(round_trip, together(size, ranks_per_node=each), 9)) == size * 9 * 3
