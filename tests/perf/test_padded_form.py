"""A sync-free form that pads its messages between nodes is not timed as the fastest where it is not."""

from types import SimpleNamespace

import pytest

import ep
from ep.backends.hooks import BuiltBackend
from ep.contract.wire import native_wire
from ep.perf.measure.fitting import Fit, without_costly_padding
from ep.workloads import routing

PADS = SimpleNamespace(describe_wire=lambda _, exact: native_wire("throughput", exact))
NEVER_PADS = SimpleNamespace(describe_wire=lambda *_: ep.Wire())


@pytest.mark.parametrize(
    ("backend", "nodes", "mode", "exact"),
    [
        (PADS, 1, "throughput", False),
        (PADS, 2, "throughput", False),  # nearly every token needs the other node
        (PADS, 8, "throughput", True),
        (PADS, 8, "latency", False),  # that mode has no exact form
        (NEVER_PADS, 8, "throughput", False),
    ],
)
def test_the_form_follows_the_padding(backend, nodes, mode, exact):
    config = ep.Config(num_experts=64, top_k=8, hidden=7168, max_tokens=1024, mode=mode)
    sync_free = Fit(config=config, limits=ep.Limits(), exact=False, graph=True, passthrough=False, combines=True)
    ids = routing.uniform(8, 1024, 8, 64)
    chosen = without_costly_padding(sync_free, BuiltBackend(backend), ids, node_size=8 // nodes)
    assert (chosen.exact, chosen.graph) == (exact, not exact)
