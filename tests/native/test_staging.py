"""Rows between nodes pass through boxes of bounded size."""

from unittest import mock

import pytest

import ep
from ep.backends.native import geometry
from ep.backends.native.tiles import Machine
from ep.ranks import Ranks
from ep.verify.round_trip import RoundTrip
from ep.workloads import routing


@pytest.mark.parametrize("nodes", [2, 4, 16, 64])
@pytest.mark.parametrize("tokens", [1, 128, 4096, 65536])
@pytest.mark.parametrize("lanes", [1, 3, 64])
def test_staging_stays_under_its_bound(nodes, tokens, lanes):
    config = ep.Config(num_experts=512, top_k=8, hidden=7168, max_tokens=tokens, num_qps=lanes)
    staging = geometry.Geometry(config, 8 * nodes, node_size=8, node=0, machine=Machine(sms=132)).staging()
    assert staging.size_bytes <= 256 * 2**20
    assert (staging.pieces - 1) * staging.piece_tokens < tokens <= staging.pieces * staging.piece_tokens


def round_trips_in_small_boxes(group, config, ids, bound_bytes):
    from ep.backends.native.many_nodes import ManyNodes

    def counted_boxes(*arguments):
        boxes = new_boxes(*arguments)
        box_bytes.extend(box.nbytes for box in boxes)
        return boxes

    new_boxes, box_bytes, held_bytes = ManyNodes.new_boxes, [], []
    trip = RoundTrip.of_routing(group, config, ep.Buffer.limits, ids)
    with (
        mock.patch.multiple(geometry, STAGING_BYTES=bound_bytes, PIECE_BYTES=bound_bytes // 2),
        mock.patch.object(ManyNodes, "new_boxes", counted_boxes),
        ep.Buffer(group, config) as buffer,
    ):
        for exact in (True, False):
            got = buffer.start_dispatch(trip.x, trip.topk_ids, trip.topk_weights, exact=exact).wait()
            trip.check_dispatch(got)
            held_bytes.append(sum(box_bytes))
            box_bytes.clear()
            trip.check_combine(buffer.combine(trip.experts(got), got.handle))
            held_bytes.append(sum(box_bytes))
            box_bytes.clear()
        return buffer._session.exchange.staging, max(held_bytes)


def test_later_pieces_reuse_the_boxes():
    config = ep.Config(num_experts=8, top_k=2, hidden=128, max_tokens=11, layout="expert", fp8=True, ranks_per_node=2)
    ids = [rank_ids[:count] for rank_ids, count in zip(routing.uniform(4, 11, 2, 8), (11, 0, 6, 9), strict=True)]
    bound_bytes = 4 * 3 * 256
    with Ranks(4, "cpu") as ranks:
        answers = ranks.run(round_trips_in_small_boxes, config, ids, bound_bytes, timeout_s=300)
    for staging, held_bytes in answers:
        assert staging.pieces > 2 * staging.in_flight > 2
        assert 0 < held_bytes <= staging.size_bytes <= bound_bytes
