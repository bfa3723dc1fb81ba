"""A Triton backend in the style of other projects: torch's symmetric memory, and inline PTX for its signals.

It shares no code with the native backend, and runs unchanged on a GPU.

Dispatch pushes. Each block first meets the peers' blocks of the same number, so every rank has done with the rows of
the call before. It writes its tokens to their places in each peer's inbox, and counts itself done. The last block
raises a flag with the call's number on every rank, and block 0 waits for every rank's flag.

Combine pulls. Each rank puts the experts' output in its outbox, and all pass a barrier. Each block sums its tokens'
rows from the peers' outboxes, and meets the peers' blocks again, so that no outbox is refilled while it is being read.
"""

import torch
import torch.distributed._symmetric_memory as symm_mem
import triton
import triton.language as tl

import ep

BLOCKS = 3
TILE_TOKENS = tl.constexpr(4)
TILE_COLUMNS = tl.constexpr(512)
MOST_RANKS = tl.constexpr(8)
# Words of the signal pad. Channel 0 is the handle's barrier's.
FLAGS = tl.constexpr(8)
MEETINGS = tl.constexpr(16)


@triton.jit
def thread_id():
    return tl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def sync_threads():
    tl.inline_asm_elementwise("bar.sync 0; mov.u32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def swap_when(words, old: tl.constexpr, new: tl.constexpr, order: tl.constexpr):
    tl.inline_asm_elementwise(
        f"""
        {{
            .reg .u32 %seen;
            .reg .pred %again;
            retry:
                atom.global.{order}.sys.cas.b32 %seen, [$1], {old}, {new};
                setp.ne.u32 %again, %seen, {old};
                @%again bra retry;
            mov.u32 $0, 0;
        }}
        """,
        "=r,l",
        [words],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def store_flag(word, value):
    tl.inline_asm_elementwise(
        "st.global.relaxed.sys.b32 [$1], $2; mov.u32 $0, 0;", "=r,l,r", [word, value], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def load_flag(word):
    return tl.inline_asm_elementwise(
        "ld.global.acquire.sys.b32 $0, [$1];", "=r,l", [word], dtype=tl.int32, is_pure=False, pack=1
    )


@triton.jit
def fence_system():
    tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], dtype=tl.int32, is_pure=False, pack=1)


@triton.jit
def memory_of(table, rank, dtype: tl.constexpr):
    return tl.load(table.to(tl.pointer_type(tl.uint64)) + rank).to(tl.pointer_type(dtype))


@triton.jit
def meet_peers(pads, rank, RANKS: tl.constexpr):
    """A barrier of this block and the block of the same number on each rank. Thread t deals with rank t."""
    peer = thread_id()
    words = MEETINGS + tl.program_id(0) * RANKS
    sync_threads()  # before the meeting
    if peer < RANKS:
        swap_when(memory_of(pads, peer, tl.uint32) + words + rank, 0, 1, "release")
        swap_when(memory_of(pads, rank, tl.uint32) + words + peer, 1, 0, "acquire")
    sync_threads()  # after the meeting


@triton.jit(do_not_specialize=["tokens", "call", "rank"])
def push(
    x, ids, weights, goes_to, done, rows_table, routes_table, pads, tokens, call, rank,
    HIDDEN: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr, CAPACITY: tl.constexpr, RANKS: tl.constexpr,
):  # fmt: skip
    meet_peers(pads, rank, RANKS)  # the inboxes are free
    slot = tl.arange(0, SLOTS)[None, :]
    for first in range(tl.program_id(0) * TILE_TOKENS, tokens, tl.num_programs(0) * TILE_TOKENS):
        token = first + tl.arange(0, TILE_TOKENS)[:, None]
        is_slot = (token < tokens) & (slot < TOP_K)
        token_ids = tl.load(ids + token * TOP_K + slot, is_slot).to(tl.int32)
        weight_bits = tl.load(weights + token * TOP_K + slot, is_slot).to(tl.int32, bitcast=True)
        place = (rank * CAPACITY + token).to(tl.int64)
        for peer in range(RANKS):
            routes = memory_of(routes_table, peer, tl.int32) + MOST_RANKS + place * 2 * TOP_K + slot
            tl.store(routes, token_ids, is_slot)
            tl.store(routes + TOP_K, weight_bits, is_slot)
            inbox = memory_of(rows_table, peer, x.dtype.element_ty)
            is_sent = tl.load(goes_to + token * RANKS + peer, token < tokens, other=0) != 0
            for start in range(0, HIDDEN, TILE_COLUMNS):
                column = start + tl.arange(0, TILE_COLUMNS)[None, :]
                wanted = is_sent & (column < HIDDEN)
                tl.store(inbox + place * HIDDEN + column, tl.load(x + token * HIDDEN + column, wanted), wanted)

    sync_threads()  # before the count
    if tl.atomic_add(done, 1, sem="acq_rel", scope="gpu") == call * tl.num_programs(0) - 1:
        for peer in range(RANKS):
            tl.store(memory_of(routes_table, peer, tl.int32) + rank, tokens)
        sync_threads()  # before the flags
        if thread_id() < RANKS:
            fence_system()
            store_flag(memory_of(pads, thread_id(), tl.int32) + FLAGS + rank, call)
    if tl.program_id(0) == 0 and thread_id() < RANKS:
        while load_flag(memory_of(pads, rank, tl.int32) + FLAGS + thread_id()) < call:
            pass


@triton.jit(do_not_specialize=["tokens", "rank"])
def pull(
    out, goes_to, rows_table, pads, tokens, rank, HIDDEN: tl.constexpr, CAPACITY: tl.constexpr, RANKS: tl.constexpr
):
    for first in range(tl.program_id(0) * TILE_TOKENS, tokens, tl.num_programs(0) * TILE_TOKENS):
        token = first + tl.arange(0, TILE_TOKENS)[:, None]
        place = ((RANKS + rank) * CAPACITY + token).to(tl.int64)
        for start in range(0, HIDDEN, TILE_COLUMNS):
            column = start + tl.arange(0, TILE_COLUMNS)[None, :]
            total = tl.zeros((TILE_TOKENS, TILE_COLUMNS), tl.float32)
            for peer in range(RANKS):
                was_sent = tl.load(goes_to + token * RANKS + peer, token < tokens, other=0) != 0
                outbox = memory_of(rows_table, peer, out.dtype.element_ty)
                total += tl.load(outbox + place * HIDDEN + column, was_sent & (column < HIDDEN), other=0.0)
            tl.store(out + token * HIDDEN + column, total, (token < tokens) & (column < HIDDEN))
    meet_peers(pads, rank, RANKS)  # the outboxes are free


class Symmetric:
    limits = ep.Limits(
        uneven_experts=False, rank_counts=tuple(range(1, 9)), max_top_k=32, live_results=None, compiles_each_shape=True
    )

    def __init__(self, group, config):
        self.limits.require(config, group.size)
        self.rank, self.ranks, self.config = group.rank, group.size, config
        self.local_experts = config.num_experts // group.size
        self.capacity = max(1, config.max_tokens)
        places = self.ranks * self.capacity
        # The inbox, then the outbox. A token's place in both is given by its rank and its number.
        self.rows = symm_mem.empty(2, places, config.hidden, dtype=config.dtype, device=group.device)
        # Each rank's token count, then each place's ids and weights.
        self.routes = symm_mem.empty(
            MOST_RANKS.value + places * 2 * config.top_k, dtype=torch.int32, device=group.device
        )
        self.rows_handle = symm_mem.rendezvous(self.rows, group.process_group)
        self.routes_handle = symm_mem.rendezvous(self.routes, group.process_group)
        # On a GPU torch reuses freed memory with its pad, which may still hold an earlier instance's flags.
        self.rows_handle.barrier()
        self.rows_handle.get_signal_pad(self.rank, (self.ranks,), torch.int32, FLAGS.value).zero_()
        self.rows_handle.barrier()
        self.done = torch.zeros(1, dtype=torch.int32, device=group.device)
        self.calls = 0
        self.shape = {"HIDDEN": config.hidden, "CAPACITY": self.capacity, "RANKS": self.ranks}

    def dispatch(self, x, topk_ids, topk_weights):
        if len(x) > self.config.max_tokens:
            raise ep.Error(f"{len(x)} tokens, but max_tokens is {self.config.max_tokens}")
        top_k = self.config.top_k
        slot_ranks = topk_ids.div(self.local_experts, rounding_mode="floor")
        goes_to = (slot_ranks[:, :, None] == torch.arange(self.ranks, device=x.device)).any(dim=1).int()
        self.calls += 1
        push[(BLOCKS,)](
            x.contiguous(), topk_ids.contiguous(), topk_weights.contiguous(), goes_to, self.done,
            self.rows_handle.buffer_ptrs_dev, self.routes_handle.buffer_ptrs_dev, self.rows_handle.signal_pad_ptrs_dev,
            len(x), self.calls, self.rank, TOP_K=top_k, SLOTS=triton.next_power_of_2(top_k), **self.shape,
        )  # fmt: skip

        is_token = torch.arange(self.capacity, device=x.device) < self.routes[: self.ranks, None]
        places = is_token.flatten().nonzero()[:, 0]
        routes = self.routes[MOST_RANKS.value :].view(-1, 2, top_k)[places]
        ids = routes[:, 0] - self.rank * self.local_experts
        ids = ids.where((ids >= 0) & (ids < self.local_experts), -1)
        is_mine = (ids >= 0).any(dim=1)
        places = places[is_mine]
        return ep.Dispatched(
            rows=self.rows[0][places],
            topk_ids=ids[is_mine].to(topk_ids.dtype),
            topk_weights=routes[is_mine, 1].view(torch.float32),
            num_rows=len(places),
            handle=(goes_to, places),
        )

    def combine(self, y, handle):
        goes_to, places = handle
        self.rows[1][places] = y
        self.rows_handle.barrier()  # the outboxes are full
        out = y.new_empty(len(goes_to), self.config.hidden)
        pull[(BLOCKS,)](
            out, goes_to, self.rows_handle.buffer_ptrs_dev, self.rows_handle.signal_pad_ptrs_dev, len(out), self.rank,
            **self.shape,
        )  # fmt: skip
        return out

    def close(self):
        self.rows = self.routes = self.rows_handle = self.routes_handle = None
