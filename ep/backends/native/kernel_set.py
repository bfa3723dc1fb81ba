"""Which variant of each kernel a config runs, and on what grid. It needs no device, so the compile check uses it."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton.language as tl

from ep.backends.native.formats import RowKind, kernel_codes
from ep.backends.native.geometry import Geometry
from ep.backends.native.tiles import SIGNAL_WARPS, TILES, Grid, Machine
from ep.contract.config import Config
from ep.kernels import combine, direct, dispatch, plan, signals
from ep.kernels.launch import Variant, variant
from ep.kernels.optional import fp8_combine, placement
from ep.kernels.optional.batches import IN_BATCHES
from ep.kernels.rows import PLAIN

_TRITON_DTYPES = {
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float32: tl.float32,
    torch.uint8: tl.int8,
}


class Choice(NamedTuple):
    kernel: Variant
    grid: Grid


def _quantised_bits(kind: RowKind, prequantised: bool) -> int:
    """The width of the values that a dispatch makes, or 0 if it only copies."""
    return kind.quantisation.element.bits if kind.quantisation and not prequantised else 0


class KernelSet:
    # Attributes, so that a seeded fault can put a changed kernel in their place.
    plan_kernel = plan.ep_dispatch_plan
    scatter_kernel = dispatch.ep_dispatch_scatter
    direct_kernel = direct.ep_dispatch_direct
    wait_kernel = dispatch.ep_dispatch_wait
    finish_kernel = dispatch.ep_dispatch_finish
    pack_kernel = dispatch.ep_dispatch_pack
    stage_kernel = combine.ep_combine_stage
    meet_kernel = combine.ep_combine_meet
    gather_kernel = combine.ep_combine_gather
    leave_kernel = combine.ep_combine_leave
    nodes_kernel = combine.ep_combine_nodes
    refuse_kernel = signals.ep_refuse
    failures_kernel = signals.ep_take_failures
    choose_kernel = placement.ep_dispatch_choose
    restart_kernel = placement.ep_restart_counts
    stage_fp8_kernel = fp8_combine.ep_combine_stage_fp8
    gather_fp8_kernel = fp8_combine.ep_combine_gather_fp8
    nodes_fp8_kernel = fp8_combine.ep_combine_nodes_fp8

    def __init__(self, config: Config, geometry: Geometry, machine: Machine, device_index: int | None) -> None:
        # Triton's cache key for a kernel depends on which kernels it has hashed before. In any other order than a
        # fixed one, what one process has compiled would be of no use to the next.
        for name in KERNEL_NAMES:
            hash(getattr(self, name))
        self._config = config
        self._geometry = geometry
        self._machine = machine
        # A small call is one kernel, all of whose blocks wait for the peers, if there are any.
        self._small_call_machine = machine.spinning_part() if geometry.node_size > 1 else machine
        self._device_index = device_index
        self._constants = {
            "BY_EXPERT": IN_BATCHES.value if geometry.batch_rows else geometry.by_expert,
            "BATCHED": geometry.batch_rows > 0,
            "CHAINED": geometry.chained,
            "WEIGHTED": geometry.weighted,
            "EXPERTS": geometry.expert_bins,
            "RANKS": geometry.rank_bins,
            "SLOTS": geometry.slots,
            "PDL": machine.arch >= 90 and machine.num_sms is None,  # two kernels at once would pass that limit
        }
        self.node_slots = machine.pad(geometry.segments, min_on_gpu=8)
        self.plan = self._variant(
            self.plan_kernel,
            TILES["plan", geometry.bucket].warps,
            TOKENS=geometry.plan_step,
            DEPTH=machine.plan_depth(geometry.bucket, geometry.expert_bins),
            RANK_DEPTH=machine.plan_depth(geometry.bucket, geometry.rank_bins),
        )
        self.wait = self._variant(self.wait_kernel, SIGNAL_WARPS)
        self.meet = self._variant(self.meet_kernel, SIGNAL_WARPS)
        self.leave = self._variant(self.leave_kernel, SIGNAL_WARPS)
        self.refuse = self._variant(self.refuse_kernel, SIGNAL_WARPS)
        self.failures = self._variant(self.failures_kernel, SIGNAL_WARPS)
        self.choose = self._variant(self.choose_kernel, SIGNAL_WARPS, TOKENS=max(1, 256 // geometry.slots))
        self.restart = self._variant(self.restart_kernel, SIGNAL_WARPS)
        # Choosing a variant would otherwise be much of an eager call's host time.
        for name in ("plan_parts", "scatter", "direct", "finish", "stage", "gather", "stage_fp8", "gather_fp8"):
            setattr(self, name, lru_cache(maxsize=256)(getattr(self, name)))

    def _variant(self, kernel: Any, warps: int, registers: int | None = None, **constants: Any) -> Variant:
        return variant(kernel, self._device_index, warps, registers, self._constants | constants)

    def _choose(self, kernel: Any, grid: Grid, kind: RowKind, aligned: bool, **constants: Any) -> Choice:
        constants = {"DTYPE": _TRITON_DTYPES[kind.dtype], "ALIGNED": aligned} | grid.constants | constants
        return Choice(self._variant(kernel, grid.tile.warps, grid.tile.registers, **constants), grid)

    def _format_constants(self, kind: RowKind, prequantised: bool) -> dict[str, Any]:
        # A copy depends only on the width of an element, so dtypes of one width share a variant.
        if kind.quantisation is None:
            dtype = tl.bfloat16 if kind.dtype.itemsize == 2 else _TRITON_DTYPES[kind.dtype]
            return {"FORMAT": PLAIN.value, "FP8_UNIT": False, "DTYPE": dtype}
        codes = kernel_codes(kind.quantisation)
        if prequantised:
            return {"FORMAT": codes.copy, "FP8_UNIT": False, "DTYPE": tl.bfloat16}
        return {"FORMAT": codes.quantise, "FP8_UNIT": self._machine.arch >= 89}

    def _token_grid(self, kernel: str, kind: RowKind, tokens: int, aligned: bool, quantised_bits: int = 0) -> Grid:
        geometry = self._geometry
        is_small = tokens <= (self._small_call_machine.sms or 0)
        machine = self._small_call_machine if is_small else self._machine
        return machine.token_grid(
            kernel, tokens, kind.hidden,
            itemsize=kind.dtype.itemsize, fan_out=geometry.fan_out, slots=geometry.slots,
            aligned=aligned, quantised_bits=quantised_bits,
        )  # fmt: skip

    def _node_grid(self, kernel: str, kind: RowKind, tokens: int, aligned: bool) -> Grid:
        """The grid for tokens that have an address for each node."""
        return self._machine.token_grid(
            kernel, tokens, kind.hidden,
            itemsize=kind.dtype.itemsize, fan_out=self._geometry.segments, slots=self.node_slots, aligned=aligned,
        )  # fmt: skip

    def _row_grid(self, rows: int, columns: int, aligned: bool) -> Grid:
        """With chains, a block for every other row of an even load: most of the capacity is seldom used."""
        geometry = self._geometry
        if geometry.chained and self._machine.sms is not None:
            rows = min(rows, geometry.segments * geometry.config.max_tokens * geometry.config.top_k // 2)
        return self._machine.row_grid(rows, columns, geometry.slots, aligned)

    def plan_parts(self, tokens: int) -> tuple[int, int]:
        geometry = self._geometry
        return self._machine.plan_parts(geometry.bucket, tokens // geometry.segments, geometry.plan_step)

    def scatter(self, kind: RowKind, prequantised: bool, tokens: int, aligned: bool) -> Choice:
        aligned = aligned and kind.row_bytes % 16 == 0
        grid = self._token_grid("scatter", kind, tokens, aligned, _quantised_bits(kind, prequantised))
        return self._choose(self.scatter_kernel, grid, kind, aligned, **self._format_constants(kind, prequantised))

    def direct(self, kind: RowKind, prequantised: bool, tokens: int, aligned: bool) -> Choice | None:
        geometry = self._geometry
        fits = (
            geometry.node_size <= plan.WORD_RANKS.value
            and geometry.slots <= (direct.DIRECT_MAX_EXPERT_SLOTS if geometry.by_expert else direct.DIRECT_MAX_SLOTS)
            and geometry.experts <= direct.DIRECT_MAX_EXPERTS
        )
        if geometry.config.expert_alignment > 1 or not fits or not aligned or kind.row_bytes % 16:
            return None
        by_parts = geometry.node_size > 1 and not geometry.by_expert
        grid = self._small_call_machine.direct_grid(
            tokens, kind.hidden,
            itemsize=kind.dtype.itemsize, fan_out=geometry.fan_out, slots=geometry.slots, by_parts=by_parts,
            quantises=_quantised_bits(kind, prequantised) > 0,
        )  # fmt: skip
        if grid is None:
            return None
        return self._choose(self.direct_kernel, grid, kind, aligned, **self._format_constants(kind, prequantised))

    def finish(self, kind: RowKind, rows: int) -> Choice:
        aligned = kind.row_columns % 16 == 0
        grid = self._row_grid(rows, kind.row_columns, aligned)
        return self._choose(
            self.finish_kernel,
            grid,
            kind,
            aligned,
            BYTES=kind.row_dtype.itemsize,
            SCALE_WORD_BYTES=kind.scale_word_bytes,
        )

    def stage(self, kind: RowKind, rows: int, aligned: bool) -> Choice:
        grid = self._row_grid(rows, kind.hidden, aligned)
        return self._choose(self.stage_kernel, grid, kind, aligned)

    def gather(self, kind: RowKind, tokens: int, aligned: bool, may_wait: bool) -> Choice:
        """`may_wait` says that several of its blocks may wait for the peers."""
        geometry, grid = self._geometry, None
        if may_wait and aligned:
            grid = self._machine.small_gather_grid(
                tokens, kind.hidden, itemsize=kind.dtype.itemsize, fan_out=geometry.fan_out, slots=geometry.slots
            )
        grid = grid or self._token_grid("gather", kind, tokens, aligned)
        grid = self._machine.with_gather_registers(grid, self._geometry.weighted, kind.dtype.itemsize)
        return self._choose(self.gather_kernel, grid, kind, aligned)

    def pack(self, kind: RowKind, prequantised: bool, tokens: int, aligned: bool) -> Choice:
        aligned = aligned and kind.row_bytes % 16 == 0
        grid = self._node_grid("scatter", kind, tokens, aligned)
        constants = self._format_constants(kind, prequantised)
        return self._choose(self.pack_kernel, grid, kind, aligned, SLOTS=self.node_slots, **constants)

    def nodes(self, kind: RowKind, tokens: int, aligned: bool) -> Choice:
        grid = self._node_grid("gather", kind, tokens, aligned)
        return self._choose(self.nodes_kernel, grid, kind, aligned, SLOTS=self.node_slots)

    def stage_fp8(self, kind: RowKind, rows: int, aligned: bool) -> Choice:
        grid = self._machine.row_grid(rows, kind.hidden, self._geometry.slots, aligned)
        return self._choose(self.stage_fp8_kernel, grid, kind, aligned, FP8_UNIT=self._machine.arch >= 89)

    def gather_fp8(self, kind: RowKind, tokens: int, aligned: bool) -> Choice:
        geometry = self._geometry
        grid = self._machine.packed_grid(
            tokens, kind.hidden, fan_out=geometry.fan_out, slots=geometry.slots, aligned=aligned
        )
        constants = {"FP8_UNIT": self._machine.arch >= 89, "PACKS": geometry.segments > 1}
        return self._choose(self.gather_fp8_kernel, grid, kind, aligned, **constants)

    def nodes_fp8(self, kind: RowKind, tokens: int, aligned: bool) -> Choice:
        nodes, slots = self._geometry.segments, self.node_slots
        grid = self._machine.packed_grid(tokens, kind.hidden, fan_out=nodes, slots=slots, aligned=aligned)
        return self._choose(self.nodes_fp8_kernel, grid, kind, aligned, FP8_UNIT=self._machine.arch >= 89, SLOTS=slots)

    def _optional_variants(self, tokens: int, aligned: bool) -> list[Variant]:
        """Those of FP8 combine, payloads and expert maps, if the config has them."""
        geometry, choices = self._geometry, []
        has_nodes = geometry.segments > 1
        if geometry.packed_kind:
            for choose in (self.stage_fp8, self.gather_fp8, *([self.nodes_fp8] if has_nodes else [])):
                choices.append(choose(geometry.combine_kind, tokens, aligned))
        if kind := geometry.payload_kind:
            choices += [self.scatter(kind, False, tokens, True), self.finish(kind, tokens)]
            if has_nodes:
                choices.append(self.pack(kind, False, tokens, True))
        placing = [] if self._config.expert_map is None else [self.choose, self.restart]
        return [choice.kernel for choice in choices] + placing

    def variants(self, tokens: int, aligned: bool) -> list[Variant]:
        """Every kernel that a round trip of `tokens` may launch. `aligned` is for the caller's tensors."""
        geometry = self._geometry
        sent, returned = geometry.dispatch_kind, geometry.combine_kind
        aligned = aligned and sent.hidden % 16 == 0
        has_peers, has_nodes = geometry.node_size > 1, geometry.segments > 1
        choices: list[Choice | None] = []
        for choose in (self.scatter, self.pack if has_nodes else self.direct):
            for prequantised in (False, True) if sent.quantisation else (False,):
                choices.append(choose(sent, prequantised, tokens, aligned))
        choices.append(self.gather(returned, tokens, aligned, has_peers and not has_nodes))
        signalling = []
        if has_peers:
            choices += [self.stage(returned, tokens, aligned), self.finish(sent, tokens)]
            signalling += [self.wait, self.meet, self.leave, self.refuse]
        if has_nodes:
            choices.append(self.nodes(returned, tokens, aligned))
            signalling.append(self.failures)
        chosen = [choice.kernel for choice in choices if choice is not None]
        return [self.plan, *chosen, *signalling, *self._optional_variants(tokens, aligned)]


KERNEL_NAMES = [name for name in vars(KernelSet) if name.endswith("_kernel")]


@lru_cache(maxsize=64)
def geometry_and_kernels(
    kernel_set: type[KernelSet],
    config: Config,
    *,
    ranks: int,
    node_size: int,
    node: int,
    machine: Machine,
    device_index: int | None,
) -> tuple[Geometry, KernelSet]:
    """Neither holds any state, so stream ranks and later buffers share them."""
    geometry = Geometry(config, ranks, node_size, node, machine)
    return geometry, kernel_set(config, geometry, machine, device_index)
