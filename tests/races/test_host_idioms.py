"""Ways in which host code orders kernels and torch's own operations, right and wrong."""

import mmap
import re
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
import triton
import triton.language as tl

from ep.checks.races.record.recording import recorded


@triton.jit
def fill(rows, value):
    tl.store(rows + tl.arange(0, 256), value)


@triton.jit
def raise_flag(flag, value, SEM: tl.constexpr):
    tl.atomic_xchg(flag, value, sem=SEM, scope="sys")


@triton.jit
def await_flag(flag, value):
    while tl.atomic_add(flag, 0, sem="acquire", scope="sys") < value:
        pass


def shared(recording):
    memory = torch.from_file(str(recording.folder / "memory"), shared=True, size=2048, dtype=torch.int32)
    return memory[:1024], memory[1024:]


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


def hand_over(how, is_writer, call, flags, store):
    """What rank 0, the writer, does after its write, and rank 1 before its read."""
    word = torch.zeros(2)
    match how:
        case "barrier":
            dist.barrier()
        case "all_reduce":
            dist.all_reduce(word)
        case "all_gather":
            dist.all_gather_into_tensor(torch.empty(4), word)
        case "object":
            dist.all_gather_object([None, None], call)
        case "broadcast from the writer" | "broadcast from the reader":
            dist.broadcast(word, src=0 if how.endswith("writer") else 1)
        case "reduce to the writer":
            dist.reduce(word, dst=0)
        case "send":
            dist.send(word, 1) if is_writer else dist.recv(word, 0)
        case "all_to_all" | "empty all_to_all":
            sent = [1, int(how == "all_to_all" or not is_writer)]
            received = [int(how == "all_to_all" or is_writer), 1]
            dist.all_to_all_single(torch.empty(sum(received)), word[: sum(sent)], received, sent)
        case "async, waited":
            dist.all_reduce(word, async_op=True).wait()
        case "async":
            return dist.all_reduce(word, async_op=True)
        case "store":
            store.set(f"call {call}", "") if is_writer else store.wait([f"call {call}"])
        case "synchronize":
            torch.cuda.synchronize()
        case _ if is_writer:
            if how.startswith("torch"):
                flags[0] = call
            else:
                raise_flag[(1,)](flags, call, "relaxed" if how.startswith("relaxed") else "release")
        case "torch, kernel":
            await_flag[(1,)](flags, call)
        case "torch, item" | "kernel, item" | "relaxed, item":
            while flags[0].item() < call:
                time.sleep(0.001)
        case "kernel, any":
            for _ in range(10**6):
                if (flags[:4] >= call).any():
                    break
        case "kernel, tolist":
            wait_until(lambda: max(flags[:2].tolist()) >= call)
    return None


def write_then_read(group, recording, how):
    rows, flags = shared(recording)
    store = dist.PrefixStore(str(recording.folder), group.process_group.get_group_store())
    with recorded(group, recording):
        for call in (1, 2):
            if group.rank == 0:
                fill[(1,)](rows, call)
            work = hand_over(how, group.rank == 0, call, flags, store)
            if group.rank == 1:
                rows.clone()
            if work:
                work.wait()
            dist.barrier()


ORDERING = [
    *("barrier", "all_reduce", "all_gather", "object", "broadcast from the writer", "send", "all_to_all"),
    *("async, waited", "store", "torch, kernel", "torch, item", "kernel, item", "kernel, any", "kernel, tolist"),
]
NOT_ORDERING = [
    *("broadcast from the reader", "reduce to the writer", "empty all_to_all", "async", "synchronize", "relaxed, item")
]


@pytest.mark.parametrize("how", ORDERING + NOT_ORDERING)
def test_a_host_call_orders_only_what_it_really_does(findings, how):
    for leader in (0, 1):
        found = findings(write_then_read, how, leader=leader)
        assert found == "" if how in ORDERING else re.match("race on shared.*torch's clone", found, re.DOTALL), found


@torch.library.custom_op("ep_tests::copy_rows", mutates_args=("rows",))
def copy_rows(rows: torch.Tensor, index: torch.Tensor) -> None:
    rows[index] = 5


OPERATIONS = {
    "index": lambda rows, index: rows[index],
    "index_select": lambda rows, index: rows.index_select(0, index),
    "mask": lambda rows, index: rows[torch.arange(4) == index],
    "gather": lambda rows, index: rows.gather(0, index[:, None].expand(1, 256)),
    "index_put": lambda rows, index: rows.__setitem__(index, 5),
    "index_copy": lambda rows, index: rows.index_copy_(0, index, torch.full((1, 256), 5, dtype=torch.int32)),
    "index_add": lambda rows, index: rows.index_add_(0, index, torch.ones(1, 256, dtype=torch.int32)),
    "scatter": lambda rows, index: rows.scatter_(0, index[:, None], 5),
    "masked_fill": lambda rows, index: rows.masked_fill_((torch.arange(4) == index)[:, None], 5),
    "strided": lambda rows, index: rows[int(index) :: 2, 3:9].T.contiguous(),
    "out": lambda rows, index: torch.add(torch.ones(256, dtype=torch.int32), 4, out=rows[int(index)]),
    "inference": torch.inference_mode()(lambda rows, index: rows[int(index)].view(16, 16).T.reshape(-1)),
    "custom": copy_rows,
}


