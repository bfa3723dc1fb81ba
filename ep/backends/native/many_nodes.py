"""Dispatch and combine across nodes.

A token crosses the network once for each other node that it needs, to the rank with the same index there, which
passes it on through peer memory as one more segment of its own tokens. Combine retraces that path, and sums inside
a node before it crosses back.

Ids and weights go first, in one message of fixed size, so that the plan is made while rows travel. Rows go in pieces,
which take the lanes in turn, and each piece is passed on while the next is still on the network.

Split or not, sending a call starts its messages and receiving it waits for them.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from ep.backends.native.endpoint import Delivery, Endpoint, is_aligned, token_range
from ep.backends.native.formats import RowKind
from ep.backends.native.handle import Crossing, Pieces
from ep.backends.native.transfer import CombineInputs, DispatchInputs
from ep.contract.dispatched import Dispatched
from ep.contract.rounding import ceil_div, round_up
from ep.kernels.combine import Offer
from ep.transport.lanes import Lanes

PIECE_BYTES = 8 << 20  # large enough for a NIC's full rate
MAX_PIECES = 4  # unless there are more lanes

_BAD_ID = -2  # stands for any id out of range


@dataclass(kw_only=True, slots=True)
class _SentDispatch:
    endpoint: Endpoint
    lanes: Lanes
    inputs: DispatchInputs
    delivery: Delivery
    payload: Delivery | None
    received: Pieces
    messages: list[list[dist.Work]]  # for each piece, one for each box
    inboxes: list[torch.Tensor]  # rows; scales if they are quantised; and last the payloads, if there are any
    outboxes: list[torch.Tensor]  # kept alive until the messages that read them have been waited for

    def receive(self) -> Dispatched:
        """Pass each piece on inside the node as it arrives, and then do the ROWS phase."""
        endpoint, delivery = self.endpoint, self.delivery
        for piece, messages in enumerate(self.messages):
            for message in messages:
                self.lanes.wait(message, "dispatch (rows)")
            for run in self.received.runs(piece):
                rows = self.inboxes[0][run.box_rows]
                scales = self.inboxes[1][run.box_rows] if delivery.kind.quantisation else None
                first = run.node * endpoint.geometry.segment_tokens + run.first
                endpoint.run("dispatch", endpoint.scatter(delivery, rows, scales, first=first, final=False, wait=False))
                if self.payload:
                    rows = self.inboxes[-1][run.box_rows]
                    passing_on = endpoint.scatter(self.payload, rows, None, first=first, final=False, wait=False)
                    endpoint.run("dispatch", passing_on)
        no_tokens = self.inputs.x[:0]
        signalling = endpoint.scatter(delivery, no_tokens, self.inputs.scales, first=0, final=True, wait=True)
        endpoint.run("dispatch", signalling + endpoint.finish(delivery, wait=False))
        if self.payload:
            endpoint.run("dispatch", endpoint.finish(self.payload, wait=False))
        return delivery.dispatched


@dataclass(kw_only=True, slots=True)
class _SentCombine:
    endpoint: Endpoint
    lanes: Lanes
    node: int
    kind: RowKind
    packed: RowKind | None  # in an FP8 combine, the nodes' sums as they travel
    bias: torch.Tensor | None
    crossing: Crossing
    messages: list[dist.Work]
    inbox: torch.Tensor  # the other nodes' sums for this rank's tokens
    own_sums: torch.Tensor  # this node's
    failures: torch.Tensor  # each partner's failure word
    outboxes: list[torch.Tensor]  # kept alive until the messages that read them have been waited for
    out: torch.Tensor

    def receive(self) -> torch.Tensor:
        """Add up the nodes' sums for each token."""
        endpoint, out = self.endpoint, self.out
        sources = _address_lists(self.crossing.box_rows, self.inbox, endpoint.kernels.node_slots)
        own_offsets = torch.arange(len(out), device=out.device) * (self.packed or self.kind).row_bytes
        sources[:, self.node] = self.own_sums.data_ptr() + own_offsets
        for message in self.messages:
            self.lanes.wait(message, "combine (rows)")
        endpoint.take_failures(self.failures)
        choose = endpoint.kernels.nodes_fp8 if self.packed else endpoint.kernels.nodes
        kernel, grid = choose(self.kind, len(out), is_aligned(self.kind.hidden, out, self.bias))
        tokens = token_range(out, self.bias, grid, first=0, fan_out=endpoint.geometry.segments)
        launch = kernel.bind(grid.blocks, tokens, sources.data_ptr())
        launch()
        return out


