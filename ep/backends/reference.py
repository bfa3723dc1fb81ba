"""The contract in plain torch, on torch.distributed's all-to-all. It is written to be read, not to be fast.

A token goes once to each rank that holds one of its experts. There it is a *candidate*, and becomes either one row or
a row for each slot, as the layout says. Combine sums a candidate's rows, and sends the sum back. The batched layout is
the expert layout, spread out after dispatch and gathered again before combine.

A sync-free call cannot size its messages by the routing, so it sends `max_tokens` *places* to every rank, of which
some are empty. An index that is one past the end stands for an empty place or a padding row; see `_take` and `_add_up`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from ep.backends.collectives import Peers
from ep.backends.reference_quantiser import quantise
from ep.backends.reference_ranks import Replicas
from ep.contract.config import MODES, Config
from ep.contract.dispatched import Dispatched
from ep.contract.errors import InputError, StateError, UnsupportedError
from ep.contract.group import Group
from ep.contract.limits import PLACEMENTS, Limits
from ep.contract.rounding import round_up
from ep.contract.row_format import COMBINE_FORMATS, ROW_FORMATS, RowFormat
from ep.contract.validation import (
    INTEGERS,
    agree_on_config,
    check_mask,
    check_payloads,
    check_routing,
    check_rows,
    check_tensor,
)
from ep.contract.wire import Direction, Rows, Wire
from ep.transport.nodes import find_topology


@dataclass(kw_only=True)
class Route:
    """Where one rank's tokens go."""

    tokens: int
    sent: torch.Tensor  # the token in each place that is sent, by destination rank; `tokens` if it is empty
    send_counts: list[int]
    receive_counts: list[int]


@dataclass(kw_only=True)
class Handle:
    """A route, and what it delivered here. The last five fields are those of Dispatched."""

    route: Route
    batch_rows: torch.Tensor | None = None  # in the batched layout, where each row lies, counted through all batches
    candidate: torch.Tensor  # the candidate behind each row
    ids: torch.Tensor
    weights: torch.Tensor
    num_rows: int | torch.Tensor
    counts: torch.Tensor
    offsets: torch.Tensor | None


@dataclass
class Finished:
    """A split call. All of the work is done by the time it starts."""

    result: Any

    def wait(self) -> Any:
        return self.result


