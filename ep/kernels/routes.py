"""What a dispatch writes beside the rows: their addresses, ids, weights and links, and the marks on padding."""

from typing import NamedTuple

import triton
import triton.language as tl

from ep.kernels.optional.batches import IN_BATCHES, batch_start
from ep.kernels.plan import Plan, first_expert, owner
from ep.kernels.signals import Node

# A row's link is a 64-bit word: (its weight's bits << 32) | ((its chain's next row + 1) << 2) | these flags.
REMOTE = tl.constexpr(1)  # it came from another rank
LEADS = tl.constexpr(2)  # it was sent, rather than copied along a chain

FILL = tl.constexpr(512)  # ids that a block marks as padding in one step


class Destination(NamedTuple):
    """Where received rows go: addresses for a result, or offsets into peer memory for a landing area."""

    rows: tl.int64
    scales: tl.int64
    ids: tl.int64
    weights: tl.int64
    links: tl.int64


class Sizes(NamedTuple):
    row_bytes: tl.int64
    scale_bytes: tl.int64
    capacity: tl.int32  # the most rows that a rank may receive
    result_rows: tl.int32  # 0 in the batched layout, whose dead rows are not marked


class Routed(NamedTuple):
    """Where each of [tokens, slots] goes."""

    expert: tl.tensor
    rank: tl.tensor
    peer: tl.tensor  # the address of that rank's peer memory
    row: tl.tensor
    placed: tl.tensor  # it has a row
    leads: tl.tensor  # its row is sent, rather than copied along a chain
    follower: tl.tensor  # the chain's next row, or -1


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
def route_slots(
    node: Node,
    sizes: Sizes,
    live: tl.tensor,
    expert: tl.tensor,
    peer: tl.tensor,
    row: tl.tensor,
    chain: tl.tensor,
    chained: tl.tensor,
    BY_EXPERT: tl.constexpr,
) -> Routed:
    """Decide which slots get a row, which of those rows are sent, and how the others are chained to them."""
    rank = owner(node, expert)
    if BY_EXPERT == IN_BATCHES:
        placed = live & (expert >= 0) & (row < batch_start(node, expert - first_expert(node, rank) + 1))
    else:
        placed = live & (expert >= 0) & (row < sizes.capacity)
    leads = (chain & 1) != 0
    if BY_EXPERT:
        alone = (rank == node.rank) | (chained == 0)
        leads |= alone
        follower = tl.gather(tl.where(placed, row, -1), tl.maximum((chain >> 1) - 1, 0), 1)
        follower = tl.where(alone | (chain < 2), -1, follower)
    else:
        placed &= leads
        follower = tl.full(row.shape, -1, tl.int32)
    return Routed(expert, rank, peer, row, placed, leads, follower)


@triton.jit
def list_targets(
    node: Node,
    landing: Destination,
    result: Destination,
    sizes: Sizes,
    targets: tl.tensor,
    scale_targets: tl.tensor,
    token: tl.tensor,
    live: tl.tensor,
    slots: Routed,
    SCALED: tl.constexpr,
) -> None:
    """List the addresses to which each live token is sent."""
    SLOTS: tl.constexpr = slots.row.shape[1]
    remote = slots.rank != node.rank
    sent = slots.placed & slots.leads
    wide_row = slots.row.to(tl.int64)
    target = tl.where(remote, slots.peer + landing.rows, result.rows) + wide_row * sizes.row_bytes
    store_list(targets + token * SLOTS, sent, live, target)
    if SCALED:
        target = tl.where(remote, slots.peer + landing.scales, result.scales) + wide_row * sizes.scale_bytes
        store_list(scale_targets + token * SLOTS, sent, live, target)


