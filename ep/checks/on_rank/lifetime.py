"""Scripts for the end of a backend's life: it closes at once, twice, alone, and leaves nothing behind."""

import gc
import os
import time
import warnings
from contextlib import suppress
from itertools import pairwise

import psutil
import torch

from ep.checks.case import Trip
from ep.checks.on_rank.execute import Executor, forget_shared_inputs
from ep.checks.on_rank.misuse import captured_trip, one_trip, require_refusal
from ep.ranks import phase
from ep.verify.compare import Mismatch

# The least growth in each cycle that counts as a leak. Allocators and other tenants move the coarse figures.
_LEAST_LEAK = {
    "bytes in live tensors": 1,
    "bytes allocated on the GPU": 1,
    "bytes in use on the GPU": 2**21,
    "resident bytes": 2**18,
    "mapped bytes": 2**21,
    "memory mappings": 1,
    "open files": 1,
    "threads": 1,
}
_WARM_UP_CYCLES = 2


def closed(executor: Executor) -> None:
    """Owned results outlast close(), a second close() is harmless, and later calls are refused."""
    buffer = executor.open()
    one_trip(executor)
    held = executor.prepare(Trip(0, 1))
    executor.dispatch_and_combine(held)
    executor.synchronize()
    phase("close")
    buffer.close()
    phase("a second close")
    buffer.close()
    executor.buffers.clear()
    executor.verify()
    if executor.limits.checks_input:
        round_trip = held.round_trip

        def dispatch() -> None:
            buffer.instance.dispatch(round_trip.x, round_trip.topk_ids, round_trip.topk_weights)

        def combine() -> None:
            buffer.instance.combine(round_trip.experts(held.dispatched), held.live.handle)

        phase("a call after close")
        require_refusal(executor, "dispatch after close", dispatch)
        require_refusal(executor, "combine after close", combine)


def old_counters(executor: Executor) -> None:
    """Use the buffer once, so that it holds stale rows and flags. Then age it, to wrap halfway through the rounds."""
    buffer, case = executor.open(), executor.case
    executor.dispatch_and_combine(executor.prepare(Trip(0, repeat=case.rounds[0].repeats)))
    executor.verify()
    phase("age_counters")
    executor.group.barrier()
    buffer.instance.age_counters(max(1, case.trips // 2))
    executor.synchronize()
    executor.group.barrier()
    executor.execute()
    executor.verify()


def lone_close(executor: Executor) -> None:
    """A rank that leaves early, as one does when it raises, must not wait for the others to close."""
    group = executor.group
    # A close that is merely slow does not grow with the others' delay.
    for away_s in (0.5, 4.0):
        executor.open()
        one_trip(executor)
        executor.verify()
        group.barrier()
        began = time.monotonic()
        if group.rank != 0:
            phase("staying away from close")
            time.sleep(away_s)
        executor.close()
        first_rank_took_s = group.all_gather_object(time.monotonic() - began)[0]
        if first_rank_took_s < 0.8 * away_s:
            return
    if group.rank == 0:
        raise Mismatch(f"close, rank 0: waited {away_s:g} s, until the other ranks closed too")


def live_graph(executor: Executor) -> None:
    """close() returns while a graph that captured the backend is alive, as it is in any traceback that holds it."""
    executor.open()
    graph = captured_trip(executor)
    executor.verify()
    executor.group.barrier()
    phase("close, while a graph that captured the buffer is alive")
    executor.buffers.popitem()[1].close()
    # A server that is reconfigured builds its next buffer before it drops the old graphs.
    executor.open()
    one_trip(executor, 1)
    executor.verify()
    phase("destroying the graph of a closed buffer")
    del graph


def cycles(executor: Executor) -> None:
    """Create, use and close the backend once for each repeat. What grows in each third of them leaks."""
    group = executor.group
    third = max(1, executor.case.rounds[0].repeats // 3 - 1)
    measures = group.rank == 0 or not group.streams  # stream ranks share one process
    readings = []
    for cycle in range(_WARM_UP_CYCLES + 3 * third + 1):
        executor.open()
        one_trip(executor)
        executor.verify()
        executor.close()
        if cycle >= _WARM_UP_CYCLES and (cycle - _WARM_UP_CYCLES) % third == 0:
            group.barrier()
            readings.append(_usage(group.device) if measures else {})
            group.barrier()
    for name in readings[0]:
        growth = min(after[name] - before[name] for before, after in pairwise(readings)) / third
        if growth >= _LEAST_LEAK[name]:
            raise Mismatch(f"close, rank {group.rank}: {name} grow by {growth:.0f} with each create and close")


def _usage(device: torch.device) -> dict[str, int]:
    phase("measuring memory")
    forget_shared_inputs()
    gc.collect()
    with warnings.catch_warnings(action="ignore"):
        tensors = [item for item in gc.get_objects() if type(item) is torch.Tensor and item.layout == torch.strided]
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    process = psutil.Process()
    usage = {
        "bytes in live tensors": sum(storages.values()),
        "resident bytes": process.memory_info().rss,
        "mapped bytes": process.memory_info().vms,
        "open files": process.num_fds(),
        "threads": process.num_threads(),
    }
    if psutil.LINUX:
        with open("/proc/self/maps", "rb") as maps:
            usage["memory mappings"] = sum(1 for _ in maps)
    if device.type == "cuda":
        usage["bytes allocated on the GPU"] = torch.cuda.memory_allocated()
        usage["bytes in use on the GPU"] = _gpu_bytes_in_use(device)
    return usage


def _gpu_bytes_in_use(device: torch.device) -> int:
    """By this process, so that another job's memory is no leak. In a container NVML may know only the whole GPU's."""
    import pynvml as nvml

    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        try:
            handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")
            for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle):
                if process.pid == os.getpid() and process.usedGpuMemory:
                    return int(process.usedGpuMemory)
        finally:
            nvml.nvmlShutdown()
    free, total = torch.cuda.mem_get_info()
    return total - free
