"""Dispatch and combine across nodes.

A token crosses the network once for each other node that it needs, to the rank with the same index there, which
passes it on through peer memory as one more segment of its own tokens. Combine retraces that path, and sums inside
a node before it crosses back.

Ids and weights go first, in one message of fixed size, so that the plan is made while rows travel. Rows go in pieces,
dealt round the lanes, and each piece is passed on while the next is still on the network.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from triton import cdiv

from ep.backends.native.geometry import RowKind
from ep.backends.native.handle import Handle
from ep.backends.native.node import NodeEnd, is_aligned, token_range
from ep.contract.dispatched import Dispatched
from ep.contract.experts import first_expert
from ep.transport.lanes import Lanes

PIECE_BYTES = 8 << 20  # large enough for a NIC's full rate
MOST_PIECES = 4  # unless there are more lanes


class Box:
    """The rows that go to, or come from, each node: by piece, then by node, as an all-to-all wants them."""

    def __init__(self, node_rows: list[int], pieces: int) -> None:
        totals = np.array(node_rows)
        self.steps = np.maximum(-(-totals // pieces), 1)
        self.rows = np.diff(np.minimum(np.arange(pieces + 1)[:, None] * self.steps, totals), axis=0)
        self.starts = (self.rows.cumsum() - self.rows.ravel()).reshape(self.rows.shape)
        self.size = sum(node_rows)
        self._tables: tuple[torch.Tensor, torch.Tensor] | None = None

    def piece(self, box: torch.Tensor, piece: int) -> tuple[torch.Tensor, list[int]]:
        """One piece's bytes, and its rows for each node."""
        rows = self.rows[piece].tolist()
        return box.narrow(0, int(self.starts[piece, 0]), sum(rows)).view(torch.uint8), rows

    def runs(self, piece: int) -> Iterator[tuple[int, int, slice]]:
        """For each node in a piece: the node, the run's first row among that node's, and its rows in the box."""
        for node, (start, rows) in enumerate(zip(self.starts[piece].tolist(), self.rows[piece].tolist(), strict=True)):
            if rows:
                yield node, piece * int(self.steps[node]), slice(start, start + rows)

    def tables(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        if self._tables is None:
            self._tables = torch.from_numpy(self.steps).to(device), torch.from_numpy(self.starts).to(device)
        return self._tables

    def locate(self, order: torch.Tensor) -> torch.Tensor:
        """The row in the box for each [token, node] number among that node's rows; -1 stays."""
        steps, starts = self.tables(order.device)
        number = order.clamp(min=0)
        return torch.where(order >= 0, starts.gather(0, number // steps) + number % steps, -1)


@dataclass(kw_only=True)
class Crossing:
    ids: torch.Tensor
    weights: torch.Tensor
    places: torch.Tensor  # [tokens, nodes]: the token's row in `sent`, or -1
    sent: Box
    received: Box


class ManyNodes:
    def __init__(self, end: NodeEnd) -> None:
        """Collective over the whole group."""
        config, group, geometry = end.config, end.group, end.geometry
        self.end = end
        self.lanes = Lanes(group, geometry.node_size, config.num_qps or 1, config.timeout_s)
        self._node = group.rank // geometry.node_size
        self._others = [int(node != self._node) for node in range(geometry.segments)]
        firsts = range(0, group.size + 1, geometry.node_size)
        bounds = [first_expert(rank, config.num_experts, group.size) for rank in firsts]
        self._bounds = torch.tensor(bounds, device=group.device)[:, None, None]
        pieces = min(MOST_PIECES, cdiv(config.max_tokens * config.hidden * config.dtype.itemsize, PIECE_BYTES))
        self._pieces = cdiv(pieces, len(self.lanes)) * len(self.lanes)
        self._full = Box([config.max_tokens * other for other in self._others], self._pieces)
        self._full.tables(group.device)

    def _share_routing(self, ids: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Every segment's ids and weights, [2, nodes, tokens, top_k]; and each token's number in each outbox."""
        node, nodes, (tokens, top_k) = self._node, len(self._others), ids.shape
        length = self.end.geometry.segment_tokens
        theirs = (ids >= self._bounds[:-1]) & (ids < self._bounds[1:])
        local = torch.where(theirs, ids - self._bounds[:-1], -1).int()
        needed = theirs.any(2)
        needed[node].fill_(False)
        order = torch.where(needed, needed.cumsum(1) - 1, -1)
        entries = torch.cat([local, weights.view(torch.int32).expand(nodes, tokens, top_k)], 2)
        # Tokens that a node does not need go to a spare row.
        outbox = entries.new_full((nodes, length + 1, 2 * top_k), -1)
        outbox.scatter_(1, torch.where(needed, order, length)[:, :, None].expand_as(entries), entries)
        # This node's own segment keeps the tokens' order, and a bad id for the plan kernel to flag.
        outbox[node, :tokens] = entries[node]
        outbox[node, :tokens, :top_k].masked_fill_((ids < -1) | (ids >= self.end.config.num_experts), -2)
        inbox, ones = torch.empty_like(outbox), [1] * nodes
        self.lanes.wait(self.lanes.swap(0, outbox, ones, inbox, ones, payload=False), "dispatch (routing)")
        return inbox[:, :length].unflatten(2, (2, top_k)).permute(2, 0, 1, 3).contiguous(), order.T

    def _addresses(self, places: torch.Tensor, box: torch.Tensor) -> torch.Tensor:
        """The kernels' list of addresses for each token."""
        addresses = torch.where(places >= 0, box.data_ptr() + places * (box.shape[1] * box.itemsize), 0)
        return torch.nn.functional.pad(addresses, (0, self.end.kernels.node_slots - places.shape[1])).contiguous()

    def _boxes(self, box: Box, kind: RowKind) -> list[torch.Tensor]:
        config, device = self.end.config, self.end.group.device
        parts = [(torch.uint8, kind.hidden), (config.scale_dtype, config.scale_columns)]
        return [
            torch.empty((box.size, columns), dtype=dtype, device=device)
            for dtype, columns in (parts if kind.fp8 else [(kind.dtype, kind.hidden)])
        ]

    def dispatch(
        self,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        ids: torch.Tensor,
        weights: torch.Tensor,
        kind: RowKind,
        *,
        exact: bool,
        like: Handle | None = None,
        borrow: bool = False,
        split: bool = False,
    ) -> Callable[[], Dispatched]:
        end, lanes, length = self.end, self.lanes, self.end.geometry.segment_tokens
        routing, order = self._share_routing(ids, weights)
        sent = received = self._full
        if exact and like is not None:
            sent, received = like.crossing.sent, like.crossing.received
        elif exact:
            counts = torch.stack([(order >= 0).sum(0), (routing[0] >= 0).any(2).sum(1)])
            lanes.synchronize("dispatch (routing)")
            sent, received = (Box((rows * self._others).tolist(), self._pieces) for rows in counts.cpu().numpy())
        places = sent.locate(order)
        crossing = Crossing(ids=ids.clone(), weights=weights.clone(), places=places, sent=sent, received=received)

        outboxes, inboxes = self._boxes(sent, kind), self._boxes(received, kind)
        targets = [self._addresses(places, box) for box in outboxes]
        kernel, grid = end.kernels.pack(kind, scales is not None, len(x), is_aligned(kind.hidden, x))
        tokens = token_range(x, scales, 0, len(self._others), grid)
        kernel.bind(grid.blocks, tokens, targets[0].data_ptr(), targets[-1].data_ptr())()
        messages = [
            [
                lanes.swap(piece % len(lanes), *sent.piece(outbox, piece), *received.piece(inbox, piece))
                for outbox, inbox in zip(outboxes, inboxes, strict=True)
            ]
            for piece in range(self._pieces)
        ]

        handle, plan = end.begin(routing[0].flatten(0, 1))
        handle.crossing = crossing
        end.plan(plan, routing[0], routing[1], tell_host=exact and like is None)()
        num_rows = like.rows if exact and like is not None else None
        if exact and like is None:
            lanes.synchronize("dispatch (counts)")
            end.status.raise_peer_failure()
            num_rows = end.status.num_rows
        delivery = end.prepare(handle, plan, kind, num_rows, borrow)
        end.run("dispatch", end.scatter(delivery, x, scales, self._node * length, final=False, wait=False))

        def finish(outboxes: object = outboxes) -> Dispatched:  # they must outlive the messages
            for piece, parts in enumerate(messages):
                for message in parts:
                    lanes.wait(message, "dispatch (rows)")
                for node, first, run in received.runs(piece):
                    given = inboxes[1][run] if kind.fp8 else None
                    at = node * length + first
                    end.run("dispatch", end.scatter(delivery, inboxes[0][run], given, at, final=False, wait=False))
            last = end.scatter(delivery, x[:0], scales, 0, final=True, wait=True)
            end.run("dispatch", last + end.finish(delivery, wait=False))
            return delivery.got

        return finish

    def combine(
        self, y: torch.Tensor, handle: Handle, kind: RowKind, weighted: bool, bias: torch.Tensor | None, split: bool
    ) -> Callable[[], torch.Tensor]:
        end, lanes, length = self.end, self.lanes, self.end.geometry.segment_tokens
        crossing: Crossing = handle.crossing
        (outbox,), (inbox,) = self._boxes(crossing.received, kind), self._boxes(crossing.sent, kind)
        out = torch.empty((len(crossing.ids), kind.hidden), dtype=kind.dtype, device=y.device)
        offer, launches = end.stage(y, handle, kind, weighted)
        # Only one block may spin here: NCCL's kernels need room beside it.
        end.run("combine", launches + end.meet(offer, announce=True, wait=True))

        def gather(sums: torch.Tensor, first: int, final: bool) -> None:
            launches = end.gather(offer, handle, kind, sums, None, first, announce=False, wait=False, final=final)
            end.run("combine", launches)

        messages = []
        for piece in range(self._pieces):
            for node, first, run in crossing.received.runs(piece):
                gather(outbox[run], node * length + first, final=False)
            pieces = *crossing.received.piece(outbox, piece), *crossing.sent.piece(inbox, piece)
            messages.append(lanes.swap(piece % len(lanes), *pieces))
        here = torch.empty_like(out)
        gather(here, self._node * length, final=True)
        # The host does not wait for the kernels, so a rank whose node has failed still sends rows. This word says so.
        ones = [1] * len(self._others)
        told, heard = end.failure().repeat(2, len(ones), 1)
        messages.append(lanes.swap(0, told, ones, heard, ones, payload=False))

        def finish(outbox: object = outbox) -> torch.Tensor:  # it must outlive the messages
            sources = self._addresses(crossing.places, inbox)
            sources[:, self._node] = here.data_ptr() + torch.arange(len(out), device=y.device) * here[:1].nbytes
            for message in messages:
                lanes.wait(message, "combine (rows)")
            end.take_failures(heard)()
            kernel, grid = end.kernels.nodes(kind, len(out), is_aligned(kind.hidden, out, bias))
            kernel.bind(grid.blocks, token_range(out, bias, 0, len(self._others), grid), sources.data_ptr())()
            return out

        return finish

    def synchronize(self, phase: str) -> None:
        self.lanes.synchronize(phase)

    def close(self) -> None:
        self.lanes.close()
