"""The byte model: what one dispatch or combine moves, given every rank's expert ids.

The rows on the links inside a node (scale-up) and between nodes (scale-out) follow from the backend's `Wire`.
Combine takes the paths of dispatch backwards. The least bytes and the memory floor are the same for every wire.

Byte counts are of rows, with their scales and payloads. Ids and weights are kept apart, in `routing_bytes`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from ep.contract.errors import InputError
from ep.contract.expert_map import ExpertMap, ExpertsByRank
from ep.contract.layout import LAYOUTS, Layout
from ep.contract.row_format import COMBINE_FORMATS, DTYPE_BYTES, ROW_FORMATS, RowFormat
from ep.contract.wire import Direction, Rows, Wire, native_wire

_ID_BYTES, _WEIGHT_BYTES = 4, 4  # of one slot: an int32 and a float32

RankIds = np.ndarray | Sequence[np.ndarray]  # each rank's expert ids, as [its tokens, top_k]


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """The fields of `ep.Config` that decide traffic, without torch. `exact` is dispatch's option."""

    num_experts: int
    hidden: int
    layout: str = "rank"
    mode: str = "throughput"
    dtype: str = "bfloat16"
    fp8: bool = False
    scale_format: str = "fp32"
    combine_format: str | None = None
    payload_bytes: Sequence[int] = ()
    ranks_per_node: int | None = None  # None: one node
    max_tokens: int | None = None  # None: the most tokens that any rank has
    expert_map: ExpertsByRank | None = None
    active: tuple[bool, ...] | None = None  # the mask of `set_active_ranks`
    exact: bool = True

    @classmethod
    def from_config(cls, config: Any, *, exact: bool = True) -> "Exchange":
        values = config.to_json() | {"exact": exact}
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    @property
    def sync_free(self) -> bool:
        return self.mode == "latency" or not self.exact

    @property
    def quantisation(self) -> RowFormat | None:
        return ROW_FORMATS[self.scale_format] if self.fp8 else None

    @property
    def recv_layout(self) -> Layout:
        return LAYOUTS[self.layout]

    @property
    def plain_row_bytes(self) -> int:
        """One row in `dtype`."""
        return self.hidden * DTYPE_BYTES[self.dtype]

    def row_bytes(self, direction: Direction) -> int:
        """One row as it travels, with its scales and, in dispatch, its payloads."""
        if direction == "dispatch":
            row_bytes = self.quantisation.row_bytes(self.hidden) if self.quantisation else self.plain_row_bytes
            return row_bytes + sum(self.payload_bytes)
        if self.combine_format:
            return COMBINE_FORMATS[self.combine_format].row_bytes(self.hidden)
        return self.plain_row_bytes


@dataclass(frozen=True, kw_only=True, eq=False)
class Routes:
    """Row counts, which both directions share. Matrices are [from rank, to rank] as dispatch sends them."""

    top_k: int
    tokens: np.ndarray  # [ranks]
    routed_tokens: np.ndarray  # [ranks] those with a slot in use
    expert_slots: np.ndarray  # [experts]
    rank_tokens: np.ndarray  # [ranks, ranks] tokens that chose any expert of a rank
    rank_slots: np.ndarray  # [ranks, ranks]
    node_tokens: np.ndarray  # [ranks, nodes] tokens that chose any expert of a node


@dataclass(frozen=True, kw_only=True, eq=False)
class Traffic:
    """One direction's traffic. The matrices count rows, as [sender, receiver]. The vectors are each rank's bytes."""

    row_bytes: int
    routing_bytes: int  # ids and weights that go with each row over a link, on top of row_bytes
    scale_up_rows: np.ndarray
    scale_out_rows: np.ndarray
    logical_bytes: np.ndarray  # the rows that a rank's experts get (or give back), local ones included
    floor_bytes: np.ndarray  # inputs read once plus outputs written once
    # What the busiest link of each kind carries at least, whichever way a backend sends its rows from rank to rank.
    least_scale_up_bytes: int
    least_scale_out_bytes: int

    @property
    def scale_up_sent(self) -> np.ndarray:
        return self.scale_up_rows.sum(axis=1) * self.row_bytes

    @property
    def scale_up_received(self) -> np.ndarray:
        return self.scale_up_rows.sum(axis=0) * self.row_bytes

    @property
    def scale_out_sent(self) -> np.ndarray:
        return self.scale_out_rows.sum(axis=1) * self.row_bytes

    @property
    def scale_out_received(self) -> np.ndarray:
        return self.scale_out_rows.sum(axis=0) * self.row_bytes

    def busiest(self) -> dict[str, int]:
        """The byte fields of a measurement: the busiest rank's, in the busier direction of each link."""
        up = np.maximum(self.scale_up_sent, self.scale_up_received)
        out = np.maximum(self.scale_out_sent, self.scale_out_received)
        counts = {"logical": self.logical_bytes, "wire": up + out, "scale_up": up, "scale_out": out}
        return {f"{name}_bytes": int(values.max()) for name, values in counts.items()}


