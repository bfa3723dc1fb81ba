"""A small dispatch as one kernel, which saves a launch and the plan's trips through memory.

It speaks the protocol of plan and scatter, so each rank chooses for itself. With few tokens, block 0 counts them all
and posts the counts, and every block counts the tokens before its own. With more, each block counts its own as a part,
and the last to finish posts the sums. Each block from `first_sender` on then waits for COUNTS and sends. The last
writes the summary and waits for ROWS. It makes no gaps between experts.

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
    chain_words,
    count_experts,
    counts_last,
    expert_offsets,
    first_rows,
    gather_by_expert,
    owner,
    place_by_expert,
    post_counts,
    rank_bytes,
    rank_count,
    read_ids,
    sum_sources,
    summarise_experts,
    summarise_ranks,
)
from ep.kernels.routes import Destination, Sizes, describe_rows, list_targets, mark_tail, route_slots
from ep.kernels.rows import PLAIN, Tokens, block_range, input_bytes, prefetch_rows, send_rows
from ep.kernels.signals import COUNTS, HEAD_BYTES, MAX_SHARES, ROWS, Node, prefetch_head, rearm, signal, wait

# More would not fit in registers. The expert layout compares all of a block's slots with each other.
DIRECT_MAX_EXPERTS = 1024
DIRECT_MAX_SLOTS = 32
DIRECT_MAX_EXPERT_SLOTS = 8

BY_PARTS = tl.constexpr(0)  # as ALL_TOKENS: no block reads all of the ids


@triton.jit
def _from_sources(
    node: Node, sources: tl.tensor, column: tl.tensor, EXPERTS: tl.constexpr, RANKS: tl.constexpr
) -> tl.tensor:
    """Each of the table's columns summed over the first `sources` ranks; 0 for column -1."""
    cells = node.own.to(tl.pointer_type(tl.int32)) + HEAD_BYTES // 4 + column
    total = tl.load(cells, (column >= 0) & (sources > 0), other=0)
    for source in tl.static_range(1, RANKS):
        total += tl.load(cells + source * (EXPERTS + RANKS), (column >= 0) & (source < sources), other=0)
    return total


