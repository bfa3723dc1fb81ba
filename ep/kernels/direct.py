"""A small dispatch as one kernel, which saves a launch and the plan's trips through memory.

It speaks the protocol of plan and scatter, so each rank chooses for itself. Block 0 posts the counts. Each block from
`first_sender` on counts the tokens before its own, waits for COUNTS and sends. The last writes the summary and waits
for ROWS. It makes no chains and no gaps between experts.

At this size the time is the instructions and memory round trips on the way from one signal to the next, so whatever
does not need the peers' counts comes before the wait, and the rows come last, so that ROWS follows them at once.
"""

import triton
import triton.language as tl

from ep.kernels.launch import Int32s, Int64s
from ep.kernels.optional.batches import IN_BATCHES, batch_start
from ep.kernels.overlap import await_earlier
from ep.kernels.plan import (
    Plan,
    count_experts,
    expert_offsets,
    first_for_rank,
    first_rows,
    gather_by_expert,
    owner,
    place_by_expert,
    post_counts,
    read_ids,
    sum_sources,
    summarise_experts,
    summarise_ranks,
)
from ep.kernels.routes import Destination, Sizes, describe_rows, list_targets, mark_tail, route_slots
from ep.kernels.rows import PLAIN, Tokens, block_range, input_bytes, prefetch_rows, send_rows
from ep.kernels.signals import COUNTS, HEAD_BYTES, ROWS, Node, prefetch_head, rearm, signal, wait

# Each rank's count is one byte of a 64-bit word.
DIRECT_MAX_RANKS = 8
DIRECT_MAX_SLOTS = 8
DIRECT_MAX_TOKENS = 128

DIRECT_MAX_EXPERTS = 1024  # more would not fit in registers


@triton.jit
def _rank_bytes(rank: tl.tensor) -> tl.tensor:
    """For each token, a word with 1 in the byte of each rank that it goes to."""
    slots = tl.sum((rank >= 0).to(tl.int64) << (8 * tl.maximum(rank, 0)), 1)
    # A byte counts up to 8 slots. Adding 15 carries any count but 0 into its bit 4.
    return ((slots + 0x0F0F0F0F0F0F0F0F) >> 4) & 0x0101010101010101


