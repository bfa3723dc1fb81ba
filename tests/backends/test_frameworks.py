"""What the adapters of training frameworks need of the suite. ci/libraries.py runs the checks on the libraries."""

from dataclasses import replace

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import ep
from ep.backends.libraries.frameworks import count_slots, with_counts
from ep.checks.case import Case, Round
from ep.checks.expectation import Target, expectation
from ep.checks.reach import edges_out_of_reach
from ep.verify.compare import Mismatch, require_in_memory

CONFIG = ep.Config(num_experts=8, top_k=4, hidden=8, max_tokens=4)
NARROW = ep.Limits(unused_slots=False, repeated_ids=False, strided_inputs=False)


def owed(limits, **round_fields):
    case = Case(config=CONFIG, rounds=(Round(tokens=(2, 2), **round_fields),))
    return expectation(case, Target(limits=limits, ranks=2, placement="cpu")).owed


@pytest.mark.parametrize("ids", [{"unused": "some"}, {"repeated": True}])
def test_undefined_ids_are_never_sent(ids):
    assert owed(NARROW, **ids) == "either"
    assert owed(replace(NARROW, refuses_other_ids=False), **ids) == "nothing"
    assert owed(ep.Limits(refuses_other_ids=False), **ids) == "right"


def test_undefined_ids_excuse_no_other_input():
    limits = replace(NARROW, refuses_other_ids=False)
    assert (owed(limits), owed(limits, strides="wide")) == ("right", "either")


def test_sums_in_the_dtype_round_once_for_each_addition():
    assert ep.Limits(rounding_steps=1).roundings(CONFIG) == 1
    assert ep.Limits(rounding_steps=1, fp32_sums=False).roundings(CONFIG) == 4


def test_lanes_are_out_of_reach_only_for_a_backend_without_them():
    def out_of_reach(limits):
        return edges_out_of_reach(Target(limits=limits, ranks=2, placement="cpu")).keys()

    lanes = {"zero-qps", "one-qp", "more-lanes-than-tokens"}
    assert lanes <= out_of_reach(ep.backends.load("torchtitan").limits)
    assert not lanes & out_of_reach(ep.Limits())


def test_a_pending_result_is_named():
    rows = torch.ones(2, 3)
    require_in_memory("dispatch", ep.Dispatched(rows=rows, scales=torch.empty(0), handle=None))
    with pytest.raises(Mismatch, match="dispatch, 1: got AsyncCollectiveTensor"):
        require_in_memory("dispatch", (rows, AsyncCollectiveTensor(rows)))


def test_offsets_follow_the_counts():
    counts = count_slots(torch.tensor([[2, 0], [2, 2]]), experts=4)
    result = with_counts(torch.zeros(4, 1), counts, handle=None)
    assert (counts.tolist(), result.expert_offsets.tolist(), result.num_rows) == ([1, 0, 3, 0], [0, 1, 1, 4, 4], 4)
