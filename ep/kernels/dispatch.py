"""Dispatch, after the plan: scatter writes rows into the peers' landing areas, and finish completes them there.

Each block of a small scatter signals its share of ROWS, and the grid's last block waits for every rank's. A large
one leaves both to a later kernel, since a release holds its block until all of its rows have landed. Either way only
one block spins, so ranks that share a GPU cannot starve each other.

A token crosses to a rank once. In the expert layout its first slot there leads a chain of rows, and the receiver
copies the leader along the chain. The chain is in a 64-bit link for each row, which combine follows too.
Rows for the sender's own rank go straight to their place in the result.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep.kernels.launch import Int32s, Int64s
from ep.kernels.layout import Plan, first_expert, owner
from ep.kernels.rows import Tokens, block_range, cells, row_length, send_rows
from ep.kernels.signals import FAILED, ROWS, Node, block_share, rearm, signal, wait

# A link is the weight's bits << 32 | (the next row + 1) << 2 | these.
REMOTE = tl.constexpr(1)
LEADS = tl.constexpr(2)

FILL = tl.constexpr(512)  # ids that a block marks as padding in one step


class Place(NamedTuple):
    """Where received rows go: addresses for a result, or offsets into peer memory for a landing area."""

    rows: tl.int64
    scales: tl.int64
    ids: tl.int64
    weights: tl.int64
    links: tl.int64


class Sizes(NamedTuple):
    row_bytes: tl.int64
    scale_bytes: tl.int64
    capacity: tl.int32  # rows of a landing area
    result_rows: tl.int32


@triton.jit
def next_row(link: tl.tensor) -> tl.tensor:
    """The row after this one in its chain, or -1."""
    return (link.to(tl.int32) >> 2) - 1


@triton.jit
def store_list(lists: tl.tensor, used: tl.tensor, live: tl.tensor, values: tl.tensor) -> None:
    """Store each token's used values at the front of its list, and zeros behind them."""
    slot = tl.arange(0, used.shape[1])[None, :]
    before = tl.cumsum(used.to(tl.int32), 1) - used.to(tl.int32)
    tl.store(lists + tl.where(used, before, used.shape[1] - 1 - (slot - before)), tl.where(used, values, 0), live)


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
    at = token * plan.top_k + slot
    plane = plan.tokens * plan.top_k
    expert = tl.load(plan.routes + at, given, other=-1)
    weight = tl.load(plan.routes + plane + at, given, other=0)
    row = tl.load(plan.places + at, given, other=0)
    chain = tl.load(plan.places + plane + at, given, other=0)
    failed = tl.load(node.own + FAILED + at * 0, given, other=0)
    bucket = expert if BY_EXPERT else EXPERTS + owner(node, expert)
    part = token // plan.part_tokens
    row += tl.load(plan.counts + part * (EXPERTS + RANKS) + bucket, expert >= 0, other=0)
    row += tl.load(plan.starts + part // plan.segment_parts * (EXPERTS + RANKS) + bucket, expert >= 0, other=0)
    return tl.where(failed == 0, expert, -1), weight, row, chain


@triton.jit
def write_routes(
    node: Node,
    plan: Plan,
    landing: Place,
    result: Place,
    sizes: Sizes,
    targets: tl.tensor,
    scale_targets: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    expert: tl.tensor,
    weight: tl.tensor,
    row: tl.tensor,
    chain: tl.tensor,
    describe: tl.tensor,
    chained: tl.tensor,
    BY_EXPERT: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    """List the addresses of the live tokens' rows and, if `describe`, write those rows' ids, weights and links."""
    SLOTS: tl.constexpr = expert.shape[1]
    slot = tl.arange(0, SLOTS)[None, :]
    given = live & (slot < plan.top_k)
    rank = owner(node, expert)
    placed = live & (expert >= 0) & (row < sizes.capacity)
    peer = tl.load(node.peers + rank, live & (expert >= 0), other=0)
    remote = rank != node.rank
    leads = (chain & 1) != 0
    if BY_EXPERT:
        alone = ~remote | (chained == 0)
        leads |= alone
        follower = tl.gather(tl.where(placed, row, -1), tl.maximum((chain >> 1) - 1, 0), 1)
        follower = tl.where(alone | (chain < 2), -1, follower)
    else:
        placed &= leads
        follower = tl.full(row.shape, -1, tl.int32)
    sent = placed & leads
    wide_row = row.to(tl.int64)
    target = tl.where(remote, peer + landing.rows, result.rows) + wide_row * sizes.row_bytes
    store_list(targets + token * SLOTS, sent, live, target)
    if SCALED:
        target = tl.where(remote, peer + landing.scales, result.scales) + wide_row * sizes.scale_bytes
        store_list(scale_targets + token * SLOTS, sent, live, target)
    if describe:
        route = tl.where(sent, 2 * row + (follower >= 0).to(tl.int32), -1)
        tl.store(plan.routes + (2 * plan.tokens + token) * plan.top_k + slot, route, given)
        link = (follower + 1) * 4 + tl.where(leads, LEADS, 0) + tl.where(remote, REMOTE, 0)
        links = (peer + landing.links).to(tl.pointer_type(tl.int64))
        tl.store(links + row, (weight.to(tl.int64) << 32) | link.to(tl.int64), placed)
        ids = tl.where(remote, peer + landing.ids, result.ids).to(tl.pointer_type(tl.int64))
        weights = tl.where(remote, peer + landing.weights, result.weights).to(tl.pointer_type(tl.int32))
        local = expert - first_expert(node, rank)
        if BY_EXPERT:
            tl.store(ids + row, local, placed)
            tl.store(weights + row, weight, placed)
        else:
            theirs = rank[:, :, None] == rank[:, None, :]
            cell = (wide_row * plan.top_k)[:, :, None] + slot[:, None, :]
            filled = placed[:, :, None] & given[:, None, :]
            tl.store(ids[:, :, None] + cell, tl.where(theirs, local[:, None, :], -1), filled)
            tl.store(weights[:, :, None] + cell, tl.where(theirs, weight[:, None, :], 0), filled)


@triton.jit
def _mark_unused(result: Place, first: tl.tensor, last: tl.tensor, step: tl.tensor) -> None:
    while first < last:
        cell = first + tl.arange(0, FILL)
        tl.store(result.ids.to(tl.pointer_type(tl.int64)) + cell, -1, cell < last)
        tl.store(result.weights.to(tl.pointer_type(tl.int32)) + cell, 0, cell < last)
        first += step


@triton.jit
def mark_tail(result: Place, sizes: Sizes, received: tl.tensor, columns: tl.tensor) -> None:
    """This block's share of marking the rows past those received."""
    first = received.to(tl.int64) * columns + tl.program_id(0) * FILL
    _mark_unused(result, first, sizes.result_rows.to(tl.int64) * columns, tl.num_programs(0) * FILL)


@triton.jit
def _mark_padding(
    node: Node, plan: Plan, landing: Place, result: Place, sizes: Sizes, padded: tl.tensor, BY_EXPERT: tl.constexpr
) -> None:
    """Mark the rows that no rank writes: the tail, and the gaps between aligned experts."""
    mark_tail(result, sizes, tl.load(plan.summary), 1 if BY_EXPERT else plan.top_k)
    if BY_EXPERT:
        held = node.share + (node.rank < node.larger).to(tl.int32)
        expert = tl.program_id(0)
        while expert < held * padded:
            gap = tl.load(plan.summary + 1 + held + expert) + tl.load(plan.summary + 1 + expert)
            end = tl.load(plan.summary + 2 + held + expert)
            _mark_unused(result, gap, end, FILL)
            while gap < end:
                row = gap + tl.arange(0, FILL)
                tl.store(node.own + landing.links // 8 + row, 0, row < end)
                gap += FILL
            expert += tl.num_programs(0)


@triton.jit
def _end_rows(node: Node, announce: tl.tensor, then_wait: tl.tensor, RANKS: tl.constexpr) -> None:
    # A rank whose plan failed has sent nothing, and must not say that it has.
    if tl.load(node.own + FAILED) == 0:
        if announce != 0:
            signal(node, ROWS, block_share(), RANKS)
        if (then_wait != 0) & (tl.program_id(0) == tl.num_programs(0) - 1):  # noqa: SIM102 (`and` runs both sides)
            if wait(node, ROWS, RANKS):
                rearm(node, ROWS, RANKS)


@triton.jit
def ep_dispatch_scatter(
    node: Node,
    plan: Plan,
    tokens: Tokens,
    landing: Place,
    result: Place,
    sizes: Sizes,
    targets: Int64s,
    scale_targets: Int64s,
    chained: tl.int32,
    padded: tl.int32,
    final: tl.int32,
    announce: tl.int32,
    then_wait: tl.int32,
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
) -> None:
    """Send a range of tokens. The `final` launch of a dispatch also marks padding."""
    first, last = block_range(tokens)
    describe = tl.program_id(0) % tokens.splits == 0
    while first < last:
        token = first + tl.arange(0, TOKENS)[:, None]
        expert, weight, row, chain = _read_plan(node, plan, token, token < last, BY_EXPERT, EXPERTS, RANKS, SLOTS)
        write_routes(
            node, plan, landing, result, sizes, targets, scale_targets, token, token < last, expert, weight, row, chain,
            describe, chained, BY_EXPERT, FORMAT != 0,
        )  # fmt: skip
        first += TOKENS
    if final != 0:
        _mark_padding(node, plan, landing, result, sizes, padded, BY_EXPERT)
    # Every warp reads the addresses that some warp has just written.
    tl.debug_barrier()
    send_rows(tokens, targets, scale_targets, DTYPE, FORMAT, FP8_UNIT, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS)
    if announce != 0:
        _end_rows(node, announce, then_wait, RANKS)


@triton.jit
def ep_dispatch_wait(node: Node, announce: tl.int32, then_wait: tl.int32, RANKS: tl.constexpr) -> None:
    """The ROWS phase in one block, after a large scatter or in a split call."""
    _end_rows(node, announce, then_wait, RANKS)


@triton.jit
def received_range(node: Node, summary: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This block's share of the received rows; none after a failure, when their links mean nothing."""
    rows = tl.where(tl.load(node.own + FAILED) == 0, tl.load(summary), 0)
    share = (rows + tl.num_programs(0) - 1) // tl.num_programs(0)
    return tl.program_id(0) * share, tl.minimum((tl.program_id(0) + 1) * share, rows)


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
        leaders = cells(source + leader * stride_bytes, column, BYTES, ALIGNED)
        values = tl.load(leaders, (start >= 0) & inside, cache_modifier=".cg")
        row = start
        while tl.max(row) >= 0:
            link = tl.load(links + row, row >= 0, other=0)
            tl.store(cells(target + row * stride_bytes, column, BYTES, ALIGNED), values, (row >= 0) & inside)
            row = next_row(link)
        tile += 1


@triton.jit
def ep_dispatch_finish(
    node: Node,
    summary: Int32s,
    landed: Place,
    result: Place,
    hidden: tl.int32,
    scale_words: tl.int32,
    id_columns: tl.int32,
    BYTES: tl.constexpr,
    ALIGNED: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Fill in the chains' later rows and, for an owned result, copy out all that other ranks sent."""
    links = landed.links.to(tl.pointer_type(tl.int64))
    owned = result.ids != landed.ids
    begin, last = received_range(node, summary)
    first = tl.where(owned, begin, last)
    while first < last:
        row = first + tl.arange(0, TOKENS)[:, None]
        link = tl.load(links + row, row < last, other=0)
        tl.store(result.links.to(tl.pointer_type(tl.int64)) + row, link, row < last)
        slot = tl.arange(0, SLOTS)[None, :]
        cell = row.to(tl.int64) * id_columns + slot
        theirs = ((link & REMOTE) != 0) & (slot < id_columns)
        ids = tl.load(landed.ids.to(tl.pointer_type(tl.int64)) + cell, theirs)
        weights = tl.load(landed.weights.to(tl.pointer_type(tl.int32)) + cell, theirs)
        tl.store(result.ids.to(tl.pointer_type(tl.int64)) + cell, ids, theirs)
        tl.store(result.weights.to(tl.pointer_type(tl.int32)) + cell, weights, theirs)
        first += TOKENS
    while begin < last:
        leader = begin + tl.arange(0, TILE_ROWS)[:, None]
        head = tl.load(links + leader, leader < last, other=0)
        start = tl.where((head & 3) == REMOTE + LEADS, tl.where(owned, leader, next_row(head)), -1)
        if tl.max(start) >= 0:
            _copy_along_chains(links, leader, start, landed.rows, result.rows, hidden, BYTES, ALIGNED, TILE_COLUMNS)
            if scale_words > 0:
                _copy_along_chains(links, leader, start, landed.scales, result.scales, scale_words, 4, False, 64)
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
) -> None:
    """Write each token into the outbox of every node that it needs."""
    send_rows(tokens, targets, scale_targets, DTYPE, FORMAT, FP8_UNIT, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS)