def expert_ranks(num_experts: int, ranks: int) -> np.ndarray:
    """The rank that holds each expert."""
    return ExpertMap(num_experts, ranks).ranks_of(np.arange(num_experts)).astype(np.int32)


def count_routes(ids: RankIds, exchange: Exchange) -> Routes:
    """Count where tokens go. `ids` has one [tokens, top_k] array for each rank; those of a masked rank are not sent."""
    ranks, experts = len(ids), exchange.num_experts
    per_node = min(exchange.ranks_per_node or ranks, ranks)
    if ranks % per_node:
        raise InputError(f"{ranks} ranks do not make whole nodes of {per_node}")
    nodes = ranks // per_node
    active = exchange.active or (True,) * ranks
    if len(active) != ranks:
        raise InputError(f"the mask has {len(active)} ranks, but the routing has {ranks}")
    destinations_of = _destinations(exchange, ranks)

    tokens = np.zeros(ranks, np.int64)
    routed_tokens = np.zeros(ranks, np.int64)
    expert_slots = np.zeros(experts, np.int64)
    rank_tokens = np.zeros((ranks, ranks), np.int64)
    rank_slots = np.zeros((ranks, ranks), np.int64)
    node_tokens = np.zeros((ranks, nodes), np.int64)
    for rank in range(ranks):
        rank_ids = np.asarray(ids[rank])
        if rank_ids.size == 0 or not active[rank]:
            continue
        _check_ids(rank_ids, experts)
        # The first bin takes the unused slots.
        expert_slots += np.bincount(rank_ids.ravel().astype(np.int64) + 1, minlength=experts + 1)[1:]
        destinations = np.sort(destinations_of(rank_ids, rank), axis=1)
        tokens[rank] = len(rank_ids)
        routed_tokens[rank] = np.count_nonzero(destinations[:, 0] < ranks)
        rank_slots[rank] = np.bincount(destinations.ravel(), minlength=ranks)[:ranks]
        rank_tokens[rank] = _count_tokens(destinations, ranks)
        node_tokens[rank] = _count_tokens(destinations // per_node, nodes)
    return Routes(
        top_k=np.shape(ids[0])[-1],
        tokens=tokens,
        routed_tokens=routed_tokens,
        expert_slots=expert_slots,
        rank_tokens=rank_tokens,
        rank_slots=rank_slots,
        node_tokens=node_tokens,
    )


def traffic(
    ids: RankIds | Routes,
    exchange: Exchange,
    direction: Direction,
    *,
    wire: Wire | None = None,
    passthrough: bool = False,
) -> Traffic:
    """What `direction` moves. Pass the result of `count_routes` as `ids` to count once for both directions.

    Without a `wire`, rows travel as in the native kernels. With `passthrough`, dispatch is given quantised rows.
    """
    routes = ids if isinstance(ids, Routes) else count_routes(ids, exchange)
    wire = wire or native_wire(exchange.mode, exchange.exact)
    padded_rows = _padded_rows(routes, exchange)
    if wire.forwards:
        up, out = _forwarded_rows(routes, wire, padded_rows)
    else:
        up, out = _direct_rows(routes, wire, padded_rows)
    least_up_rows, least_out_rows = _least_rows(routes)

    row_bytes = exchange.row_bytes(direction)
    delivered = routes.rank_slots if exchange.recv_layout.row_per_slot else routes.rank_tokens
    logical = delivered.sum(axis=0) * row_bytes
    # Dispatch need not read a token that goes nowhere, but combine must write its zeros.
    if direction == "dispatch":
        input_row_bytes = row_bytes if passthrough else exchange.plain_row_bytes + sum(exchange.payload_bytes)
        floor = logical + routes.routed_tokens * input_row_bytes
    else:  # whatever format they travel in, the experts' rows and the result are in `dtype`
        floor = (delivered.sum(axis=0) + routes.tokens) * exchange.plain_row_bytes
    slots = 1 if wire.scale_up == "slot" else routes.top_k
    # In the batched layout the weights stay with the sender, if each slot's row comes back to it.
    weights_stay = exchange.recv_layout.batch_per_expert and wire.scale_up == "slot"
    slot_bytes = _ID_BYTES if weights_stay else _ID_BYTES + _WEIGHT_BYTES
    return Traffic(
        row_bytes=row_bytes,
        routing_bytes=slots * slot_bytes if direction == "dispatch" else 0,
        scale_up_rows=up if direction == "dispatch" else up.T,
        scale_out_rows=out if direction == "dispatch" else out.T,
        logical_bytes=logical,
        floor_bytes=floor,
        least_scale_up_bytes=least_up_rows * row_bytes,
        least_scale_out_bytes=int(least_out_rows * row_bytes),
    )


def _destinations(exchange: Exchange, ranks: int) -> Callable[[np.ndarray, int], np.ndarray]:
    """A function of one rank's ids and that rank, which gives the rank that each slot goes to.

    A slot that goes nowhere gets a rank, and so a node, past the real ones.
    """
    expert_map = ExpertMap(exchange.num_experts, ranks, exchange.expert_map)

    def ranks_of(ids: np.ndarray, turns: np.ndarray | int = 0) -> np.ndarray:
        chosen = expert_map.ranks_of(ids, active=exchange.active, turns=turns)
        return np.where(chosen < 0, ranks, chosen).astype(np.int32)

    if expert_map.has_replicas:
        # Which replica serves a slot is the backend's choice. Here the slots take turns, as in the reference.
        return lambda ids, source: ranks_of(ids, source + np.arange(len(ids))[:, None] + np.arange(ids.shape[1]))
    rank_of = ranks_of(np.append(np.arange(exchange.num_experts), -1))  # an id of -1 indexes the extra last entry
    return lambda ids, source: rank_of[ids]


def _padded_rows(routes: Routes, exchange: Exchange) -> np.ndarray:
    """The rows that a padded wire carries, as [from rank, to rank]."""
    active = np.array(exchange.active or [True] * len(routes.tokens))
    return np.outer(active, active) * (exchange.max_tokens or int(routes.tokens.max()))


def _rank_rows(routes: Routes, rows: Rows, padded_rows: np.ndarray) -> np.ndarray:
    """The rows that dispatch sends, as [from rank, to rank]."""
    if rows == "padded":
        return padded_rows
    return routes.rank_slots if rows == "slot" else routes.rank_tokens


def _node_rows(routes: Routes, rows: Rows, padded_rows: np.ndarray) -> np.ndarray:
    """The rows that dispatch sends, as [from rank, to node]."""
    if rows == "padded":
        return padded_rows.reshape(*routes.node_tokens.shape, -1).max(axis=2)
    if rows == "slot":
        return routes.rank_slots.reshape(*routes.node_tokens.shape, -1).sum(axis=2)
    return routes.node_tokens


def _forwarded_rows(routes: Routes, wire: Wire, padded_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Dispatch's scale-up and scale-out rows, where a row enters another node at one rank."""
    ranks, nodes = routes.node_tokens.shape
    per_node = ranks // nodes
    rank = np.arange(ranks)
    local_index = rank % per_node

    # Inside a node, a row comes from the rank that has its source's local index, whichever node the source is on.
    by_source = _rank_rows(routes, wire.scale_up, padded_rows).reshape(nodes, per_node, ranks)
    forwarder = (rank - local_index) + np.arange(per_node)[:, None]  # [source's local index, receiver]
    up = np.zeros((ranks, ranks), np.int64)
    up[forwarder, rank] = by_source.sum(axis=0)
    np.fill_diagonal(up, 0)

    # Between nodes, a rank sends only to the ranks that have its own local index.
    peer = np.arange(nodes) * per_node + local_index[:, None]  # [sender, node]
    out = np.zeros((ranks, ranks), np.int64)
    out[rank[:, None], peer] = _node_rows(routes, wire.scale_out, padded_rows)
    np.fill_diagonal(out, 0)
    return up, out


def _direct_rows(routes: Routes, wire: Wire, padded_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Dispatch's scale-up and scale-out rows, where every row goes straight to the rank that needs it."""
    ranks, nodes = routes.node_tokens.shape
    node = np.arange(ranks) // (ranks // nodes)
    same_node = node[:, None] == node
    up = np.where(same_node, _rank_rows(routes, wire.scale_up, padded_rows), 0)
    np.fill_diagonal(up, 0)
    return up, np.where(same_node, 0, _rank_rows(routes, wire.scale_out, padded_rows))


def _least_rows(routes: Routes) -> tuple[int, float]:
    """The fewest rows on the busiest rank's scale-up link, and on its scale-out link, in the busier direction.

    No one wire need reach both. Scale-up carries the least if nothing is forwarded. Scale-out does if each token enters
    a node once, and the node's ranks share that load evenly.
    """
    ranks, nodes = routes.node_tokens.shape
    per_node = ranks // nodes
    by_node = routes.rank_tokens.reshape(nodes, per_node, nodes, per_node)
    inside = by_node[np.arange(nodes), :, np.arange(nodes), :]  # [node, from local index, to local index]
    inside = inside * (1 - np.eye(per_node, dtype=np.int64))  # what a rank keeps crosses no link
    between = routes.node_tokens.reshape(nodes, per_node, nodes).sum(axis=1)  # [from node, to node]
    np.fill_diagonal(between, 0)
    up_rows = max(inside.sum(axis=1).max(), inside.sum(axis=2).max())
    out_rows = max(between.sum(axis=0).max(), between.sum(axis=1).max())
    return int(up_rows), float(out_rows / per_node)


def _check_ids(ids: np.ndarray, experts: int) -> None:
    for extreme in (ids.min(), ids.max()):
        if not -1 <= extreme < experts:
            raise InputError(f"the routing has expert id {extreme}, but ids run from -1 to {experts - 1}")


def _count_tokens(destinations: np.ndarray, count: int) -> np.ndarray:
    """How many tokens go to each destination below `count`. Each token's row of `destinations` must be sorted."""
    is_first = np.ones(destinations.shape, bool)
    is_first[:, 1:] = destinations[:, 1:] != destinations[:, :-1]
    return np.bincount(destinations[is_first], minlength=count)[:count]