@triton.jit
def describe_rows(
    node: Node,
    plan: Plan,
    landing: Destination,
    result: Destination,
    token: tl.tensor,
    live: tl.tensor,
    slots: Routed,
    weight: tl.tensor,
    BY_EXPERT: tl.constexpr,
    RANKS: tl.constexpr,
) -> None:
    """Write the ids, weights and links of the live tokens' rows, and the routes by which combine finds them."""
    row, peer, placed = slots.row, slots.peer, slots.placed
    remote = slots.rank != node.rank
    slot = tl.arange(0, row.shape[1])[None, :]
    given = live & (slot < plan.top_k)
    route = tl.where(placed & slots.leads, 2 * row + (slots.follower >= 0).to(tl.int32), -1)
    tl.store(plan.routes + (2 * plan.tokens + token) * plan.top_k + slot, route, given)
    link = (slots.follower + 1) * 4 + tl.where(slots.leads, LEADS, 0) + tl.where(remote, REMOTE, 0)
    links = (peer + landing.links).to(tl.pointer_type(tl.int64))
    tl.store(links + row, (weight.to(tl.int64) << 32) | link.to(tl.int64), placed)
    local = slots.expert - first_expert(node, slots.rank)
    if BY_EXPERT:
        ids, weights = _id_pointers(landing, result, peer, remote)
        tl.store(ids + row, local, placed)
        tl.store(weights + row, weight, placed)
    else:
        # Each row gets all of its token's slots. A token has a row for some of its slots, or for some of the ranks:
        # whichever are fewer.
        rank = slots.rank
        if row.shape[1] > RANKS:
            rank = tl.broadcast_to(tl.arange(0, RANKS)[None, :], (row.shape[0], RANKS))
            peer = tl.load(node.peers + rank, rank < node.ranks, other=0)
            row = tl.max(
                tl.where(rank[:, :, None] == slots.rank[:, None, :], tl.where(placed, row, -1)[:, None, :], -1), 2
            )
            placed = row >= 0
        ids, weights = _id_pointers(landing, result, peer, rank != node.rank)
        theirs = rank[:, :, None] == slots.rank[:, None, :]
        cell = (row.to(tl.int64) * plan.top_k)[:, :, None] + slot[:, None, :]
        filled = placed[:, :, None] & given[:, None, :]
        tl.store(ids[:, :, None] + cell, tl.where(theirs, local[:, None, :], -1), filled)
        tl.store(weights[:, :, None] + cell, tl.where(theirs, weight[:, None, :], 0), filled)


@triton.jit
def _id_pointers(
    landing: Destination, result: Destination, peer: tl.tensor, remote: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where a receiver's ids and weights begin."""
    ids = tl.where(remote, peer + landing.ids, result.ids).to(tl.pointer_type(tl.int64))
    weights = tl.where(remote, peer + landing.weights, result.weights).to(tl.pointer_type(tl.int32))
    return ids, weights


@triton.jit
def _mark_unused(result: Destination, first: tl.tensor, last: tl.tensor, step: tl.tensor) -> None:
    while first < last:
        cell = first + tl.arange(0, FILL)
        tl.store(result.ids.to(tl.pointer_type(tl.int64)) + cell, -1, cell < last)
        tl.store(result.weights.to(tl.pointer_type(tl.int32)) + cell, 0, cell < last)
        first += step


@triton.jit
def mark_tail(
    result: Destination, sizes: Sizes, received: tl.tensor, columns: tl.tensor, block: tl.tensor, blocks: tl.tensor
) -> None:
    """A block's share of marking the rows past those received."""
    first = received.to(tl.int64) * columns + block * FILL
    _mark_unused(result, first, sizes.result_rows.to(tl.int64) * columns, blocks * FILL)


@triton.jit
def mark_padding(
    node: Node,
    plan: Plan,
    landing: Destination,
    result: Destination,
    sizes: Sizes,
    padded: tl.tensor,
    BY_EXPERT: tl.constexpr,
) -> None:
    """Mark the rows that no rank writes: the tail, and the gaps between aligned experts."""
    mark_tail(
        result, sizes, tl.load(plan.summary), 1 if BY_EXPERT else plan.top_k, tl.program_id(0), tl.num_programs(0)
    )
    if BY_EXPERT:
        held = node.experts_per_rank + (node.rank < node.larger_ranks).to(tl.int32)
        expert = tl.program_id(0)
        while expert < held * padded:  # no expert at all unless they are padded
            gap = tl.load(plan.summary + 1 + held + expert) + tl.load(plan.summary + 1 + expert)
            end = tl.load(plan.summary + 2 + held + expert)
            _mark_unused(result, gap, end, FILL)
            while gap < end:
                row = gap + tl.arange(0, FILL)
                tl.store(node.own + landing.links // 8 + row, 0, row < end)
                gap += FILL
            expert += tl.num_programs(0)
