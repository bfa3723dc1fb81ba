"""Signals between the ranks of a node.

Each rank holds a flag for each phase and peer, which that peer alone writes: a count of its signals, stored with
release order at system scope. The holder polls with acquire loads until the count passes the number that it has taken,
which it keeps in a word of its own. No atomic touches a peer's memory, since many PCIe machines have none between
GPUs. No call number lives on the host, so a CUDA graph replays correctly.

A call has two phases: COUNTS then ROWS in dispatch, READY then READ in combine. No rank finishes a call until
every rank has signalled its second phase, so none is ever more than one first phase ahead of another. A second
phase's flag has several shares, so that the blocks of a small grid can signal without first meeting each other.

A rank that refuses a call adds REFUSED to its first-phase counts, both signalled and taken. Refusals on all ranks
cancel; any other refusal fails the peers' next call at once. A rank whose wait fails sets those flags to GONE and
never signals a second phase again, so that a latecomer cannot finish a call that the others have left.
"""

import time
from typing import NamedTuple

import triton
import triton.language as tl

from ep.kernels.flags import any_thread, each_thread, load_acquire, store_relaxed, store_release
from ep.kernels.launch import Int64s, interpreted_as
from ep.kernels.rows import prefetch_bytes

MAX_RANKS = tl.constexpr(128)  # in one node

COUNTS = tl.constexpr(0)
READY = tl.constexpr(1)
ROWS = tl.constexpr(2)
READ = tl.constexpr(3)

MAX_SHARES = tl.constexpr(16)

REFUSED = tl.constexpr(1 << 32)
GONE = tl.constexpr(1 << 60)
LATE = tl.constexpr(1 << 61)

# The head of each rank's peer memory, in 64-bit words. The flags come first, MAX_RANKS words for each phase.
OFFERS = tl.constexpr(4 * 128)  # for each peer, the two offsets at which its combine rows lie
TAKEN = tl.constexpr(6 * 128 + 2)  # for each phase, the count that this rank has taken from every peer
FAILED = tl.constexpr(6 * 128 + 6)  # a copy of PEER_FAILURE; reading it brings TAKEN into cache
BATCH_ROWS = tl.constexpr(6 * 128 + 7)  # in the batched layout, the rows of each batch
PLANNED = tl.constexpr(6 * 128 + 16)  # blocks of the plan kernel that have finished counting
HEAD_BYTES = tl.constexpr(8192)

# The status words, which the host reads without a sync.
# A failure is 1 + phase + 4 * (cause * MAX_RANKS + peer), with cause 0 late, 1 refused or 2 gone. If a rank of another
# node has passed it on, the upper half holds 1 + the rank that first had it.
PEER_FAILURE = tl.constexpr(0)
BAD_SLOT = tl.constexpr(1)  # 1 + token * top_k + slot
ROWS_NEEDED = tl.constexpr(2)  # rows * MAX_RANKS + rank, where they passed the capacity
NUM_ROWS = tl.constexpr(3)
OVERFULL_BATCH = tl.constexpr(4)  # as ROWS_NEEDED, for the rows of one expert
STATUS_WORDS = 5


class Node(NamedTuple):
    """What every kernel knows of its node. Ranks and experts are numbered inside the node."""

    peers: Int64s  # the address of each rank's peer memory
    own: Int64s
    status: Int64s
    timeout_ns: tl.int64
    rank: tl.int32
    ranks: tl.int32
    experts_per_rank: tl.int32  # rounded down; each rank holds a contiguous block
    larger_ranks: tl.int32  # this many of the first ranks hold one more


class PhaseFlags(NamedTuple):
    """Which halves of a phase a launch does."""

    announce: tl.int32  # signal to every rank
    then_wait: tl.int32  # wait for every rank's signal


def _host_clock_ns(since_ns: tl.tensor) -> tl.tensor:
    """It sleeps, longer as the wait grows, since ranks can outnumber cores."""
    since = int(since_ns.handle.data.item())
    if since:
        time.sleep(min((time.monotonic_ns() - since) / 8e9, 0.02))
    return tl.full((), time.monotonic_ns(), tl.int64)


@interpreted_as(_host_clock_ns)
@triton.jit
def clock_ns(since_ns: tl.tensor) -> tl.tensor:
    return tl.extra.cuda.globaltimer()


