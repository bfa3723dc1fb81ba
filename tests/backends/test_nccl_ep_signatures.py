"""The NCCL EP adapter under the checks, on a CPU stand-in with the library's shapes.

Where nccl-extensions is installed, the adapter's calls must also fit its real classes and signatures. No GPU is needed.
"""

import inspect
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import ep
from ep.backends.libraries import nccl_ep
from ep.backends.reference import Reference
from ep.checks.case import Case, Round
from ep.checks.on_rank.scripts import run_case
from ep.contract.errors import StateError
from ep.ranks.streams import StreamGroup, ThreadBarrier

if find_spec("nccl"):
    import nccl.ep as installed
else:
    installed = None

BUNDLES = ["GroupConfig", "LayoutInfo"] + [
    call + part for call in ("Dispatch", "Combine") for part in ("Inputs", "Outputs", "Config")
]
ENUMS = {
    "Algorithm": "LOW_LATENCY HIGH_THROUGHPUT",
    "Layout": "UNSET EXPERT_MAJOR RANK_MAJOR FLAT",
    "ExpertIdKind": "AUTO LOCAL",
    "DispatchQuantizationRecipe": "NONE FWD DS_FP8E3M4",
}


def as_in_the_library(method):
    def call(*args, **kwargs):
        if installed:
            owner, name = method.__qualname__.split(".")
            inspect.signature(getattr(getattr(installed, owner), name)).bind(*args, **kwargs)
        return method(*args, **kwargs)

    return call


class Group:
    @as_in_the_library
    def create(group, config):
        made = Group()
        made.group, made.config = group, config
        return made

    @as_in_the_library
    def create_handle(self, layout, topk_idx, *, layout_info=None, stream):
        handle = Handle()
        handle.group, handle.config, handle.layout = self.group, self.config, layout.name
        handle.low_latency = self.config.algorithm.name == "LOW_LATENCY"
        handle.update(topk_idx, layout_info=layout_info, stream=stream)
        return handle

    @as_in_the_library
    def destroy(self):
        pass


class Handle:
    """Each call routes again on the reference backend, and writes the result in the library's form."""

    def route(self, x, weights):
        layout = "rank" if self.layout != "EXPERT_MAJOR" else "batched" if self.low_latency else "expert"
        shape = {"num_experts": self.config.num_experts, "max_tokens": self.config.max_dispatch_tokens_per_rank}
        config = ep.Config(**shape, top_k=self.ids.shape[1], hidden=x.shape[1], dtype=x.dtype, layout=layout)
        self.inner = Reference(self.group, config)
        return self.inner.dispatch(x, self.ids, torch.ones(self.ids.shape) if weights is None else weights)

    def arrivals(self, sent):
        """Any tensor, moved as float32 values of its bytes."""
        return self.route(sent.view(torch.uint8).float(), None).rows.to(torch.uint8).view(sent.dtype)

    @as_in_the_library
    def update(self, topk_idx, *, layout_info=None, stream):
        self.ids = topk_idx.buffer
        if layout_info is not None:
            assert not self.low_latency
            got = self.route(torch.zeros(len(self.ids), 1), None)
            layout_info.expert_counters.buffer[:] = got.expert_counts
            layout_info.recv_total_counter.buffer[:] = got.num_rows
            if self.layout == "EXPERT_MAJOR":
                layout_info.expert_offsets.buffer[:] = got.expert_offsets[:-1]

    @as_in_the_library
    def dispatch(self, inputs, outputs, *, layout_info=None, config=None, stream):
        assert (layout_info is not None) == self.low_latency
        assert (inputs.scales is not None) == (config.quantization_recipe.name == "FWD")
        weights = inputs.topk_weights and inputs.topk_weights.buffer
        got = self.route(torch.full((len(self.ids), 1), float(self.group.rank)), weights)
        written = [(outputs.tokens, self.arrivals(inputs.tokens.buffer))]
        if inputs.scales:
            written.append((outputs.scales, self.arrivals(inputs.scales.buffer)))
        if self.low_latency and self.layout == "EXPERT_MAJOR":
            assert weights is None and outputs.topk_weights is None
            layout_info.expert_counters.buffer[:] = got.expert_counts
            for out, values in written:
                out.buffer[:, : values.shape[1]] = values
            return
        self.places = torch.arange(got.num_rows)
        if self.layout == "RANK_MAJOR":
            sources = got.rows[:, 0].long()
            layout_info.src_rank_counters.buffer[:] = sources.bincount(minlength=self.group.size)
            self.places += sources * outputs.tokens.buffer.shape[1] - torch.searchsorted(sources, sources)
        if self.layout == "FLAT":  # a row's local experts come first, in ascending order
            order = got.topk_ids.where(got.topk_ids >= 0, self.config.num_experts).argsort(dim=1)
            got.topk_ids, got.topk_weights = got.topk_ids.gather(1, order), got.topk_weights.gather(1, order)
        written.append((outputs.topk_weights, got.topk_weights))
        if self.layout != "EXPERT_MAJOR":
            assert outputs.topk_idx.buffer.dtype == (torch.int32 if self.low_latency else torch.int64)
            outputs.topk_idx.buffer.fill_(-1 if self.low_latency else 1)  # FLAT leaves its padding as it was
            written.append((outputs.topk_idx, got.topk_ids.to(outputs.topk_idx.buffer.dtype)))
        for out, values in written:
            out.buffer.view(-1, values.shape[1]).view(torch.uint8)[self.places] = values.view(torch.uint8)

    @as_in_the_library
    def combine(self, inputs, outputs, *, config=None, stream):
        y, out = inputs.tokens.buffer, outputs.tokens.buffer
        assert y.dim() == (3 if self.low_latency else 2)
        got = self.route(torch.zeros_like(out), outputs.topk_weights and outputs.topk_weights.buffer)
        y = y[:, : got.rows.shape[1]] if got.rows.dim() == 3 else y.flatten(0, -2)[self.places]
        out[:] = self.inner.combine(y, got.handle)

    @as_in_the_library
    def complete(self, *, stream):
        assert self.low_latency

    @as_in_the_library
    def destroy(self):
        pass


