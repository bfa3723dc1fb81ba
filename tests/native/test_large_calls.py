"""The tiles of large calls, at other shapes than those of the benchmarks and the full-size checks."""

import pytest
import torch

import ep
from ep.ranks import Ranks
from ep.verify.round_trip import RoundTrip
from ep.workloads import routing

TOKENS = 4501  # the last burst is short
SHAPES = [  # options, and whether FP8 rows are given
    ({"hidden": 7168}, False),
    ({"hidden": 7168, "fp8": True}, True),
    ({"hidden": 5120, "fp8": True, "scale_format": "ue8m0"}, False),
    ({"hidden": 9216, "dtype": torch.float32, "layout": "expert"}, False),  # wider than a tile
]


def round_trip(group, config, passthrough):
    ids = routing.uniform(group.size, config.max_tokens, config.top_k, config.num_experts)
    trip = RoundTrip.of_routing(group, config, ep.Buffer.limits, ids, passthrough=passthrough)
    with ep.Buffer(group, config) as buffer:
        got = buffer.dispatch(trip.x, trip.topk_ids, trip.topk_weights, scales=trip.scales, exact=False)
        out = buffer.combine(trip.experts(got), got.handle)
        buffer.check()
        group.barrier()
        trip.check_dispatch(got)
        trip.check_combine(out)
    return int(got.num_rows)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("placement", "size", "each"), [("streams", 2, None), ("processes", 2, None), ("processes", 4, 2)]
)
def test_every_element_is_right(placement, size, each):
    with Ranks(size, placement) as ranks:
        for options, passthrough in SHAPES:
            config = ep.Config(num_experts=16, top_k=2, max_tokens=TOKENS, ranks_per_node=each, **options)
            assert min(ranks.run(round_trip, config, passthrough)) > TOKENS


@pytest.mark.gpu
def test_every_element_is_right_between_the_smallest_and_the_largest_calls():
    """Blocks count by parts, share tokens unevenly, and fit their tiles to the top-k."""
    shapes = [(1, 5120, 65), (2, 6144, 17), (2, 6144, 601), (4, 2880, 129), (4, 2880, 1100), (22, 1024, 513)]
    with Ranks(8, "streams") as ranks:
        for top_k, hidden, tokens in shapes:
            for fp8 in (False, True):
                config = ep.Config(num_experts=64, top_k=top_k, hidden=hidden, max_tokens=tokens, fp8=fp8)
                assert sum(ranks.run(round_trip, config, False)) >= 8 * tokens
