"""Ways in which kernels hand data over, right and wrong. Each runs with either rank in the lead."""

import re

import pytest
import torch
import triton
import triton.language as tl

from ep.checks.races.record.blocks import Room
from ep.checks.races.record.recording import recorded

ROW = tl.constexpr(256)
NO_RELEASE = "the flag was raised without release order"
NO_ACQUIRE = "the flag was read without acquire order"
NO_SCOPE = "lacks system scope"
NO_BARRIER_BEFORE = "no barrier comes before the release"
NO_BARRIER_AFTER = "no barrier follows the acquire"
BARRIERS_ARE_IMPLIED = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9)


@triton.jit
def ptx(TEXT: tl.constexpr, address, value):
    """Every thread runs TEXT, in which %first holds in thread 0."""
    return tl.inline_asm_elementwise(
        f"{{ .reg .pred %first; mov.u32 $0, %tid.x; setp.eq.u32 %first, $0, 0; {TEXT} }}",
        "=&r,l,r", [address, value], tl.int32, is_pure=False, pack=1,
    )  # fmt: skip


@triton.jit
def raise_flag(flag, value, HOW: tl.constexpr):
    lane = tl.arange(0, 2)
    if HOW != "no barrier" and HOW != "fence, barrier, relaxed" and HOW != "fence, relaxed":
        tl.debug_barrier()
    if HOW == "release" or HOW == "no barrier":
        tl.atomic_xchg(flag, value, sem="release", scope="sys")
    elif HOW == "add":
        tl.atomic_add(flag, 1, scope="sys")
    elif HOW == "tensor":
        tl.atomic_max(flag + lane, value, lane >= 0, sem="release", scope="sys")
    elif HOW == "relaxed":
        tl.atomic_xchg(flag, value, sem="relaxed", scope="sys")
    elif HOW == "acquire":
        tl.atomic_xchg(flag, value, sem="acquire", scope="sys")
    elif HOW == "default scope":
        tl.atomic_xchg(flag, value, sem="release")
    elif HOW == "plain":
        tl.store(flag, value)
    elif HOW == "st.release":
        ptx("@%first st.release.sys.global.b32 [$1], $2;", flag, value)
    elif HOW == "barrier, fence, relaxed":
        ptx("@%first fence.acq_rel.sys; @%first st.relaxed.sys.global.b32 [$1], $2;", flag, value)
    elif HOW == "fence, barrier, relaxed":
        ptx("membar.sys; bar.sync 0; @%first st.volatile.global.b32 [$1], $2;", flag, value)
    elif HOW == "fence, relaxed":
        ptx("membar.sys; @%first st.volatile.global.b32 [$1], $2;", flag, value)
    elif HOW == "gpu fence":
        ptx("fence.acq_rel.gpu; @%first st.relaxed.sys.global.b32 [$1], $2;", flag, value)
    elif HOW == "fence, plain":
        ptx("fence.sc.sys;", flag, value)
        tl.store(flag, value)
    else:
        tl.static_assert(HOW == "release, then relaxed")
        tl.atomic_add(flag, 0, sem="release", scope="sys")
        tl.atomic_xchg(flag, value, sem="relaxed", scope="sys")


@triton.jit
def peek(flag):
    return tl.load(flag, volatile=True)