class Bundle(SimpleNamespace):
    pass


@pytest.fixture
def stand_in(monkeypatch):
    names = dict.fromkeys(BUNDLES, Bundle) | {"Tensor": lambda buffer: Bundle(buffer=buffer)}
    names |= {name: IntEnum(name, members) for name, members in ENUMS.items()}
    if installed:
        names = {name: getattr(installed, name) for name in names}
    library = SimpleNamespace(**names, Group=Group, __file__="")
    monkeypatch.setitem(sys.modules, "nccl", SimpleNamespace(ep=library))
    monkeypatch.setitem(sys.modules, "nccl.ep", library)
    monkeypatch.setattr(nccl_ep, "admit", lambda *_: None)
    monkeypatch.setattr(nccl_ep, "_communicator", lambda group: group)
    monkeypatch.setattr(nccl_ep, "shares_a_gpu", lambda group: False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: SimpleNamespace(cuda_stream=0, synchronize=lambda: 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.mark.parametrize(
    ("mode", "layout"), [("throughput", "rank"), ("throughput", "expert"), ("latency", "rank"), ("latency", "batched")]
)
@pytest.mark.parametrize("row_format", [None, "fp32", "nvfp4"])
def test_each_layout_is_translated_rightly(stand_in, mode, layout, row_format):
    groups = [StreamGroup(rank, barrier, torch.device("cpu")) for barrier in [ThreadBarrier(2)] for rank in range(2)]
    for group in groups:
        group.process_group = group
    config = ep.Config(
        num_experts=4, top_k=2, hidden=512, max_tokens=3, layout=layout, mode=mode, row_format=row_format
    )
    routing = {"tokens": (2, 1), "ids": ((2, 0), (-1, 3), (1, 0)), "passthrough": row_format is not None}
    case = Case(config=config, rounds=(Round(**routing), Round(**routing, exact=False, call="split")))
    with ThreadPoolExecutor(2) as threads:
        results = threads.map(lambda group: run_case(group, "nccl-ep", case, may_refuse=False), groups)
        assert [result.wrong_result for result in results] == [None, None]


def test_nccl_is_told_of_a_shared_gpu_while_the_communicator_is_made(stand_in, monkeypatch):
    seen = []

    def communicator(group):
        seen.append((os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE"), os.environ.get("NCCL_HOSTID")))
        return group

    monkeypatch.setattr(nccl_ep, "_communicator", communicator)
    monkeypatch.setattr(nccl_ep, "shares_a_gpu", lambda group: True)
    monkeypatch.delenv("NCCL_MULTI_RANK_GPU_ENABLE", raising=False)
    monkeypatch.setenv("NCCL_HOSTID", "ep-rank-0")
    group = StreamGroup(0, ThreadBarrier(1), torch.device("cpu"))
    group.process_group = group
    nccl_ep.NcclEP(group, ep.Config(num_experts=4, top_k=2, hidden=512, max_tokens=3)).close()
    assert seen == [("1", None)]
    assert (os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE"), os.environ["NCCL_HOSTID"]) == (None, "ep-rank-0")


def test_live_eager_results_leave_the_spare_handles_for_graphs(stand_in, monkeypatch):
    group = StreamGroup(0, ThreadBarrier(1), torch.device("cpu"))
    group.process_group = group
    backend = nccl_ep.NcclEP(group, ep.Config(num_experts=4, top_k=2, hidden=512, max_tokens=4))
    inputs = torch.ones(1, 512, dtype=torch.bfloat16), torch.tensor([[0, 1]]), torch.ones(1, 2)
    results = [backend.dispatch(*inputs) for _ in range(10)]
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.delattr(Group, "create_handle")
    results += [backend.dispatch(*inputs, exact=False) for _ in range(8)]
    assert len({id(result.route) for result in results}) == 18
    with pytest.raises(StateError, match="at most 8 captured"):
        backend.dispatch(*inputs, exact=False)


@pytest.mark.parametrize(
    ("taken", "asserted"),
    [
        ({"max_tokens": 258}, {"max_tokens": 257}),
        ({"layout": "expert", "num_experts": 512}, {"layout": "expert", "num_experts": 520}),
    ],
)
def test_shapes_on_which_the_library_aborts_are_refused(taken, asserted):
    shape = {"num_experts": 8, "top_k": 2, "hidden": 512, "max_tokens": 16}
    assert not nccl_ep.NcclEP.limits.refusal(ep.Config(**shape | taken), 2)
    assert nccl_ep.NcclEP.limits.refusal(ep.Config(**shape | asserted), 2)


@pytest.mark.skipif(installed is None, reason="nccl-extensions is not installed")
def test_the_installed_version_is_one_that_the_adapter_drives():
    assert nccl_ep.NCCL_EP.misfit() is None
