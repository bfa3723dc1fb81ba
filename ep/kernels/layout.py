"""The plan of a dispatch: which row of which rank each slot becomes.

A bucket is what rows are ordered in: a rank in the rank layout, an expert in the expert layout. A slot's row is

    the bucket's first row + rows from earlier sources + rows from this source's earlier parts + its place in its part.

Blocks count parts of the tokens. The last block to finish sums the parts, writes the totals into every rank's table,
signals COUNTS and waits. That signal also says that this rank's earlier kernels have finished with the landing area.
A table is not rewritten until its owner has signalled ROWS, after its last read.

Across nodes a rank forwards one segment of tokens for each node, and each segment is a source of its own.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ep.kernels.launch import Int32s
from ep.kernels.signals import (
    BAD_SLOT,
    COUNTS,
    HEAD_BYTES,
    MAX_RANKS,
    NUM_ROWS,
    PLANNED,
    ROWS_NEEDED,
    TURN,
    Node,
    rearm,
    signal,
    wait,
)


class Plan(NamedTuple):
    """The plan kernel's outputs. Rows of `counts` and `starts` hold EXPERTS expert columns, then RANKS rank columns."""

    routes: Int32s  # [3, tokens, top_k]: checked ids, weights, and the rows that scatter adds. The handle keeps it.
    places: Int32s  # [2, tokens, top_k]: place in the part; 2 * (next slot for the same rank + 1) + is first
    counts: Int32s  # a row for each part
    starts: Int32s  # a row for each segment
    summary: Int32s  # the row count, then expert counts, then expert offsets
    tokens: tl.int32
    top_k: tl.int32
    part_tokens: tl.int32
    segment_parts: tl.int32


@triton.jit
def first_expert(node: Node, rank: tl.tensor) -> tl.tensor:
    return rank * node.share + tl.minimum(rank, node.larger)


