"""Dispatch and combine across nodes.

A token crosses the network once for each other node that it needs, to the rank with the same index there, which
passes it on through peer memory as one more segment of its own tokens. Combine retraces that path, and sums inside
a node before it crosses back.

Ids and weights go first, in one message of fixed size, so that the plan is made while rows travel. Rows go in pieces,
each a range of the sender's tokens. Pieces take the lanes in turn, and each is passed on or summed while the next is
still on the network. Only a few are in flight at once, so the boxes that hold them do not grow with the call.

Split or not, sending a call starts all of its messages, and receiving it waits for those still in flight.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.functional import pad

from ep.backends.native.endpoint import Delivery, Endpoint, is_aligned, token_range
from ep.backends.native.formats import RowKind
from ep.backends.native.handle import Crossing, Handle, Pieces
from ep.backends.native.transfer import CombineInputs, DispatchInputs
from ep.contract.dispatched import Dispatched
from ep.kernels.plan import Plan
from ep.transport.lanes import Lanes

_BAD_ID = -2  # stands for any id out of range


class _Routing(NamedTuple):
    """What a rank knows once the nodes have exchanged their ids and weights."""

    ids: torch.Tensor  # of every segment, [nodes, segment tokens, top_k]
    weights: torch.Tensor  # the same for the weights' bits
    # For each [token, node] of this rank, the token's number among those of its piece that go to that node, or -1.
    order: torch.Tensor


class ManyNodes:
    def __init__(self, endpoint: Endpoint) -> None:
        """Collective over the whole group."""
        config, group, geometry = endpoint.config, endpoint.group, endpoint.geometry
        self.endpoint = endpoint
        self.lanes = Lanes(group, geometry.node_size, count=config.num_qps or 1, timeout_s=config.timeout_s)
        self.staging = geometry.staging()
        self.node = group.rank // geometry.node_size
        self.nodes = geometry.segments
        expert_map = config.experts_on(group.size)
        # Each node's first expert, and then the number of experts.
        bounds = [expert_map.block_start(node * geometry.node_size) for node in range(self.nodes + 1)]
        self._bounds = torch.tensor(bounds, device=group.device)[:, None, None]
        token_pieces = np.arange(config.max_tokens) // self.staging.piece_tokens
        self._token_pieces = torch.from_numpy(token_pieces).to(group.device)
        # Without a host sync, every other node gets `max_tokens` rows. A capture could not copy the starts to the GPU.
        self.padded = self.pieces(np.tile(np.bincount(token_pieces), (self.nodes, 1)))
        self.padded.starts(group.device)

    def pieces(self, rows: np.ndarray) -> Pieces:
        """The pieces for so many [nodes, pieces] rows. None of this node's cross the network."""
        rows[self.node] = 0
        return Pieces(np.ascontiguousarray(rows.T), self.staging.in_flight)

    def _by_piece(self, marks: torch.Tensor) -> torch.Tensor:
        """[nodes, tokens] as [nodes, pieces, piece tokens], cut or padded with zeros to that size."""
        pieces, piece_tokens = self.staging.pieces, self.staging.piece_tokens
        return pad(marks, (0, pieces * piece_tokens - marks.shape[1])).reshape(self.nodes, pieces, piece_tokens)

    def piece_tokens(self, piece: int) -> slice:
        return slice(piece * self.staging.piece_tokens, (piece + 1) * self.staging.piece_tokens)

    def first_in_plan(self, node: int, piece: int) -> int:
        """The plan's number for the first token of a node's piece."""
        return node * self.endpoint.geometry.segment_tokens + piece * self.staging.piece_tokens

    def new_boxes(self, pieces: Pieces, kind: RowKind) -> list[torch.Tensor]:
        """Room for the rows of `pieces` and, if they are quantised, for their scales."""
        device = self.endpoint.group.device
        row_dtype = torch.uint8 if kind.quantisation else kind.dtype
        boxes = [torch.empty((pieces.box_rows, kind.row_columns), dtype=row_dtype, device=device)]
        if kind.quantisation:
            boxes.append(torch.empty((pieces.box_rows, kind.scale_columns), dtype=kind.scale_dtype, device=device))
        return boxes

    def send_piece(
        self, piece: int, *, outbox: torch.Tensor, outgoing: Pieces, inbox: torch.Tensor, incoming: Pieces
    ) -> dist.Work:
        out_bytes, out_rows = outgoing.piece(outbox, piece)
        in_bytes, in_rows = incoming.piece(inbox, piece)
        return self.lanes.send_rows(piece % len(self.lanes), out_bytes, out_rows, in_bytes, in_rows)

    def _share_routing(self, ids: torch.Tensor, weights: torch.Tensor) -> _Routing:
        """Exchange ids and weights with the partners in the other nodes."""
        node, nodes = self.node, self.nodes
        tokens, top_k = ids.shape
        segment_tokens = self.endpoint.geometry.segment_tokens
        in_node = (ids >= self._bounds[:-1]) & (ids < self._bounds[1:])
        local_ids = torch.where(in_node, ids - self._bounds[:-1], -1).int()
        needed = in_node.any(2)
        needed[node].fill_(False)
        order = torch.where(needed, self._by_piece(needed).cumsum(2).flatten(1)[:, :tokens] - 1, -1)
        entries = torch.cat([local_ids, weights.view(torch.int32).expand(nodes, tokens, top_k)], 2)
        # A node's tokens close up inside each piece. Those that it does not need go to a spare row at the end.
        places = torch.where(needed, order + self._token_pieces[:tokens] * self.staging.piece_tokens, segment_tokens)
        outbox = entries.new_full((nodes, segment_tokens + 1, 2 * top_k), -1)
        outbox.scatter_(1, places[:, :, None].expand_as(entries), entries)
        # This node's own segment keeps the tokens' order, and a bad id for the plan kernel to flag.
        outbox[node, :tokens] = entries[node]
        outbox[node, :tokens, :top_k].masked_fill_((ids < -1) | (ids >= self.endpoint.config.num_experts), _BAD_ID)
        inbox = torch.empty_like(outbox)
        self.lanes.wait(self.lanes.send_control(0, outbox, inbox), "dispatch (routing)")
        routing = inbox[:, :segment_tokens].unflatten(2, (2, top_k)).permute(2, 0, 1, 3).contiguous()
        return _Routing(ids=routing[0], weights=routing[1], order=order.T)

    def _plan_crossing(self, inputs: DispatchInputs, routing: _Routing) -> Crossing:
        order = routing.order
        piece_rows = None
        if not inputs.exact:
            sent = received = self.padded
        elif inputs.earlier is not None:
            assert inputs.earlier.crossing is not None
            sent, received = inputs.earlier.crossing.sent, inputs.earlier.crossing.received
            piece_rows = inputs.earlier.crossing.piece_rows
        else:
            counts = torch.stack([self._by_piece(order.T >= 0), self._by_piece((routing.ids >= 0).any(2))]).sum(3)
            self.lanes.synchronize("dispatch (routing)")  # bounded, unlike the wait in the copy to the host
            piece_rows = counts.cpu()
            sent_rows, received_rows = piece_rows.numpy()
            sent, received = self.pieces(sent_rows), self.pieces(received_rows)
        starts = sent.starts(order.device)[self._token_pieces[: len(order)]]
        return Crossing(
            box_rows=torch.where(order >= 0, starts + order, -1),
            ids=inputs.ids.clone(),
            weights=inputs.weights.clone(),
            sent=sent,
            received=received,
            piece_rows=piece_rows,
        )

    def _plan_rows(self, inputs: DispatchInputs, routing: _Routing) -> tuple[Handle, Plan, int | None]:
        """Plan all segments inside the node. The number is that of the received rows, if the dispatch is exact."""
        endpoint = self.endpoint
        handle, plan = endpoint.begin_dispatch(routing.ids.flatten(0, 1))
        tell_host = inputs.exact and inputs.earlier is None
        endpoint.run("dispatch", [endpoint.plan(plan, routing.ids, routing.weights, tell_host=tell_host)])
        if not inputs.exact:
            return handle, plan, None
        if inputs.earlier is not None:
            return handle, plan, inputs.earlier.rows
        self.lanes.synchronize("dispatch (counts)")
        endpoint.status.raise_peer_failure()
        return handle, plan, endpoint.status.num_rows

    def send_dispatch(self, inputs: DispatchInputs, split: bool) -> "_SentDispatch":
        endpoint, staging = self.endpoint, self.staging
        routing = self._share_routing(inputs.ids, inputs.weights)
        crossing = self._plan_crossing(inputs, routing)
        cargoes = [_Cargo(self, inputs.x, inputs.scales, inputs.kind, crossing)]
        if inputs.payload is not None and (payload_kind := endpoint.geometry.payload_kind):
            cargoes.append(_Cargo(self, inputs.payload, None, payload_kind, crossing))
        sent = _SentDispatch(self, cargoes)
        for piece in range(min(staging.in_flight, staging.pieces)):
            sent.start(piece)

        handle, plan, num_rows = self._plan_rows(inputs, routing)
        handle.crossing = crossing
        cargoes[0].delivery = delivery = endpoint.allocate_result(handle, plan, inputs, num_rows)
        for payload in cargoes[1:]:
            payload.delivery = endpoint.allocate_payload(delivery, inputs)
        for cargo in cargoes:
            cargo.scatter(cargo.rows, cargo.scales, first=self.first_in_plan(self.node, 0))
        for piece in range(staging.in_flight, staging.pieces):
            sent.finish_oldest()
            sent.start(piece)
        return sent

    def send_combine(self, inputs: CombineInputs, split: bool) -> "_SentCombine":
        sent = _SentCombine(self, inputs)
        for piece in range(self.staging.pieces):
            if piece >= self.staging.in_flight:
                sent.finish_oldest()
            sent.start(piece)
        sent.share_failure()
        return sent

    def synchronize(self, phase: str) -> None:
        self.lanes.synchronize(phase)

    def close(self) -> None:
        self.lanes.close()


