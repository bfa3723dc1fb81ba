"""A small dispatch in the rank layout as one kernel, which saves a launch and the plan's trips through memory.

It speaks the protocol of plan and scatter, so each rank chooses for itself. Every block counts all of the tokens, and
waits for COUNTS. Block 0 posts the totals; the last block writes the summary and waits for ROWS.
"""

import triton
import triton.language as tl

from ep.kernels.dispatch import Place, Sizes, mark_tail, write_routes
from ep.kernels.launch import Int32s, Int64s
from ep.kernels.layout import (
    Plan,
    count_experts,
    first_for_rank,
    owner,
    place_by_rank,
    post_counts,
    read_ids,
    sum_sources,
    summarise_ranks,
)
from ep.kernels.rows import Tokens, block_range, prefetch_rows, send_rows
from ep.kernels.signals import COUNTS, ROWS, TURN, Node, block_share, rearm, signal, wait

# Each rank's count is one byte of a 64-bit word.
MOST_RANKS = 8
MOST_TOKENS = 128


@triton.jit
def _count_tokens(
    node: Node,
    plan: Plan,
    ids: tl.tensor,
    id_words: tl.tensor,
    before: tl.tensor,
    RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
    ALL_TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The tokens for each rank: all of them, and those before token `before`."""
    token = tl.arange(0, ALL_TOKENS)
    wanted = tl.full((ALL_TOKENS,), 0, tl.int64)
    for slot in tl.static_range(SLOTS):
        live = (token < plan.tokens) & (slot < plan.top_k)
        rank = owner(node, read_ids(node, ids, id_words, token * plan.top_k + slot, live, False))
        wanted |= (rank >= 0).to(tl.int64) << (8 * tl.maximum(rank, 0))
    byte = 8 * tl.arange(0, RANKS)
    earlier = tl.sum(tl.where(token < before, wanted, 0))
    return ((tl.sum(wanted) >> byte) & 255).to(tl.int32), ((earlier >> byte) & 255).to(tl.int32)


@triton.jit
def _count_slots(
    node: Node, plan: Plan, ids: tl.tensor, id_words: tl.tensor, EXPERTS: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    counts = tl.full((EXPERTS,), 0, tl.int32)
    first = 0
    while first < plan.tokens * plan.top_k:
        at = first + tl.arange(0, STEP)
        counts += count_experts(read_ids(node, ids, id_words, at, at < plan.tokens * plan.top_k, False), EXPERTS)
        first += STEP
    return counts


@triton.jit
def ep_dispatch_direct(
    node: Node,
    plan: Plan,
    tokens: Tokens,
    landing: Place,
    result: Place,
    sizes: Sizes,
    targets: Int64s,
    scale_targets: Int64s,
    ids: Int32s,
    id_words: tl.int32,
    weights: Int32s,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ALL_TOKENS: tl.constexpr,
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    FP8_UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    first, last = block_range(tokens)
    token = first + tl.arange(0, TOKENS)[:, None]
    slot = tl.arange(0, SLOTS)[None, :]
    given = (token < last) & (slot < plan.top_k)
    at = token * plan.top_k + slot
    weight = tl.load(weights + at, given, other=0)
    prefetch_rows(tokens, DTYPE, FORMAT)
    totals, earlier = _count_tokens(node, plan, ids, id_words, first, RANKS, SLOTS, ALL_TOKENS)
    is_last = tl.program_id(0) == tl.num_programs(0) - 1
    alone = node.ranks == 1
    counts = tl.full((EXPERTS,), 0, tl.int32)
    if tl.where(alone, is_last, tl.program_id(0) == 0):
        counts = _count_slots(node, plan, ids, id_words, EXPERTS, TOKENS * SLOTS)
        if not alone:
            post_counts(node, 0, counts, 0, EXPERTS + RANKS)
            post_counts(node, 0, totals, EXPERTS, EXPERTS + RANKS)
            signal(node, COUNTS, TURN, RANKS)

    expert = read_ids(node, ids, id_words, at, given, True)
    rank = owner(node, expert)
    row, _ = place_by_rank(rank, earlier)
    chain = first_for_rank(rank).to(tl.int32)
    describe = tl.program_id(0) % tokens.splits == 0
    tl.store(plan.routes + at, expert, given & describe)
    tl.store(plan.routes + plan.tokens * plan.top_k + at, weight, given & describe)
    counted = alone
    if not alone:
        counted = wait(node, COUNTS, RANKS)
        sources = tl.where(counted, node.ranks, 0)  # after a failure the table is not to be trusted: receive nothing
        totals, starts = sum_sources(node, sources, node.rank, EXPERTS, RANKS, EXPERTS + RANKS)
        row += tl.gather(tl.broadcast_to(starts[None, :], (TOKENS, RANKS)), tl.maximum(rank, 0), 1)
    write_routes(
        node, plan, landing, result, sizes, targets, scale_targets, token, token < last, tl.where(counted, expert, -1),
        weight, row, chain, describe, 0, False, FORMAT != 0,
    )  # fmt: skip
    # Every warp reads the addresses that some warp has just written.
    tl.debug_barrier()
    send_rows(tokens, targets, scale_targets, DTYPE, FORMAT, FP8_UNIT, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS)
    received = tl.minimum(tl.sum(tl.where(tl.arange(0, RANKS) == node.rank, totals, 0)), sizes.capacity)
    mark_tail(result, sizes, received, plan.top_k)
    if is_last:
        if not alone:
            counts, _earlier = sum_sources(node, tl.where(counted, node.ranks, 0), 0, 0, EXPERTS, EXPERTS + RANKS)
        summarise_ranks(node, plan, totals, counts, sizes.capacity)
    if counted & ~alone:
        signal(node, ROWS, block_share(), RANKS)
        if is_last:  # noqa: SIM102 (Triton's `and` evaluates both sides)
            if wait(node, ROWS, RANKS):
                # This rank's own ROWS is complete, so all of its blocks are past COUNTS.
                rearm(node, COUNTS, RANKS)
                rearm(node, ROWS, RANKS)
