"""Under torch.compile, every call gives what it gives eagerly, bit for bit, and so do the gradients."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import ep
from ep.ranks import Ranks

CONFIG = ep.Config(num_experts=4, top_k=2, hidden=128, max_tokens=4, layout="expert")


@pytest.fixture(scope="module", params=["cpu", pytest.param("processes", marks=pytest.mark.gpu)])
def ranks(request):
    with Ranks(2, request.param) as ranks:
        yield ranks


def inputs(group, tokens):
    generator = torch.Generator().manual_seed(group.rank + tokens)
    x = torch.randint(-8, 9, (tokens, CONFIG.hidden), generator=generator).to(group.device, torch.bfloat16)
    ids = torch.randint(-1, CONFIG.num_experts, (tokens, 1), generator=generator)
    ids = torch.cat([ids, (ids + 1) % CONFIG.num_experts], 1).to(group.device)
    weights = (2.0 ** -torch.randint(3, (tokens, 2), generator=generator)).to(group.device, torch.bfloat16)
    return x.requires_grad_(), ids, weights.requires_grad_()


def experts(got):
    """Each expert multiplies by its number plus one. In the rank layout the experts apply the weights."""
    if got.rows.dim() == 3:
        return got.rows * (1 + torch.arange(len(got.rows), device=got.rows.device)).view(-1, 1, 1)
    weights = got.topk_weights if got.expert_offsets is None else 1
    factors = torch.where(got.topk_ids >= 0, weights * (1 + got.topk_ids), 0).sum(1, keepdim=True)
    return torch.where(factors > 0, got.rows, 0) * factors.to(got.rows.dtype)


def sync_free(buffer, x, ids, weights):
    got = buffer.dispatch(x, ids, weights, exact=False)
    return buffer.combine(experts(got), got.handle, bias=x), got.expert_counts


def exact(buffer, x, ids, weights):
    got = buffer.dispatch(x * 2, ids, weights)
    again = buffer.dispatch(x, handle=got.handle)
    return buffer.combine(experts(got), got.handle) + buffer.combine(experts(again), again.handle), got.expert_counts


def checkpointed(buffer, x, ids, weights):
    return checkpoint(sync_free, buffer, x * 2, ids, weights, use_reentrant=False)


def split(buffer, x, ids, weights):
    got = buffer.start_dispatch(x * 2, ids, weights).wait()
    out = buffer.start_combine(experts(got), got.handle).wait()
    buffer.check()
    return (out * 2,)


def quantised(buffer, x, ids, weights):
    running = torch.ones(2, dtype=torch.int32, device=x.device)
    got = buffer.dispatch(x, ids, weights, exact=False, grad_sink=True, payloads=[ids], running_counts=running)
    rows = (got.rows.float() * got.scales).bfloat16() + got.grad_sink
    y = experts(replace(got, rows=rows + got.payloads[0].sum(-1, keepdim=True)))
    return buffer.combine(y, got.handle), running


def under_autocast(buffer, x, ids, weights):
    with torch.autocast(x.device.type, dtype=torch.bfloat16):
        got = buffer.dispatch(x.float(), ids, weights, exact=False)
        return (buffer.combine(experts(got).float(), got.handle),)


def results_and_gradients(layer, buffer, tokens):
    x, ids, weights = inputs(buffer.group, tokens)
    results = layer(buffer, x, ids, weights)
    return [*results, *torch.autograd.grad(results[0], (x, weights), x.detach())]


def compare(group, layer, config, graphs_expected, backend, token_counts):
    torch.compiler.reset()
    graphs = []

    def counting(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, example_inputs)

    compiled = torch.compile(layer, backend=counting, fullgraph=graphs_expected == 1)
    with ep.Buffer(group, config) as buffer:
        for number, tokens in enumerate(token_counts):
            wanted = results_and_gradients(layer, buffer, tokens[group.rank])
            got = results_and_gradients(compiled, buffer, tokens[group.rank])
            torch.testing.assert_close(got, wanted, rtol=0, atol=0)
            assert number or graphs_expected is None or len(graphs) == graphs_expected
        buffer.check()


FP8 = {"row_format": "ue8m0", "payload_bytes": (16,), "scale_layout": "column"}
FORMS = {
    "expert": (sync_free, {"borrow": True}, 1),
    "rank": (sync_free, {"layout": "rank", "mode": "latency"}, 1),
    "batched": (sync_free, {"layout": "batched", "expert_map": [[0, 1, 2], [3]]}, 1),
    "nodes": (sync_free, {"ranks_per_node": 1}, 1),
    "exact": (exact, {"borrow": True}, 2),
    "exact-nodes": (exact, {"ranks_per_node": 1}, 2),
    "checkpoint": (checkpointed, {}, 1),
    "split": (split, {}, None),
    "fp8": (quantised, FP8, 1),
    "fp8-batched": (quantised, FP8 | {"layout": "batched"}, 1),
    "autocast": (under_autocast, {}, 1),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_compiled_layer_matches_the_eager_one(ranks, form):
    layer, changes, graphs = FORMS[form]
    ranks.run(compare, layer, replace(CONFIG, **changes), graphs, "aot_eager", [(3, 4)], timeout_s=600)


def test_token_counts_may_change_and_differ_between_ranks(ranks):
    ranks.run(compare, sync_free, CONFIG, 1, "aot_eager", [(3, 2), (2, 0), (4, 3)], timeout_s=600)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_with_inductor(form):
    layer, changes, graphs = FORMS[form]
    with Ranks(2, "processes") as ranks:
        ranks.run(compare, layer, replace(CONFIG, **changes), graphs, "inductor", [(3, 4), (2, 0)], timeout_s=600)


@pytest.mark.slow
def test_inductor_keeps_independent_calls_in_order_where_the_ranks_graphs_differ():
    with Ranks(2, "cpu") as ranks:
        ranks.run(compare, exact, replace(CONFIG, timeout_s=300), 2, "inductor", [(2, 0)], timeout_s=600)


def replay_from_cuda_graphs(group):
    torch.compiler.reset()
    compiled = torch.compile(sync_free, mode="reduce-overhead", fullgraph=True, dynamic=False)
    with ep.Buffer(group, CONFIG) as buffer:
        for step in range(5):  # the first warms up, the second is captured
            x, ids, weights = (tensor.roll(step, 0) for tensor in inputs(group, 4))
            results = []
            for layer in (sync_free, compiled):
                out, _ = layer(buffer, x, ids, weights)
                results.append([out.detach().clone(), *torch.autograd.grad(out, (x, weights), x.detach())])
            torch.testing.assert_close(*results, rtol=0, atol=0)
        buffer.check()


@pytest.mark.gpu
def test_with_the_compilers_own_cuda_graphs():
    with Ranks(2, "processes") as ranks:
        ranks.run(replay_from_cuda_graphs, timeout_s=600)