@triton.jit
def owner(node: Node, expert: tl.tensor) -> tl.tensor:
    """The rank that holds each expert; -1 for -1."""
    small = (expert - node.larger) // tl.maximum(node.share, 1)
    rank = tl.where(expert < node.larger * (node.share + 1), expert // (node.share + 1), small)
    return tl.where(expert < 0, -1, rank)


@triton.jit
def _count_part(
    node: Node,
    plan: Plan,
    ids: tl.tensor,
    id_words: tl.tensor,
    weights: tl.tensor,
    part: tl.tensor,
    BY_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    lane = tl.arange(0, TOKENS * SLOTS)
    slot = lane % SLOTS
    earlier = lane[None, :] < lane[:, None]
    same_token = lane[None, :] // SLOTS == lane[:, None] // SLOTS
    experts = node.share * node.ranks + node.larger
    plane = plan.tokens * plan.top_k
    expert_counts = tl.full((EXPERTS,), 0, tl.int32)
    rank_counts = tl.full((RANKS,), 0, tl.int32)
    first = part * plan.part_tokens
    last = tl.minimum(first + plan.part_tokens, plan.tokens)
    while first < last:
        token = first + lane // SLOTS
        live = (token < last) & (slot < plan.top_k)
        at = token * plan.top_k + slot
        # Ids are read as 32-bit words, so that one kernel takes int32 and int64.
        low = tl.load(ids + at * id_words, live, other=-1)
        high = tl.load(ids + at * id_words + id_words - 1, live, other=-1)
        weight = tl.load(weights + at, live, other=0)
        good = (low >= -1) & (low < experts) & (high == tl.where(id_words == 2, low >> 31, low))
        tl.store(node.status + BAD_SLOT + at * 0, at + 1, ~good)
        expert = tl.where(good, low, -1)
        rank = owner(node, expert)
        same_rank = rank[None, :] == rank[:, None]
        if BY_EXPERT:
            leads = tl.max((same_rank & same_token & earlier).to(tl.int32), 1) == 0
            later = same_rank & same_token & (lane[None, :] > lane[:, None])
            follower = tl.min(tl.where(later, slot[None, :], SLOTS), 1)
            chain = 2 * tl.where(follower < SLOTS, follower + 1, 0) + leads.to(tl.int32)
            place = tl.sum(((expert[None, :] == expert[:, None]) & earlier).to(tl.int32), 1)
            place += tl.gather(expert_counts, tl.maximum(expert, 0), 0)
        else:
            leads = (tl.max((same_rank & same_token & earlier).to(tl.int32), 1) == 0) & (rank >= 0)
            chain = leads.to(tl.int32)
            place = tl.sum((same_rank & earlier & leads[None, :]).to(tl.int32), 1)
            place += tl.gather(rank_counts, tl.maximum(rank, 0), 0)
            rank_counts += tl.histogram(tl.maximum(rank, 0), RANKS, mask=leads)
        expert_counts += tl.histogram(tl.maximum(expert, 0), EXPERTS, mask=expert >= 0)
        tl.store(plan.routes + at, expert, live)
        tl.store(plan.routes + plane + at, weight, live)
        tl.store(plan.places + at, place, live)
        tl.store(plan.places + plane + at, chain, live)
        first += TOKENS
    row = plan.counts + part * (EXPERTS + RANKS)
    tl.store(row + tl.arange(0, EXPERTS), expert_counts)
    tl.store(row + EXPERTS + tl.arange(0, RANKS), rank_counts)


@triton.jit
def _post_totals(
    node: Node,
    plan: Plan,
    segment: tl.tensor,
    COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    SCAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Sum a segment's parts into every rank's table. With SCAN, each part's count becomes the count before it."""
    column = COLUMN + tl.arange(0, WIDTH)
    total = tl.full((WIDTH,), 0, tl.int32)
    first = segment * plan.segment_parts
    last = first + plan.segment_parts
    while first < last:
        part = first + tl.arange(0, DEPTH)[:, None]
        at = plan.counts + part * STRIDE + column[None, :]
        counts = tl.load(at, part < last, other=0)
        if SCAN:
            tl.store(at, total[None, :] + tl.cumsum(counts, 0) - counts, part < last)
        total += tl.sum(counts, 0)
        first += DEPTH
    peer = 0
    while peer < node.ranks:
        table = (tl.load(node.peers + peer) + HEAD_BYTES).to(tl.pointer_type(tl.int32))
        tl.store(table + (segment * node.ranks + node.rank) * STRIDE + column, total)
        peer += 1


@triton.jit
def _sum_sources(
    node: Node, sources: tl.tensor, before: tl.tensor, COLUMN: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The table summed over all sources, and over those before `before`."""
    table = node.own.to(tl.pointer_type(tl.int32)) + HEAD_BYTES // 4 + COLUMN + tl.arange(0, WIDTH)[None, :]
    total = tl.full((WIDTH,), 0, tl.int32)
    earlier = tl.full((WIDTH,), 0, tl.int32)
    first = 0
    while first < sources:
        source = first + tl.arange(0, 8)[:, None]
        counts = tl.load(table + source * STRIDE, source < sources, other=0)
        total += tl.sum(counts, 0)
        earlier += tl.sum(tl.where(source < before, counts, 0), 0)
        first += 8
    return total, earlier


@triton.jit
def _place_segment(
    node: Node,
    plan: Plan,
    segment: tl.tensor,
    sources: tl.tensor,
    alignment: tl.tensor,
    capacity: tl.tensor,
    BY_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Write where the segment's rows start in each bucket, and the summary of what this rank receives."""
    before = segment * node.ranks + node.rank
    starts = plan.starts + segment * (EXPERTS + RANKS)
    expert = tl.arange(0, EXPERTS)
    local = expert - first_expert(node, node.rank)
    held = node.share + (node.rank < node.larger).to(tl.int32)
    mine = (local >= 0) & (local < held)
    counts, earlier = _sum_sources(node, sources, before, 0, EXPERTS, EXPERTS + RANKS)
    if BY_EXPERT:
        rank = tl.minimum(owner(node, expert), node.ranks - 1)
        padded = (counts + alignment - 1) // alignment * alignment
        offset = tl.cumsum(padded, 0) - padded
        offset -= tl.gather(offset, tl.minimum(first_expert(node, rank), EXPERTS - 1), 0)
        tl.store(starts + expert, offset + earlier)
        rows = offset + padded
        # After an overflow the counts still keep a grouped GEMM inside the rows.
        offset = tl.minimum(offset, capacity)
        counts = tl.minimum(counts, capacity - offset)
        tl.store(plan.summary + 1 + held + local, offset, mine)
    else:
        rank = tl.arange(0, RANKS)
        rows, rank_starts = _sum_sources(node, sources, before, EXPERTS, RANKS, EXPERTS + RANKS)
        tl.store(starts + EXPERTS + rank, rank_starts)
    tl.store(plan.summary + 1 + local, counts, mine)
    tl.store(node.status + ROWS_NEEDED + rank * 0, rows.to(tl.int64) * MAX_RANKS + rank, rows > capacity)
    num_rows = tl.minimum(tl.max(tl.where(rank == node.rank, rows, 0)), capacity)
    tl.store(plan.summary, num_rows)
    tl.store(plan.summary + 1 + 2 * held, num_rows)


@triton.jit
def ep_dispatch_plan(
    node: Node,
    plan: Plan,
    ids: Int32s,
    id_words: tl.int32,
    weights: Int32s,
    segments: tl.int32,
    alignment: tl.int32,
    capacity: tl.int32,
    tell_host: tl.int32,
    BY_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    part = tl.program_id(0)
    while part < segments * plan.segment_parts:
        _count_part(node, plan, ids, id_words, weights, part, BY_EXPERT, EXPERTS, RANKS, SLOTS, TOKENS)
        part += tl.num_programs(0)
    # Hands this block's counts to whichever block finishes last.
    tl.debug_barrier()
    if tl.num_programs(0) > 1:
        if tl.atomic_add(node.own + PLANNED, 1, sem="acq_rel", scope="gpu") < tl.num_programs(0) - 1:
            return
        tl.store(node.own + PLANNED, 0)
        tl.debug_barrier()

    segment = 0
    while segment < segments:
        _post_totals(node, plan, segment, 0, EXPERTS, EXPERTS + RANKS, BY_EXPERT, DEPTH)
        if not BY_EXPERT:
            _post_totals(node, plan, segment, EXPERTS, RANKS, EXPERTS + RANKS, True, DEPTH)
        segment += 1
    sources = segments * node.ranks
    if node.ranks > 1:
        signal(node, COUNTS, TURN, RANKS)
        if wait(node, COUNTS, RANKS):
            rearm(node, COUNTS, RANKS)
        else:
            sources = 0  # the table is not to be trusted: receive nothing
    tl.debug_barrier()
    segment = 0
    while segment < segments:
        _place_segment(node, plan, segment, sources, alignment, capacity, BY_EXPERT, EXPERTS, RANKS)
        segment += 1
    if tell_host != 0:
        tl.debug_barrier()
        tl.store(node.status + NUM_ROWS, tl.load(plan.summary))
