"""The bytes that really cross between ranks and between nodes, against the byte model."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ep
from ep.ranks import Ranks
from ep.verify.round_trip import RoundTrip
from ep.workloads import routing
from ep.workloads.traffic import Exchange, traffic


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4, "cpu") as ranks:
        yield ranks


@contextmanager
def counting(buffer):
    """Count the bytes of each peer's row areas that the interpreted kernels load or store, and the lanes' bytes."""
    from triton.runtime.interpreter import InterpreterBuilder

    exchange, counts = buffer._session.exchange, Counter()
    geometry, rank = exchange.endpoint.geometry, buffer.group.rank
    first = rank - rank % geometry.node_size
    areas = [
        (peer, address + offset)
        for peer, address in enumerate(exchange.endpoint.memory.addresses, first)
        for offset in (geometry.combine_area, *(landing.rows for landing in geometry.landings))
        if peer != rank
    ]

    def counted(name, mask_at):
        real = getattr(InterpreterBuilder, name)

        def access(builder, *arguments):
            touched = arguments[0].data[arguments[mask_at].data.astype(bool)]
            size = max(1, arguments[0].get_element_ty().primitive_bitwidth // 8)
            for peer, start in areas:
                counts[peer] += size * np.count_nonzero((touched >= start) & (touched < start + geometry.area_bytes))
            return real(builder, *arguments)

        return mock.patch.object(InterpreterBuilder, name, access)

    def on_lanes():
        return np.array(exchange.lanes.sent_bytes if hasattr(exchange, "lanes") else [], int)

    before, found = on_lanes(), {}
    with counted("create_masked_store", 2), counted("create_masked_load", 1):
        yield found
    found.update(peers=[counts[peer] for peer in range(buffer.group.size)], lanes=on_lanes() - before)


def round_trip(group, config, ids, exact):
    trip = RoundTrip.of_routing(group, config, ep.Buffer.limits, ids)
    with ep.Buffer(group, config) as buffer:
        with counting(buffer) as out:
            got = buffer.dispatch(trip.x, trip.topk_ids, trip.topk_weights, exact=exact)
        trip.check_dispatch(got)
        with counting(buffer) as back:
            trip.check_combine(buffer.combine(trip.experts(got), got.handle))
    return {"dispatch": out, "combine": back}


def measure(ranks, ids, experts, exact=True, hidden=256, **fields):
    """Hold every link's bytes to the model, and return each rank's bytes on each lane in dispatch."""
    ranks.resize(len(ids))
    config = ep.Config(num_experts=experts, top_k=ids.shape[2], hidden=hidden, max_tokens=ids.shape[1], **fields)
    counted = ranks.run(round_trip, config, ids, exact, timeout_s=300)
    for direction in ("dispatch", "combine"):
        model = traffic(ids, Exchange.from_config(config, exact=exact), direction)
        inside = np.array([rank[direction]["peers"] for rank in counted])
        # Dispatch writes to peers, and combine reads from them.
        inside = inside if direction == "dispatch" else inside.T
        assert inside.tolist() == (model.scale_up_rows * model.row_bytes).tolist(), direction
        assert [rank[direction]["lanes"].sum() for rank in counted] == model.scale_out_sent.tolist(), direction
    return np.array([rank["dispatch"]["lanes"] for rank in counted])


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"layout": "expert"},
        {"layout": "expert", "borrow": True, "fp8": True},
        {"mode": "latency", "num_qps": 0},
        {"layout": "expert", "mode": "latency"},
        {"layout": "batched", "mode": "latency"},
    ],
    ids=str,
)
def test_a_token_crosses_to_each_rank_once(ranks, fields):
    ids = routing.uniform(4, 12, 6, 16)
    lanes = measure(ranks, ids, 16, **fields)
    assert lanes.size == 0
    config = ep.Config(num_experts=16, top_k=6, hidden=256, max_tokens=12, **fields)
    model = traffic(ids, Exchange.from_config(config), "dispatch")
    tokens_for_rank = (ids[..., None] // 4 == np.arange(4)).any(axis=2).sum(axis=1)
    assert model.scale_up_rows.tolist() == (tokens_for_rank * (1 - np.eye(4, dtype=int))).tolist()


@pytest.mark.parametrize(
    ("exact", "fields"),
    [
        (True, {}),
        (True, {"layout": "expert", "fp8": True}),
        (False, {}),
        (False, {"layout": "expert", "mode": "latency"}),
    ],
    ids=str,
)
def test_a_token_crosses_to_each_node_once_on_every_lane(ranks, exact, fields):
    lanes = measure(ranks, routing.uniform(4, 12, 6, 16), 16, exact, ranks_per_node=2, num_qps=3, **fields)
    assert lanes.shape == (4, 3) and lanes.all()


def test_routing_inside_a_node_sends_no_row_over_the_network(ranks):
    ids = routing.uniform(4, 12, 3, 8) + 8 * (np.arange(4) // 2)[:, None, None]
    assert not measure(ranks, ids, 16, ranks_per_node=2).any()


def on_a_subgroup(group):
    """Rank 1 builds nothing, so lanes that needed the whole job would hang."""
    members = dist.new_group([0, 2, 3])
    if group.rank == 1:
        return None
    config = ep.Config(num_experts=3, top_k=3, hidden=4, max_tokens=1, ranks_per_node=1, num_qps=2, timeout_s=30)
    with ep.Buffer(members, config) as buffer:
        x = torch.full((1, 4), 1.0 + group.rank, dtype=config.dtype)
        got = buffer.dispatch(x, torch.tensor([[0, 1, 2]]), torch.ones(1, 3))
        return buffer.combine(got.rows, got.handle)[0, 0].item()


def test_lanes_are_made_by_the_group_alone(ranks):
    ranks.resize(4)
    assert ranks.run(on_a_subgroup) == [3, None, 9, 12]


def test_two_nodes_of_eight_send_one_network_copy_a_token(ranks):
    ids = routing.uniform(16, 16, 8, 256)
    lanes = measure(ranks, ids, 256, hidden=16, ranks_per_node=8, timeout_s=200)
    slots_for_the_other_node = np.count_nonzero(ids // 128 != (np.arange(16) // 8)[:, None, None])
    assert lanes.sum() / (16 * 2) / 256 == pytest.approx(1, abs=0.02)
    assert slots_for_the_other_node / 256 == pytest.approx(4, abs=0.3)