@triton.jit
def await_flag(flag, value, HOW: tl.constexpr):
    if HOW == "acquire":
        while tl.atomic_add(flag, 0, sem="acquire", scope="sys") < value:
            pass
    elif HOW == "cas":
        while tl.atomic_cas(flag, value, value, sem="acquire", scope="sys") < value:
            pass
    elif HOW == "tensor":
        lane = tl.arange(0, 2)
        seen = tl.zeros((2,), tl.int32)
        while tl.max(seen) < value:
            seen = tl.atomic_or(flag + lane, 0, sem="acquire", scope="sys")
    elif HOW == "bounded":
        tries = 0
        while (tries < 1000000) & (tl.atomic_add(flag, 0, sem="acquire", scope="sys") < value):
            tries += 1
    elif HOW == "relaxed":
        while tl.atomic_add(flag, 0, sem="relaxed", scope="sys") < value:
            pass
    elif HOW == "default scope":
        while tl.atomic_add(flag, 0, sem="acquire") < value:
            pass
    elif HOW == "plain":
        while tl.load(flag) < value:
            pass
    elif HOW == "once":
        tl.atomic_add(flag, 0, sem="acquire", scope="sys")
    elif HOW == "stale":
        while tl.atomic_add(flag, 0, sem="acquire", scope="sys") < value - 1:
            pass
    elif HOW == "ld.acquire":
        while ptx("ld.acquire.sys.global.b32 $0, [$1];", flag, value) < value:
            pass
    elif HOW == "one thread" or HOW == "one thread, barrier":
        ptx("x: @%first ld.acquire.sys.b32 $0, [$1]; @%first setp.lt.s32 %first, $0, $2; @%first bra x;", flag, value)
        if HOW == "one thread, barrier":
            tl.debug_barrier()
    else:
        while peek(flag) < value:
            pass
        if HOW == "volatile, fence":
            ptx("fence.acq_rel.sys;", flag, value)
        elif HOW == "volatile, gpu fence":
            ptx("fence.acq_rel.gpu;", flag, value)
        elif HOW == "volatile, acquire":
            tl.atomic_or(flag, 0, sem="acquire", scope="sys")
            tl.debug_barrier()
        else:
            tl.static_assert(HOW == "volatile")


@triton.jit
def send(rows, flags, call, RAISE: tl.constexpr, ACK: tl.constexpr):
    if ACK:
        await_flag(flags + 8, call - 1, "acquire")
    tl.store(rows + tl.arange(0, ROW), call + tl.arange(0, ROW))
    raise_flag(flags, call, RAISE)


@triton.jit
def receive(rows, flags, out, call, AWAIT: tl.constexpr, ACK: tl.constexpr):
    await_flag(flags, call, AWAIT)
    tl.store(out + tl.arange(0, ROW), tl.load(rows + tl.arange(0, ROW)))
    raise_flag(flags + 8, call, ACK or "release")


def shared(recording):
    memory = torch.from_file(str(recording.folder / "memory"), shared=True, size=8192, dtype=torch.int32)
    return memory[:4096], memory[4096:], torch.empty(4096, dtype=torch.int32)


def hand_over(group, recording, raising, awaiting, ack, warps=4):
    rows, flags, out = shared(recording)
    with recorded(group, recording):
        for call in (1, 2):
            if group.rank == 0:
                send[(1,)](rows, flags, call, raising, bool(ack), num_warps=warps)
            else:
                receive[(1,)](rows, flags, out, call, awaiting, ack, num_warps=warps)


def check(findings, wanted, *args, **options):
    for leader in (0, 1):
        found = findings(*args, leader=leader, **options)
        assert re.search(wanted, found, re.DOTALL) if wanted else found == "", f"{leader} leads: {found or 'no race'}"


@pytest.mark.parametrize(
    ("raising", "wanted"),
    [
        ("release", ""),
        ("add", ""),
        ("tensor", ""),
        ("st.release", ""),
        ("barrier, fence, relaxed", ""),
        ("fence, barrier, relaxed", ""),
        ("fence, plain", ""),
        ("release, then relaxed", ""),
        ("relaxed", NO_RELEASE),
        ("acquire", NO_RELEASE),
        ("plain", NO_RELEASE),
        ("default scope", NO_SCOPE),
        ("gpu fence", f"{NO_SCOPE}|{NO_RELEASE}"),
        ("no barrier", "" if BARRIERS_ARE_IMPLIED else NO_BARRIER_BEFORE),
        ("fence, relaxed", NO_BARRIER_BEFORE),
    ],
)
def test_ways_to_raise_a_flag(findings, raising, wanted):
    check(findings, wanted, hand_over, raising, "acquire", "release")


