"""The sizes that follow from a config, and the map of a rank's peer memory."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import cdiv

from ep.backends.native.tiles import MAX_PARTS, Machine
from ep.contract.config import SCALE_GROUP, Config
from ep.contract.experts import first_expert
from ep.kernels.routes import Place
from ep.kernels.signals import HEAD_BYTES


class RowKind(NamedTuple):
    """The rows of one call. Backward passes move other rows than the config's."""

    dtype: torch.dtype
    hidden: int
    fp8: bool = False


@dataclass(frozen=True)
class Scratch:
    targets: int
    factors: int  # also the scales' targets in dispatch
    places: int
    counts: int
    starts: int


class Geometry:
    """Offsets are in bytes from the start of peer memory, and are the same on every rank of a node.

    The row areas are one landing area, or two that take turns when results are borrowed, and the combine buffer.
    """

    def __init__(self, config: Config, ranks: int, node_size: int, node: int, machine: Machine) -> None:
        self.node_size = node_size
        self.segments = ranks // node_size
        self.first_expert = first_expert(node * node_size, config.num_experts, ranks)
        self.experts = first_expert((node + 1) * node_size, config.num_experts, ranks) - self.first_expert
        self.capacity = config.recv_capacity(ranks)
        self.by_expert = config.layout == "expert"
        self.scale_bytes = 4 * config.scale_columns
        self.id_columns = 1 if self.by_expert else config.top_k
        # Latency mode sends each slot's row by itself, which saves the receiver a kernel each way.
        self.chained = self.by_expert and config.mode == "throughput" and node_size > 1
        self.width = config.top_k if self.by_expert else min(config.top_k, node_size)
        self.slots = machine.pad(config.top_k, 8)
        self.expert_bins = machine.pad(self.experts, 256)
        self.rank_bins = machine.pad(node_size, 8)
        self.plan_step = machine.plan_step(config.layout, self.slots, self.rank_bins)
        part_tokens, parts = machine.plan_parts(config.layout, config.max_tokens, self.plan_step)
        self.segment_tokens = part_tokens * parts

        bin_bytes = 4 * (self.expert_bins + self.rank_bins)
        tokens = self.segments * self.segment_tokens
        self.size_bytes: int = HEAD_BYTES.value
        self._take(ranks * bin_bytes)  # the table of counts, which kernels find right after the head
        self.scratch = Scratch(
            targets=self._take(tokens * self.slots * 8),
            factors=self._take(tokens * self.slots * 8),
            places=self._take(tokens * config.top_k * 8),
            counts=self._take(self.segments * min(MAX_PARTS, config.max_tokens) * bin_bytes),
            starts=self._take(self.segments * bin_bytes),
        )
        fp8_bytes = _round_up(self.capacity * config.hidden)
        # An area also carries the gradients of rows, and of their top_k FP32 weights.
        self.area_bytes = max(
            self.capacity * max(config.hidden * config.dtype.itemsize, 4 * config.top_k),
            fp8_bytes + self.capacity * 4 * cdiv(config.hidden, SCALE_GROUP) if config.fp8 else 0,
        )
        self.landings = [self._landing(fp8_bytes) for _ in range(2 if config.borrow else 1)]
        self.combine_area = self._take(self.area_bytes)

    def _take(self, size_bytes: int) -> int:
        offset = self.size_bytes
        self.size_bytes += _round_up(size_bytes)
        return offset

    def _landing(self, fp8_bytes: int) -> Place:
        rows = self._take(self.area_bytes)
        cells = self.capacity * self.id_columns
        return Place(
            rows, rows + fp8_bytes, self._take(8 * cells), self._take(4 * cells), self._take(8 * self.capacity)
        )


def _round_up(size_bytes: int) -> int:
    return cdiv(size_bytes, 512) * 512
