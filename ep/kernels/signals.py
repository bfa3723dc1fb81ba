"""Signals between the ranks of a node.

Each rank owns a flag for each phase and peer. A peer adds TURN to it, in one piece or in a share from each block,
with release order at system scope. The owner polls with acquire order and takes TURN off again. No call number
lives on the host, so a CUDA graph replays correctly.

A call has two phases: COUNTS then ROWS in dispatch, READY then READ in combine. No rank finishes a call until
every rank has signalled its second phase, so none is ever more than one first phase ahead of another.

A rank that refuses a call adds REFUSED to its peers' first-phase flags and takes it off its own. Refusals on all
ranks cancel; any other refusal fails the peers' next call at once. A rank whose wait fails raises those flags to
GONE for good, so that a latecomer cannot finish a call that the others have left.
"""

import time
from typing import NamedTuple

import triton
import triton.language as tl

from ep.kernels.launch import INTERPRETED, Int64s

MAX_RANKS = tl.constexpr(128)  # in one node

COUNTS = tl.constexpr(0)
READY = tl.constexpr(1)
ROWS = tl.constexpr(2)
READ = tl.constexpr(3)

TURN = tl.constexpr(1 << 20)  # also the most blocks in a grid
REFUSED = tl.constexpr(1 << 32)
GONE = tl.constexpr(1 << 60)
LATE = tl.constexpr(1 << 61)

# The head of each rank's peer memory, in 64-bit words. The flags come first.
OFFERS = tl.constexpr(4 * 128)  # for each peer, the two offsets at which its combine rows lie
FAILED = tl.constexpr(6 * 128)  # a copy of PEER_FAILURE
PLANNED = tl.constexpr(6 * 128 + 16)  # blocks of the plan kernel that have finished counting
HEAD_BYTES = tl.constexpr(8192)

# The status words, which the host reads without a sync.
# A failure is 1 + phase + 4 * (cause * MAX_RANKS + peer), with cause 0 late, 1 refused or 2 gone. If a rank of another
# node has passed it on, the upper half holds 1 + the rank that first had it.
PEER_FAILURE = tl.constexpr(0)
BAD_SLOT = tl.constexpr(1)  # 1 + token * top_k + slot
ROWS_NEEDED = tl.constexpr(2)  # rows * MAX_RANKS + rank, where they passed the capacity
NUM_ROWS = tl.constexpr(3)
STATUS_WORDS = 4


class Node(NamedTuple):
    """What every kernel knows of its node. Ranks and experts are numbered inside the node."""

    peers: Int64s  # the address of each rank's peer memory
    own: Int64s
    status: Int64s
    timeout_ns: tl.int64
    rank: tl.int32
    ranks: tl.int32
    share: tl.int32  # experts on each rank; the first `larger` ranks have one more
    larger: tl.int32


if INTERPRETED:

    def clock_ns(since_ns: tl.tensor) -> tl.tensor:
        """The host's clock. It naps, longer as the wait grows, since ranks can outnumber cores."""
        since = int(since_ns.handle.data.item())
        if since:
            time.sleep(min((time.monotonic_ns() - since) / 8e9, 0.02))
        return tl.full((), time.monotonic_ns(), tl.int64)

else:

    @triton.jit
    def clock_ns(since_ns: tl.tensor) -> tl.tensor:
        return tl.extra.cuda.globaltimer()


@triton.jit
def peer_words(node: Node, word: tl.tensor, RANKS: tl.constexpr) -> tl.tensor:
    """Pointers to one word of every rank's head."""
    peer = tl.arange(0, RANKS)
    return tl.load(node.peers + peer, peer < node.ranks, other=0).to(tl.pointer_type(tl.int64)) + word


@triton.jit
def signal(node: Node, PHASE: tl.constexpr, amount: tl.tensor, RANKS: tl.constexpr) -> None:
    """Publish this block's earlier reads and writes to every rank."""
    flags = peer_words(node, PHASE * MAX_RANKS + node.rank, RANKS)
    # One thread issues each release. Without the barrier, other warps' rows could land after the flag.
    tl.debug_barrier()
    tl.atomic_add(flags, amount, tl.arange(0, RANKS) < node.ranks, sem="release", scope="sys")