def beside_a_kernel(group, recording, operation, row):
    rows = shared(recording)[0].view(4, 256)
    with recorded(group, recording):
        if group.rank == 0:
            fill[(1,)](rows[0], 1)
        else:
            OPERATIONS[operation](rows, torch.tensor([row]))
        dist.barrier()
        rows.clone()


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_torch_operation_touches_only_the_elements_that_it_selects(findings, operation):
    assert findings(beside_a_kernel, operation, 1) == ""
    assert "race on shared memory" in findings(beside_a_kernel, operation, 0)


def on_side_stream(group, recording, before, after):
    rows, _ = shared(recording)
    with recorded(group, recording):
        rows.clone()
        side, data = torch.cuda.Stream(), torch.zeros(256, dtype=torch.int32)
        if before == "wait_stream":
            side.wait_stream(torch.cuda.current_stream())
        elif before == "item":
            data.sum().item()
        with torch.cuda.stream(side):
            fill[(1,)](data, 1)
        if after == "event":
            side.record_event().wait()
        elif after == "synchronize":
            torch.cuda.synchronize()
        elif after == "barrier":
            dist.barrier()
        data.clone()


@pytest.mark.parametrize(
    ("before", "after", "is_right"),
    [
        ("wait_stream", "event", True),
        ("item", "synchronize", True),
        ("nothing", "event", False),
        ("wait_stream", "nothing", False),
        ("wait_stream", "barrier", False),
    ],
)
def test_a_side_stream_must_wait_and_be_waited_for(findings, before, after, is_right):
    found = findings(on_side_stream, before, after)
    assert found == "" if is_right else "one stream does not wait for the other" in found, found


def mapped_by(group, recording, how):
    with recorded(group, recording):
        if how == "share_memory":
            exported = [None]
            if group.rank == 0:
                rows = torch.zeros(256, dtype=torch.int32)
                exported = [rows.untyped_storage()._share_filename_cpu_()]
            dist.broadcast_object_list(exported)
            if group.rank == 1:
                rows = torch.empty(0, dtype=torch.int32).set_(
                    torch.UntypedStorage._new_shared_filename_cpu(*exported[0])
                )
        else:  # each rank maps the file from another offset
            with open(recording.folder / "mapped", "a+b") as file:
                file.truncate(2 * mmap.PAGESIZE)
                mapping = mmap.mmap(file.fileno(), 0, offset=group.rank * mmap.PAGESIZE)
            rows = torch.frombuffer(mapping, dtype=torch.int32, offset=(1 - group.rank) * mmap.PAGESIZE)
        dist.barrier()
        fill[(1,)](rows, 1) if group.rank == 0 else rows.clone()
        dist.barrier()


@pytest.mark.parametrize("how", ["share_memory", "mmap"])
def test_shared_memory_is_found_however_it_was_mapped(findings, how):
    assert "race on shared memory" in findings(mapped_by, how)


def out_of_sight(group, recording, how):
    rows, flags = shared(recording)
    unseen_flags = flags.numpy()
    with recorded(group, recording):
        if how == "no kernel":
            rows.clone()
        elif how == "no sharing":
            fill[(1,)](torch.empty(256, dtype=torch.int32), 1)
        elif how == "numpy":
            fill[(1,)](rows, 1)
            np.sum(rows.numpy())
        else:
            for call in range(1, 4):
                if group.rank == 0:
                    fill[(1,)](rows[256 * call :], 1)
                    unseen_flags[0] = call
                else:
                    await_flag[(1,)](flags, call) if how == "write" else wait_until(lambda: unseen_flags[0] >= call)  # noqa: B023
                    rows[256 * call : 256 * (call + 1)].clone()
                dist.barrier()


@pytest.mark.parametrize(
    ("how", "reason"),
    [
        ("no kernel", "no Triton kernel ran"),
        ("no sharing", "shared no memory"),
        ("numpy", r"NumPy's accesses to shared memory \(.*test_host_idioms.py:\d+\)"),
        ("write", r"the write that ends the wait at .*test_host_idioms.py:\d+ in await_flag"),
        ("wait", r"a wait on the host in .*test_host_idioms.py:\d+"),
    ],
)
def test_what_the_checker_cannot_see_is_neither_a_pass_nor_a_race(findings, how, reason):
    assert re.match(f"skipped: .*{reason}", findings(out_of_sight, how, leader=1))
