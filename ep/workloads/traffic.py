"""The byte model: what one dispatch or combine moves, given every rank's expert ids.

Inside a node (scale-up) a token crosses to each other rank once, except in latency mode with the expert layout,
where it crosses once for each slot. Between nodes (scale-out) it crosses once for each other node that it needs, to
the rank with the same local index, which forwards it inside that node. Sync-free calls do not know the counts, so
they send `max_tokens` rows to every other node. Combine takes the same paths backwards.

Byte counts are row payload, FP8 scales included. Ids and weights are kept apart, in `routing_bytes`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np

from ep.contract.errors import InputError
from ep.contract.experts import first_expert

Direction = Literal["dispatch", "combine"]

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
_SCALE_GROUP = 128
_SLOT_BYTES = 8  # an int32 id and a float32 weight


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
    ranks_per_node: int | None = None  # None: one node
    max_tokens: int | None = None  # None: the most tokens that any rank has
    exact: bool = True

    @classmethod
    def from_config(cls, config: Any, *, exact: bool = True) -> "Exchange":
        values = config.to_json() | {"exact": exact}
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    @property
    def sync_free(self) -> bool:
        return self.mode == "latency" or not self.exact

    def row_bytes(self, direction: Direction) -> int:
        """One row's payload. Combine's rows are never FP8."""
        if direction == "combine" or not self.fp8:
            return self.hidden * DTYPE_BYTES[self.dtype]
        groups = -(-self.hidden // _SCALE_GROUP)
        return self.hidden + 4 * (groups if self.scale_format == "fp32" else -(-groups // 4))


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
    """One direction's traffic. Matrices are rows [sender, receiver]; the rest is bytes for each rank."""

    row_bytes: int
    routing_bytes: int  # ids and weights that go with each row over a link, on top of row_bytes
    scale_up_rows: np.ndarray
    scale_out_rows: np.ndarray
    logical_bytes: np.ndarray  # the rows that a rank's experts get (or give back), local ones included
    floor_bytes: np.ndarray  # inputs read once plus outputs written once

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
    firsts = [first_expert(rank, num_experts, ranks) for rank in range(ranks + 1)]
    return np.repeat(np.arange(ranks, dtype=np.int32), np.diff(firsts))


def count_routes(
    ids: np.ndarray | Sequence[np.ndarray], exchange: Exchange, placement: np.ndarray | None = None
) -> Routes:
    """Count where tokens go. `ids` has one [tokens, top_k] array for each rank; `placement` is each expert's rank."""
    ranks, experts = len(ids), exchange.num_experts
    per_node = min(exchange.ranks_per_node or ranks, ranks)
    if ranks % per_node:
        raise InputError(f"{ranks} ranks do not make whole nodes of {per_node}")
    nodes = ranks // per_node
    # An id of -1 indexes the extra last entry: a rank, and so a node, past the real ones.
    rank_of = np.append(expert_ranks(experts, ranks) if placement is None else placement, ranks).astype(np.int32)
    expert_slots = np.zeros(experts + 1, np.int64)
    tokens, routed = np.zeros((2, ranks), np.int64)
    rank_tokens, rank_slots = np.zeros((2, ranks, ranks), np.int64)
    node_tokens = np.zeros((ranks, nodes), np.int64)
    for rank in range(ranks):
        own = np.asarray(ids[rank])
        if own.size == 0:
            continue
        if own.min() < -1 or own.max() >= experts:
            wrong = own.min() if own.min() < -1 else own.max()
            raise InputError(f"the routing has expert id {wrong}, but ids run from -1 to {experts - 1}")
        expert_slots += np.bincount(own.ravel().astype(np.int64) + 1, minlength=experts + 1)
        targets = np.sort(rank_of[own], axis=1)
        tokens[rank], routed[rank] = len(own), np.count_nonzero(targets[:, 0] < ranks)
        rank_slots[rank] = np.bincount(targets.ravel(), minlength=ranks)[:ranks]
        rank_tokens[rank] = _count_once(targets, ranks)
        node_tokens[rank] = _count_once(targets // per_node, nodes)
    return Routes(
        top_k=np.shape(ids[0])[-1], tokens=tokens, routed_tokens=routed, expert_slots=expert_slots[1:],
        rank_tokens=rank_tokens, rank_slots=rank_slots, node_tokens=node_tokens,
    )  # fmt: skip


def traffic(ids: np.ndarray | Sequence[np.ndarray] | Routes, exchange: Exchange, direction: Direction) -> Traffic:
    """What `direction` moves. Pass the result of `count_routes` as `ids` to count once for both directions."""
    routes = ids if isinstance(ids, Routes) else count_routes(ids, exchange)
    ranks, nodes = routes.node_tokens.shape
    per_node = ranks // nodes
    delivered = routes.rank_slots if exchange.layout == "expert" else routes.rank_tokens
    row_for_each_slot = exchange.layout == "expert" and exchange.mode == "latency"
    crossing = routes.rank_slots if row_for_each_slot else routes.rank_tokens
    rank = np.arange(ranks)

    # A receiver hears from one rank of its own node for all the sources that have that rank's local index.
    up = np.zeros((ranks, ranks), np.int64)
    forwarder = rank // per_node * per_node + np.arange(per_node)[:, None]
    up[forwarder, rank] = crossing.reshape(nodes, per_node, ranks).sum(axis=0)
    np.fill_diagonal(up, 0)

    out = np.zeros((ranks, ranks), np.int64)
    peer = np.arange(nodes) * per_node + (rank % per_node)[:, None]
    out[rank[:, None], peer] = (
        (exchange.max_tokens or routes.tokens.max()) if exchange.sync_free else routes.node_tokens
    )
    np.fill_diagonal(out, 0)

    row_bytes = exchange.row_bytes(direction)
    logical = delivered.sum(axis=0) * row_bytes
    # Dispatch need not read a token that goes nowhere, but combine must write its zeros.
    own_rows = routes.routed_tokens if direction == "dispatch" else routes.tokens
    slots = 1 if row_for_each_slot else routes.top_k
    return Traffic(
        row_bytes=row_bytes,
        routing_bytes=slots * _SLOT_BYTES if direction == "dispatch" else 0,
        scale_up_rows=up if direction == "dispatch" else up.T,
        scale_out_rows=out if direction == "dispatch" else out.T,
        logical_bytes=logical,
        floor_bytes=logical + own_rows * exchange.row_bytes("combine"),
    )


def _count_once(targets: np.ndarray, count: int) -> np.ndarray:
    """How many rows of `targets`, each sorted, hold each value below `count`."""
    first = np.ones(targets.shape, bool)
    first[:, 1:] = targets[:, 1:] != targets[:, :-1]
    return np.bincount(targets[first], minlength=count)[:count]
