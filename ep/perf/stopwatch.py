"""Time work that all ranks do together: L2 is flushed, they start at once, and the slowest counts."""

import time
from collections.abc import Callable
from statistics import median

import torch
import torch.distributed as dist

from ep.contract.group import Group
from ep.ranks.graphs import Graph, fork, join

# Ten times a Hopper's L2. Writing it also keeps the GPU busy until the host has queued the timed work.
FLUSH_BYTES = 512 << 20

Work = Graph | Callable[[], object]
Reading = Callable[[], float]


class Stopwatch:
    """Every method is collective."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._on_gpu = group.device.type == "cuda"
        # Stream ranks are all timed on rank 0's stream, from a fork to a join.
        self._leads = group.rank == 0 or not group.streams
        if self._on_gpu and self._leads:
            self._flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=group.device)

    def sample(self, work: Work) -> Reading:
        """Queue one timed run of `work`. The reading, in microseconds, can be taken after `settle`."""
        group = self.group
        if not self._on_gpu:
            assert not isinstance(work, Graph)
            return self.host_sample(work)
        # One graph holds every stream rank's work, so the others need not take part.
        forked = group.streams and not isinstance(work, Graph)
        if forked:
            join(group)
        if self._leads:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._flush.zero_()
            if group.size > 1 and not group.streams:
                dist.all_reduce(self._flush[:1], group=group.process_group)  # lines the GPUs up, not just the hosts
            start.record()
        if forked:
            fork(group)
        if not isinstance(work, Graph):
            work()
        elif self._leads:
            work.cuda_graph.replay()
        if forked:
            join(group)
        if not self._leads:
            return lambda: 0.0
        end.record()
        return lambda: start.elapsed_time(end) * 1e3

    def host_sample(self, work: Callable[[], object]) -> Reading:
        """The time for which `work` holds the host."""
        self.settle()
        began_ns = time.perf_counter_ns()
        work()
        elapsed_us = (time.perf_counter_ns() - began_ns) / 1e3
        return lambda: elapsed_us

    def settle(self) -> None:
        """Wait until every rank's queued work has ended."""
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()
        self.group.barrier()

    def median_us(self, readings: list[Reading]) -> float:
        """The median over samples of the slowest rank's time."""
        self.settle()
        by_rank = self.group.all_gather_object([reading() for reading in readings])
        return median(max(sample) for sample in zip(*by_rank, strict=True))