class _Cargo:
    """What a dispatch carries for each token: its row with any scales, or its payloads."""

    delivery: Delivery  # once the dispatch has been planned

    def __init__(
        self, exchange: ManyNodes, rows: torch.Tensor, scales: torch.Tensor | None, kind: RowKind, crossing: Crossing
    ) -> None:
        self.rows = rows
        self.scales = scales
        self._exchange = exchange
        self._kind = kind
        self._crossing = crossing
        self._outboxes = exchange.new_boxes(crossing.sent, kind)
        self._inboxes = exchange.new_boxes(crossing.received, kind)
        node_slots = exchange.endpoint.kernels.node_slots
        self._targets = [_address_lists(crossing.box_rows, box, node_slots) for box in self._outboxes]

    def send(self, piece: int) -> list[dist.Work]:
        """Write each of a piece's tokens, quantised if asked, once for each node that needs it, and send them."""
        exchange, kind, crossing = self._exchange, self._kind, self._crossing
        in_piece = exchange.piece_tokens(piece)
        rows, scales = self.rows[in_piece], None if self.scales is None else self.scales[in_piece]
        if len(rows):
            aligned = is_aligned(kind.hidden, rows)
            kernel, grid = exchange.endpoint.kernels.pack(kind, scales is not None, len(rows), aligned)
            tokens = token_range(rows, scales, grid, first=in_piece.start, fan_out=exchange.nodes)
            # Without scales, the kernel does not read the second list.
            launch = kernel.bind(grid.blocks, tokens, self._targets[0].data_ptr(), self._targets[-1].data_ptr())
            launch()
        return [
            exchange.send_piece(piece, outbox=outbox, outgoing=crossing.sent, inbox=inbox, incoming=crossing.received)
            for outbox, inbox in zip(self._outboxes, self._inboxes, strict=True)
        ]

    def pass_on(self, piece: int) -> None:
        """Send a piece that has arrived to the ranks of this node."""
        for run in self._crossing.received.runs(piece):
            rows = self._inboxes[0][run.box_rows]
            scales = self._inboxes[1][run.box_rows] if self._kind.quantisation else None
            self.scatter(rows, scales, first=self._exchange.first_in_plan(run.node, piece))

    def scatter(self, rows: torch.Tensor, scales: torch.Tensor | None, *, first: int) -> None:
        endpoint = self._exchange.endpoint
        endpoint.run("dispatch", endpoint.scatter(self.delivery, rows, scales, first=first, final=False, wait=False))


