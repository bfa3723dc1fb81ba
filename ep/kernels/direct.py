"""A small dispatch in the rank layout as one kernel, which saves a launch and the plan's trips through memory.

It speaks the protocol of plan and scatter, so each rank chooses for itself. Block 0 posts the counts and writes the
summary. Each other block counts the tokens before its own, waits for COUNTS and sends. The last waits for ROWS.

At this size the time is the instructions and memory round trips on the way from one signal to the next, so whatever
does not need the peers' counts comes before the wait, and whatever the rows do not need comes after them.
"""

import triton
import triton.language as tl

from ep.kernels.launch import Int32s, Int64s
from ep.kernels.layout import Plan, count_experts, first_for_rank, owner, read_ids, sum_sources, summarise_ranks
from ep.kernels.routes import Place, Sizes, describe_rows, list_targets, mark_tail, route_slots
from ep.kernels.rows import PASS_FP8, Ahead, Tokens, block_range, prefetch_rows, send_rows
from ep.kernels.signals import COUNTS, HEAD_BYTES, ROWS, TURN, Node, block_share, rearm, signal, wait

# Each rank's count is one byte of a 64-bit word.
MOST_RANKS = 8
MOST_SLOTS = 8
MOST_TOKENS = 128

MOST_EXPERTS = 1024  # more would not fit in registers


@triton.jit
def _every_expert(
    node: Node, plan: Plan, ids: tl.tensor, id_words: tl.tensor, ALL_TOKENS: tl.constexpr, SLOTS: tl.constexpr
) -> tl.tensor:
    token = tl.arange(0, ALL_TOKENS)[:, None]
    slot = tl.arange(0, SLOTS)[None, :]
    return read_ids(node, ids, id_words, token * plan.top_k + slot, (token < plan.tokens) & (slot < plan.top_k), False)


@triton.jit
def _wanted(rank: tl.tensor) -> tl.tensor:
    """For each token, a word with 1 in the byte of each rank that it goes to."""
    slots = tl.sum((rank >= 0).to(tl.int64) << (8 * tl.maximum(rank, 0)), 1)
    return ((slots + 0x0F0F0F0F0F0F0F0F) >> 4) & 0x0101010101010101


@triton.jit
def _byte(word: tl.tensor, rank: tl.tensor) -> tl.tensor:
    return ((word >> (8 * tl.maximum(rank, 0))) & 255).to(tl.int32)


@triton.jit
def _rows_from(
    node: Node, sources: tl.tensor, rank: tl.tensor, EXPERTS: tl.constexpr, RANKS: tl.constexpr
) -> tl.tensor:
    """The rows that the first `sources` ranks send to each of [tokens, slots] ranks."""
    source = tl.arange(0, RANKS)[None, None, :]
    table = node.own.to(tl.pointer_type(tl.int32)) + HEAD_BYTES // 4 + EXPERTS + source * (EXPERTS + RANKS)
    return tl.sum(tl.load(table + tl.maximum(rank, 0)[:, :, None], source < sources, other=0), 2)