@pytest.mark.parametrize(
    ("awaiting", "wanted"),
    [
        ("cas", ""),
        ("tensor", ""),
        ("bounded", ""),
        ("ld.acquire", ""),
        ("one thread, barrier", ""),
        ("volatile, fence", ""),
        ("volatile, acquire", ""),
        ("relaxed", NO_ACQUIRE),
        ("volatile", NO_ACQUIRE),
        ("plain", NO_ACQUIRE),
        ("default scope", NO_SCOPE),
        ("volatile, gpu fence", f"{NO_SCOPE}|{NO_ACQUIRE}"),
        ("one thread", NO_BARRIER_AFTER),
    ],
)
def test_ways_to_await_a_flag(findings, awaiting, wanted):
    check(findings, wanted, hand_over, "release", awaiting, "release")


@pytest.mark.parametrize("awaiting", ["once", "stale"])
def test_a_wait_that_may_end_early_is_found(findings, awaiting):
    assert "race on shared memory" in findings(hand_over, "release", awaiting, "", leader=1)


def test_a_report_names_both_accesses_the_memory_and_the_edge(findings):
    lines = findings(hand_over, "relaxed", "acquire", "release").splitlines()
    source = open(__file__).read().splitlines()  # noqa: SIM115

    def text_at(line):
        return source[int(re.search(r"test_kernel_idioms.py:(\d+)", line)[1]) - 1].strip()

    assert re.fullmatch(r"race on shared memory \(.*memory, byte 0\), at byte 0 of send's argument rows:", lines[0])
    assert re.match("  rank 0 writes it in .*: kernel send, block 0 of 1", lines[1])
    assert text_at(lines[2]).startswith("tl.store(rows")
    assert re.match("  rank 1 reads it in .*: kernel receive", lines[3])
    assert "tl.load(rows" in text_at(lines[4])
    assert lines[5].startswith(f"Missing: {NO_RELEASE}")
    assert text_at(lines[5]) == 'tl.atomic_xchg(flag, value, sem="relaxed", scope="sys")'


@pytest.mark.parametrize(
    ("ack", "wanted"), [("", "reused too early"), ("relaxed", f"reads it.*writes it.*{NO_RELEASE}")]
)
def test_a_buffer_is_free_only_after_its_reader_has_released_it(findings, ack, wanted):
    check(findings, wanted, hand_over, "release", "acquire", ack, lockstep=True)


def test_one_warp_needs_no_barrier(findings):
    check(findings, "", hand_over, "no barrier", "one thread", "no barrier", 1)


@triton.jit
def send_from_many(rows, flags, done, SEM: tl.constexpr, SCOPE: tl.constexpr, LAST_SIGNALS: tl.constexpr):
    tl.store(rows + tl.program_id(0) * ROW + tl.arange(0, ROW), 7)
    tl.debug_barrier()
    if LAST_SIGNALS == "block 0":
        if tl.program_id(0) == 0:
            tl.atomic_xchg(flags, tl.num_programs(0), sem="release", scope="sys")
    elif LAST_SIGNALS == "last":
        if tl.atomic_add(done, 1, sem=SEM, scope=SCOPE) == tl.num_programs(0) - 1:
            tl.store(done, 0)
            tl.atomic_xchg(flags, tl.num_programs(0), sem="release", scope="sys")
    else:
        tl.atomic_add(flags, 1, sem=SEM, scope=SCOPE)


@triton.jit
def receive_all(rows, flags, out, BLOCKS: tl.constexpr):
    await_flag(flags, BLOCKS, "acquire")
    column = tl.arange(0, BLOCKS * ROW)
    tl.store(out + column, tl.load(rows + column))


