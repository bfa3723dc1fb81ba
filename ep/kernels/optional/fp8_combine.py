"""Combine with rows that travel back as e4m3. The phases are those of `ep.kernels.combine`, in its one-block kernels.

Stage quantises each chain's sum and each single row into an area of peer memory that serves nothing else. Gather reads
only from there, on a token's own rank too, so that a result does not depend on where its token lives.

A *packed row* is its e4m3 codes and then an FP32 scale for each group. Both parts start on 16 bytes.
"""

import triton
import triton.language as tl

from ep.kernels.combine import ONE, Offer
from ep.kernels.dispatch import received_range
from ep.kernels.launch import Int32s, Int64s
from ep.kernels.numbers import GROUP, narrow, quantise, widen
from ep.kernels.optional.batches import live_row
from ep.kernels.optional.block_formats import e4m3_value
from ep.kernels.overlap import await_earlier
from ep.kernels.plan import owner
from ep.kernels.routes import LEADS, next_row, store_list
from ep.kernels.rows import Tokens, block_range, row_length, row_pointers
from ep.kernels.signals import FAILED, Node


@triton.jit
def _packed_pointers(
    packed: tl.tensor, tile: tl.tensor, hidden: tl.tensor, ALIGNED: tl.constexpr, TILE_COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For one tile of [rows, 1] packed rows: its codes, which of them exist, and the same for its scales."""
    column = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    group = tile * (TILE_COLUMNS // GROUP) + tl.arange(0, TILE_COLUMNS // GROUP)[None, :]
    codes = row_pointers(packed, column, 1, ALIGNED)
    scales = row_pointers(packed + (hidden + 15) // 16 * 16, group, 4, False)
    return codes, column < hidden, scales, group * GROUP < hidden


@triton.jit
def _store_packed(
    packed: tl.tensor,
    tile: tl.tensor,
    hidden: tl.tensor,
    values: tl.tensor,
    wanted: tl.tensor,
    FP8_UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    code_pointers, inside, scale_pointers, scaled = _packed_pointers(packed, tile, hidden, ALIGNED, values.shape[1])
    codes, scales = quantise(values, False, FP8_UNIT)
    tl.store(code_pointers, codes, wanted & inside)
    tl.store(scale_pointers, scales, wanted & scaled)


@triton.jit
def ep_combine_stage_fp8(
    node: Node,
    offer: Offer,
    summary: Int32s,
    links: Int64s,
    hidden: tl.int32,
    packed_bytes: tl.int64,
    has_chains: tl.int32,
    BATCHED: tl.constexpr,
    DTYPE: tl.constexpr,
    FP8_UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write a packed row for each chain and each single row. Without `has_chains`, the links are not read."""
    await_earlier(PDL)
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    hidden = row_length(hidden, ALIGNED)
    first, last = received_range(node, summary)
    while first < last:
        leader = first + tl.arange(0, TILE_ROWS)[:, None]
        live = leader < last
        if BATCHED:
            leader = live_row(node, summary, leader)
        head = tl.load(links + leader, live & (has_chains != 0), other=LEADS)
        wanted = live & ((head & LEADS) != 0)
        chained = next_row(head) >= 0
        start = tl.where(wanted, leader, -1)
        if tl.max(start) >= 0:
            packed = node.own.to(tl.int64) + offer.staged + leader * packed_bytes
            tile = 0
            while tile * TILE_COLUMNS < hidden:
                column = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
                total = tl.full((TILE_ROWS, TILE_COLUMNS), 0.0, tl.float32)
                row = start
                while tl.max(row) >= 0:
                    source = row_pointers(offer.y + row * offer.y_stride_bytes, column, BYTES, ALIGNED)
                    values = tl.load(source, (row >= 0) & (column < hidden), other=0, cache_modifier=".cg")
                    link = tl.load(links + row, (row >= 0) & chained, other=0)
                    # The token's own rank weights a single row.
                    weight = tl.where(chained & (offer.weighted != 0), (link >> 32).to(tl.int32), ONE)
                    total += widen(values, DTYPE) * weight.to(tl.float32, bitcast=True)
                    row = next_row(link)
                _store_packed(packed, tile, hidden, total, wanted, FP8_UNIT, ALIGNED)
                tile += 1
        first += TILE_ROWS


@triton.jit
def _sum_packed_rows(
    tokens: Tokens,
    sources: tl.tensor,
    factors: tl.tensor,
    WEIGHTED: tl.constexpr,
    PACKS: tl.constexpr,
    DTYPE: tl.constexpr,
    FP8_UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
    SLOTS: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """As `sum_rows`, from packed rows. With PACKS the sums are packed rows too, for another node."""
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    hidden = row_length(tokens.hidden, ALIGNED)
    first, last = block_range(tokens, tl.program_id(0))
    while first < last:
        token = first + tl.arange(0, TILE_ROWS)[:, None]
        live = token < last
        out = tokens.address + (token - tokens.first) * tokens.stride_bytes
        tile = tl.program_id(0) % tokens.splits
        while tile * TILE_COLUMNS < hidden:
            grouped = tl.full((TILE_ROWS, TILE_COLUMNS // GROUP, GROUP), 0.0, tl.float32)
            slot = 0
            while slot < tokens.fan_out:
                # All loads are issued before the first is used, so that they are in flight together.
                rows, codes, scales = (), (), ()
                for step in tl.static_range(UNROLL):
                    rows += (tl.load(sources + token * SLOTS + slot + step, live, other=0),)
                for step in tl.static_range(UNROLL):
                    at_codes, inside, at_scales, scaled = _packed_pointers(
                        rows[step], tile, hidden, ALIGNED, TILE_COLUMNS
                    )
                    codes += (tl.load(at_codes, (rows[step] != 0) & inside, other=0, cache_modifier=".cg"),)
                    scales += (tl.load(at_scales, (rows[step] != 0) & scaled, other=0, cache_modifier=".cg"),)
                for step in tl.static_range(UNROLL):
                    scale = scales[step].to(tl.float32, bitcast=True)
                    if WEIGHTED:
                        factor = tl.load(factors + token * SLOTS + slot + step, live, other=0)
                        scale *= factor.to(tl.float32, bitcast=True)
                    part = tl.reshape(e4m3_value(codes[step], FP8_UNIT), grouped.shape)
                    grouped = tl.fma(part, tl.broadcast_to(scale[:, :, None], grouped.shape), grouped)
                slot += UNROLL
            total = tl.reshape(grouped, (TILE_ROWS, TILE_COLUMNS))
            if PACKS:
                _store_packed(out, tile, hidden, total, live, FP8_UNIT, ALIGNED)
            else:
                column = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
                wanted = live & (column < hidden)
                if tokens.extra != 0:
                    bias = tokens.extra + (token - tokens.first) * tokens.extra_stride_bytes
                    total += widen(tl.load(row_pointers(bias, column, BYTES, ALIGNED), wanted, other=0), DTYPE)
                tl.store(row_pointers(out, column, BYTES, ALIGNED), narrow(total, DTYPE), wanted)
            tile += tokens.splits
        first += TILE_ROWS


@triton.jit
def ep_combine_gather_fp8(
    node: Node,
    offer: Offer,
    tokens: Tokens,
    routes: Int32s,
    plane: tl.int32,
    top_k: tl.int32,
    packed_bytes: tl.int64,
    sources: Int64s,
    factors: Int32s,
    PACKS: tl.constexpr,
    SLOTS: tl.constexpr,
    DTYPE: tl.constexpr,
    FP8_UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sum a range of tokens, between the READY and READ phases."""
    await_earlier(PDL)
    ready = tl.load(node.own + FAILED) == 0
    first, last = block_range(tokens, tl.program_id(0))
    while first < last:
        token = first + tl.arange(0, TILE_ROWS)[:, None]
        slot = tl.arange(0, SLOTS)[None, :]
        pointers = routes + token * top_k + slot
        given = (token < last) & (slot < top_k)
        rank = owner(node, tl.load(pointers, given, other=-1))
        weight = tl.load(pointers + plane, given, other=0)
        # A route is 2 * row, plus 1 if that row leads a chain, whose sum is weighted already. It is -1 for no row.
        route = tl.load(pointers + 2 * plane, given, other=-1)
        used = ready & (route >= 0)
        source = tl.load(node.peers + rank, used, other=0) + offer.staged + (route >> 1) * packed_bytes
        factor = tl.where(((route & 1) == 0) & (offer.weighted != 0), weight, ONE)
        store_list(sources + token * SLOTS, used, token < last, source)
        store_list(factors + token * SLOTS, used, token < last, factor)
        first += TILE_ROWS
    # Every warp reads the addresses that some warp has just written.
    tl.debug_barrier()
    _sum_packed_rows(
        tokens, sources, factors, True, PACKS, DTYPE, FP8_UNIT, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS
    )


@triton.jit
def ep_combine_nodes_fp8(
    tokens: Tokens,
    sources: Int64s,
    SLOTS: tl.constexpr,
    DTYPE: tl.constexpr,
    FP8_UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sum the packed row that each node has returned for each token."""
    await_earlier(PDL)
    _sum_packed_rows(
        tokens, sources, sources, False, False, DTYPE, FP8_UNIT, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS
    )