class Reference:
    """The `reference` backend."""

    limits = Limits(
        placements=PLACEMENTS,
        layouts=("rank", "expert", "batched"),
        modes=MODES,
        row_order="source",
        live_results=None,
        fp8=tuple(ROW_FORMATS),
        fp8_passthrough=tuple(ROW_FORMATS),
        column_scales=True,
        payloads=True,
        combine_formats=tuple(COMBINE_FORMATS),
        expert_alignment=True,
        borrow=True,
        max_recv_rows=True,
        sync_free=True,
        cached_handle=True,
        bias=True,
        unweighted=True,
        running_counts=True,
        split=True,
        autograd=True,
        expert_maps=True,
        replicas=True,
        rank_masks=True,
        masked_ranks_rejoin=True,
        multi_node_masks=True,
        multi_node=True,
        checks_input=True,
        bounded_waits=True,
        deterministic=True,
        batch_invariant=True,
    )

    def __init__(self, group: Group | dist.ProcessGroup | None, config: Config) -> None:
        self.group = Group.of(group)
        self.config = config
        agree_on_config(self.group, config)
        size, device = self.group.size, self.group.device
        self.limits.require(config, size)
        if config.num_qps == 0:
            topology = find_topology(self.group)
            if topology.domains(config.ranks_per_node) > 1:
                nodes = topology.nodes(config.ranks_per_node)
                raise InputError(f"num_qps=0 means no lanes between nodes, but these ranks are on {nodes} nodes")

        self._replicas = Replicas(config, self.group)
        self._local_experts = len(config.experts_on(size).held_by(self.group.rank))

        # Set on the device, so that a sync-free call needs no host sync; check() reads them.
        self._saw_bad_id = torch.zeros((), dtype=torch.bool, device=device)
        self._overflowed = torch.zeros((), dtype=torch.bool, device=device)
        self._overfilled_batch = torch.zeros((), dtype=torch.bool, device=device)
        self._peers = Peers(self.group, config.timeout_s)
        self._closed = False

    def dispatch(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor | None = None,
        topk_weights: torch.Tensor | None = None,
        *,
        exact: bool = True,
        scales: torch.Tensor | None = None,
        payloads: Sequence[torch.Tensor] | None = None,
        handle: Handle | None = None,
        running_counts: torch.Tensor | None = None,
    ) -> Dispatched:
        self._begin("dispatch")
        config, device = self.config, self.group.device
        tokens = check_rows(config, device, x, scales)
        payloads = check_payloads(config, device, tokens, [] if payloads is None else payloads)
        if running_counts is not None:
            check_tensor("running_counts", running_counts, (self._local_experts,), INTEGERS, device)
        if handle is None:
            ids, weights = check_routing(config, device, tokens, topk_ids, topk_weights)
            handle = self._plan(ids.long(), weights, exact=exact and config.mode == "throughput")
        elif _checked_handle(handle).route.tokens != tokens:
            raise InputError(f"x has {tokens} tokens, but the handle was made for {handle.route.tokens}")

        if config.quantisation and scales is None:
            x, scales = self._quantise_rows(x.detach(), config.quantisation)
        if scales is None:
            rows = self._deliver(x, handle)
        else:
            rows, scales = self._deliver_bytes(x, handle), self._deliver_bytes(scales, handle)
            if config.scale_layout == "column":
                scales = scales.mT.contiguous().mT
        payloads = [self._deliver_bytes(payload, handle) for payload in payloads]
        if isinstance(handle.num_rows, int):
            self.check()  # only now, so that the peers' dispatch is not left waiting
        if running_counts is not None:
            running_counts += handle.counts
        if config.recv_layout.batch_per_expert:
            return Dispatched(
                rows=rows, scales=scales, payloads=payloads, expert_counts=handle.counts.clone(), handle=handle
            )
        return Dispatched(
            rows=rows,
            scales=scales,
            payloads=payloads,
            topk_ids=handle.ids.clone(),
            topk_weights=handle.weights.clone(),
            num_rows=handle.num_rows if isinstance(handle.num_rows, int) else handle.num_rows.clone(),
            expert_counts=handle.counts.clone(),
            expert_offsets=None if handle.offsets is None else handle.offsets.clone(),
            handle=handle,
        )

    def combine(
        self, y: torch.Tensor, handle: Handle, *, weighted: bool = True, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        self._begin("combine")
        config, device, route = self.config, self.group.device, _checked_handle(handle).route
        if handle.batch_rows is None:
            check_tensor("y", y, (len(handle.candidate), config.hidden), (config.dtype,), device)
        else:
            check_tensor("y", y, (*self._batches_shape, config.hidden), (config.dtype,), device)
            y = _take(y.flatten(0, 1), handle.batch_rows)
        if bias is not None:
            check_tensor("bias", bias, (route.tokens, config.hidden), (config.dtype,), device)
        terms = y.float()
        if weighted and config.recv_layout.weighted_combine:
            terms = terms * handle.weights
        partial_sums = _add_up(terms, handle.candidate, sum(route.receive_counts))
        total = _add_up(self._send_back(partial_sums, route), route.sent, route.tokens)
        if bias is not None:
            total = total + bias
        return total.to(config.dtype)

    def start_dispatch(self, *args: Any, **options: Any) -> Finished:
        return _start(self.dispatch, args, options)

    def start_combine(self, *args: Any, **options: Any) -> Finished:
        return _start(self.combine, args, options)

    def set_active_ranks(self, mask: torch.Tensor | Sequence[bool]) -> None:
        """Leave out of later calls the ranks whose entry is False. A rank that masks itself exchanges nothing."""
        self._begin("set_active_ranks")
        active = check_mask(mask, self.group.size)
        self._peers.active = active
        self._replicas.keep_to(active)

    def check(self) -> None:
        """Raise what the sync-free calls could only flag."""
        self._peers.synchronize()
        flags = torch.stack([self._saw_bad_id, self._overflowed, self._overfilled_batch])
        saw_bad_id, overflowed, overfilled_batch = flags.tolist()
        if saw_bad_id:
            raise InputError(f"topk_ids on rank {self.group.rank} has an id outside -1..{self.config.num_experts - 1}")
        if overflowed:
            raise InputError(
                f"rank {self.group.rank} was sent more rows than max_recv_rows={self.config.max_recv_rows}"
            )
        if overfilled_batch:
            raise InputError(
                f"an expert of rank {self.group.rank} was sent more rows than its batch of {self._batches_shape[1]}"
                " holds: in the batched layout, a rank may send an expert at most max_tokens rows"
            )

    def describe(self) -> dict[str, str]:
        if self.group.streams:
            transport = "copy"
        elif self.group.device.type == "cuda":
            transport = "nccl"
        else:
            transport = "gloo"
        return {"transport": transport, "library": f"torch {torch.__version__}"}

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        rows: Rows = "token" if exact and self.config.mode == "throughput" else "padded"
        return Wire(scale_up=rows, scale_out=rows, forwards=False)

    def close(self) -> None:
        self._closed = True

    def __enter__(self) -> "Reference":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, phase: str) -> None:
        if self._closed:
            raise StateError("this backend is closed")
        if self._peers.failure:
            raise StateError(f"only close() works after: {self._peers.failure}")
        self._peers.phase = phase

    def _physical_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """Choose the replica that serves each slot. Taking turns spreads an expert's load evenly."""
        tokens, slots = (torch.arange(count, device=ids.device) for count in ids.shape)
        return self._replicas.physical_ids(ids, turns=self.group.rank + tokens[:, None] + slots)

    def _route(self, ids: torch.Tensor, exact: bool) -> Route:
        if not exact:
            return self._full_route(len(ids))
        ranks = torch.arange(self.group.size, device=ids.device)
        goes_to = (self._replicas.rank_of[ids] == ranks[:, None, None]).any(dim=2)  # [ranks, tokens]
        send_counts = goes_to.sum(dim=1, keepdim=True)
        one_each = [1] * self.group.size
        receive_counts = self._peers.all_to_all(send_counts, one_each, one_each)
        self._peers.synchronize()
        return Route(
            tokens=len(ids),
            sent=goes_to.nonzero()[:, 1],
            send_counts=send_counts[:, 0].tolist(),
            receive_counts=receive_counts[:, 0].tolist(),
        )

    def _full_route(self, tokens: int) -> Route:
        """Every token to every rank, in `max_tokens` places: sizes that are known without a host sync."""
        places = torch.arange(self.config.max_tokens, device=self.group.device).clamp(max=tokens)
        counts = [self.config.max_tokens] * self.group.size
        return Route(tokens=tokens, sent=places.repeat(self.group.size), send_counts=counts, receive_counts=counts)

    def _exchange(self, values: torch.Tensor, route: Route) -> torch.Tensor:
        """Send each token's `values`, and return those of this rank's candidates. An empty place holds zeros."""
        return self._peers.all_to_all(_take(values, route.sent), route.send_counts, route.receive_counts)

    def _send_back(self, sums: torch.Tensor, route: Route) -> torch.Tensor:
        """Send each candidate's float32 sum to its token's rank, and return those that come here."""
        config, counts = self.config, (route.receive_counts, route.send_counts)
        if config.combine_format is None:
            return self._peers.all_to_all(sums.to(config.dtype), *counts).float()
        if sums.requires_grad:
            raise UnsupportedError(
                "FP8 rows carry no gradient: combine under torch.no_grad(), or use no combine_format"
            )
        row_format = COMBINE_FORMATS[config.combine_format]
        rows, scales = self._quantise_sums(sums, row_format)
        values = self._peers.all_to_all(rows.view(torch.uint8), *counts).view(rows.dtype).float()
        scales = self._peers.all_to_all(scales, *counts)
        return values * scales.repeat_interleave(row_format.group, dim=1)[:, : config.hidden]

    def _quantise_rows(self, x: torch.Tensor, row_format: RowFormat) -> tuple[torch.Tensor, torch.Tensor]:
        return quantise(x, row_format)

    def _quantise_sums(self, sums: torch.Tensor, row_format: RowFormat) -> tuple[torch.Tensor, torch.Tensor]:
        return quantise(sums, row_format)

    def _deliver(self, values: torch.Tensor, handle: Handle) -> torch.Tensor:
        """Send each token's `values`, and return those of this rank's rows."""
        rows = _take(self._exchange(values, handle.route), handle.candidate)
        if handle.batch_rows is None:
            return rows
        experts, capacity = self._batches_shape
        batches = rows.new_zeros(experts * capacity + 1, rows.shape[1])  # the extra row takes the padding
        batches[handle.batch_rows] = rows
        return batches[:-1].unflatten(0, (experts, capacity))

    def _deliver_bytes(self, values: torch.Tensor, handle: Handle) -> torch.Tensor:
        """`_deliver` for any dtype and shape, bit for bit. Torch has few operations on types such as FP8."""
        row_shape = values.shape[1:]
        dense = values.detach().clone(memory_format=torch.contiguous_format).flatten()
        delivered = self._deliver(
            dense.view(torch.uint8).view(len(values), row_shape.numel() * values.itemsize), handle
        )
        return delivered.flatten().view(values.dtype).view(*delivered.shape[:-1], *row_shape)

    @property
    def _batches_shape(self) -> tuple[int, int]:
        return self._local_experts, self.config.expert_capacity(self.group.size)

    def _batch_rows(self, experts: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """Where each row of the expert layout lies in the batches. Padding, and what does not fit, lies past them."""
        local_experts, capacity = self._batches_shape
        row_in_batch = torch.arange(len(experts), device=experts.device) - offsets[experts]
        fits = row_in_batch < capacity
        self._overfilled_batch |= ((experts >= 0) & ~fits).any()
        return (experts * capacity + row_in_batch).where((experts >= 0) & fits, local_experts * capacity)

    def _plan(self, ids: torch.Tensor, weights: torch.Tensor, *, exact: bool) -> Handle:
        """Exchange the routing, and work out which candidate each received row is a copy of."""
        config, device, layout = self.config, self.group.device, self.config.recv_layout
        is_bad = (ids < -1) | (ids >= config.num_experts)
        self._saw_bad_id |= is_bad.any()
        ids = self._physical_ids(ids.masked_fill(is_bad, -1))
        route = self._route(ids, exact)

        # Ids travel plus one, so that the zeros of an empty place read as unused slots.
        ids = self._replicas.local_id_of[self._exchange(ids + 1, route) - 1]
        weights = self._exchange(weights, route).where(ids >= 0, 0)
        counts = (ids.reshape(-1, 1) == torch.arange(self._local_experts, device=device)).sum(dim=0)

        # An *item* is what can become a row: a whole candidate, or one of its slots.
        slots = layout.slots_per_row(config.top_k)
        ids, weights = ids.reshape(-1, slots), weights.reshape(-1, slots)
        is_needed = (ids >= 0).any(dim=1)
        offsets = None
        if layout.grouped_by_expert:
            alignment = config.expert_alignment if layout.has_offsets else 1
            row_of_item, offsets = _group_by_expert(ids[:, 0], counts, alignment)
            needed_rows = offsets[-1]
        else:
            row_of_item = is_needed.cumsum(0) - 1
            needed_rows = is_needed.sum()

        capacity = config.recv_capacity(self.group.size)
        if layout.batch_per_expert:  # these are the rows before they are spread out
            capacity = config.max_recv_rows or self.group.size * config.max_tokens * config.top_k
        self._overflowed |= needed_rows > capacity
        size = capacity
        if exact:
            self._peers.synchronize()
            size = min(int(needed_rows), capacity)

        # Items that are not needed, or do not fit, all go to one extra row, which is then dropped.
        item_of_row = torch.full((size + 1,), len(ids), device=device)
        item_of_row[row_of_item.where(is_needed, size).clamp(max=size)] = torch.arange(len(ids), device=device)
        item_of_row = item_of_row[:size]
        row_ids = _take(ids + 1, item_of_row) - 1
        batch_rows = None
        if layout.batch_per_expert and offsets is not None:
            batch_rows = self._batch_rows(row_ids[:, 0], offsets)
        return Handle(
            route=route,
            batch_rows=batch_rows,
            candidate=item_of_row // layout.rows_per_token(config.top_k),
            ids=row_ids.int(),
            weights=_take(weights, item_of_row),
            num_rows=size if exact else needed_rows.clamp(max=size).int(),
            counts=counts.int(),
            offsets=None if offsets is None else offsets.clamp(max=size).int(),
        )


def _group_by_expert(experts: torch.Tensor, counts: torch.Tensor, alignment: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The row of each slot, given its local expert, and each expert's first row. Slots of -1 come after all others."""
    zero = counts.new_zeros(1)
    offsets = torch.cat([zero, round_up(counts, alignment)]).cumsum(0)
    padding_before = offsets - torch.cat([zero, counts]).cumsum(0)
    experts = experts.where(experts >= 0, len(counts))
    row_without_padding = experts.argsort(stable=True).argsort()
    return row_without_padding + padding_before[experts], offsets


def _checked_handle(handle: object) -> Handle:
    if not isinstance(handle, Handle):
        raise InputError(f"the handle must be one that dispatch returned, not {type(handle).__name__}")
    return handle


def _start(call: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Finished:
    if options.pop("stream", None) is not None:
        raise InputError("this backend does not run on a side stream")
    return Finished(call(*args, **options))


def _take(values: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`values[index]`, where one past the end gives zeros."""
    padded = torch.cat([values, values.new_zeros(1, values.shape[1])])
    # The gradient of a gather is a sum, which the contract takes in FP32.
    return (padded.float() if padded.requires_grad else padded).index_select(0, index).to(values.dtype)


def _add_up(terms: torch.Tensor, index: torch.Tensor, size: int) -> torch.Tensor:
    """The sum of the `terms` at each index below `size`. Those at `size` are dropped, whatever they hold."""
    return terms.new_zeros(size + 1, terms.shape[1]).index_add_(0, index, terms)[:size].clone()
