"""Kernels give the same results on a CPU rank as on a GPU. Each test runs on both, and expects the same of them."""

import pytest
import torch
import torch.distributed._symmetric_memory as symm_mem
import triton
import triton.language as tl

from ep.interpreter import Unmodelled
from ep.ranks import RankError, Ranks

SHARE_ONE_GPU = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}


@pytest.fixture(scope="module", params=["cpu", pytest.param("processes", marks=pytest.mark.gpu)])
def ranks(request):
    with Ranks(2, request.param, env=SHARE_ONE_GPU) as started:
        yield started


@triton.jit
def ptx(text: tl.constexpr, constraints: tl.constexpr, arguments):
    return tl.inline_asm_elementwise(text, constraints, arguments, dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def add_in_every_thread(out):
    ptx("red.relaxed.gpu.global.add.s32 [$1], 1; mov.u32 $0, 0;", "=r,l", (out,))
    # Four elements, each held by a quarter of the threads.
    ptx("red.relaxed.gpu.global.add.s32 [$1], 1; mov.u32 $0, 0;", "=r,l", (out + 1 + tl.arange(0, 4),))
    if ptx("mov.u32 $0, %tid.x;", "=r", ()) < 3:
        ptx("red.relaxed.gpu.global.add.s32 [$1], 1; mov.u32 $0, 0;", "=r,l", (out + 5 + tl.arange(0, 4),))
        tl.atomic_add(out + 10, 1, sem="relaxed")  # Triton's own is made by the first thread alone
    tl.store(out + 9, tl.extra.cuda.num_threads())


@triton.jit
def branch_and_loop(out):
    thread = ptx("mov.u32 $0, %tid.x;", "=r", ())
    if thread >= 6:
        return
    value = 100
    if thread > 0 and not thread == 2:  # noqa: SIM201
        value = -thread
    steps = 0
    while steps < thread:
        steps += 2
    ptx("st.volatile.global.s32 [$1], $2; mov.u32 $0, 0;", "=r,l,r", (out + thread, value + 1000 * steps))


@triton.jit
def talk_between_threads(out):
    thread = ptx("mov.u32 $0, %tid.x;", "=r", ())
    other = ptx("shfl.sync.bfly.b32 $0, $1, 5, 31, 0xffffffff;", "=r,r", (thread,))
    ballot = ptx("{ .reg .pred p; setp.lt.s32 p, $1, 35; vote.sync.ballot.b32 $0, p, -1; }", "=r,r", (thread,))
    count = ptx("{ .reg .pred p; setp.lt.s32 p, $1, 35; bar.red.popc.u32 $0, 0, p; }", "=r,r", (thread,))
    if thread == 33:
        stores: tl.constexpr = "st.global.v2.b32 [$1], {$2, $3}; st.global.b32 [$1+8], $4; mov.u32 $0, 0;"
        ptx(stores, "=r,l,r,r,r", (out, other, ballot, count))


@triton.jit
def compute(out):
    number = tl.arange(0, 4) - 2
    text: tl.constexpr = """{
        .reg .pred p; .reg .s64 wide; .reg .b32 low, high, left;
        mul.wide.s32 wide, $1, 0x40000000;
        mov.b64 {low, high}, wide;
        shr.s32 low, low, 28;
        mad.lo.s32 $0, high, 100, low;
        max.s32 left, $1, 0;
        again:  // a loop that only the last element enters
        setp.gt.s32 p, left, 0;
        @!p bra done;
        add.s32 $0, $0, 1000; sub.s32 left, left, 1;
        bra again;
        done:
    }"""
    tl.store(out + tl.arange(0, 4), ptx(text, "=&r,r", (number,)))


@triton.jit
def compute_with_pairs(out):
    pair = ptx("cvt.rn.bf16x2.f32 $0, 0f40400000, 0f3F800000;", "=r", ())  # 3 in the upper half, and 1 in the lower
    tl.store(out, ptx("add.rn.bf16x2 $0, $1, $1;", "=r,r", (pair,)))
    text: tl.constexpr = "{ .reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, 0f447A0000, 0f3F800000; cvt.u32.u16 $0, h; }"
    tl.store(out + 1, ptx(text, "=r", ()))  # of 1000 and 1


@triton.jit
def count_in_a_tensor(out):
    for number in tl.range(tl.num_programs(0), 6, step=2):
        tl.store(out + number.to(tl.int64), -number // 2)  # it rounds towards zero, unlike Python's


@triton.jit
def pass_a_count_backwards(out):
    """Each block waits for the next one, and then all wait for the first."""
    block = tl.program_id(0)
    while tl.atomic_add(out, 0) < tl.num_programs(0) - 1 - block:
        pass
    tl.store(out + 1 + block, tl.atomic_add(out, 1))
    while tl.load(out, volatile=True) < tl.num_programs(0):
        pass


def launch(group, name, blocks, words):
    out = torch.zeros(words, dtype=torch.int32, device=group.device)
    globals()[name][(blocks,)](out, num_warps=2)
    return out.tolist()


@pytest.mark.parametrize(
    ("name", "blocks", "wanted"),
    [
        ("add_in_every_thread", 1, [64, 16, 16, 16, 16, 1, 1, 1, 0, 64, 1]),
        ("branch_and_loop", 1, [100, 1999, 2100, 3997, 3996, 5995, 0]),
        ("talk_between_threads", 1, [36, 0b111, 35]),
        ("compute", 1, [-108, -104, 0, 1004]),
        ("compute_with_pairs", 1, [0x40C0_4000, 0x7E38]),
        ("count_in_a_tensor", 1, [0, 0, 0, -1, 0, -2]),
        ("pass_a_count_backwards", 4, [4, 3, 2, 1, 0]),
    ],
)
def test_kernels_run_as_on_a_gpu(ranks, name, blocks, wanted):
    assert ranks.run(launch, name, blocks, len(wanted), timeout_s=60)[0] == wanted


@triton.jit
def round_to(values, narrowed, squared, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    narrow = tl.load(values + index).to(narrowed.dtype.element_ty)
    tl.store(narrowed + index, narrow)
    tl.store(squared + index, narrow.to(tl.bfloat16) * narrow.to(tl.bfloat16))


def rounds_like_torch(group, dtype):
    ties = torch.tensor([0, -0.0, 1.0625, 1.1875, 1.125, 1.375, 1 + 2**-8, 1 + 3 * 2**-8, 2**-10, 3 * 2**-10, 447])
    drawn = torch.randn(256 - len(ties), generator=torch.Generator().manual_seed(0)) ** 3
    values = torch.cat([ties, drawn]).to(group.device)
    narrowed, squared = torch.empty_like(values, dtype=dtype), torch.empty_like(values, dtype=torch.bfloat16)
    round_to[(1,)](values, narrowed, squared, len(values))
    wanted = values.to(dtype)
    return torch.equal(narrowed.view(torch.uint8), wanted.view(torch.uint8)), torch.equal(
        squared, wanted.bfloat16() ** 2
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_floats_round_to_nearest_even(ranks, dtype):
    assert ranks.run(rounds_like_torch, dtype)[0] == (True, True)


def use_symmetric_memory(group):
    own = symm_mem.empty(2, 3, dtype=torch.int32, device=group.device).fill_(10 + group.rank)
    handle = symm_mem.rendezvous(own, group.process_group.group_name)
    peer = 1 - handle.rank
    handle.barrier()
    seen = handle.get_buffer(peer, (2,), torch.int32, storage_offset=4).tolist()
    handle.put_signal(peer, channel=3)
    pad = handle.get_signal_pad(handle.rank, (4, 2), torch.int32)
    if group.device.type == "cuda":
        torch.cuda.synchronize()
    group.barrier()
    raised = pad.nonzero().tolist()
    handle.wait_signal(peer, channel=3)
    at_own_address = handle.buffer_ptrs[handle.rank] == own.data_ptr()
    return handle.world_size, seen, raised, int(pad.sum()), at_own_address, handle.signal_pad_size


def test_symmetric_memory_has_torchs_layout_of_signals(ranks):
    assert ranks.run(use_symmetric_memory) == [
        (2, [11, 11], [[3, 1]], 0, True, 9216),
        (2, [10, 10], [[3, 0]], 0, True, 9216),
    ]


@triton.jit
def multicast(out):
    ptx("multimem.st.global.b32 [$1], 0; mov.u32 $0, 0;", "=r,l", (out,))


def test_what_has_no_model_is_named(ranks):
    if ranks.placement != "cpu":
        pytest.skip("a GPU needs no model")
    with pytest.raises(RankError, match=r"multimem\.st\.global\.b32") as raised:
        ranks.run(launch, "multicast", 1, 1)
    assert raised.value.reply.raised_a(Unmodelled)
