"""Capture the ranks' work in a CUDA graph, in any placement that has a GPU."""

import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from ep.contract.errors import UnavailableError
from ep.contract.group import Group

T = TypeVar("T")


class Graph:
    """This rank's view of captured work."""

    def __init__(self, group: Group, cuda_graph: torch.cuda.CUDAGraph) -> None:
        self._group = group
        self.cuda_graph = cuda_graph
        """Stream ranks share one, which holds the work of them all: rank 0 alone may replay it directly."""

    def replay(self) -> None:
        """Collective. The work runs in order with each rank's current stream."""
        if not self._group.streams:
            self.cuda_graph.replay()
            return
        join(self._group)
        if self._group.rank == 0:
            self.cuda_graph.replay()
        fork(self._group)


def capture(group: Group, fn: Callable[[], T]) -> tuple[Graph, T]:
    """Collective. Record `fn()` without running it; call it once before, so that its kernels are loaded."""
    if group.device.type != "cuda":
        raise UnavailableError("CUDA graphs need a GPU")
    torch.cuda.current_stream().synchronize()
    group.barrier()
    # Collecting an old graph or buffer in the middle of a capture would invalidate it.
    collecting = gc.isenabled() and (group.rank == 0 or not group.streams)
    if collecting:
        gc.disable()
    try:
        if group.streams:
            return _capture_branches(group, fn)
        cuda_graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread queries events all the while, which the default mode forbids.
        with torch.cuda.graph(cuda_graph, capture_error_mode="thread_local"):
            result = fn()
        return Graph(group, cuda_graph), result
    finally:
        if collecting:
            gc.enable()


def _capture_branches(group: Group, fn: Callable[[], T]) -> tuple[Graph, T]:
    """One graph with a parallel branch for each rank. Waiting on a captured event draws a stream into the capture."""
    cuda_graph = group.all_gather_object(torch.cuda.CUDAGraph() if group.rank == 0 else None)[0]
    if group.rank == 0:
        cuda_graph.capture_begin(capture_error_mode="relaxed")
    events = [fork(group)]
    result = fn()
    events += join(group)
    if group.rank == 0:
        cuda_graph.capture_end()
    group.barrier()  # until the capture ends, `events` must live and no rank may use its stream
    return Graph(group, cuda_graph), result


def fork(group: Group) -> torch.cuda.Event:
    """Make every rank's stream wait for rank 0's."""
    stream = torch.cuda.current_stream()
    event = group.all_gather_object(stream.record_event() if group.rank == 0 else None)[0]
    if group.rank != 0:
        stream.wait_event(event)
    return event


def join(group: Group) -> list[torch.cuda.Event]:
    """Make rank 0's stream wait for every rank's."""
    stream = torch.cuda.current_stream()
    events = group.all_gather_object(stream.record_event() if group.rank != 0 else None)[1:]
    if group.rank == 0:
        for event in events:
            stream.wait_event(event)
    return events
