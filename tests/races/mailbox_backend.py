"""A plain Triton backend, as a kernel author might first write one, and copies of it that each have one fault.

Every rank has a mailbox in a shared file, with a place for each token of each rank. Dispatch pushes a token to its
places with a block of its own, and combine pushes the experts' rows back. Small kernels raise and await a flag that
holds the call's number. A rank has read its mailbox before it raises its next flag, which makes the reuse safe.
"""

import os
import tempfile

import torch
import triton
import triton.language as tl

import ep

DISPATCHED, RETURNED, COUNTED = 0, 8, 16  # the first word of each kind of flag


@triton.jit
def raise_flags(mailboxes, word, call, ranks, SEM: tl.constexpr, SCOPE: tl.constexpr):
    for peer in range(ranks):
        flags = tl.load(mailboxes + peer).to(tl.pointer_type(tl.int32))
        tl.atomic_xchg(flags + word, call, sem=SEM, scope=SCOPE)


@triton.jit
def await_flags(flags, call, ranks, SEM: tl.constexpr):
    for peer in range(ranks):
        while tl.atomic_add(flags + peer, 0, sem=SEM, scope="sys") < call:
            pass


@triton.jit
def push(source, mailboxes, peers, offsets, columns, counter, total, TILE: tl.constexpr, MEETS: tl.constexpr):
    row = tl.program_id(0)
    target = (tl.load(mailboxes + tl.load(peers + row)) + tl.load(offsets + row)).to(source.dtype)
    for first in range(0, columns, TILE):
        column = first + tl.arange(0, TILE)
        tl.store(target + column, tl.load(source + row * columns + column, column < columns), column < columns)
    if MEETS:  # every block waits for all the others
        tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu")
        await_flags(counter, total, 1, "acquire")


@triton.jit
def never_launched(flags):
    tl.store(flags, 0)


class Mailbox:
    limits = ep.Limits(placements=("cpu",), rank_counts=(2, 3, 4), dtypes=(torch.bfloat16,), uneven_experts=False)
    release, acquire, scope = "release", "acquire", "sys"

    def __init__(self, group, config):
        self.limits.require(config, group.size)
        self.rank, self.ranks, self.config, self.calls = group.rank, group.size, config, 0
        self.columns = config.hidden + 4 * config.top_k  # a row, then its ids and weights, in 16-bit words
        self.places = group.size * config.max_tokens
        words = 64 + 2 * self.places * self.columns
        with tempfile.NamedTemporaryFile() as file:
            os.truncate(file.name, 2 * words)
            paths = group.all_gather_object(file.name)
            self.memory = [torch.from_file(path, shared=True, size=words, dtype=torch.int16) for path in paths]
            group.barrier()
        self.mailboxes = torch.tensor([memory.data_ptr() for memory in self.memory])
        self.flags = self.memory[self.rank][:64].view(torch.int32)
        self.inbox, self.returns = self.memory[self.rank][64:].view(2, self.places, self.columns)
        self.clear(group)

    def clear(self, group):
        self.flags.zero_()
        group.barrier()

    def meets(self, rows):
        return False

    def send(self, rows, peers, places):
        counter, offsets = torch.zeros(1, dtype=torch.int32), 2 * (64 + places * self.columns)
        arguments = (self.mailboxes, peers.contiguous(), offsets, rows.shape[1], counter, len(rows))
        push[(len(rows),)](rows.contiguous(), *arguments, TILE=8192, MEETS=self.meets(rows))

    def signal(self, kind):
        raise_flags[(1,)](self.mailboxes, kind + self.rank, self.calls, self.ranks, self.release, self.scope)

    def wait(self, kind):
        await_flags[(1,)](self.flags[kind:], self.calls, self.ranks, self.acquire)

    def dispatch(self, x, topk_ids, topk_weights):
        config, local_experts = self.config, self.config.num_experts // self.ranks
        self.calls += 1
        goes_to = (topk_ids[:, :, None] // local_experts == torch.arange(self.ranks)).any(1)
        tokens, peers = goes_to.nonzero().T
        parts = (x, topk_ids.int(), topk_weights)
        rows = torch.cat([part.contiguous().view(torch.int16) for part in parts], 1)[tokens]
        self.send(rows, peers, self.rank * config.max_tokens + (goes_to.cumsum(0) - 1)[tokens, peers])
        for peer, count in enumerate(goes_to.sum(0).tolist()):
            self.memory[peer][:64].view(torch.int32)[COUNTED + self.rank] = count
        self.signal(DISPATCHED)
        self.wait(DISPATCHED)

        counts = self.flags[COUNTED : COUNTED + self.ranks]
        places = (torch.arange(config.max_tokens) < counts[:, None]).flatten().nonzero()[:, 0]
        rows, ids, weights = self.read(places).split([config.hidden, 2 * config.top_k, 2 * config.top_k], 1)
        ids = ids.contiguous().view(torch.int32).long() - self.rank * local_experts
        return ep.Dispatched(
            rows=rows.view(config.dtype),
            topk_ids=ids.where((ids >= 0) & (ids < local_experts), -1),
            topk_weights=weights.contiguous().view(torch.float32),
            num_rows=len(places),
            handle=(goes_to, places),
        )

    def read(self, places):
        return self.inbox[places]

    def combine(self, y, handle):
        goes_to, places = handle
        capacity = self.config.max_tokens
        self.send(y.view(torch.int16), places // capacity, self.places + self.rank * capacity + places % capacity)
        self.signal(RETURNED)
        self.wait(RETURNED)
        tokens, peers = goes_to.nonzero().T
        rows = self.returns[peers * capacity + (goes_to.cumsum(0) - 1)[tokens, peers], : self.config.hidden]
        out = torch.zeros(len(goes_to), self.config.hidden).index_add_(0, tokens, rows.view(y.dtype).float())
        return out.to(y.dtype)

    def close(self):
        self.memory = self.flags = self.inbox = self.returns = None


class RelaxedFlag(Mailbox):
    release = "relaxed"


class RelaxedPoll(Mailbox):
    acquire = "relaxed"


class GpuScope(Mailbox):
    scope = "gpu"


class ClearsFlagsLate(Mailbox):
    def clear(self, group):
        self.flags.zero_()


class OneAreaForBothDirections(Mailbox):
    """A fast peer's returned rows land on rows that this rank has yet to read."""

    def __init__(self, group, config):
        super().__init__(group, config)
        self.returns, self.places = self.inbox, 0


class AwaitsTwoRanks(Mailbox):
    def wait(self, kind):
        await_flags[(1,)](self.flags[kind:], self.calls, 2, self.acquire)


class RelaxedWhenLarge(Mailbox):
    def dispatch(self, x, topk_ids, topk_weights):
        self.release = "relaxed" if len(x) > 128 else "release"
        return super().dispatch(x, topk_ids, topk_weights)


class RelaxedForTopOne(Mailbox):
    def dispatch(self, x, topk_ids, topk_weights):
        self.release = "relaxed" if self.config.top_k == 1 else "release"
        return super().dispatch(x, topk_ids, topk_weights)


class SkipsIdleCombine(Mailbox):
    """A rank that sent nothing awaits nothing, and so does not learn that its peers have read their counts."""

    def combine(self, y, handle):
        self.expects_rows = bool(handle[0].any())
        return super().combine(y, handle)

    def wait(self, kind):
        if kind == DISPATCHED or self.expects_rows:
            super().wait(kind)


class AllBlocksMeet(Mailbox):
    def meets(self, rows):
        return True


class FewBlocksMeet(Mailbox):
    def meets(self, rows):
        return len(rows) <= 64