class ManyNodes:
    def __init__(self, endpoint: Endpoint) -> None:
        """Collective over the whole group."""
        config, group, geometry = endpoint.config, endpoint.group, endpoint.geometry
        self.endpoint = endpoint
        self.lanes = Lanes(group, geometry.node_size, count=config.num_qps or 1, timeout_s=config.timeout_s)
        self._node = group.rank // geometry.node_size
        self._nodes = geometry.segments
        expert_map = config.experts_on(group.size)
        # Each node's first expert, and then the number of experts.
        bounds = [expert_map.block_start(node * geometry.node_size) for node in range(self._nodes + 1)]
        self._bounds = torch.tensor(bounds, device=group.device)[:, None, None]
        pieces = min(MAX_PIECES, ceil_div(config.max_tokens * geometry.combine_kind.row_bytes, PIECE_BYTES))
        self._piece_count = round_up(pieces, len(self.lanes))
        # Without a host sync, every other node gets `max_tokens` rows. A capture could not copy the tables to the GPU.
        self._padded = self._pieces([config.max_tokens] * self._nodes)
        self._padded.tables(group.device)

    def _pieces(self, node_rows: list[int]) -> Pieces:
        """The pieces for this many rows to or from each node. None of this node's cross the network."""
        return Pieces([0 if node == self._node else rows for node, rows in enumerate(node_rows)], self._piece_count)

    def _new_boxes(self, pieces: Pieces, kind: RowKind) -> list[torch.Tensor]:
        """Room for the rows of `pieces` and, if they are quantised, for their scales."""
        device = self.endpoint.group.device
        row_dtype = torch.uint8 if kind.quantisation else kind.dtype
        boxes = [torch.empty((pieces.total_rows, kind.row_columns), dtype=row_dtype, device=device)]
        if kind.quantisation:
            boxes.append(torch.empty((pieces.total_rows, kind.scale_columns), dtype=kind.scale_dtype, device=device))
        return boxes

    def _send_piece(
        self, piece: int, *, outbox: torch.Tensor, outgoing: Pieces, inbox: torch.Tensor, incoming: Pieces
    ) -> dist.Work:
        out_bytes, out_rows = outgoing.piece(outbox, piece)
        in_bytes, in_rows = incoming.piece(inbox, piece)
        return self.lanes.send_rows(piece % len(self.lanes), out_bytes, out_rows, in_bytes, in_rows)

    def _share_routing(self, ids: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Exchange ids and weights with the partners in the other nodes.

        It returns every segment's ids and the bits of its weights, both [nodes, segment tokens, top_k]; and for each
        [token, node] of this rank, the token's number among those that go to that node, or -1.
        """
        node, nodes = self._node, self._nodes
        tokens, top_k = ids.shape
        segment_tokens = self.endpoint.geometry.segment_tokens
        in_node = (ids >= self._bounds[:-1]) & (ids < self._bounds[1:])
        local_ids = torch.where(in_node, ids - self._bounds[:-1], -1).int()
        needed = in_node.any(2)
        needed[node].fill_(False)
        order = torch.where(needed, needed.cumsum(1) - 1, -1)
        entries = torch.cat([local_ids, weights.view(torch.int32).expand(nodes, tokens, top_k)], 2)
        # Tokens that a node does not need go to a spare row at the end.
        outbox = entries.new_full((nodes, segment_tokens + 1, 2 * top_k), -1)
        outbox.scatter_(1, torch.where(needed, order, segment_tokens)[:, :, None].expand_as(entries), entries)
        # This node's own segment keeps the tokens' order, and a bad id for the plan kernel to flag.
        outbox[node, :tokens] = entries[node]
        outbox[node, :tokens, :top_k].masked_fill_((ids < -1) | (ids >= self.endpoint.config.num_experts), _BAD_ID)
        inbox = torch.empty_like(outbox)
        self.lanes.wait(self.lanes.send_control(0, outbox, inbox), "dispatch (routing)")
        routing = inbox[:, :segment_tokens].unflatten(2, (2, top_k)).permute(2, 0, 1, 3).contiguous()
        return routing[0], routing[1], order.T

    def _plan_crossing(self, inputs: DispatchInputs, segment_ids: torch.Tensor, order: torch.Tensor) -> Crossing:
        if not inputs.exact:
            sent = received = self._padded
        elif inputs.earlier is not None:
            assert inputs.earlier.crossing is not None
            sent, received = inputs.earlier.crossing.sent, inputs.earlier.crossing.received
        else:
            counts = torch.stack([(order >= 0).sum(0), (segment_ids >= 0).any(2).sum(1)])
            self.lanes.synchronize("dispatch (routing)")  # bounded, unlike the wait in the copy to the host
            sent_rows, received_rows = counts.tolist()
            sent, received = self._pieces(sent_rows), self._pieces(received_rows)
        return Crossing(
            box_rows=sent.locate(order),
            ids=inputs.ids.clone(),
            weights=inputs.weights.clone(),
            sent=sent,
            received=received,
        )

    def _pack(
        self, x: torch.Tensor, scales: torch.Tensor | None, kind: RowKind, crossing: Crossing
    ) -> list[torch.Tensor]:
        """Write each token, quantised if asked, into new outboxes, once for each node that needs it."""
        kernels = self.endpoint.kernels
        outboxes = self._new_boxes(crossing.sent, kind)
        targets = [_address_lists(crossing.box_rows, box, kernels.node_slots) for box in outboxes]
        prequantised = scales is not None
        kernel, grid = kernels.pack(kind, prequantised, len(x), is_aligned(kind.hidden, x))
        tokens = token_range(x, scales, grid, first=0, fan_out=self._nodes)
        # Without scales, the kernel does not read the second list.
        launch = kernel.bind(grid.blocks, tokens, targets[0].data_ptr(), targets[-1].data_ptr())
        launch()
        return outboxes

    def send_dispatch(self, inputs: DispatchInputs, split: bool) -> _SentDispatch:
        endpoint = self.endpoint
        segment_ids, segment_weights, order = self._share_routing(inputs.ids, inputs.weights)
        crossing = self._plan_crossing(inputs, segment_ids, order)
        outboxes = self._pack(inputs.x, inputs.scales, inputs.kind, crossing)
        inboxes = self._new_boxes(crossing.received, inputs.kind)
        if inputs.payload is not None and (kind := endpoint.geometry.payload_kind):
            outboxes += self._pack(inputs.payload, None, kind, crossing)
            inboxes += self._new_boxes(crossing.received, kind)
        messages = [
            [
                self._send_piece(piece, outbox=outbox, outgoing=crossing.sent, inbox=inbox, incoming=crossing.received)
                for outbox, inbox in zip(outboxes, inboxes, strict=True)
            ]
            for piece in range(self._piece_count)
        ]

        handle, plan = endpoint.begin_dispatch(segment_ids.flatten(0, 1))
        handle.crossing = crossing
        tell_host = inputs.exact and inputs.earlier is None
        endpoint.run("dispatch", [endpoint.plan(plan, segment_ids, segment_weights, tell_host=tell_host)])
        num_rows = None
        if inputs.exact and inputs.earlier is not None:
            num_rows = inputs.earlier.rows
        elif inputs.exact:
            self.lanes.synchronize("dispatch (counts)")
            endpoint.status.raise_peer_failure()
            num_rows = endpoint.status.num_rows
        delivery = endpoint.allocate_result(handle, plan, inputs, num_rows)
        first = self._node * endpoint.geometry.segment_tokens
        own_segment = endpoint.scatter(delivery, inputs.x, inputs.scales, first=first, final=False, wait=False)
        payload = None
        if inputs.payload is not None:
            payload = endpoint.allocate_payload(delivery, inputs)
            own_segment += endpoint.scatter(payload, inputs.payload, None, first=first, final=False, wait=False)
        endpoint.run("dispatch", own_segment)
        return _SentDispatch(
            endpoint=endpoint,
            lanes=self.lanes,
            inputs=inputs,
            delivery=delivery,
            payload=payload,
            received=crossing.received,
            messages=messages,
            inboxes=inboxes,
            outboxes=outboxes,
        )

    def _gather(self, offer: Offer, inputs: CombineInputs, sums: torch.Tensor, *, first: int, final: bool) -> None:
        """Sum this node's rows for the plan's tokens from `first` on. The bias is added later, with the other nodes."""
        launches = self.endpoint.gather(
            offer, inputs, sums, bias=None, first=first, announce=False, wait=False, final=final
        )
        self.endpoint.run("combine", launches)

    def send_combine(self, inputs: CombineInputs, split: bool) -> _SentCombine:
        endpoint, kind, crossing = self.endpoint, inputs.kind, inputs.handle.crossing
        assert crossing is not None
        segment_tokens = endpoint.geometry.segment_tokens
        (outbox,) = self._new_boxes(crossing.received, inputs.packed or kind)
        (inbox,) = self._new_boxes(crossing.sent, inputs.packed or kind)
        out = torch.empty((len(crossing.ids), kind.hidden), dtype=kind.dtype, device=inputs.y.device)
        offer, staging = endpoint.stage(inputs)
        # Only one block may spin here: NCCL's kernels need room beside it.
        endpoint.run("combine", staging + endpoint.meet(offer, announce=True, wait=True))

        messages = []
        for piece in range(self._piece_count):
            for run in crossing.received.runs(piece):
                first = run.node * segment_tokens + run.first
                self._gather(offer, inputs, outbox[run.box_rows], first=first, final=False)
            messages.append(
                self._send_piece(piece, outbox=outbox, outgoing=crossing.received, inbox=inbox, incoming=crossing.sent)
            )
        own_sums = inbox.new_empty(len(out), inbox.shape[1])
        self._gather(offer, inputs, own_sums, first=self._node * segment_tokens, final=True)
        # The host does not wait for the kernels, so a rank whose node has failed still sends rows. This word says so.
        own_failure, failures = endpoint.failure().repeat(2, self._nodes, 1)
        messages.append(self.lanes.send_control(0, own_failure, failures))
        return _SentCombine(
            endpoint=endpoint,
            lanes=self.lanes,
            node=self._node,
            kind=kind,
            packed=inputs.packed,
            bias=inputs.bias,
            crossing=crossing,
            messages=messages,
            inbox=inbox,
            own_sums=own_sums,
            failures=failures,
            outboxes=[outbox, own_failure],
            out=out,
        )

    def synchronize(self, phase: str) -> None:
        self.lanes.synchronize(phase)

    def close(self) -> None:
        self.lanes.close()


def _address_lists(box_rows: torch.Tensor, box: torch.Tensor, slots: int) -> torch.Tensor:
    """For each token, the address of its row in `box` for each node, or 0; padded to the kernel's `slots`."""
    row_bytes = box.shape[1] * box.itemsize
    addresses = torch.where(box_rows >= 0, box.data_ptr() + box_rows * row_bytes, 0)
    return torch.nn.functional.pad(addresses, (0, slots - box_rows.shape[1])).contiguous()
