"""Expert maps and rank masks. The other kernels know of neither: they see contiguous blocks of experts on live ranks.

Before the plan, one more kernel turns each slot's expert into a *physical id*, which counts through the live ranks'
blocks. Under a mask, the live ranks are numbered from 0 again, so a flag may pass to another writer.

Each mask therefore starts the signal counts afresh, far above all that a larger set of ranks can have left in the
flags, such as the signal of a rank that began its next call and then died. A rank can do so without waiting for the
others: a peer that is ahead writes only first-phase flags, and this rank is past those (see `ep.kernels.signals`).
When a rank rejoins, the counts go down instead. All ranks are idle then, and each that notices resets them all.
"""

import triton
import triton.language as tl

from ep.kernels.launch import Int32s
from ep.kernels.overlap import await_earlier
from ep.kernels.signals import MAX_RANKS, OFFERS, ROWS, TAKEN, Node

BAD_ID = tl.constexpr(-2)  # stands for any id out of range, so that the plan flags it
COUNTS_PER_MASKED_RANK = 2**50


@triton.jit
def ep_dispatch_choose(
    ids: Int32s,
    id_words: tl.int32,
    physical_ids: Int32s,
    replicas: Int32s,
    experts: tl.int32,
    tokens: tl.int32,
    top_k: tl.int32,
    rank: tl.int32,
    by_routing: tl.int32,
    SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Choose the replica that serves each slot, or -1 if none is alive.

    `replicas` has experts + 1 indices into itself, between which lie each expert's physical ids. Slots take turns
    over them. With `by_routing` the turn follows from the token's ids alone, and not from where the token is.
    """
    await_earlier(PDL)
    first = tl.program_id(0) * TOKENS
    while first < tokens:
        token = first + tl.arange(0, TOKENS)[:, None]
        slot = tl.arange(0, SLOTS)[None, :]
        given = (token < tokens) & (slot < top_k)
        index = token * top_k + slot
        expert = tl.load(ids + index * id_words, given, other=-1)
        high = tl.load(ids + index * id_words + id_words - 1, given, other=-1)
        good = (expert >= -1) & (expert < experts) & (high == tl.where(id_words == 2, expert >> 31, expert))
        used = good & (expert >= 0)
        start = tl.load(replicas + expert, used, other=0)
        count = tl.load(replicas + expert + 1, used, other=0) - start
        turn = tl.where(by_routing != 0, tl.sum(tl.where(used, expert, 0), 1)[:, None], rank + token) + slot
        chosen = tl.load(replicas + start + turn % tl.maximum(count, 1), count > 0, other=-1)
        tl.store(physical_ids + index, tl.where(good, chosen, BAD_ID), given)
        first += tl.num_programs(0) * TOKENS


@triton.jit
def ep_restart_counts(node: Node, count: tl.int64, everywhere: tl.int32) -> None:
    """Go on from this signal count: on this rank or, with `everywhere`, on every rank of `node`."""
    phase = tl.arange(0, 4)
    tl.store(node.own + TAKEN + phase, count)
    # A refusal counts on from the rank's flag to itself.
    tl.store(node.own + phase * MAX_RANKS + node.rank, count, phase < ROWS)
    peer = 0
    while peer < node.ranks * everywhere:
        head = tl.load(node.peers + peer).to(tl.pointer_type(tl.int64))
        tl.store(head + tl.arange(0, OFFERS), count)
        tl.store(head + TAKEN + phase, count)
        peer += 1
