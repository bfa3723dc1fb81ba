"""A backend is charged the bytes of its own wire, and all backends get one floor."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

import ep
from ep.backends.hooks import BuiltBackend
from ep.perf.measure.floor import CopyRates
from ep.workloads import routing
from ep.workloads.traffic import Exchange, traffic

ROWS = ("token", "slot", "padded")
WIRES = [ep.Wire(scale_up=up, scale_out=out, forwards=way) for up, out, way in product(ROWS, ROWS, (True, False))]


def walk(ids, wire, experts_per_rank, per_node, max_tokens):
    """Follow each token over the links, one row at a time."""
    ranks = len(ids)
    up, out = np.zeros((2, ranks, ranks), int)
    for source, token in product(range(ranks), range(max_tokens)):
        slots = [e // experts_per_rank for e in ids[source][token] if e >= 0] if token < len(ids[source]) else []
        to_ranks = {"token": set(slots), "slot": slots, "padded": range(ranks)}
        to_nodes = {rows: [rank // per_node for rank in targets] for rows, targets in to_ranks.items()}
        for target in to_ranks[wire.scale_up]:
            entry = target // per_node * per_node + source % per_node
            if entry != target and (wire.forwards or entry == source):
                up[entry, target] += 1
        if wire.forwards:
            nodes = to_nodes["slot"] if wire.scale_out == "slot" else set(to_nodes[wire.scale_out])
            targets = [node * per_node + source % per_node for node in nodes]
        else:
            targets = to_ranks[wire.scale_out]
        for target in targets:
            out[source, target] += target // per_node != source // per_node
    return up, out


@pytest.mark.parametrize("per_node", [1, 2, 3, 6])
def test_every_wire_matches_a_walk_of_its_tokens_and_none_beats_the_least(per_node):
    rng = np.random.default_rng(per_node)
    ids = [rng.integers(-1, 12, (tokens, 4)) for tokens in (5, 0, 7, 3, 7, 1)]
    exchange = Exchange(num_experts=12, hidden=3, ranks_per_node=per_node, max_tokens=8)
    leasts = set()
    for wire, direction in product(WIRES, ("dispatch", "combine")):
        moved = traffic(ids, exchange, direction, wire=wire)
        up, out = walk(ids, wire, experts_per_rank=2, per_node=per_node, max_tokens=8)
        assert np.array_equal(moved.scale_up_rows, up if direction == "dispatch" else up.T), wire
        assert np.array_equal(moved.scale_out_rows, out if direction == "dispatch" else out.T), wire
        assert moved.least_scale_up_bytes <= moved.busiest()["scale_up_bytes"]
        assert moved.least_scale_out_bytes <= moved.busiest()["scale_out_bytes"]
        leasts.add((moved.least_scale_up_bytes, moved.least_scale_out_bytes))
    assert len(leasts) == 1


def test_the_least_of_a_small_case():
    # Rank 0 sends one token to ranks 1, 2 and 3, and one to rank 2. Ranks 2 and 3 are the other node.
    ids = [np.array([[1, 2, 3], [2, 2, -1]]), *[np.zeros((0, 3), int)] * 3]
    moved = traffic(ids, Exchange(num_experts=4, hidden=50, ranks_per_node=2), "dispatch")
    assert (moved.least_scale_up_bytes, moved.least_scale_out_bytes) == (100, 2 * 100 // 2)


def test_a_backend_that_sends_each_token_once_is_not_charged_a_row_for_each_slot():
    ids = routing.group_limited(8, 128, 8, 256, groups=8, top_groups=4, scoring="best-two")
    exchange = Exchange(num_experts=256, hidden=7168, layout="expert", mode="latency")
    by_slot, once = (
        traffic(ids, exchange, "dispatch", wire=ep.Wire(scale_up="slot")),
        traffic(ids, exchange, "dispatch"),
    )
    assert 1.9 < by_slot.busiest()["wire_bytes"] / once.busiest()["wire_bytes"] < 2.2
    rates = CopyRates(copy=3e6, scale_up=2e5, scale_out=None, shared_gpu=False)
    assert rates.floor_us(by_slot) == rates.floor_us(once) == once.busiest()["wire_bytes"] / 2e5


def test_rows_that_are_given_as_fp8_are_read_as_fp8():
    ids, exchange = np.zeros((1, 1, 1), int), Exchange(num_experts=1, hidden=128, fp8=True)
    assert traffic(ids, exchange, "dispatch").floor_bytes.tolist() == [256 + 132]
    assert traffic(ids, exchange, "dispatch", passthrough=True).floor_bytes.tolist() == [132 + 132]


def test_a_backend_may_say_nothing_but_not_nonsense():
    assert BuiltBackend(object()).describe_wire("dispatch", exact=True) == ep.Wire()
    with pytest.raises(ep.Error, match=r"must return an ep\.Wire"):
        BuiltBackend(SimpleNamespace(describe_wire=lambda *_: "slot")).describe_wire("dispatch", exact=True)
    with pytest.raises(ep.Error, match="scale_out must be one of"):
        ep.Wire(scale_out="tokens")