@triton.jit
def block_share(block: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """A block's part of a TURN that several signal."""
    return tl.where(block == 0, 1 - blocks + TURN, 1)


@triton.jit
def wait(node: Node, PHASE: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    """Wait, for a bounded time, until every rank has signalled. False, and recorded, if one has not."""
    peer = tl.arange(0, RANKS)
    present = peer < node.ranks
    flags = node.own + PHASE * MAX_RANKS + peer
    began_ns = clock_ns(tl.full((), 0, tl.int64))
    seen = tl.atomic_max(flags, tl.full((RANKS,), -LATE, tl.int64), present, sem="acquire", scope="sys")
    while tl.max((present & (seen < TURN)).to(tl.int32)) != 0:
        # Warps read different clocks, so the timeout goes through the flag: all then leave the loop together.
        late = (seen < TURN) & (clock_ns(began_ns) - began_ns > node.timeout_ns)
        seen = tl.atomic_max(flags, tl.where(late, LATE, -LATE), present, sem="acquire", scope="sys")
    # Extends the polling threads' acquire to the whole block.
    tl.debug_barrier()
    cause = tl.where(seen > GONE + GONE // 2, 0, tl.where(seen < GONE // 2, 1, 2))
    first = tl.min(tl.where(present & (seen > REFUSED // 2), cause * MAX_RANKS + peer, 3 * MAX_RANKS))
    if first < 3 * MAX_RANKS:
        _give_up(node, 4 * first + PHASE + 1, RANKS)
    return first == 3 * MAX_RANKS


@triton.jit
def _give_up(node: Node, failure: tl.tensor, RANKS: tl.constexpr) -> None:
    none = tl.full((), 0, tl.int64)
    if tl.atomic_cas(node.own + FAILED, none, none + failure, sem="relaxed", scope="gpu") == 0:
        tl.store(node.status + PEER_FAILURE, failure)
    for phase in tl.static_range(2):
        flags = peer_words(node, phase * MAX_RANKS + node.rank, RANKS)
        gone = tl.full((RANKS,), GONE, tl.int64)
        tl.atomic_max(flags, gone, tl.arange(0, RANKS) < node.ranks, sem="relaxed", scope="sys")


@triton.jit
def rearm(node: Node, PHASE: tl.constexpr, RANKS: tl.constexpr) -> None:
    """Take one TURN off each flag. A subtraction, since a fast peer may have signalled its next call already."""
    peer = tl.arange(0, RANKS)
    tl.atomic_add(node.own + PHASE * MAX_RANKS + peer, -TURN, peer < node.ranks, sem="relaxed", scope="sys")


@triton.jit
def ep_take_failures(node: Node, failures: Int64s, nodes: tl.int32, RANKS: tl.constexpr) -> None:
    """Fail too if this rank's partner in any node has: the sums that it returned are then incomplete."""
    other = 0
    while other < nodes:
        failure = tl.load(failures + other)
        if failure != 0:
            partner = (node.rank + other * node.ranks).to(tl.int64)
            _give_up(node, tl.where(failure >> 32 == 0, failure | (partner + 1) << 32, failure), RANKS)
        other += 1


@triton.jit
def ep_refuse(node: Node, RANKS: tl.constexpr) -> None:
    """Tell the other ranks that this one has skipped a call."""
    peer = tl.arange(0, RANKS)
    others = (peer < node.ranks) & (peer != node.rank)
    step = tl.full((RANKS,), REFUSED, tl.int64)
    for phase in tl.static_range(2):
        tl.atomic_add(peer_words(node, phase * MAX_RANKS + node.rank, RANKS), step, others, sem="relaxed", scope="sys")
        tl.atomic_add(node.own + phase * MAX_RANKS + peer, -step, others, sem="relaxed", scope="sys")