@triton.constexpr_function
def flag_shares(phase: int, rank_bins: int) -> int:
    """The words of a flag, and so the most blocks that can each signal for themselves."""
    if phase in (COUNTS.value, READY.value):
        return 1
    return min(MAX_SHARES.value, MAX_RANKS.value // rank_bins)


@triton.jit
def prefetch_head(node: Node) -> None:
    """A signal starts from a count in this rank's head, which the experts' work has long pushed out of L2."""
    prefetch_bytes(node.own.to(tl.int64), HEAD_BYTES)


@triton.jit
def peer_words(node: Node, word: tl.tensor, peer: tl.tensor) -> tl.tensor:
    """Pointers to one word of the head of each `peer` that the node has."""
    return tl.load(node.peers + peer, peer < node.ranks, other=0).to(tl.pointer_type(tl.int64)) + word


@triton.jit
def signal(node: Node, PHASE: tl.constexpr, block: tl.tensor, blocks: tl.tensor, RANKS: tl.constexpr) -> None:
    """Publish this block's earlier reads and writes to every rank. The `blocks` that do so deal out the shares."""
    SHARES: tl.constexpr = flag_shares(PHASE, RANKS)
    peer = each_thread()
    present = peer < node.ranks
    flags = peer_words(node, node.rank * SHARES + PHASE * MAX_RANKS, peer)
    word_peer, word_share = each_thread() // SHARES, each_thread() % SHARES
    words = peer_words(node, node.rank * SHARES + PHASE * MAX_RANKS + word_share, word_peer)
    count = tl.load(node.own + TAKEN + PHASE) + 1
    if PHASE < ROWS:
        count = tl.where(tl.load(node.own + FAILED) == 0, count, GONE)
    # Each word is released by one thread. Without the barrier, other warps' rows could land after the flag.
    tl.debug_barrier()
    if blocks == SHARES:  # one share, and so a thread for each rank
        store_release(flags + block, count, present)
    else:  # a thread for each rank and share: a loop over the shares costs half a microsecond
        store_release(words, count, (word_peer < node.ranks) & (word_share % blocks == block))


@triton.jit
def wait(node: Node, PHASE: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    """Wait, for a bounded time, until every rank has signalled. False, and recorded, if one has not."""
    SHARES: tl.constexpr = flag_shares(PHASE, RANKS)
    peer = each_thread() // SHARES
    awaited = peer < node.ranks
    flags = node.own + PHASE * MAX_RANKS + each_thread()
    taken = tl.load(node.own + TAKEN + PHASE)
    failed = tl.load(node.own + FAILED)
    began_ns = clock_ns(tl.full((), 0, tl.int64))
    ahead = tl.where(failed == 0, load_acquire(flags, awaited) - taken, GONE)
    behind = awaited & (ahead <= 0)
    while any_thread(behind):
        ahead = tl.where(behind, load_acquire(flags, behind) - taken, ahead)
        ahead = tl.where((ahead <= 0) & (clock_ns(began_ns) - began_ns > node.timeout_ns), LATE, ahead)
        behind = awaited & (ahead <= 0)
    # Extends the polling threads' acquire to the whole block.
    tl.debug_barrier()
    faulty = awaited & (ahead > REFUSED // 2)
    gives_up = any_thread(faulty)
    if gives_up:
        # 0 is late, 1 refused and 2 gone. The failure that is recorded is the smallest of any thread's.
        cause = tl.where(ahead > GONE + GONE // 2, 0, tl.where(ahead < GONE // 2, 1, 2))
        fault_code = tl.where(faulty, cause * MAX_RANKS + peer, -1)
        smallest = 0
        while any_thread(fault_code == smallest) == 0:
            smallest += 1
        _give_up(node, 4 * smallest + PHASE + 1)
    return gives_up == 0


@triton.jit
def _give_up(node: Node, failure: tl.tensor) -> None:
    """Record this rank's first failure, and set its first-phase flags on every rank to GONE."""
    zero = tl.full((), 0, tl.int64)
    if tl.atomic_cas(node.own + FAILED, zero, zero + failure, sem="relaxed", scope="gpu") == 0:
        tl.store(node.status + PEER_FAILURE, failure)
    peer = each_thread()
    for phase in tl.static_range(2):
        store_relaxed(peer_words(node, node.rank + phase * MAX_RANKS, peer), zero + GONE, peer < node.ranks)


@triton.jit
def rearm(node: Node, PHASE: tl.constexpr) -> None:
    """Take a signal from every rank, once no block of this one can still be waiting for it."""
    tl.atomic_add(node.own + TAKEN + PHASE, 1, sem="relaxed", scope="gpu")


@triton.jit
def ep_take_failures(node: Node, failures: Int64s, nodes: tl.int32) -> None:
    """Fail too if this rank's partner in any node has: the sums that it returned are then incomplete."""
    other = 0
    while other < nodes:
        failure = tl.load(failures + other)
        if failure != 0:
            partner = (node.rank + other * node.ranks).to(tl.int64)
            _give_up(node, tl.where(failure >> 32 == 0, failure | (partner + 1) << 32, failure))
        other += 1


@triton.jit
def ep_refuse(node: Node) -> None:
    """Tell the other ranks that this one has skipped a call."""
    peer = each_thread()
    step = tl.full((), REFUSED, tl.int64)
    for phase in tl.static_range(2):
        word = node.rank + phase * MAX_RANKS
        # A rank signals to itself too. Its flag is ahead of TAKEN while a split call is pending.
        count = tl.load(node.own + word) + step
        # Every warp must read the count before one overwrites it.
        tl.debug_barrier()
        store_relaxed(peer_words(node, word, peer), count, peer < node.ranks)
        tl.atomic_add(node.own + TAKEN + phase, step, sem="relaxed", scope="gpu")