@triton.jit
def _rank_count(word: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The count in each rank's byte of `word`."""
    return ((word >> (8 * tl.maximum(rank, 0))) & 255).to(tl.int32)


@triton.jit
def _from_sources(
    node: Node, sources: tl.tensor, column: tl.tensor, EXPERTS: tl.constexpr, RANKS: tl.constexpr
) -> tl.tensor:
    """Each of the table's columns summed over the first `sources` ranks; 0 for column -1."""
    source = tl.arange(0, RANKS)[:, None]
    table = node.own.to(tl.pointer_type(tl.int32)) + HEAD_BYTES // 4 + source * (EXPERTS + RANKS)
    flat = tl.reshape(column, (1, column.numel))
    return tl.reshape(tl.sum(tl.load(table + flat, (source < sources) & (flat >= 0), other=0), 0), column.shape)


@triton.jit
def _publish_counts(
    node: Node,
    plan: Plan,
    sizes: Sizes,
    chosen: tl.tensor,
    BY_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Count every token's `chosen` experts: for the peers or, on a rank that has none, for the summary."""
    if BY_EXPERT:
        counts = count_experts(chosen, EXPERTS)
        if node.ranks > 1:
            post_counts(node, 0, counts, 0, EXPERTS + RANKS)
        else:
            summarise_experts(node, plan, counts, 1, sizes.capacity, BY_EXPERT)
    else:
        expert, rank = tl.arange(0, EXPERTS), tl.arange(0, RANKS)
        # In this layout only an expert's own rank reads its count.
        held, present = owner(node, expert) < node.ranks, rank[:, None] < node.ranks
        holders = tl.load(node.peers + owner(node, expert), held, other=0).to(tl.pointer_type(tl.int32))
        peers = tl.load(node.peers + rank[:, None], present, other=0).to(tl.pointer_type(tl.int32))
        counts = count_experts(chosen, EXPERTS)
        rows = _rank_count(tl.sum(_rank_bytes(owner(node, chosen))), rank)
        if node.ranks > 1:
            cell = HEAD_BYTES // 4 + node.rank * (EXPERTS + RANKS)
            tl.store(holders + cell + expert, counts, held)
            tl.store(peers + cell + EXPERTS + rank[None, :], rows[None, :], present)
        else:
            summarise_ranks(node, plan, rows, counts, sizes.capacity)
    if node.ranks > 1:
        signal(node, COUNTS, 0, 1, RANKS)


@triton.jit
def _rows_by_rank(
    node: Node, chosen: tl.tensor, first: tl.tensor, expert: tl.tensor, EXPERTS: tl.constexpr, RANKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Wait for COUNTS. Return the number of sources (0 after a failure), of received rows, and each slot's row."""
    rank = owner(node, expert)
    all_tokens = _rank_bytes(owner(node, chosen))
    own_tokens = _rank_bytes(rank)
    before = (
        tl.sum(tl.where(tl.arange(0, chosen.shape[0]) < first, all_tokens, 0)) + tl.cumsum(own_tokens, 0) - own_tokens
    )
    sources = node.ranks
    received = _rank_count(tl.sum(all_tokens), 0)
    row = _rank_count(before[:, None], rank)
    if node.ranks > 1:
        sources = tl.where(wait(node, COUNTS, RANKS), node.ranks, 0)
        row += _from_sources(node, node.rank, EXPERTS + tl.maximum(rank, 0), EXPERTS, RANKS)
        received = tl.sum(_from_sources(node, sources, node.rank + tl.full((1,), EXPERTS, tl.int32), EXPERTS, RANKS))
    return sources, received, row


@triton.jit
def _sorted_place(chosen: tl.tensor, token: tl.tensor, expert: tl.tensor, in_expert: tl.tensor) -> tl.tensor:
    """One token's slots' places among all slots in order of expert, or with `in_expert` among their expert's."""
    keys = tl.reshape(chosen, (chosen.numel,)) * chosen.numel + tl.arange(0, chosen.numel)
    own = expert * chosen.numel + token * expert.shape[1] + tl.arange(0, expert.shape[1])[None, :]
    least = tl.where(in_expert, expert * chosen.numel, 0)
    # One unsigned comparison tests both bounds, and leaves unused slots out.
    return tl.sum(((keys[:, None] - least).to(tl.uint32) < (own - least).to(tl.uint32)).to(tl.int32), 0)[None, :]


@triton.jit
def _rows_by_expert(
    node: Node,
    chosen: tl.tensor,
    first: tl.tensor,
    expert: tl.tensor,
    BY_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `_rows_by_rank`, for the expert layout."""
    if expert.shape[0] == 1 and BY_EXPERT == IN_BATCHES:
        row = _sorted_place(chosen, first, expert, node.ranks > 0)
        row += tl.where(node.ranks == 1, batch_start(node, expert), 0)
    elif expert.shape[0] == 1:
        row = _sorted_place(chosen, first, expert, node.ranks > 1)
    else:
        earlier = count_experts(tl.where(tl.arange(0, chosen.shape[0])[:, None] < first, chosen, -1), EXPERTS)
        if node.ranks == 1:
            earlier += first_rows(node, expert_offsets(node, count_experts(chosen, EXPERTS)), BY_EXPERT)
        row = place_by_expert(expert, earlier)
    sources, received = node.ranks, tl.sum((chosen >= 0).to(tl.int32))
    if node.ranks > 1:
        sources = tl.where(wait(node, COUNTS, RANKS), node.ranks, 0)
        counts, before = sum_sources(node, sources, node.rank, 0, EXPERTS, EXPERTS + RANKS)
        received = tl.sum(tl.where(owner(node, tl.arange(0, EXPERTS)) == node.rank, counts, 0))
        row += gather_by_expert(first_rows(node, expert_offsets(node, counts), BY_EXPERT) + before, expert)
    return sources, received, row


@triton.jit
def _finish(
    node: Node,
    plan: Plan,
    sizes: Sizes,
    sources: tl.tensor,
    block: tl.tensor,
    blocks: tl.tensor,
    BY_EXPERT: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """The last block's end. It must read the table before it signals, but writes the summary while the flag travels."""
    expert = tl.arange(0, EXPERTS)
    if not BY_EXPERT:
        expert = tl.where(owner(node, expert) == node.rank, expert, -1)
        rows = _from_sources(node, sources, EXPERTS + tl.arange(0, RANKS), EXPERTS, RANKS)
    counts = _from_sources(node, sources, expert, EXPERTS, RANKS)
    if sources > 0:
        signal(node, ROWS, block, blocks, RANKS)
    if BY_EXPERT:
        summarise_experts(node, plan, counts, 1, sizes.capacity, BY_EXPERT)
    else:
        summarise_ranks(node, plan, rows, counts, sizes.capacity)
    if sources > 0:  # noqa: SIM102 (Triton's `and` evaluates both sides)
        if wait(node, ROWS, RANKS):
            # This rank's own ROWS is complete, so all of its blocks are past COUNTS.
            rearm(node, COUNTS)
            rearm(node, ROWS)


@triton.jit
def ep_dispatch_direct(
    node: Node,
    plan: Plan,
    tokens: Tokens,
    landing: Destination,
    result: Destination,
    sizes: Sizes,
    targets: Int64s,
    scale_targets: Int64s,
    ids: Int32s,
    id_words: tl.int32,
    weights: Int32s,
    first_sender: tl.int32,
    BY_EXPERT: tl.constexpr,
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
    PDL: tl.constexpr,
) -> None:
    if (tl.program_id(0) == 0) & (node.ranks > 1):
        prefetch_head(node)
    await_earlier(PDL)
    slot = tl.arange(0, SLOTS)[None, :]
    every_token = tl.arange(0, ALL_TOKENS)[:, None]
    every_slot = (every_token < plan.tokens) & (slot < plan.top_k)
    chosen = read_ids(node, ids, id_words, every_token * plan.top_k + slot, every_slot, FLAG=False)
    if tl.program_id(0) == 0:
        _publish_counts(node, plan, sizes, chosen, BY_EXPERT, EXPERTS, RANKS)
    if tl.program_id(0) < first_sender:
        return

    block, blocks = tl.program_id(0) - first_sender, tl.num_programs(0) - first_sender
    first, last = block_range(tokens, block)
    token = first + tl.arange(0, TOKENS)[:, None]
    live = token < last
    given = live & (slot < plan.top_k)
    index = token * plan.top_k + slot
    weight = tl.load(weights + index, given, other=0)
    prefetch_rows(tokens.address, tokens.stride_bytes, input_bytes(tokens, DTYPE, FORMAT), first, last, 1)
    expert = read_ids(node, ids, id_words, index, given, FLAG=True)
    peer = tl.load(node.peers + owner(node, expert), expert >= 0, other=0)
    chain = first_for_rank(owner(node, expert)).to(tl.int32)
    describes = block % tokens.splits == 0
    tl.store(plan.routes + index, expert, given & describes)
    tl.store(plan.routes + plan.tokens * plan.top_k + index, weight, given & describes)
    if BY_EXPERT:
        sources, received, row = _rows_by_expert(node, chosen, first, expert, BY_EXPERT, EXPERTS, RANKS)
    else:
        sources, received, row = _rows_by_rank(node, chosen, first, expert, EXPERTS, RANKS)

    # After a failure there are no sources: nothing is sent, and nothing received.
    slots = route_slots(node, sizes, live & (sources > 0), expert, peer, row, chain, 0, BY_EXPERT)
    list_targets(node, landing, result, sizes, targets, scale_targets, token, live, slots, FORMAT != PLAIN)
    # Every warp reads the addresses that some warp has just written.
    tl.debug_barrier()
    if describes:
        describe_rows(node, plan, landing, result, token, live, slots, weight, BY_EXPERT)
    mark_tail(result, sizes, tl.minimum(received, sizes.capacity), 1 if BY_EXPERT else plan.top_k, block, blocks)
    # Streaming stores leave the prefetched tokens in L2.
    send_rows(
        tokens, block, targets, scale_targets,
        DTYPE, FORMAT, FP8_UNIT, ALIGNED, SLOTS, UNROLL, TILE_ROWS, TILE_COLUMNS, CACHE=".cs",
    )  # fmt: skip
    if node.ranks == 1:
        return
    if block == blocks - 1:
        _finish(node, plan, sizes, sources, block, blocks, BY_EXPERT, EXPERTS, RANKS)
    elif sources > 0:
        signal(node, ROWS, block, blocks, RANKS)