def many_blocks(group, recording, *how):
    rows, flags, out = shared(recording)
    with recorded(group, recording):
        if group.rank == 0:
            send_from_many[(4,)](rows, flags, torch.zeros(1, dtype=torch.int32), *how)
        else:
            receive_all[(1,)](rows, flags, out, 4)


@pytest.mark.parametrize(
    ("how", "wanted"),
    [
        (("acq_rel", "gpu", "last"), ""),
        (("release", "sys", "each"), ""),
        (("release", "gpu", "last"), NO_ACQUIRE),
        (("acquire", "gpu", "last"), NO_RELEASE),
        (("acq_rel", "cta", "last"), NO_SCOPE),
        (("relaxed", "sys", "each"), NO_RELEASE),
        (("acq_rel", "gpu", "block 0"), "race on"),
    ],
)
def test_many_blocks_signal_through_a_counter(findings, how, wanted):
    check(findings, wanted, many_blocks, *how)


@triton.jit
def meet(flags, rank, RESET: tl.constexpr):
    """A barrier of two ranks, on a signal pad with a word for each block and rank."""
    own, theirs = flags + 2 * tl.program_id(0) + rank, flags + 2 * tl.program_id(0) + 1 - rank
    tl.debug_barrier()
    if RESET == "cas":
        while tl.atomic_cas(theirs, 0, 1, sem="release", scope="sys") != 0:
            pass
        while tl.atomic_cas(own, 1, 0, sem="acquire", scope="sys") != 1:
            pass
    else:
        tl.atomic_add(theirs, 1, sem="release", scope="sys")
        await_flag(own, 1, "acquire")
        if RESET == "subtract":
            tl.atomic_add(own, -1, sem="relaxed", scope="sys")
        elif RESET == "exchange":
            tl.atomic_xchg(own, 0, sem="relaxed", scope="sys")
        else:
            tl.store(own, 0)


@triton.jit
def swap(rows, flags, out, rank, call, RESET: tl.constexpr, SHIFT: tl.constexpr):
    column = 2 * ROW * tl.program_id(0) + tl.arange(0, ROW)
    tl.store(rows + rank * ROW + column, call + rank)
    meet(flags, rank, RESET)
    column = 2 * ROW * ((tl.program_id(0) + SHIFT) % tl.num_programs(0)) + tl.arange(0, ROW)
    tl.store(out + column, tl.load(rows + (1 - rank) * ROW + column))
    meet(flags, rank, RESET)


def swapping(group, recording, reset, shift):
    rows, flags, out = shared(recording)
    with recorded(group, recording):
        for call in (10, 20):
            swap[(2,)](rows, flags, out, group.rank, call, reset, shift)


@pytest.mark.parametrize(
    ("reset", "shift", "wanted"),
    [("cas", 0, ""), ("subtract", 0, ""), ("cas", 1, "race on"), ("exchange", 0, "race on")],
)
def test_a_barrier_between_blocks_orders_only_those_blocks_and_must_not_lose_a_signal(findings, reset, shift, wanted):
    check(findings, wanted, swapping, reset, shift, lockstep=True)


def test_a_lost_signal_is_a_deadlock_when_one_rank_leads(findings):
    assert re.match(
        "deadlock: no rank can go on.*kernel swap wait.*last changed it.* in meet",
        findings(swapping, "store", 0),
        re.DOTALL,
    )


@triton.jit
def send_tagged(rows, tag, ATOMIC: tl.constexpr):
    words = tag * 65536 + tl.arange(0, ROW)
    if ATOMIC:
        tl.atomic_xchg(rows + tl.arange(0, ROW), words, sem="relaxed", scope="sys")
    else:
        tl.store(rows + tl.arange(0, ROW), words)


@triton.jit
def receive_tagged(rows, out, tag, POLLS: tl.constexpr):
    column = tl.arange(0, ROW)
    if POLLS:
        words = tl.load(rows + column, volatile=True)
        while tl.min(words >> 16) != tag:
            words = tl.load(rows + column, volatile=True)
        tl.store(out + column, words)
    else:
        tl.store(out + column, tl.load(rows + column, volatile=True))


