"""The memory and the SMs that the native backend takes."""

import itertools
from types import SimpleNamespace

import pytest
import torch

import ep
from ep.backends.native.formats import row_kind
from ep.backends.native.geometry import Geometry
from ep.backends.native.kernel_set import KernelSet
from ep.backends.native.spinning import SpinPermit
from ep.backends.native.tiles import Machine
from ep.kernels.signals import ROWS, flag_shares
from ep.ranks import Ranks

SHAPE = {"num_experts": 256, "top_k": 8, "hidden": 7168}


@pytest.mark.parametrize("ranks", [1, 2, 8, 16])
@pytest.mark.parametrize("tokens", [1, 128, 4096])
@pytest.mark.parametrize("fields", [{}, {"fp8": True}, {"layout": "expert", "max_recv_rows": 40_960}], ids=str)
def test_borrowed_memory_is_three_times_the_rows_and_16_mb(ranks, tokens, fields):
    config = ep.Config(**SHAPE, max_tokens=tokens, borrow=True, **fields)
    assert ep.Buffer.memory_bytes(config, ranks) <= 3 * config.recv_capacity(ranks) * 7168 * 2 + 16_000_000


def held_and_freed(group, config):
    def used():
        torch.cuda.synchronize()
        return group.all_gather_object(torch.cuda.memory_allocated())[0]

    x = torch.ones(config.max_tokens, config.hidden, dtype=config.dtype, device=group.device)
    ids = torch.arange(len(x) * config.top_k, device=group.device).view(len(x), -1) % config.num_experts
    weights = torch.ones(ids.shape, device=group.device)
    group.barrier()
    before = used()
    with ep.Buffer(group, config) as buffer:
        got = buffer.dispatch(x, ids, weights, exact=False)
        buffer.combine(got.rows, got.handle)
        group.barrier()
        held = used() - before
        del got
    group.barrier()
    return held, used() - before


@pytest.mark.gpu
def test_memory_bytes_is_what_a_buffer_holds_and_close_frees_it():
    config = ep.Config(**SHAPE, max_tokens=1024, borrow=True)
    with Ranks(2, "streams") as ranks:
        held, left = ranks.run(held_and_freed, config)[0]
    assert held == pytest.approx(2 * ep.Buffer.memory_bytes(config, 2), rel=0.02)  # torch rounds blocks up to 2 MiB
    assert left == 0


@pytest.mark.parametrize("num_sms", [1, 3, 24])
def test_no_grid_is_larger_than_num_sms(num_sms):
    for layout, hidden, tokens in itertools.product(("rank", "expert"), (64, 2879, 7168), (0, 1, 16, 128, 4096)):
        config = ep.Config(**SHAPE | {"hidden": hidden}, max_tokens=4096, layout=layout, num_sms=num_sms)
        machine = Machine(sms=132, num_sms=num_sms)
        kernels = KernelSet(config, Geometry(config, 16, 8, 0, machine), machine, None)
        kind, aligned = row_kind(config.dtype, hidden), hidden % 16 == 0
        chosen = [step(kind, False, tokens, aligned) for step in (kernels.scatter, kernels.direct, kernels.pack)]
        chosen += [step(kind, tokens, aligned) for step in (kernels.stage, kernels.nodes)]
        chosen += [kernels.gather(kind, tokens, aligned, may_wait) for may_wait in (False, True)]
        assert all(1 <= choice.grid.blocks <= num_sms for choice in [*chosen, kernels.finish(kind, tokens)] if choice)


@pytest.mark.parametrize("sharers", [1, 2, 3, 4, 8, 16])
def test_a_small_dispatch_spins_on_an_eighth_of_the_gpu_at_most(sharers):
    for sms, hidden, num_sms in itertools.product((58, 108, 132, 148), (64, 2048, 7168), (None, 24)):
        config = ep.Config(**SHAPE | {"hidden": hidden}, max_tokens=128, num_sms=num_sms)
        machine = Machine(sms=sms, sharers=sharers, num_sms=num_sms)
        kernels = KernelSet(config, Geometry(config, 8, 8, 0, machine), machine, None)
        grids = [kernels.direct(row_kind(config.dtype, hidden), False, tokens, True) for tokens in range(129)]
        max_blocks = max(chosen.grid.blocks for chosen in grids if chosen)
        assert max_blocks <= min(sms // max(8, sharers), flag_shares(ROWS.value, 8))
        assert grids[128] or sms // max(8, sharers) < 8


def test_only_a_ranks_first_buffers_may_spin_in_several_blocks():
    def permit(rank, sharers):
        group = SimpleNamespace(device=torch.device("cuda", 0), rank=rank, streams=sharers > 1)
        return SpinPermit(group, Machine(sms=132, sharers=sharers), has_peers=True)

    own_gpu = [permit(0, 1) for _ in range(6)]
    assert [each.max_blocks for each in own_gpu] == [16, 16, 16, 16, 1, 1]
    assert own_gpu[0].allows(16) and not own_gpu[0].allows(17)
    own_gpu[0].give_back()
    assert permit(0, 1).max_blocks == 16
    del own_gpu
    streams = [permit(rank, 8) for _ in range(2) for rank in range(8)]
    assert [each.max_blocks for each in streams] == [16] * 8 + [1] * 8


def test_a_small_combine_covers_its_tokens_with_blocks_that_may_all_spin():
    for sms, sharers, fan_out in itertools.product((20, 58, 132), (1, 2, 8), (1, 2, 4, 8)):
        machine = Machine(sms=sms, sharers=sharers)
        for tokens in range(1, 1100):
            if grid := machine.small_gather_grid(tokens, 2880, itemsize=2, fan_out=fan_out, slots=8):
                assert grid.blocks <= sms // 8 and grid.blocks % grid.splits == 0
                assert 0 <= grid.blocks // grid.splits * grid.block_tokens - tokens < grid.block_tokens
