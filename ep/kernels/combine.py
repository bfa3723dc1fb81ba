"""Combine: each rank offers its experts' rows in its peer memory, and each token's rank reads and sums them.

Stage puts there whatever peers cannot read in place: rows of a `y` that lies elsewhere, and the weighted sum of each
chain, so that one row comes back from each rank. A rank then tells its peers where its rows lie and signals READY.
It signals READ after its gather, and waits for every rank's. So when a combine has finished, nobody is still
reading this rank's memory, and it may be overwritten at once.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep.kernels.dispatch import received_range
from ep.kernels.launch import Int32s, Int64s
from ep.kernels.numbers import narrow, widen
from ep.kernels.optional.batches import live_row
from ep.kernels.overlap import admit_next, await_earlier
from ep.kernels.plan import owner
from ep.kernels.routes import LEADS, REMOTE, next_row, store_list
from ep.kernels.rows import Tokens, block_range, prefetch_rows, row_length, row_pointers, sum_rows
from ep.kernels.signals import (
    FAILED,
    OFFERS,
    READ,
    READY,
    Node,
    PhaseFlags,
    peer_words,
    prefetch_head,
    rearm,
    signal,
    wait,
)

ONE = tl.constexpr(0x3F800000)  # the bits of 1.0


class Offer(NamedTuple):
    """Where this rank's expert outputs lie."""

    y: tl.int64
    y_stride_bytes: tl.int64
    singles: tl.int64  # offset in peer memory of rows that are in no chain: `y` itself if in place, else `staged`
    staged: tl.int64
    weighted: tl.int32


class GatherFlags(NamedTuple):
    """The parts of a combine's two phases that gather does itself, rather than a kernel before or after it."""

    announce: tl.int32  # the first block signals READY
    wait_first: tl.int32  # every block waits for READY before it reads
    then_leave: tl.int32  # each block signals its share of READ, and the last waits for every rank's