def flag_in_data(group, recording, atomic, polls):
    rows, _, out = shared(recording)
    with recorded(group, recording):
        for call in range(1, 5):  # two buffers take turns
            send_tagged[(1,)](rows[(call % 2 * 2 + group.rank) * 256 :], call, atomic)
            receive_tagged[(1,)](rows[(call % 2 * 2 + 1 - group.rank) * 256 :], out, call, polls)


@pytest.mark.parametrize(
    ("atomic", "polls", "wanted"), [(True, True, ""), (False, True, ""), (False, False, "race on")]
)
def test_data_may_be_its_own_flag(findings, atomic, polls, wanted):
    check(findings, wanted, flag_in_data, atomic, polls)


@triton.jit
def copy_row(source, target, HOW: tl.constexpr):
    if HOW == "table":  # `source` holds both addresses
        target = tl.load(source + 1).to(tl.pointer_type(tl.int32))
        tl.store(target + tl.arange(0, ROW), tl.load(tl.load(source).to(tl.pointer_type(tl.int32)) + tl.arange(0, ROW)))
    elif HOW == "descriptor":
        row = tl.make_tensor_descriptor(source, [2, ROW], [ROW, 1], [1, ROW]).load([0, 0])
        tl.make_tensor_descriptor(target, [2, ROW], [ROW, 1], [1, ROW]).store([0, 0], row)
    else:
        row = tl.load(tl.make_block_ptr(source, (ROW,), (1,), (0,), (ROW,), (0,)), boundary_check=(0,))
        tl.store(tl.make_block_ptr(target, (ROW,), (1,), (0,), (ROW,), (0,)), row, boundary_check=(0,))


def other_pointers(group, recording, how, barrier):
    rows, _, out = shared(recording)
    source, target = (torch.arange(1, 513, dtype=torch.int32), rows) if group.rank == 0 else (rows, out)
    given = torch.tensor([source.data_ptr(), target.data_ptr()]) if how == "table" else source
    with recorded(group, recording):
        if group.rank == 1 and barrier:
            group.barrier()
        copy_row[(1,)](given, target, how)
        if group.rank == 0 and barrier:
            group.barrier()


@pytest.mark.parametrize("how", ["table", "descriptor", "block pointer"])
def test_every_kind_of_pointer_is_seen(findings, how):
    if how == "block pointer" and BARRIERS_ARE_IMPLIED:
        pytest.skip("this Triton has no block pointers")
    assert findings(other_pointers, how, True) == ""
    assert "race on shared memory" in findings(other_pointers, how, False)


@triton.jit
def inside_one_gpu(scratch, out, HOW: tl.constexpr):
    column = tl.arange(0, ROW)
    if HOW == "same values":
        tl.store(scratch + column, column + 1)
        tl.debug_barrier()
        tl.store(out + tl.program_id(0) * ROW + column, tl.load(scratch + ROW - 1 - column))
    elif HOW == "unread":
        tl.store(scratch + column, tl.program_id(0) + 1)
    elif HOW == "plain counter":
        tl.store(scratch, tl.load(scratch) + 1)
    else:
        scratch += tl.program_id(0) * ROW
        tl.store(scratch + column, column + 1)
        if HOW == "barrier":
            tl.debug_barrier()
        mirrored = column if HOW == "same thread" else ROW - 1 - column
        tl.store(out + tl.program_id(0) * ROW + column, tl.load(scratch + mirrored))


@triton.jit
def dependent(source, target, HOW: tl.constexpr):
    if HOW == "admits first":
        tl.extra.cuda.gdc_launch_dependents()
    if HOW != "never" and HOW != "late":
        tl.extra.cuda.gdc_wait()
    row = tl.load(source + tl.arange(0, ROW))
    if HOW == "late":
        tl.extra.cuda.gdc_wait()
    tl.store(target + tl.arange(0, ROW), row + 1)


