"""What a model expects of the buffer, beyond the contract that the checks hold every backend to."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import ep
from ep.ranks import Ranks

CONFIG = ep.Config(num_experts=4, top_k=2, hidden=32, max_tokens=4, layout="expert")


@pytest.fixture(scope="module", params=["cpu", pytest.param("processes", marks=pytest.mark.gpu)])
def ranks(request):
    with Ranks(2, request.param) as ranks:
        yield ranks


def inputs(group, dtype=torch.bfloat16, weight_dtype=torch.float32):
    """Small whole numbers and weights that are powers of two, so that every dtype gives the same sums."""
    generator = torch.Generator().manual_seed(group.rank)
    x = torch.randint(-8, 9, (3, 32), generator=generator).to(group.device, dtype).requires_grad_()
    ids = torch.tensor([[0, 3], [2, 1], [1, 0]], device=group.device)
    weights = torch.tensor([[0.5, 0.25]] * 3, device=group.device, dtype=weight_dtype).requires_grad_()
    return x, ids, weights


def round_trip(buffer, x, ids, weights):
    got = buffer.dispatch(x, ids, weights)
    return buffer.combine(got.rows, got.handle)


def under_autocast(group):
    x, ids, weights = inputs(group, dtype=torch.float32, weight_dtype=torch.bfloat16)
    with ep.Buffer(group, CONFIG) as buffer:
        with pytest.raises(ep.Error, match="x has dtype"):
            buffer.dispatch(x, ids, weights)
        with torch.autocast(group.device.type, dtype=torch.bfloat16):
            got = buffer.dispatch(x, ids, weights)
            out = buffer.combine(got.rows.float(), got.handle, bias=x)
        out.sum().backward()
    assert got.rows.dtype == out.dtype == torch.bfloat16
    assert torch.equal(out.float(), 1.75 * x)
    assert torch.equal(x.grad, torch.full_like(x, 1.75))
    assert torch.equal(weights.grad, x.sum(1, keepdim=True).expand(3, 2).bfloat16())


def on_a_mesh_and_the_meta_device(group):
    x, ids, weights = inputs(group)
    mesh = init_device_mesh(group.device.type, (1, 2), mesh_dim_names=("dp", "ep"), backend_override=GLOO)
    with pytest.raises(ep.Error, match=r"2 dimensions \('dp', 'ep'\)"):
        ep.Buffer(mesh, CONFIG)
    experts_mesh = mesh["ep"]
    with torch.device("meta"):
        buffer = ep.Buffer(experts_mesh, CONFIG)
        assert torch.empty(1).is_meta
    with buffer:
        assert (buffer.group.size, buffer.group.device) == (2, group.device)
        assert torch.equal(round_trip(buffer, x, ids, weights), 0.75 * x)


GLOO = {"dp": "gloo", "ep": "gloo"}  # unlike NCCL, it lets the ranks share a GPU


def profiled_ranges(group):
    x, ids, weights = inputs(group)
    with ep.Buffer(group, CONFIG) as buffer, torch.profiler.profile() as profile:
        round_trip(buffer, x, ids, weights).sum().backward()
        got = buffer.start_dispatch(x, ids, weights).wait()
        buffer.start_combine(got.rows, got.handle).wait()
    return {event.name for event in profile.events() if event.name.startswith("ep.")}


def test_autocast_casts_rows_and_half_precision_weights_are_taken(ranks):
    ranks.run(under_autocast, timeout_s=300)


def test_a_buffer_is_built_from_a_mesh_under_the_meta_device(ranks):
    ranks.run(on_a_mesh_and_the_meta_device, timeout_s=300)


def test_every_call_has_a_profiler_range(ranks):
    calls = {"dispatch", "combine", "start_dispatch", "start_combine", "wait", "dispatch_backward", "combine_backward"}
    assert ranks.run(profiled_ranges, timeout_s=300) == [{f"ep.{call}" for call in calls}] * 2
