"""Dispatch, after the plan: scatter writes rows into the peers' landing areas, and finish completes them there.

Each block of a small scatter signals its share of ROWS, and the grid's last block waits for every rank's. A large
one leaves both to a later kernel, since a release holds its block until all of its rows have landed. Either way only
one block spins, so the GPU stays free for other streams.

A token crosses to a rank once. In the expert layout its first slot there leads a chain of rows, and the receiver
copies the leader along the chain. The chain is in a 64-bit link for each row, which combine follows too.
Rows for the sender's own rank go straight to their place in the result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep.kernels.launch import Int32s, Int64s
from ep.kernels.optional.batches import live_row
from ep.kernels.overlap import admit_next, await_earlier
from ep.kernels.plan import Plan, owner
from ep.kernels.routes import (
    LEADS,
    REMOTE,
    Destination,
    Sizes,
    describe_rows,
    list_targets,
    mark_padding,
    next_row,
    route_slots,
)
from ep.kernels.rows import PLAIN, Tokens, block_range, read_ahead, row_length, row_pointers, send_rows
from ep.kernels.signals import FAILED, ROWS, Node, PhaseFlags, rearm, signal, wait


class ScatterFlags(NamedTuple):
    chained: tl.int32  # a token crosses to a rank once, and the receiver copies it along a chain
    padded: tl.int32  # experts are aligned, so there are gaps between them
    final: tl.int32  # the dispatch's last scatter, which marks the padding
    announce: tl.int32  # each block signals its share of ROWS
    then_wait: tl.int32  # with `announce`, the last block waits for every rank's ROWS


@triton.jit
def _read_plan(
    node: Node,
    plan: Plan,
    token: tl.tensor,
    live: tl.tensor,
    BY_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each slot's expert, weight, row and chain. After a failure every slot is unused."""
    slot = tl.arange(0, SLOTS)[None, :]
    given = live & (slot < plan.top_k)
    index = token * plan.top_k + slot
    plane = plan.tokens * plan.top_k
    expert = tl.load(plan.routes + index, given, other=-1)
    weight = tl.load(plan.routes + plane + index, given, other=0)
    row = tl.load(plan.places + index, given, other=0)
    chain = tl.load(plan.places + plane + index, given, other=0)
    failed = tl.load(node.own + FAILED + index * 0, given, other=0)
    bucket = expert if BY_EXPERT else EXPERTS + owner(node, expert)
    part = token // plan.part_tokens
    row += tl.load(plan.counts + part * (EXPERTS + RANKS) + bucket, expert >= 0, other=0)
    row += tl.load(plan.starts + part // plan.segment_parts * (EXPERTS + RANKS) + bucket, expert >= 0, other=0)
    return tl.where(failed == 0, expert, -1), weight, row, chain


@triton.jit
def _end_rows(node: Node, announce: tl.tensor, then_wait: tl.tensor, RANKS: tl.constexpr) -> None:
    # A rank whose plan failed has sent nothing, and must not say that it has.
    if tl.load(node.own + FAILED) == 0:
        if announce != 0:
            signal(node, ROWS, tl.program_id(0), tl.num_programs(0), RANKS)
        if (then_wait != 0) & (tl.program_id(0) == tl.num_programs(0) - 1):  # noqa: SIM102 (`and` runs both sides)
            if wait(node, ROWS, RANKS):
                rearm(node, ROWS)


@triton.jit
def ep_dispatch_scatter(
    node: Node,
    plan: Plan,
    tokens: Tokens,
    landing: Destination,
    result: Destination,
    sizes: Sizes,
    targets: Int64s,
    scale_targets: Int64s,
    flags: ScatterFlags,
    BY_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    FP8_UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Send a range of tokens. The `final` launch of a dispatch also marks padding."""
    if tokens.ahead > 0:
        read_ahead(tokens, DTYPE, FORMAT)
    await_earlier(PDL)
    if flags.announce == 0:
        admit_next(PDL)
    block = tl.program_id(0)
    first, last = block_range(tokens, block)
    while first < last:
        token = first + tl.arange(0, TOKENS)[:, None]
        live = token < last
        expert, weight, row, chain = _read_plan(node, plan, token, live, BY_EXPERT, EXPERTS, RANKS, SLOTS)
        peer = tl.load(node.peers + owner(node, expert), expert >= 0, other=0)
        slots = route_slots(node, sizes, live, expert, peer, row, chain, flags.chained, BY_EXPERT)
        list_targets(node, landing, result, sizes, targets, scale_targets, token, live, slots, FORMAT != PLAIN)
        if block % tokens.splits == 0:
            describe_rows(node, plan, landing, result, token, live, slots, weight, BY_EXPERT, RANKS)
        first += TOKENS
    if flags.final != 0:
        mark_padding(node, plan, landing, result, sizes, flags.padded, BY_EXPERT)
    # Every warp reads the addresses that some warp has just written.
    tl.debug_barrier()
    send_rows(
        tokens, block, targets, scale_targets,
        DTYPE, FORMAT, FP8_UNIT, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS, CACHE=".cs" if AHEAD else "",
    )  # fmt: skip
    if flags.announce != 0:
        _end_rows(node, flags.announce, flags.then_wait, RANKS)


@triton.jit
def ep_dispatch_wait(node: Node, flags: PhaseFlags, RANKS: tl.constexpr, PDL: tl.constexpr) -> None:
    """The ROWS phase in one block, after a large scatter or in a split call."""
    await_earlier(PDL)
    _end_rows(node, flags.announce, flags.then_wait, RANKS)


@triton.jit
def received_range(node: Node, summary: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This block's range of the received rows; none after a failure, when their links mean nothing."""
    rows = tl.where(tl.load(node.own + FAILED) == 0, tl.load(summary), 0)
    block_rows = (rows + tl.num_programs(0) - 1) // tl.num_programs(0)
    return tl.program_id(0) * block_rows, tl.minimum((tl.program_id(0) + 1) * block_rows, rows)


@triton.jit
def _copy_along_chains(
    links: tl.tensor,
    leader: tl.tensor,
    start: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    length: tl.tensor,
    BYTES: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Copy each leader's `length` items to every row of its chain from `start` on."""
    length = row_length(length, ALIGNED)
    stride_bytes = length.to(tl.int64) * BYTES
    tile = 0
    while tile * TILE_COLUMNS < length:
        column = tile * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
        inside = column < length
        leaders = row_pointers(source + leader * stride_bytes, column, BYTES, ALIGNED)
        values = tl.load(leaders, (start >= 0) & inside, cache_modifier=".cg")
        row = start
        while tl.max(row) >= 0:
            link = tl.load(links + row, row >= 0, other=0)
            tl.store(row_pointers(target + row * stride_bytes, column, BYTES, ALIGNED), values, (row >= 0) & inside)
            row = next_row(link)
        tile += 1


@triton.jit
def ep_dispatch_finish(
    node: Node,
    summary: Int32s,
    landed: Destination,
    result: Destination,
    hidden: tl.int32,
    scale_words: tl.int32,
    id_columns: tl.int32,
    BATCHED: tl.constexpr,
    BYTES: tl.constexpr,
    SCALE_WORD_BYTES: tl.constexpr,
    ALIGNED: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fill in the chains' later rows and, for an owned result, copy out all that other ranks sent."""
    await_earlier(PDL)
    links = landed.links.to(tl.pointer_type(tl.int64))
    owned = result.ids != landed.ids
    begin, last = received_range(node, summary)
    # Links, ids and weights, which a borrowed result leaves where they landed.
    first = tl.where(owned, begin, last)
    while first < last:
        row = first + tl.arange(0, TOKENS)[:, None]
        live = row < last
        if BATCHED:
            row = live_row(node, summary, row)
        link = tl.load(links + row, live, other=0)
        tl.store(result.links.to(tl.pointer_type(tl.int64)) + row, link, live)
        slot = tl.arange(0, SLOTS)[None, :]
        cell = row.to(tl.int64) * id_columns + slot
        theirs = ((link & REMOTE) != 0) & (slot < id_columns)
        ids = tl.load(landed.ids.to(tl.pointer_type(tl.int64)) + cell, theirs)
        weights = tl.load(landed.weights.to(tl.pointer_type(tl.int32)) + cell, theirs)
        tl.store(result.ids.to(tl.pointer_type(tl.int64)) + cell, ids, theirs)
        tl.store(result.weights.to(tl.pointer_type(tl.int32)) + cell, weights, theirs)
        first += TOKENS
    # Rows and scales. An owned result needs each leader too; a borrowed one only the rows after it.
    while begin < last:
        leader = begin + tl.arange(0, TILE_ROWS)[:, None]
        wanted = leader < last
        if BATCHED:
            leader = live_row(node, summary, leader)
        head = tl.load(links + leader, wanted, other=0)
        start = tl.where((head & 3) == REMOTE + LEADS, tl.where(owned, leader, next_row(head)), -1)
        if tl.max(start) >= 0:
            _copy_along_chains(links, leader, start, landed.rows, result.rows, hidden, BYTES, ALIGNED, TILE_COLUMNS)
            if scale_words > 0:
                _copy_along_chains(
                    links,
                    leader,
                    start,
                    landed.scales,
                    result.scales,
                    scale_words,
                    BYTES=SCALE_WORD_BYTES,
                    ALIGNED=False,
                    TILE_COLUMNS=64,
                )
        begin += TILE_ROWS


@triton.jit
def ep_dispatch_pack(
    tokens: Tokens,
    targets: Int64s,
    scale_targets: Int64s,
    SLOTS: tl.constexpr,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    FP8_UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write each token into the outbox of every node that it needs."""
    await_earlier(PDL)
    send_rows(
        tokens, tl.program_id(0), targets, scale_targets,
        DTYPE, FORMAT, FP8_UNIT, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS, CACHE="",
    )  # fmt: skip
