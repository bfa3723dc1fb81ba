"""The oracle and the comparison, in one process."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ep
from ep.contract.row_format import FP8_FP32, FP8_UE8M0
from ep.verify import oracle
from ep.verify.compare import Mismatch, bits, pair_rows
from ep.verify.inputs import draw_inputs
from ep.verify.quantiser import quantise
from ep.verify.round_trip import RoundTrip

IDS = np.array([[1, 1], [2, 0], [-1, -1], [0, -1]])  # three experts on two ranks; rank 0 has the first two tokens


def small(layout, **fields):
    config = ep.Config(num_experts=3, top_k=2, hidden=1, max_tokens=2, layout=layout, **fields)
    inputs = draw_inputs(config, [2, 2], IDS, (0, 0))
    weights = np.array([[0.5, 0.25], [2, 4], [np.nan, 1], [8, np.nan]], np.float32)
    return replace(inputs, weights=weights, pool=torch.tensor([1, 10, 100, -2], dtype=config.dtype))


def combined(inputs, weights):
    gains = torch.tensor([[1], [2], [3]], dtype=torch.bfloat16)
    arithmetic = oracle.Arithmetic(weights=weights, rounding_steps=2, nodes=1)
    return oracle.combined(inputs, slice(0, 4), inputs.rows("cpu"), gains, arithmetic)


def test_the_rank_layout_of_a_case_worked_out_on_paper():
    first, second = (oracle.arrivals(small("rank"), rank) for rank in range(2))
    assert (first.token.tolist(), first.counts.tolist()) == ([0, 1, 3], [2, 2])
    assert first.ids.tolist() == [[1, 1], [-1, 0], [0, -1]]
    assert first.weights.tolist() == [[0.5, 0.25], [0, 4], [8, 0]]
    assert (second.token.tolist(), second.ids.tolist()) == ([1], [[0, -1]])
    wanted, bound = combined(small("rank"), "nobody")
    assert wanted[:, 0].tolist() == [2, 40, 0, -2]
    assert bound[2] == 0
    assert bound[1] == pytest.approx(0.125, rel=1e-3)  # half of BF16's step at 40, and nothing for partial sums


def test_the_expert_layout_of_the_same_case():
    first = oracle.arrivals(small("expert", expert_alignment=3), 0)
    assert (first.token.tolist(), first.offsets.tolist()) == ([1, 3, -1, 0, 0, -1], [0, 3, 6])
    assert first.weights[:, 0].tolist() == [4, 8, 0, 0.5, 0.25, 0]
    assert combined(small("expert"), "combine")[0][:, 0].tolist() == [1.5, 100, 0, -16]


def test_fp8_scales_and_ties():
    x = torch.zeros(1, 258)
    x[0, :3], x[0, 256:] = torch.tensor([896.0, 34.0, -3.0]), torch.tensor([3.0, 1.0])
    low, high, scales = quantise(x, FP8_FP32)
    assert scales[0].tolist() == pytest.approx([2, 1e-4 / 448, 3 / 448])
    assert low.view(torch.float8_e4m3fn)[0, :3].tolist() == [448, 16, -1.5]
    assert high.view(torch.float8_e4m3fn)[0, :3].tolist() == [448, 18, -1.5]
    low, high, scales = quantise(x, FP8_UE8M0)
    assert scales[0].tolist() == [2, 2**-22, 2**-7]
    assert torch.equal(low, high)


def test_a_wrong_row_is_paired_with_the_row_that_it_should_have_been():
    wanted = np.array([[1, 10], [1, 11], [2, 12], [3, 13]])
    assert pair_rows(np.array([[9, 9], [1, 99], [2, 12], [1, 10]]), wanted).tolist() == [3, 1, 2, 0]


@pytest.mark.parametrize("order", ["source", "any"])
def test_one_wrong_bit_is_found_in_the_last_chunk_of_a_large_result(order):
    config = ep.Config(num_experts=1, top_k=1, hidden=7168, max_tokens=1200)
    group = SimpleNamespace(rank=0, size=1, device=torch.device("cpu"), streams=False)
    inputs = draw_inputs(config, [1200], np.zeros((1200, 1), np.int64), (0, 0))
    trip = RoundTrip(group, ep.Limits(row_order=order), inputs, nodes=1)
    rows = torch.arange(1200).roll(int(order == "any"))
    got = ep.Dispatched(
        rows=trip.x[rows], topk_ids=trip.topk_ids, topk_weights=trip.topk_weights[rows], num_rows=1200, handle=None
    )
    out = trip.experts(got)[rows.argsort()]
    trip.check_dispatch(got)
    trip.check_combine(out)
    bits(got.rows)[1199, 7167] ^= 1
    bits(out)[1199, 7167] ^= 1
    with pytest.raises(
        Mismatch, match=rf"^dispatch, rank 0, row 1199 \(token {rows[1199]} of rank 0\), column 7167: got"
    ):
        trip.check_dispatch(got)
    with pytest.raises(Mismatch, match=r"^combine, rank 0, token 1199, column 7167: got .* wanted .* \(bound"):
        trip.check_combine(out)


def reordered_slots(limits, id_columns, weight_columns):
    """One rank's trip, and a result whose ids and weights come from these columns of what it sent."""
    config = ep.Config(num_experts=4, top_k=3, hidden=8, max_tokens=3)
    group = SimpleNamespace(rank=0, size=1, device=torch.device("cpu"), streams=False)
    inputs = draw_inputs(config, [3], np.array([[2, -1, 0], [1, 1, 3], [-1, 3, -1]]), (0, 0))
    trip = RoundTrip(group, limits, inputs, nodes=1)
    ids, weights = trip.topk_ids[:, id_columns], trip.topk_weights[:, weight_columns]
    return trip, ep.Dispatched(rows=trip.x, topk_ids=ids, topk_weights=weights, num_rows=3, handle=None)