@triton.jit
def ep_combine_stage(
    node: Node,
    offer: Offer,
    summary: Int32s,
    links: Int64s,
    hidden: tl.int32,
    BATCHED: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write into this rank's peer memory each chain's sum, and each single row that peers cannot read in place."""
    await_earlier(PDL)
    BYTES: tl.constexpr = DTYPE.primitive_bitwidth // 8
    hidden = row_length(hidden, ALIGNED)
    staged = node.own.to(tl.int64) + offer.staged
    first, last = received_range(node, summary)
    while first < last:
        leader = first + tl.arange(0, TILE_ROWS)[:, None]
        live = leader < last
        if BATCHED:
            leader = live_row(node, summary, leader)
        head = tl.load(links + leader, live, other=0)
        chained = next_row(head) >= 0
        wanted = ((head & 3) == REMOTE + LEADS) & (chained | (offer.singles == offer.staged))
        start = tl.where(wanted, leader, -1)
        if tl.max(start) >= 0:
            target = staged + leader.to(tl.int64) * hidden * BYTES
            tile = 0
            while tile * TILE_COLUMNS < hidden:
                column = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
                inside = column < hidden
                total = tl.full((TILE_ROWS, TILE_COLUMNS), 0.0, tl.float32)
                row = start
                while tl.max(row) >= 0:
                    source = row_pointers(offer.y + row * offer.y_stride_bytes, column, BYTES, ALIGNED)
                    values = tl.load(source, (row >= 0) & inside, other=0, cache_modifier=".cg")
                    link = tl.load(links + row, row >= 0, other=0)
                    # The token's own rank weights a single row, which therefore is not rounded here.
                    weight = tl.where(chained & (offer.weighted != 0), (link >> 32).to(tl.int32), ONE)
                    total += widen(values, DTYPE) * weight.to(tl.float32, bitcast=True)
                    row = next_row(link)
                tl.store(row_pointers(target, column, BYTES, ALIGNED), narrow(total, DTYPE), wanted & inside)
                tile += 1
        first += TILE_ROWS


@triton.jit
def _announce(node: Node, offer: Offer, RANKS: tl.constexpr) -> None:
    peer = tl.arange(0, RANKS)
    words = peer_words(node, OFFERS + 2 * node.rank, peer)
    present = peer < node.ranks
    tl.store(words, offer.singles, present)
    tl.store(words + 1, offer.staged, present)
    signal(node, READY, 0, 1, RANKS)


@triton.jit
def ep_combine_meet(node: Node, offer: Offer, flags: PhaseFlags, RANKS: tl.constexpr, PDL: tl.constexpr) -> None:
    """The READY phase in one block, for when gather's blocks are too many to spin, or the call is split."""
    prefetch_head(node)
    await_earlier(PDL)
    if flags.announce != 0:
        _announce(node, offer, RANKS)
    if flags.then_wait != 0:
        wait(node, READY, RANKS)


@triton.jit
def _end_reads(node: Node, RANKS: tl.constexpr) -> None:
    signal(node, READ, tl.program_id(0), tl.num_programs(0), RANKS)
    if tl.program_id(0) == tl.num_programs(0) - 1:  # noqa: SIM102 (Triton's `and` evaluates both sides)
        if wait(node, READ, RANKS):
            # This rank's own READ is complete, so all of its blocks are past READY.
            rearm(node, READY)
            rearm(node, READ)


@triton.jit
def ep_combine_leave(node: Node, RANKS: tl.constexpr, PDL: tl.constexpr) -> None:
    """The READ phase in one block, after a gather whose blocks are too many to signal one by one."""
    await_earlier(PDL)
    if tl.load(node.own + FAILED) == 0:
        _end_reads(node, RANKS)


@triton.jit
def ep_combine_gather(
    node: Node,
    offer: Offer,
    tokens: Tokens,
    routes: Int32s,
    plane: tl.int32,
    top_k: tl.int32,
    sources: Int64s,
    factors: Int32s,
    flags: GatherFlags,
    WEIGHTED: tl.constexpr,
    RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sum a range of tokens, with as much of the READY and READ phases as the flags ask for."""
    await_earlier(PDL)
    must_wait = flags.wait_first  # cleared once this block has waited
    if (must_wait == 0) & (flags.then_leave == 0) & (node.ranks > 1):
        admit_next(PDL)
    if (flags.announce != 0) & (tl.program_id(0) == 0):
        prefetch_head(node)
        _announce(node, offer, RANKS)
    ready = tl.load(node.own + FAILED) == 0
    row_bytes = tokens.hidden.to(tl.int64) * (DTYPE.primitive_bitwidth // 8)
    first, last = block_range(tokens, tl.program_id(0))
    while (first < last) | (must_wait != 0):
        token = first + tl.arange(0, TOKENS)[:, None]
        slot = tl.arange(0, SLOTS)[None, :]
        pointers = routes + token * top_k + slot
        given = (token < last) & (slot < top_k)
        rank = owner(node, tl.load(pointers, given, other=-1))
        weight = tl.load(pointers + plane, given, other=0)
        # A route is 2 * row, plus 1 if that row leads a chain, whose sum is staged. It is -1 for no row.
        route = tl.load(pointers + 2 * plane, given, other=-1)
        remote = (route >= 0) & (rank != node.rank)
        theirs = tl.load(node.peers + rank, remote, other=0)
        if must_wait != 0:  # as late as it can be: nothing above needs the peers
            if flags.then_leave != 0:
                offered = tl.minimum(tl.load(routes + 3 * plane), tl.num_programs(0) * tokens.ahead)
                prefetch_rows(offer.y, offer.y_stride_bytes, row_bytes, tl.program_id(0), offered, tl.num_programs(0))
            ready = wait(node, READY, RANKS)
            must_wait -= 1
        used = ready & (route >= 0)
        theirs += tl.load(node.own + OFFERS + 2 * rank + (route & 1), remote, other=0)
        source = tl.where(remote, theirs + (route >> 1) * row_bytes, offer.y + (route >> 1) * offer.y_stride_bytes)
        store_list(sources + token * SLOTS, used, token < last, source)
        if WEIGHTED:
            factor = tl.where(((route & 1) == 0) & (offer.weighted != 0), weight, ONE)
            store_list(factors + token * SLOTS, used, token < last, factor)
        first += TOKENS
    # Every warp reads the addresses that some warp has just written.
    tl.debug_barrier()
    sum_rows(
        tokens, sources, factors, DTYPE, WEIGHTED, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS, EVICT_FIRST=AHEAD
    )
    if (flags.then_leave != 0) & ready:
        _end_reads(node, RANKS)


@triton.jit
def ep_combine_nodes(
    tokens: Tokens,
    sources: Int64s,
    SLOTS: tl.constexpr,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sum the row that each node has returned for each token."""
    await_earlier(PDL)
    sum_rows(tokens, sources, sources, DTYPE, False, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS, EVICT_FIRST=False)