@triton.jit
def _count_ranks(node: Node, expert: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    """The number of these tokens that go to each rank."""
    return rank_count(tl.sum(rank_bytes(owner(node, expert))), tl.arange(0, RANKS))


@triton.jit
def _table_rows(node: Node, EXPERTS: tl.constexpr, RANKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This rank's row in the table of each expert's owner, and in that of each rank. It is 0 where there is none."""
    offset = HEAD_BYTES + 4 * node.rank * (EXPERTS + RANKS)
    holder, rank = owner(node, tl.arange(0, EXPERTS)), tl.arange(0, RANKS)[:, None]
    holders = tl.load(node.peers + holder, holder < node.ranks, other=-offset)
    return holders + offset, tl.load(node.peers + rank, rank < node.ranks, other=-offset) + offset


@triton.jit
def _post_by_rank(holders: tl.tensor, peers: tl.tensor, counts: tl.tensor, rows: tl.tensor) -> None:
    """Post the counts in the rank layout, where only an expert's own rank reads its count."""
    expert, rank = tl.arange(0, counts.shape[0]), tl.arange(0, rows.shape[0])[None, :]
    tl.store(holders.to(tl.pointer_type(tl.int32)) + expert, counts, holders != 0)
    tl.store(peers.to(tl.pointer_type(tl.int32)) + counts.shape[0] + rank, rows[None, :], peers != 0)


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
        holders, peers = _table_rows(node, EXPERTS, RANKS)
        counts, rows = count_experts(chosen, EXPERTS), _count_ranks(node, chosen, RANKS)
        if node.ranks > 1:
            _post_by_rank(holders, peers, counts, rows)
        else:
            summarise_ranks(node, plan, rows, counts, sizes.capacity)
    if node.ranks > 1:
        signal(node, COUNTS, 0, 1, RANKS)


@triton.jit
def _publish_part(
    node: Node, plan: Plan, expert: tl.tensor, parts: tl.tensor, EXPERTS: tl.constexpr, RANKS: tl.constexpr
) -> None:
    """Count one block's tokens. The last block to do so posts the sums, and leaves each part the rows before it."""
    holders, peers = _table_rows(node, EXPERTS, RANKS)
    own = plan.counts + tl.program_id(0) * (EXPERTS + RANKS)
    tl.store(own + tl.arange(0, EXPERTS), count_experts(expert, EXPERTS))
    tl.store(own + EXPERTS + tl.arange(0, RANKS), _count_ranks(node, expert, RANKS))
    if counts_last(node, parts):
        part = tl.arange(0, MAX_SHARES)[:, None]
        every = plan.counts + part * (EXPERTS + RANKS)
        counts = tl.load(every + tl.arange(0, EXPERTS)[None, :], part < parts, other=0)
        cells = every + EXPERTS + tl.arange(0, RANKS)[None, :]
        rows = tl.load(cells, part < parts, other=0)
        tl.store(cells, tl.cumsum(rows, 0) - rows, part < parts)
        _post_by_rank(holders, peers, tl.sum(counts, 0), tl.sum(rows, 0))
        signal(node, COUNTS, 0, 1, RANKS)


@triton.jit
def _rows_by_rank(
    node: Node,
    plan: Plan,
    chosen: tl.tensor,
    block: tl.tensor,
    first: tl.tensor,
    expert: tl.tensor,
    ALL_TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    RANKS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Wait for COUNTS. Return the number of sources (0 after a failure), of received rows, and each slot's row."""
    rank = owner(node, expert)
    own_tokens = rank_bytes(rank)
    before = tl.cumsum(own_tokens, 0) - own_tokens
    sources, received = node.ranks, 0
    if ALL_TOKENS != BY_PARTS:
        all_tokens = rank_bytes(owner(node, chosen))
        before += tl.sum(tl.where(tl.arange(0, ALL_TOKENS) < first, all_tokens, 0))
        received = rank_count(tl.sum(all_tokens), 0)
    row = rank_count(before[:, None], rank)
    if node.ranks > 1:
        column = EXPERTS + tl.maximum(rank, 0)
        sources = tl.where(wait(node, COUNTS, RANKS), node.ranks, 0)
        if ALL_TOKENS == BY_PARTS:
            row += tl.load(plan.counts + block * (EXPERTS + RANKS) + column)
        row += _from_sources(node, node.rank, column, EXPERTS, RANKS)
        received = _from_sources(node, sources, EXPERTS + node.rank, EXPERTS, RANKS)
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
    CHAINED: tl.constexpr,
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
    sends = tl.program_id(0) >= first_sender
    block = tl.program_id(0) - tl.where(sends, first_sender, 0)
    blocks = tl.num_programs(0) - first_sender
    first, last = block_range(tokens, block)
    token = first + tl.arange(0, TOKENS)[:, None]
    live = token < last
    given = live & (slot < plan.top_k)
    index = token * plan.top_k + slot
    if ALL_TOKENS == BY_PARTS:
        chosen = read_ids(node, ids, id_words, index, given, FLAG=False)
        if tl.program_id(0) < blocks:
            _publish_part(node, plan, chosen, blocks, EXPERTS, RANKS)
    else:
        every_token = tl.arange(0, ALL_TOKENS)[:, None]
        every_slot = (every_token < plan.tokens) & (slot < plan.top_k)
        chosen = read_ids(node, ids, id_words, every_token * plan.top_k + slot, every_slot, FLAG=False)
        if tl.program_id(0) == 0:
            _publish_counts(node, plan, sizes, chosen, BY_EXPERT, EXPERTS, RANKS)
    if sends == 0:
        return

    weight = tl.load(weights + index, given, other=0)
    ahead = tl.minimum(last, first + tokens.ahead)
    prefetch_rows(tokens.address, tokens.stride_bytes, input_bytes(tokens, DTYPE, FORMAT), first, ahead, 1)
    expert = read_ids(node, ids, id_words, index, given, FLAG=True)
    peer = tl.load(node.peers + owner(node, expert), expert >= 0, other=0)
    chain = chain_words(owner(node, expert), CHAINED, RANKS)
    describes = block % tokens.splits == 0
    tl.store(plan.routes + index, expert, given & describes)
    tl.store(plan.routes + plan.tokens * plan.top_k + index, weight, given & describes)
    if BY_EXPERT:
        sources, received, row = _rows_by_expert(node, chosen, first, expert, BY_EXPERT, EXPERTS, RANKS)
    else:
        sources, received, row = _rows_by_rank(node, plan, chosen, block, first, expert, ALL_TOKENS, EXPERTS, RANKS)

    # After a failure there are no sources: nothing is sent, and nothing received.
    slots = route_slots(node, sizes, live & (sources > 0), expert, peer, row, chain, CHAINED, BY_EXPERT)
    list_targets(node, landing, result, sizes, targets, scale_targets, token, live, slots, FORMAT != PLAIN)
    # Every warp reads the addresses that some warp has just written.
    tl.debug_barrier()
    if describes:
        describe_rows(node, plan, landing, result, token, live, slots, weight, BY_EXPERT, RANKS)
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