@pytest.mark.parametrize("order", ["source", "any"])
def test_slots_may_be_reordered_only_if_that_is_declared(order):
    trip, got = reordered_slots(ep.Limits(row_order=order), [1, 2, 0], [1, 2, 0])
    with pytest.raises(Mismatch, match=r"topk_ids: got .* declare Limits\(slots_in_place=False\)$"):
        trip.check_dispatch(got)
    for columns in ([1, 2, 0], [1, 0, 2]):
        trip, got = reordered_slots(ep.Limits(row_order=order, slots_in_place=False), columns, columns)
        assert trip.check_dispatch(got).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("id_columns", "weight_columns", "wrong"),
    [([2, 1, 0], [0, 1, 2], "topk_weights"), ([0, 0, 2], [0, 0, 2], "topk_ids")],
    ids=["the weights stay behind", "a slot takes another's place"],
)
def test_reordered_slots_must_all_arrive_with_their_weights(id_columns, weight_columns, wrong):
    trip, got = reordered_slots(ep.Limits(slots_in_place=False), id_columns, weight_columns)
    with pytest.raises(Mismatch, match=f"{wrong}: got") as failure:
        trip.check_dispatch(got)
    assert "declare" not in str(failure.value)


def test_stream_ranks_that_share_the_oracle_are_each_held_to_their_own_tokens_and_weights():
    config = ep.Config(num_experts=2, top_k=1, hidden=8, max_tokens=3, layout="expert")
    inputs = draw_inputs(config, [3, 3], np.array([[0], [0], [0], [1], [1], [1]]), (0, 0))
    for rank, weighted in [(0, True), (1, True), (1, False)]:
        group = SimpleNamespace(rank=rank, size=2, device=torch.device("cpu"), streams=True)
        trip = RoundTrip(group, ep.Limits(), inputs, nodes=1, weighted=weighted)
        got = ep.Dispatched(
            rows=trip.x, topk_ids=trip.topk_ids - rank, topk_weights=trip.topk_weights, num_rows=3, handle=None
        )
        out = (trip.experts(got) * (trip.topk_weights if weighted else 1)).bfloat16()
        trip.check_combine(out)
        out[2, 7] *= 1.1
        with pytest.raises(Mismatch, match=f"^combine, rank {rank}, token 2, column 7: got"):
            trip.check_combine(out)


def test_the_oracle_imports_no_backend():
    script = "import sys, ep.verify.oracle; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120).stdout.split()
    assert "ep.verify.oracle" in modules
    assert not [name for name in modules if name.startswith(("ep.backends", "ep.kernels", "ep.transport"))]