def private_memory(group, recording, how):
    rows, _, out = shared(recording)
    scratch = torch.zeros(4096, dtype=torch.int32)
    with recorded(group, recording):
        rows.clone()
        if isinstance(how, str):
            inside_one_gpu[(3,)](scratch, out, how)
            return
        first, second, reads_first = how
        dependent[(1,)](scratch, scratch[256:], "waits")
        dependent[(1,)](scratch, scratch[512:], first, launch_pdl=True)
        dependent[(1,)](scratch[256 if reads_first else 512 :], out, second, launch_pdl=True)


@pytest.mark.parametrize(
    ("how", "wanted"),
    [
        ("barrier", ""),
        ("same thread", ""),
        ("same values", ""),
        ("unread", ""),
        ("other thread", "own memory.*a barrier between the two"),
        ("plain counter", "own memory"),
        (("waits", "waits", False), ""),
        (("waits", "late", True), ""),  # the kernel before last has ended by then
        (("admits first", "late", True), "dependent launch"),
        (("waits", "late", False), "dependent launch"),
        (("waits", "never", False), "dependent launch"),
    ],
)
def test_blocks_threads_and_dependent_launches_of_one_rank(findings, how, wanted):
    found = findings(private_memory, how)
    assert re.search(wanted, found, re.DOTALL) if wanted else found == ""


@triton.jit
def grid_barrier(flags, rank, ONLY_LAST: tl.constexpr):
    tl.atomic_add(flags + 1 - rank, 1, sem="release", scope="sys")
    if not ONLY_LAST or tl.program_id(0) == tl.num_programs(0) - 1:
        await_flag(flags + rank, tl.num_programs(0), "acquire")


def all_blocks_wait(group, recording, blocks, only_last):
    _, flags, _ = shared(recording)
    with recorded(group, recording):
        grid_barrier[(blocks,)](flags, group.rank, only_last)


def test_a_wait_for_blocks_that_are_not_resident_is_a_deadlock(findings):
    room = Room(blocks=4)
    assert findings(all_blocks_wait, 4, False, room=room) == ""
    assert findings(all_blocks_wait, 9, True, room=room) == ""
    found = findings(all_blocks_wait, 5, False, room=room)
    assert "deadlock when only some blocks are resident" in found
    assert "4 blocks of kernel grid_barrier wait" in found
    assert "1 more cannot start" in found


@triton.jit
def take_turns(rows, flags, out, rank, SEM: tl.constexpr):
    """Rank 0 fills a slot and rank 1 empties it. Before each wait, both read again a row that never changes."""
    column = tl.arange(0, ROW)
    for turn in range(4):
        await_flag(flags + 1 - rank, turn + rank, "acquire")
        if rank == 0:
            tl.store(rows + ROW + column, turn + 1)
        else:
            tl.store(out + column, tl.load(rows + ROW + column))
        tl.store(out + column, tl.load(rows + column))
        tl.debug_barrier()
        tl.atomic_xchg(flags + rank, turn + 1, sem=SEM, scope="sys")


def ring_of_one_slot(group, recording, sem):
    rows, flags, out = shared(recording)
    with recorded(group, recording):
        take_turns[(1,)](rows, flags, out, group.rank, sem)


@pytest.mark.parametrize(("sem", "wanted"), [("release", ""), ("relaxed", NO_RELEASE)])
def test_a_wait_is_recognised_after_a_read_that_repeats_an_earlier_one(findings, sem, wanted):
    check(findings, wanted, ring_of_one_slot, sem)


@triton.jit
def unknown_instruction(flags):
    ptx("multimem.red.release.sys.global.add.u32 [$1], $2;", flags, 1)


def unmodelled(group, recording):
    with recorded(group, recording):
        unknown_instruction[(1,)](shared(recording)[1])


def test_an_instruction_without_a_model_is_named(findings):
    assert re.match("skipped: .*multimem", findings(unmodelled))