class _SentDispatch:
    def __init__(self, exchange: ManyNodes, cargoes: list[_Cargo]) -> None:
        self._exchange = exchange
        self._cargoes = cargoes
        self._in_flight: deque[tuple[int, list[dist.Work]]] = deque()

    def start(self, piece: int) -> None:
        self._in_flight.append((piece, [message for cargo in self._cargoes for message in cargo.send(piece)]))

    def finish_oldest(self) -> None:
        """Work that follows this on the stream may overwrite the piece's place in the boxes."""
        piece, messages = self._in_flight.popleft()
        for message in messages:
            self._exchange.lanes.wait(message, "dispatch (rows)")
        for cargo in self._cargoes:
            cargo.pass_on(piece)

    def receive(self) -> Dispatched:
        """Pass on the last pieces, and then do the ROWS phase."""
        while self._in_flight:
            self.finish_oldest()
        endpoint, tokens = self._exchange.endpoint, self._cargoes[0]
        launches = endpoint.scatter(tokens.delivery, tokens.rows[:0], tokens.scales, first=0, final=True, wait=True)
        for cargo in self._cargoes:
            launches += endpoint.finish(cargo.delivery, wait=False)
        endpoint.run("dispatch", launches)
        return tokens.delivery.dispatched


class _SentCombine:
    def __init__(self, exchange: ManyNodes, inputs: CombineInputs) -> None:
        """Make the boxes, and do the READY phase."""
        endpoint, staging, crossing = exchange.endpoint, exchange.staging, inputs.handle.crossing
        assert crossing is not None
        self._exchange = exchange
        self._inputs = inputs
        self._crossing = crossing
        self._in_flight: deque[tuple[int, dist.Work]] = deque()

        tokens, travelling = len(crossing.ids), inputs.packed or inputs.kind
        self._out = torch.empty((tokens, inputs.kind.hidden), dtype=inputs.kind.dtype, device=inputs.y.device)
        (self._outbox,) = exchange.new_boxes(crossing.received, travelling)
        (self._inbox,) = exchange.new_boxes(crossing.sent, travelling)  # the other nodes' sums for this rank's tokens
        self._tokens_in_flight = staging.in_flight * staging.piece_tokens
        self._own_sums = self._inbox.new_empty(min(tokens, self._tokens_in_flight), self._inbox.shape[1])
        self._sources = _address_lists(crossing.box_rows, self._inbox, endpoint.kernels.node_slots)
        own_rows = torch.arange(tokens, device=self._out.device) % self._tokens_in_flight
        self._sources[:, exchange.node] = self._own_sums.data_ptr() + own_rows * travelling.row_bytes

        self._offer, launches = endpoint.stage(inputs)
        # Only one block may spin here: NCCL's kernels need room beside it.
        endpoint.run("combine", launches + endpoint.meet(self._offer, announce=True, wait=True))

    def _gather(self, sums: torch.Tensor, *, first: int, final: bool) -> None:
        """Sum this node's rows for the plan's tokens from `first` on. The bias is added later, with the other nodes."""
        endpoint = self._exchange.endpoint
        launches = endpoint.gather(
            self._offer, self._inputs, sums, bias=None, first=first, announce=False, wait=False, final=final
        )
        endpoint.run("combine", launches)

    def start(self, piece: int) -> None:
        """Sum a piece of every segment inside this node, and send the other nodes theirs. The last one signals READ."""
        exchange, crossing = self._exchange, self._crossing
        for run in crossing.received.runs(piece):
            self._gather(self._outbox[run.box_rows], first=exchange.first_in_plan(run.node, piece), final=False)
        message = exchange.send_piece(
            piece, outbox=self._outbox, outgoing=crossing.received, inbox=self._inbox, incoming=crossing.sent
        )
        self._in_flight.append((piece, message))
        in_piece = exchange.piece_tokens(piece)
        own_sums = self._own_sums[in_piece.start % self._tokens_in_flight :][: len(self._out[in_piece])]
        final = piece == exchange.staging.pieces - 1
        if len(own_sums) or final:
            self._gather(own_sums, first=exchange.first_in_plan(exchange.node, piece), final=final)

    def share_failure(self) -> None:
        """The host does not wait for the kernels, so a rank whose node has failed still sends rows. This says so."""
        self._own_failure, self._failures = self._exchange.endpoint.failure().repeat(2, self._exchange.nodes, 1)
        self._failure_message = self._exchange.lanes.send_control(0, self._own_failure, self._failures)

    def finish_oldest(self) -> None:
        """Add up the nodes' sums for a piece's tokens, after which its place in the boxes may be overwritten."""
        exchange, inputs = self._exchange, self._inputs
        piece, message = self._in_flight.popleft()
        exchange.lanes.wait(message, "combine (rows)")
        in_piece = exchange.piece_tokens(piece)
        out, bias = self._out[in_piece], None if inputs.bias is None else inputs.bias[in_piece]
        if len(out):
            kernels = exchange.endpoint.kernels
            choose = kernels.nodes_fp8 if inputs.packed else kernels.nodes
            kernel, grid = choose(inputs.kind, len(out), is_aligned(inputs.kind.hidden, out, bias))
            tokens = token_range(out, bias, grid, first=in_piece.start, fan_out=exchange.nodes)
            launch = kernel.bind(grid.blocks, tokens, self._sources.data_ptr())
            launch()

    def receive(self) -> torch.Tensor:
        while self._in_flight:
            self.finish_oldest()
        self._exchange.lanes.wait(self._failure_message, "combine (rows)")
        self._exchange.endpoint.take_failures(self._failures)
        return self._out


def _address_lists(box_rows: torch.Tensor, box: torch.Tensor, slots: int) -> torch.Tensor:
    """For each token, the address of its row in `box` for each node, or 0; padded to the kernel's `slots`."""
    row_bytes = box.shape[1] * box.itemsize
    addresses = torch.where(box_rows >= 0, box.data_ptr() + box_rows * row_bytes, 0)
    return pad(addresses, (0, slots - box_rows.shape[1])).contiguous()
