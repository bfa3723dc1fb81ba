"""The byte model against a count that follows every token over every hop."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ep.contract.errors import InputError
from ep.workloads.traffic import Exchange, count_routes, traffic


def walk(ids, exchange):
    """Rows on each (sender, receiver) pair inside and between nodes, and rows delivered to each rank."""
    ranks, per_node = len(ids), exchange.ranks_per_node
    blocks = np.array_split(np.arange(exchange.num_experts), ranks)
    owner = {int(expert): rank for rank, block in enumerate(blocks) for expert in block}
    up, out, delivered = Counter(), Counter(), Counter()
    for source, tokens in enumerate(ids):
        for token in tokens.tolist():
            slots = [owner[expert] for expert in token if expert != -1]
            delivered.update(slots if exchange.layout == "expert" else set(slots))
            entry = {target: target - target % per_node + source % per_node for target in slots}
            out.update((source, forwarder) for forwarder in set(entry.values()) if forwarder != source)
            up.update((entry[target], target) for target in set(slots) if entry[target] != target)
    if exchange.mode == "latency" or not exchange.exact:
        pairs = [(a, b) for a in range(ranks) for b in range(ranks) if a != b and (a - b) % per_node == 0]
        out = Counter(dict.fromkeys(pairs, exchange.max_tokens))
    return up, out, delivered


def as_matrix(counts, ranks):
    return [[counts[sender, receiver] for receiver in range(ranks)] for sender in range(ranks)]


@st.composite
def cases(draw):
    nodes, per_node, experts, top_k = (draw(st.integers(1, most)) for most in (3, 4, 20, 5))
    token = st.lists(st.integers(-1, experts - 1), min_size=top_k, max_size=top_k)
    ids = [np.array(draw(st.lists(token, max_size=4)), np.int64).reshape(-1, top_k) for _ in range(nodes * per_node)]
    exchange = Exchange(
        num_experts=experts, hidden=256, ranks_per_node=per_node, max_tokens=5, fp8=draw(st.booleans()),
        layout=draw(st.sampled_from(["rank", "expert"])), mode=draw(st.sampled_from(["throughput", "latency"])),
        exact=draw(st.booleans()),
    )  # fmt: skip
    return ids, exchange


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(cases())
def test_model_agrees_with_walking_each_token(case):
    ids, exchange = case
    ranks = len(ids)
    up, out, delivered = walk(ids, exchange)
    dispatch, combine = traffic(ids, exchange, "dispatch"), traffic(ids, exchange, "combine")
    assert dispatch.scale_up_rows.tolist() == combine.scale_up_rows.T.tolist() == as_matrix(up, ranks)
    assert dispatch.scale_out_rows.tolist() == combine.scale_out_rows.T.tolist() == as_matrix(out, ranks)
    row_bytes = 256 + 2 * 4 if exchange.fp8 else 512
    for rank, own in enumerate(ids):
        assert dispatch.logical_bytes[rank] == delivered[rank] * row_bytes
        assert dispatch.floor_bytes[rank] == delivered[rank] * row_bytes + (own >= 0).any(axis=1).sum() * 512
        assert combine.floor_bytes[rank] == (delivered[rank] + len(own)) * 512


def test_busiest_takes_the_busier_way_of_each_link():
    # Two nodes of two ranks, one expert each. Every rank sends one token to rank 3.
    moved = traffic(np.full((4, 1, 1), 3), Exchange(num_experts=4, hidden=50, ranks_per_node=2), "dispatch")
    assert moved.busiest() == {"logical_bytes": 400, "wire_bytes": 300, "scale_up_bytes": 200, "scale_out_bytes": 100}


@pytest.mark.parametrize(
    ("options", "dispatch_bytes", "combine_bytes"),
    [
        ({}, 14336, 14336),
        ({"dtype": "float32"}, 28672, 28672),
        ({"fp8": True}, 7168 + 56 * 4, 14336),
        ({"fp8": True, "scale_format": "ue8m0"}, 7168 + 56, 14336),
    ],
)
def test_row_bytes(options, dispatch_bytes, combine_bytes):
    exchange = Exchange(num_experts=256, hidden=7168, **options)
    assert (exchange.row_bytes("dispatch"), exchange.row_bytes("combine")) == (dispatch_bytes, combine_bytes)


def test_a_placement_changes_where_tokens_go():
    ids, exchange = np.array([[[0, 1]], [[0, 1]]]), Exchange(num_experts=4, hidden=8)
    assert count_routes(ids, exchange).rank_tokens.tolist() == [[1, 0], [1, 0]]
    round_robin = Exchange(num_experts=4, hidden=8, expert_map=((0, 2), (1, 3)))
    assert count_routes(ids, round_robin).rank_tokens.tolist() == [[1, 1], [1, 1]]


@pytest.mark.parametrize("wrong", [-2, 4])
def test_an_id_out_of_range_is_named(wrong):
    with pytest.raises(InputError, match=f"expert id {wrong}"):
        count_routes(np.array([[[0, wrong]]]), Exchange(num_experts=4, hidden=8))


def test_ranks_must_make_whole_nodes():
    with pytest.raises(InputError, match="whole nodes"):
        count_routes(np.zeros((3, 1, 1), int), Exchange(num_experts=4, hidden=8, ranks_per_node=2))