@triton.jit
def _keep_counts(
    node: Node,
    plan: Plan,
    sizes: Sizes,
    ids: tl.tensor,
    id_words: tl.tensor,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
    SLOTS: tl.constexpr,
    ALL_TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Block 0's work. Whether all ranks' counts came, and the rows that this rank receives."""
    expert, rank = tl.arange(0, EXPERTS), tl.arange(0, RANKS)
    # In the rank layout only an expert's own rank reads its count.
    held = owner(node, expert) < node.ranks
    holders = tl.load(node.peers + owner(node, expert), held, other=0).to(tl.pointer_type(tl.int32))
    peers = tl.load(node.peers + rank[:, None], rank[:, None] < node.ranks, other=0).to(tl.pointer_type(tl.int32))
    chosen = _every_expert(node, plan, ids, id_words, ALL_TOKENS, SLOTS)
    counts = count_experts(chosen, EXPERTS)
    rows = _byte(tl.sum(_wanted(owner(node, chosen))), rank)
    counted = node.ranks == 1
    if node.ranks > 1:
        cell = HEAD_BYTES // 4 + node.rank * (EXPERTS + RANKS)
        tl.store(holders + cell + expert, counts, held)
        tl.store(peers + cell + EXPERTS + rank[None, :], rows[None, :], rank[:, None] < node.ranks)
        signal(node, COUNTS, TURN, RANKS)
        counted = wait(node, COUNTS, RANKS)
        sources = tl.where(counted, node.ranks, 0)  # after a failure the table is not to be trusted: receive nothing
        rows, _rows = sum_sources(node, sources, 0, EXPERTS, RANKS, EXPERTS + RANKS)
        counts, _counts = sum_sources(node, sources, 0, 0, EXPERTS, EXPERTS + RANKS)
    summarise_ranks(node, plan, rows, counts, sizes.capacity)
    return counted, tl.sum(tl.where(rank == node.rank, rows, 0))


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
    if tl.program_id(0) == 0:
        counted, received = _keep_counts(node, plan, sizes, ids, id_words, EXPERTS, RANKS, SLOTS, ALL_TOKENS)
    else:
        block = tl.program_id(0) - 1
        first, last = block_range(tokens, block)
        token = first + tl.arange(0, TOKENS)[:, None]
        slot = tl.arange(0, SLOTS)[None, :]
        live = token < last
        given = live & (slot < plan.top_k)
        at = token * plan.top_k + slot
        weight = tl.load(weights + at, given, other=0)
        row_bytes = tokens.hidden * (1 if FORMAT == PASS_FP8 else DTYPE.primitive_bitwidth // 8)
        prefetch_rows(Ahead(tokens.address, tokens.stride_bytes, row_bytes, last), first, 1)
        everyone = _wanted(owner(node, _every_expert(node, plan, ids, id_words, ALL_TOKENS, SLOTS)))
        expert = read_ids(node, ids, id_words, at, given, True)
        rank = owner(node, expert)
        peer = tl.load(node.peers + rank, expert >= 0, other=0)
        wanted = _wanted(rank)
        before = tl.sum(tl.where(tl.arange(0, ALL_TOKENS) < first, everyone, 0)) + tl.cumsum(wanted, 0) - wanted
        row = _byte(before[:, None], rank)
        chain = first_for_rank(rank).to(tl.int32)
        describes = block % tokens.splits == 0
        tl.store(plan.routes + at, expert, given & describes)
        tl.store(plan.routes + plan.tokens * plan.top_k + at, weight, given & describes)
        counted, received = node.ranks == 1, _byte(tl.sum(everyone), 0)
        if node.ranks > 1:
            counted = wait(node, COUNTS, RANKS)
            row += _rows_from(node, node.rank, rank, EXPERTS, RANKS)
            here = tl.full((1, 1), 0, tl.int32) + node.rank
            received = tl.sum(_rows_from(node, tl.where(counted, node.ranks, 0), here, EXPERTS, RANKS))
        slots = route_slots(node, sizes, live & counted, expert, peer, row, chain, 0, False)
        list_targets(node, landing, result, sizes, targets, scale_targets, token, live, slots, FORMAT != 0)
        # Every warp reads the addresses that some warp has just written.
        tl.debug_barrier()
        # Streaming stores leave the prefetched tokens in L2.
        send_rows(
            tokens, block, targets, scale_targets,
            DTYPE, FORMAT, FP8_UNIT, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS, ".cs",
        )  # fmt: skip
        if describes:
            describe_rows(node, plan, landing, result, token, live, slots, weight, False)
    mark_tail(result, sizes, tl.minimum(received, sizes.capacity), plan.top_k)
    if counted & (node.ranks > 1):
        signal(node, ROWS, block_share(), RANKS)
        if tl.program_id(0) == tl.num_programs(0) - 1:  # noqa: SIM102 (Triton's `and` evaluates both sides)
            if wait(node, ROWS, RANKS):
                # This rank's own ROWS is complete, so all of its blocks are past COUNTS.
                rearm(node, COUNTS, RANKS)
                rearm(node, ROWS, RANKS)
