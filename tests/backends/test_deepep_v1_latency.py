"""The low-latency adapter under the checks, on a CPU stand-in that has the library's calls, shapes and strides."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import ep
from ep.backends.libraries import deepep_v1
from ep.backends.reference import Reference
from ep.checks.case import Case, Round
from ep.checks.on_rank.scripts import run_case
from ep.ranks.streams import StreamGroup, ThreadBarrier


class StandInBuffer:
    """Dispatch is given no weights, so the stand-in makes the route again when combine has them."""

    def __init__(self, group, **_):
        self.group = group

    @staticmethod
    def get_low_latency_rdma_size_hint(*_):
        return 0

    def low_latency_dispatch(self, x, ids, max_tokens, num_experts, *, use_fp8, round_scale, use_ue8m0):
        shape = {"num_experts": num_experts, "top_k": ids.shape[1], "hidden": x.shape[1], "max_tokens": max_tokens}
        fp8 = {"fp8": use_fp8, "scale_format": "ue8m0" if use_ue8m0 else "fp32", "scale_layout": "column"}
        self.inner = Reference(self.group, ep.Config(layout="batched", mode="latency", timeout_s=20, **shape, **fp8))
        got = self.inner.dispatch(x, ids, torch.zeros(ids.shape))
        return (got.rows, got.scales) if use_fp8 else got.rows, got.expert_counts, (x,), None, None

    def low_latency_combine(self, y, ids, weights, handle):
        assert y.dim() == 3 and y.is_contiguous() and y.dtype == torch.bfloat16
        return self.inner.combine(y, self.inner.dispatch(handle[0], ids, weights).handle), None, None

    def destroy(self):
        pass


@pytest.mark.parametrize("layout", ["expert", "batched"])
@pytest.mark.parametrize("fp8", [{}, {"fp8": True}, {"fp8": True, "scale_format": "ue8m0"}])
def test_both_layouts_are_translated_rightly(monkeypatch, layout, fp8):
    monkeypatch.setitem(sys.modules, "deep_ep", SimpleNamespace(Buffer=StandInBuffer, __version__="0", __file__=""))
    monkeypatch.setattr(deepep_v1, "admit", lambda *_: None)
    groups = [StreamGroup(rank, barrier, torch.device("cpu")) for barrier in [ThreadBarrier(2)] for rank in range(2)]
    for group in groups:
        group.process_group = group
    # Each token stays on one rank, so that the stand-in rounds once, as the library does.
    config = ep.Config(num_experts=6, top_k=2, hidden=2048, max_tokens=2, layout=layout, mode="latency", **fp8)
    case = Case(config=config, rounds=(Round(tokens=(2, 1), ids=((2, 0), (-1, 5), (2, -1))),))
    with ThreadPoolExecutor(2) as threads:
        results = threads.map(lambda group: run_case(group, "deepep-v1-latency", case, may_refuse=False), groups)
        assert [result.wrong_result for result in results] == [None, None]
