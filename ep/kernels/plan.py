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

from ep.kernels.launch import INTERPRETED, Int32s
from ep.kernels.optional.batches import IN_BATCHES, batch_start, fit_to_batches
from ep.kernels.overlap import admit_next, await_earlier
from ep.kernels.signals import (
    BAD_SLOT,
    COUNTS,
    HEAD_BYTES,
    MAX_RANKS,
    NUM_ROWS,
    PLANNED,
    ROWS_NEEDED,
    Node,
    rearm,
    signal,
    wait,
)

BATCH = tl.constexpr(1 if INTERPRETED else 8)  # loads that are in flight together
WORD_RANKS = tl.constexpr(8)  # up to so many ranks are counted at once, each in one byte of a 64-bit word


class Plan(NamedTuple):
    """The plan kernel's outputs. Rows of `counts` and `starts` hold EXPERTS expert columns, then RANKS rank columns."""

    routes: Int32s  # [3, tokens, top_k]: checked ids, weights, and the rows that scatter adds. The handle keeps it.
    # [2, tokens, top_k]: each slot's place in its part, and its chain word. That is
    # 2 * (the token's next slot for the same rank + 1), plus 1 if this is its first slot for that rank.
    places: Int32s
    counts: Int32s  # a row for each part
    starts: Int32s  # a row for each segment
    summary: Int32s  # the row count, then expert counts, then expert offsets
    tokens: tl.int32
    top_k: tl.int32
    part_tokens: tl.int32
    segment_parts: tl.int32


@triton.jit
def first_expert(node: Node, rank: tl.tensor) -> tl.tensor:
    """The first expert of each rank's block."""
    return rank * node.experts_per_rank + tl.minimum(rank, node.larger_ranks)


@triton.jit
def owner(node: Node, expert: tl.tensor) -> tl.tensor:
    """The rank that holds each expert; -1 for -1."""
    # The GPU has no integer division. Adding a half keeps these products clear of whole numbers.
    middle = expert.to(tl.float32) + 0.5
    large = middle * (1.0 / (node.experts_per_rank + 1))
    small = (middle - node.larger_ranks) * (1.0 / tl.maximum(node.experts_per_rank, 1))
    return tl.where(expert < 0, -1, tl.maximum(large, small).to(tl.int32))


@triton.jit
def read_ids(
    node: Node, ids: tl.tensor, id_words: tl.tensor, index: tl.tensor, live: tl.tensor, FLAG: tl.constexpr
) -> tl.tensor:
    """Each slot's expert. An id out of range reads -1, and with FLAG the host is told."""
    # Ids are read as 32-bit words, so that one kernel takes int32 and int64.
    low = tl.load(ids + index * id_words, live, other=-1)
    high = tl.load(ids + index * id_words + id_words - 1, live, other=-1)
    good = (low >= -1) & (low < node.experts_per_rank * node.ranks + node.larger_ranks)
    good &= high == tl.where(id_words == 2, low >> 31, low)
    if FLAG:
        tl.store(node.status + BAD_SLOT + index * 0, index + 1, ~good)
    return tl.where(good, low, -1)


@triton.jit
def _slot_bytes(rank: tl.tensor) -> tl.tensor:
    return (rank >= 0).to(tl.int64) << (8 * tl.maximum(rank, 0))


@triton.jit
def rank_bytes(rank: tl.tensor) -> tl.tensor:
    """For each token, a word with 1 in the byte of each rank that it goes to. Sums of such words count all ranks."""
    # A byte counts up to 128 slots. Adding 127 carries any count but 0 into its top bit.
    return ((tl.sum(_slot_bytes(rank), 1) + 0x7F7F7F7F7F7F7F7F) >> 7) & 0x0101010101010101


