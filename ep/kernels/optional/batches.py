"""The batched layout: the expert layout, but with each expert's rows at the start of a batch of fixed size.

Senders write straight into the batches, and nobody marks or reads a dead row. The summary stays that of the expert
layout, so its offsets number the live rows. The kernels that walk the received rows share out those numbers.
"""

import triton
import triton.language as tl

from ep.kernels.signals import BATCH_ROWS, MAX_RANKS, OVERFULL_BATCH, Node

IN_BATCHES = tl.constexpr(2)  # the value of the constant BY_EXPERT for this layout; it is True in the expert layout

OFFSETS_AT_ONCE = tl.constexpr(32)


@triton.jit
def batch_start(node: Node, local_expert: tl.tensor) -> tl.tensor:
    return local_expert * tl.load(node.own + BATCH_ROWS).to(tl.int32)


@triton.jit
def fit_to_batches(node: Node, rank: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """Each expert's count, cut to the size of a batch. The host is told of the `rank` of any that had to be cut."""
    batch_rows = tl.load(node.own + BATCH_ROWS).to(tl.int32)
    tl.store(node.status + OVERFULL_BATCH + rank * 0, counts.to(tl.int64) * MAX_RANKS + rank, counts > batch_rows)
    return tl.minimum(counts, batch_rows)


@triton.jit
def live_row(node: Node, summary: tl.tensor, number: tl.tensor) -> tl.tensor:
    """The row at which each of [n, 1] live rows lies."""
    held = node.experts_per_rank + (node.rank < node.larger_ranks).to(tl.int32)
    expert = tl.full(number.shape, -1, tl.int32)
    offset = tl.full(number.shape, 0, tl.int32)
    first = 0
    while first < held:
        candidate = first + tl.arange(0, OFFSETS_AT_ONCE)[None, :]
        offsets = tl.load(summary + 1 + held + candidate, candidate < held, other=0x7FFFFFFF)
        begun = offsets <= number
        expert += tl.sum(begun.to(tl.int32), 1)[:, None]
        offset = tl.maximum(offset, tl.max(tl.where(begun, offsets, 0), 1)[:, None])
        first += OFFSETS_AT_ONCE
    return batch_start(node, expert) + number - offset
