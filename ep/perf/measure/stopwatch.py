"""Time work that all ranks do together: L2 is flushed, they start at once, and the slowest counts."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch
import torch.distributed as dist

from ep.contract.group import Group
from ep.ranks.graphs import Graph, capture, fork, join

# Ten times a Hopper's L2. Writing it also keeps the GPU busy until the host has queued the timed work.
FLUSH_BYTES = 512 << 20
# About a millisecond. With peers, the host must queue the barrier too, and one late host would delay every rank.
_HEAD_START_CYCLES = 2_000_000

Reading = Callable[[], float]


@dataclass
class Recording:
    """Captured work, between two events that are nodes of its graph, so that launching the graph is not timed."""

    graph: Graph
    events: list[torch.cuda.Event]  # the start and the end, then those that had to outlive the capture


Work = Recording | Callable[[], object]


class Stopwatch:
    """Every method is collective."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._on_gpu = group.device.type == "cuda"
        # Stream ranks are all timed on rank 0's stream, from a fork to a join.
        self._leads = group.rank == 0 or not group.streams
        if self._on_gpu and self._leads:
            self._flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=group.device)

    def record(self, work: Callable[[], object]) -> Recording:
        return Recording(*capture(self.group, lambda: self._between_events(work, captured=True)))

    def sample(self, work: Work) -> Reading:
        """One timed run of `work`. The reading, in microseconds, can be taken after `settle`."""
        if isinstance(work, Recording):
            return self._graph_sample(work)
        if self._on_gpu:
            return self._eager_sample(work)
        self.settle()
        return self.host_sample(work)

    def _eager_sample(self, work: Callable[[], object]) -> Reading:
        if self.group.streams:
            join(self.group)
        self._line_up()
        start, end, *_ = self._between_events(work, captured=False)
        if not self._leads:
            return lambda: 0.0
        return lambda: start.elapsed_time(end) * 1e3

    def _graph_sample(self, recording: Recording) -> Reading:
        if not self._leads:  # one graph holds every stream rank's work
            return lambda: 0.0
        self._line_up()
        recording.graph.cuda_graph.replay()
        torch.cuda.current_stream().synchronize()  # the next replay records the same events
        start, end, *_ = recording.events
        elapsed_us = start.elapsed_time(end) * 1e3
        return lambda: elapsed_us

    def _line_up(self) -> None:
        """Flush L2, and have all GPUs reach the timed work together."""
        if self._leads:
            self._flush.zero_()
        size = self.group.size
        if size > 1 and not self.group.streams:
            torch.cuda._sleep(_HEAD_START_CYCLES)
            # The GPUs meet, not just the hosts. In an all-to-all each hears from the last one directly. An all-reduce
            # would release them one hop of its ring after another, and the first one out would time that wait.
            dist.all_to_all_single(self._flush[:size], self._flush[size : 2 * size], group=self.group.process_group)

    def _between_events(self, work: Callable[[], object], captured: bool) -> list[torch.cuda.Event]:
        start, end = events = [torch.cuda.Event(enable_timing=True, external=captured) for _ in range(2)]
        if self._leads:
            start.record()
        if self.group.streams:
            events.append(fork(self.group))
        work()
        if self.group.streams:
            events += join(self.group)
        if self._leads:
            end.record()
        return events

    def host_sample(self, work: Callable[[], object]) -> Reading:
        """The time for which `work` holds the host. Nothing is waited for, as in a model's own stream of calls."""
        began_ns = time.perf_counter_ns()
        work()
        elapsed_us = (time.perf_counter_ns() - began_ns) / 1e3
        return lambda: elapsed_us

    def settle(self) -> None:
        """Wait until every rank's queued work has ended."""
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()
        self.group.barrier()

    def slowest_us(self, readings: list[Reading]) -> list[float]:
        """The slowest rank's time in each sample."""
        self.settle()
        by_rank = self.group.all_gather_object([reading() for reading in readings])
        return [max(sample) for sample in zip(*by_rank, strict=True)]

    def median_us(self, readings: list[Reading]) -> float:
        return median(self.slowest_us(readings))