@triton.jit
def rank_count(word: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The count in each rank's byte of `word`."""
    return ((word >> (8 * tl.maximum(rank, 0))) & 255).to(tl.int32)


@triton.jit
def chain_words(rank: tl.tensor, CHAINED: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    """The chain word of each of [tokens, slots], as `Plan.places` describes it."""
    if RANKS <= WORD_RANKS:
        chain = (rank_count(tl.cumsum(_slot_bytes(rank), 1), rank) == 1).to(tl.int32)
    else:
        chain = first_for_rank(rank).to(tl.int32)
    if CHAINED:
        chain += 2 * (_next_for_rank(rank) + 1)
    return chain


@triton.jit
def first_for_rank(rank: tl.tensor) -> tl.tensor:
    """Whether each of [tokens, slots] is its token's first slot for that rank."""
    slot = tl.arange(0, rank.shape[1])
    earlier = (rank[:, :, None] == rank[:, None, :]) & (slot[None, None, :] < slot[None, :, None])
    return tl.max(earlier.to(tl.int32), 2) == 0


@triton.jit
def _next_for_rank(rank: tl.tensor) -> tl.tensor:
    """The token's next slot for the same rank, or -1."""
    slot = tl.arange(0, rank.shape[1])
    later = (rank[:, :, None] == rank[:, None, :]) & (slot[None, None, :] > slot[None, :, None])
    follower = tl.min(tl.where(later, slot[None, None, :], rank.shape[1]), 2)
    return tl.where(follower < rank.shape[1], follower, -1)


@triton.jit
def _place_by_rank(rank: tl.tensor, counts: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each slot's place among the tokens for its rank, after `counts` earlier ones; and the new counts."""
    if counts.shape[0] <= WORD_RANKS:
        words = rank_bytes(rank)
        place = rank_count((tl.cumsum(words, 0) - words)[:, None], rank) + gather_by_expert(counts, rank)
        counts += rank_count(tl.sum(words), tl.arange(0, counts.shape[0]))
    else:
        theirs = rank[:, None, :] == tl.arange(0, counts.shape[0])[None, :, None]
        hits = tl.max(theirs.to(tl.int32), 2)
        places = counts[None, :] + tl.cumsum(hits, 0) - hits
        # Not tl.gather, which Triton 3.6 fails to compile where the slots outnumber the ranks.
        place = tl.sum(tl.where(theirs, places[:, :, None], 0), 1)
        counts += tl.sum(hits, 0)
    return place, counts


@triton.jit
def gather_by_expert(values: tl.tensor, expert: tl.tensor) -> tl.tensor:
    """Each slot's expert's entry in `values`."""
    return tl.reshape(tl.gather(values, tl.maximum(tl.reshape(expert, (expert.numel,)), 0), 0), expert.shape)


@triton.jit
def place_by_expert(expert: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """Each slot's place among the slots for its expert, after `counts` earlier ones."""
    flat = tl.reshape(expert, (expert.numel,))
    position = tl.arange(0, expert.numel)
    # One unsigned comparison says "the same expert, and earlier". Each thread sums a column of its own.
    first = flat * expert.numel
    distance = ((first + position)[:, None] - first[None, :]).to(tl.uint32)
    places = tl.sum((distance < position[None, :].to(tl.uint32)).to(tl.int32), 0)
    return tl.reshape(places, expert.shape) + gather_by_expert(counts, expert)


@triton.jit
def count_experts(expert: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    """The number of slots that chose each expert."""
    flat = tl.reshape(expert, (expert.numel,))
    return tl.histogram(tl.maximum(flat, 0), EXPERTS, mask=flat >= 0)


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
    """Check and record the slots of one part's tokens, place each inside the part, and write the part's counts."""
    plane = plan.tokens * plan.top_k
    expert_counts = tl.full((EXPERTS,), 0, tl.int32)
    rank_counts = tl.full((RANKS,), 0, tl.int32)
    first = part * plan.part_tokens
    last = tl.minimum(first + plan.part_tokens, plan.tokens)
    while first < last:
        token = first + tl.arange(0, TOKENS)[:, None]
        slot = tl.arange(0, SLOTS)[None, :]
        live = (token < last) & (slot < plan.top_k)
        index = token * plan.top_k + slot
        weight = tl.load(weights + index, live, other=0)
        expert = read_ids(node, ids, id_words, index, live, FLAG=True)
        rank = owner(node, expert)
        chain = chain_words(rank, BY_EXPERT, RANKS)
        if BY_EXPERT:
            place = place_by_expert(expert, expert_counts)
        else:
            place, rank_counts = _place_by_rank(rank, rank_counts)
        expert_counts += count_experts(expert, EXPERTS)
        tl.store(plan.routes + index, expert, live)
        tl.store(plan.routes + plane + index, weight, live)
        tl.store(plan.places + index, place, live)
        tl.store(plan.places + plane + index, chain, live)
        first += TOKENS
    row = plan.counts + part * (EXPERTS + RANKS)
    tl.store(row + tl.arange(0, EXPERTS), expert_counts)
    tl.store(row + EXPERTS + tl.arange(0, RANKS), rank_counts)


@triton.jit
def counts_last(node: Node, blocks: tl.tensor) -> tl.tensor:
    """Hand this block's counts to whichever of `blocks` finishes last, and say whether that is this one."""
    tl.debug_barrier()
    last = blocks == 1
    if blocks > 1:
        last = tl.atomic_add(node.own + PLANNED, 1, sem="acq_rel", scope="gpu") == blocks - 1
        if last:
            tl.store(node.own + PLANNED, 0)
            tl.debug_barrier()
    return last


@triton.jit
def _sum_parts(
    plan: Plan,
    segment: tl.tensor,
    COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    SCAN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The sum of a segment's parts. With SCAN, each part's count becomes the count before it."""
    total = tl.full((WIDTH,), 0, tl.int32)
    first = segment * plan.segment_parts
    last = first + plan.segment_parts
    while first < last:
        part = first + tl.arange(0, DEPTH)[:, None]
        pointers = plan.counts + part * STRIDE + COLUMN + tl.arange(0, WIDTH)[None, :]
        counts = tl.load(pointers, part < last, other=0)
        if SCAN:
            tl.store(pointers, total[None, :] + tl.cumsum(counts, 0) - counts, part < last)
        total += tl.sum(counts, 0)
        first += DEPTH
    return total


@triton.jit
def post_counts(node: Node, segment: tl.tensor, counts: tl.tensor, COLUMN: tl.constexpr, STRIDE: tl.constexpr) -> None:
    """Write a segment's counts into every rank's table."""
    cell = HEAD_BYTES // 4 + (segment * node.ranks + node.rank) * STRIDE + COLUMN + tl.arange(0, counts.shape[0])
    first = 0
    while first < node.ranks:
        tables = ()
        for step in tl.static_range(BATCH):
            tables += (tl.load(node.peers + first + step, first + step < node.ranks, other=0),)
        for step in tl.static_range(BATCH):
            tl.store(tables[step].to(tl.pointer_type(tl.int32)) + cell, counts, first + step < node.ranks)
        first += BATCH


@triton.jit
def sum_sources(
    node: Node, sources: tl.tensor, before: tl.tensor, COLUMN: tl.constexpr, WIDTH: tl.constexpr, STRIDE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The table summed over all sources, and over those before `before`."""
    table = node.own.to(tl.pointer_type(tl.int32)) + HEAD_BYTES // 4 + COLUMN + tl.arange(0, WIDTH)
    total = tl.full((WIDTH,), 0, tl.int32)
    earlier = tl.full((WIDTH,), 0, tl.int32)
    first = 0
    while first < sources:
        for step in tl.static_range(BATCH):
            counts = tl.load(table + (first + step) * STRIDE, first + step < sources, other=0)
            total += counts
            earlier += tl.where(first + step < before, counts, 0)
        first += BATCH
    return total, earlier


@triton.jit
def _local_experts(node: Node, EXPERTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each expert's number on this rank, whether it is this rank's, and how many are."""
    local = tl.arange(0, EXPERTS) - first_expert(node, node.rank)
    held = node.experts_per_rank + (node.rank < node.larger_ranks).to(tl.int32)
    return local, (local >= 0) & (local < held), held


@triton.jit
def _record_rows(
    node: Node, plan: Plan, rank: tl.tensor, rows: tl.tensor, held: tl.tensor, capacity: tl.tensor
) -> None:
    """Write this rank's row count, and flag any rank that needs more `rows` than there are."""
    tl.store(node.status + ROWS_NEEDED + rank * 0, rows.to(tl.int64) * MAX_RANKS + rank, rows > capacity)
    num_rows = tl.minimum(tl.max(tl.where(rank == node.rank, rows, 0)), capacity)
    tl.store(plan.summary, num_rows)
    tl.store(plan.summary + 1 + 2 * held, num_rows)


@triton.jit
def summarise_ranks(node: Node, plan: Plan, rows: tl.tensor, counts: tl.tensor, capacity: tl.tensor) -> None:
    """The summary in the rank layout, from every rank's `rows` and every expert's `counts`."""
    local, mine, held = _local_experts(node, counts.shape[0])
    tl.store(plan.summary + 1 + local, counts, mine)
    _record_rows(node, plan, tl.arange(0, rows.shape[0]), rows, held, capacity)


@triton.jit
def expert_offsets(node: Node, rows: tl.tensor) -> tl.tensor:
    """Each expert's first row on its rank, where each takes this many `rows`."""
    rank = tl.minimum(owner(node, tl.arange(0, rows.shape[0])), node.ranks - 1)
    offset = tl.cumsum(rows, 0) - rows
    return offset - tl.gather(offset, tl.minimum(first_expert(node, rank), rows.shape[0] - 1), 0)


@triton.jit
def first_rows(node: Node, offsets: tl.tensor, BY_EXPERT: tl.constexpr) -> tl.tensor:
    """Where each expert's rows are written: at its offset, or at the start of its batch."""
    if BY_EXPERT == IN_BATCHES:
        expert = tl.arange(0, offsets.shape[0])
        offsets = batch_start(node, expert - first_expert(node, owner(node, expert)))
    return offsets


@triton.jit
def summarise_experts(
    node: Node, plan: Plan, counts: tl.tensor, alignment: tl.tensor, capacity: tl.tensor, BY_EXPERT: tl.constexpr
) -> tl.tensor:
    """The summary in the expert layout, from every expert's `counts`. It returns their first rows."""
    if BY_EXPERT == IN_BATCHES:
        counts = fit_to_batches(node, owner(node, tl.arange(0, counts.shape[0])), counts)
    padded = (counts + alignment - 1) // alignment * alignment
    offset = expert_offsets(node, padded)
    local, mine, held = _local_experts(node, counts.shape[0])
    rank = tl.minimum(owner(node, tl.arange(0, counts.shape[0])), node.ranks - 1)
    _record_rows(node, plan, rank, offset + padded, held, capacity)
    # After an overflow the counts still keep a grouped GEMM inside the rows.
    inside = tl.minimum(offset, capacity)
    tl.store(plan.summary + 1 + local, tl.minimum(counts, capacity - inside), mine)
    tl.store(plan.summary + 1 + held + local, inside, mine)
    return first_rows(node, offset, BY_EXPERT)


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
    counts, earlier = sum_sources(node, sources, before, 0, EXPERTS, EXPERTS + RANKS)
    if BY_EXPERT:
        cells = starts + tl.arange(0, EXPERTS)
        tl.store(cells, summarise_experts(node, plan, counts, alignment, capacity, BY_EXPERT) + earlier)
    else:
        rows, rows_before = sum_sources(node, sources, before, EXPERTS, RANKS, EXPERTS + RANKS)
        tl.store(starts + EXPERTS + tl.arange(0, RANKS), rows_before)
        summarise_ranks(node, plan, rows, counts, capacity)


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
    RANK_DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fill in `plan`. With `tell_host`, the number of received rows also goes to the host's status words."""
    await_earlier(PDL)
    if node.ranks == 1:  # with no peer to keep out, scatter can read ahead all through the plan
        admit_next(PDL)
    part = tl.program_id(0)
    while part < segments * plan.segment_parts:
        _count_part(node, plan, ids, id_words, weights, part, BY_EXPERT, EXPERTS, RANKS, SLOTS, TOKENS)
        part += tl.num_programs(0)
    if counts_last(node, tl.num_programs(0)) == 0:
        return

    segment = 0
    while segment < segments:
        slots = _sum_parts(plan, segment, 0, EXPERTS, EXPERTS + RANKS, BY_EXPERT, DEPTH)
        post_counts(node, segment, slots, 0, EXPERTS + RANKS)
        if not BY_EXPERT:
            rows = _sum_parts(plan, segment, EXPERTS, RANKS, EXPERTS + RANKS, True, RANK_DEPTH)
            post_counts(node, segment, rows, EXPERTS, EXPERTS + RANKS)
        segment += 1
    sources = segments * node.ranks
    if node.ranks > 1:
        signal(node, COUNTS, 0, 1, RANKS)
        if wait(node, COUNTS, RANKS):
            rearm(node, COUNTS)
        else:
            sources = 0  # the table is not to be trusted: receive nothing
    admit_next(PDL)
    tl.debug_barrier()
    segment = 0
    while segment < segments:
        _place_segment(node, plan, segment, sources, alignment, capacity, BY_EXPERT, EXPERTS, RANKS)
        segment += 1
    if tell_host != 0:
        tl.debug_barrier()
        tl.store(node.status + NUM_ROWS, tl.load(plan.summary))
