"""A small dispatch in the rank layout as one kernel, which saves a launch and the plan's trips through memory.

It speaks the protocol of plan and scatter, so each rank chooses for itself. Every block ranks all of the tokens and
waits for COUNTS; block 0 posts the totals, and the last block writes the summary and waits for ROWS.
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
    read_slots,
    sum_sources,
    summarise_ranks,
)
from ep.kernels.rows import Tokens, block_range, prefetch_rows, send_rows
from ep.kernels.signals import COUNTS, ROWS, TURN, Node, block_share, rearm, signal, wait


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
    DTYPE: tl.constexpr,
    FORMAT: tl.constexpr,
    FP8_UNIT: tl.constexpr,
    ALIGNED: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    first, last = block_range(tokens)
    token = tl.arange(0, TOKENS)[:, None]
    own = (token >= first) & (token < last)
    describe = tl.program_id(0) % tokens.splits == 0
    slot = tl.arange(0, SLOTS)[None, :]
    at = token * plan.top_k + slot
    expert, weight = read_slots(node, ids, id_words, weights, at, (token < plan.tokens) & (slot < plan.top_k))
    prefetch_rows(tokens, DTYPE, FORMAT)
    rank = owner(node, expert)
    row, rank_counts = place_by_rank(rank, tl.full((RANKS,), 0, tl.int32))
    if tl.program_id(0) == 0:
        post_counts(node, 0, count_experts(expert, EXPERTS), 0, EXPERTS + RANKS)
        post_counts(node, 0, rank_counts, EXPERTS, EXPERTS + RANKS)
        signal(node, COUNTS, TURN, RANKS)
    chain = first_for_rank(rank).to(tl.int32)
    tl.store(plan.routes + at, expert, own & (slot < plan.top_k) & describe)
    tl.store(plan.routes + plan.tokens * plan.top_k + at, weight, own & (slot < plan.top_k) & describe)

    counted = wait(node, COUNTS, RANKS)
    sources = tl.where(counted, node.ranks, 0)  # after a failure the table is not to be trusted: receive nothing
    totals, starts = sum_sources(node, sources, node.rank, EXPERTS, RANKS, EXPERTS + RANKS)
    row += tl.gather(tl.broadcast_to(starts[None, :], (TOKENS, RANKS)), tl.maximum(rank, 0), 1)
    write_routes(
        node, plan, landing, result, sizes, targets, scale_targets, token, own, tl.where(counted, expert, -1), weight,
        row, chain, describe, 0, False, FORMAT != 0,
    )  # fmt: skip
    # Every warp reads the addresses that some warp has just written.
    tl.debug_barrier()
    send_rows(tokens, targets, scale_targets, DTYPE, FORMAT, FP8_UNIT, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS)
    received = tl.minimum(tl.sum(tl.where(tl.arange(0, RANKS) == node.rank, totals, 0)), sizes.capacity)
    mark_tail(result, sizes, received, plan.top_k)
    is_last = tl.program_id(0) == tl.num_programs(0) - 1
    if is_last:
        summarise_ranks(node, plan, totals, sources, sizes.capacity, EXPERTS)
    if counted:
        signal(node, ROWS, block_share(), RANKS)
        if is_last:  # noqa: SIM102 (Triton's `and` evaluates both sides)
            if wait(node, ROWS, RANKS):
                # This rank's own ROWS is complete, so all of its blocks are past COUNTS.
                rearm(node, COUNTS, RANKS)
                rearm(node, ROWS, RANKS)
