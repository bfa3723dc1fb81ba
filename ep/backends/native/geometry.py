"""The sizes that follow from a config, and the map of a rank's peer memory."""

from dataclasses import dataclass, replace

from ep.backends.native.formats import RowKind, packed_kind, row_kind
from ep.backends.native.optional.payloads import payload_kind
from ep.backends.native.tiles import MAX_PARTS, Machine
from ep.contract.config import Config
from ep.contract.rounding import ceil_div, round_up
from ep.kernels.routes import Destination
from ep.kernels.signals import HEAD_BYTES

_ALIGNMENT_BYTES = 512

STAGING_BYTES = 256 << 20  # the most that a call holds of rows on their way between nodes
PIECE_BYTES = 8 << 20  # for one node: large enough for a NIC's full rate
PIECES_IN_FLIGHT = 4  # at most, unless there are more lanes


@dataclass(frozen=True)
class Scratch:
    """The offsets of what one kernel of a call leaves for the next."""

    targets: int  # each token's list of addresses: where dispatch writes it, or where combine reads it
    factors: int  # in combine, the weight for each address; in dispatch, the addresses of the scales
    places: int  # this and the next two are the fields of `Plan`
    counts: int
    starts: int


@dataclass(frozen=True, kw_only=True)
class Staging:
    """How a call cuts its tokens into pieces, each of which is one message to and from the other nodes."""

    pieces: int
    piece_tokens: int
    in_flight: int  # pieces that have been started and not finished
    size_bytes: int


def physical_config(config: Config, ranks: int) -> Config:
    """`config` as the kernels see it.

    With a map, every rank has a block as large as the longest rank's list, and no slot chooses its spare experts.
    """
    if config.expert_map is not None:
        config = replace(config, num_experts=ranks * config.experts_on(ranks).most_held, expert_map=None)
    if config.recv_layout.batch_per_expert:
        config = replace(config, expert_alignment=1)
    return config


class Geometry:
    """Offsets are in bytes from the start of peer memory, and are the same on every rank of a node.

    The row areas are one landing area, or two that take turns when results are borrowed, and the combine buffer.
    """

    def __init__(self, config: Config, ranks: int, node_size: int, node: int, machine: Machine) -> None:
        self.config = config = physical_config(config, ranks)
        layout, expert_map = config.recv_layout, config.experts_on(ranks)
        self.node_size = node_size
        self.segments = ranks // node_size  # a rank sends one segment of tokens for each node
        self.experts = expert_map.block_start((node + 1) * node_size) - expert_map.block_start(node * node_size)
        self.capacity = config.recv_capacity(ranks)
        self.batch_rows = config.expert_capacity(ranks) if layout.batch_per_expert else 0
        self.row_limit = min(self.capacity, config.max_recv_rows or self.capacity)  # batches have room for more
        self.dispatch_kind = row_kind(config.dtype, config.hidden, config.quantisation)
        self.combine_kind = row_kind(config.dtype, config.hidden)
        self.packed_kind = packed_kind(config.hidden) if config.combine_format else None
        self.payload_kind = payload_kind(config.payload_bytes)

        self.by_expert = layout.grouped_by_expert
        self.weighted = layout.weighted_combine
        self.bucket = "expert" if self.by_expert else "rank"  # what the plan orders rows in
        self.id_columns = layout.slots_per_row(config.top_k)
        self.chained = layout.row_per_slot and node_size > 1
        self.fan_out = min(config.top_k, node_size * layout.rows_per_token(config.top_k))  # the most rows of a token

        self.slots = machine.pad(config.top_k, min_on_gpu=8)
        self.expert_bins = machine.pad(self.experts, min_on_gpu=256)
        self.rank_bins = machine.pad(node_size, min_on_gpu=8)
        self.plan_step = machine.plan_step(self.bucket, self.slots, self.rank_bins)
        part_tokens, parts = machine.plan_parts(self.bucket, config.max_tokens, self.plan_step)
        self.segment_tokens = part_tokens * parts

        bin_bytes = 4 * (self.expert_bins + self.rank_bins)
        tokens = self.segments * self.segment_tokens
        self.size_bytes: int = HEAD_BYTES.value
        self._reserve(ranks * bin_bytes)  # the table of counts, which kernels find right after the head
        self.scratch = Scratch(
            targets=self._reserve(tokens * self.slots * 8),
            factors=self._reserve(tokens * self.slots * 8),
            places=self._reserve(tokens * config.top_k * 8),
            counts=self._reserve(self.segments * min(MAX_PARTS, config.max_tokens) * bin_bytes),
            starts=self._reserve(self.segments * bin_bytes),
        )
        scales_start = round_up(self.capacity * self.dispatch_kind.row_bytes, _ALIGNMENT_BYTES)
        self.area_bytes = max(
            scales_start + self.capacity * self.dispatch_kind.scale_bytes,
            self.capacity * self.combine_kind.row_bytes,  # also the gradients of rows
            self.capacity * 4 * config.top_k,  # the gradients of FP32 weights
        )
        self.landings = [self._reserve_landing(scales_start) for _ in range(2 if config.borrow else 1)]
        self.combine_area = self._reserve(self.area_bytes)
        self.packed_area = self._reserve_rows(self.packed_kind)
        self.payload_areas = [self._reserve_rows(self.payload_kind) for _ in self.landings]

    def staging(self) -> Staging:
        """A token in flight takes a row to and from each other node and, in combine, one for its own node's sum."""
        config = self.config
        sent_bytes = config.row_bytes + (self.payload_kind.row_bytes if self.payload_kind else 0)
        packed_bytes = self.packed_kind.row_bytes if self.packed_kind else 0
        # The backward pass also sends each token's FP32 weights as a row.
        row_bytes = max(sent_bytes, self.combine_kind.row_bytes, packed_bytes, 4 * config.top_k)
        token_bytes = (2 * self.segments - 1) * row_bytes
        full_pieces = ceil_div(config.max_tokens * row_bytes, PIECE_BYTES)
        in_flight = round_up(min(PIECES_IN_FLIGHT, full_pieces), config.num_qps or 1)
        piece_tokens = min(ceil_div(config.max_tokens, in_flight), max(1, STAGING_BYTES // (in_flight * token_bytes)))
        return Staging(
            pieces=ceil_div(config.max_tokens, piece_tokens),
            piece_tokens=piece_tokens,
            in_flight=in_flight,
            size_bytes=min(in_flight * piece_tokens, config.max_tokens) * token_bytes,
        )

    def _reserve(self, size_bytes: int) -> int:
        offset = self.size_bytes
        self.size_bytes += round_up(size_bytes, _ALIGNMENT_BYTES)
        return offset

    def _reserve_rows(self, kind: RowKind | None) -> int:
        return self._reserve(self.capacity * kind.row_bytes if kind else 0)

    def _reserve_landing(self, scales_start: int) -> Destination:
        area = self._reserve(self.area_bytes)
        return Destination(
            rows=area,
            scales=area + scales_start,
            ids=self._reserve(8 * self.capacity * self.id_columns),
            weights=self._reserve(4 * self.capacity * self.id_columns),
            links=self._reserve(8 * self.capacity),
        )
