"""Proposes which rank should hold each expert so that load is even. Every rank keeps its number of experts."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ep.analysis.links import Links
from ep.analysis.prediction import predict
from ep.workloads.traffic import Exchange, Routes, expert_ranks

_WORTHWHILE = 1.05  # moving weights is not worth less than this on the busiest rank's load


@dataclass(frozen=True, kw_only=True)
class Placement:
    expert_ranks: list[int]  # the proposed rank of each expert
    within_nodes: bool  # no expert changes node, so scale-out traffic and the gate's groups stay as they are
    moved_experts: int
    rank_imbalance: float  # the busiest rank's slots over the mean, afterwards
    round_trip_us: float
    speedup: float


def imbalance(load: np.ndarray) -> float:
    """The largest over the mean; 1 where there is no load."""
    return float(load.max() / load.mean()) if load.any() else 1.0


def balance(expert_slots: np.ndarray, ranks: int, block: int) -> np.ndarray:
    """Inside each run of `block` ranks: the busiest expert first, to the least busy rank that has room."""
    before = expert_ranks(len(expert_slots), ranks)
    room = np.bincount(before, minlength=ranks)
    after = before.copy()
    for first in range(0, ranks, block):
        experts = np.flatnonzero(before // block == first // block)
        open_ranks = [(0, rank) for rank in range(first, first + block) if room[rank]]
        for expert in experts[np.argsort(-expert_slots[experts], kind="stable")]:
            load, rank = heapq.heappop(open_ranks)
            after[expert] = rank
            room[rank] -= 1
            if room[rank]:
                heapq.heappush(open_ranks, (load + int(expert_slots[expert]), rank))
    return after


def propose_placement(
    expert_slots: np.ndarray, routes: Routes, recount: Callable[[np.ndarray], Routes], exchange: Exchange, links: Links
) -> Placement | None:
    """Balance `expert_slots`, then judge the result on the same tokens as `routes`. None if there is little to gain."""
    ranks, nodes = routes.node_tokens.shape
    current = expert_ranks(len(expert_slots), ranks)
    before_us = predict(routes, exchange, links).round_trip_us
    peak = np.bincount(current, expert_slots).max()
    best = None
    for block in sorted({ranks // nodes, ranks}):
        proposed = balance(expert_slots, ranks, block)
        new_peak = np.bincount(proposed, expert_slots).max()
        if new_peak * _WORTHWHILE >= peak:
            continue
        after = recount(proposed)
        after_us = predict(after, exchange, links).round_trip_us
        if best is None or after_us < best.round_trip_us:
            peak = new_peak
            best = Placement(
                expert_ranks=proposed.tolist(),
                within_nodes=block == ranks // nodes,
                moved_experts=int(np.count_nonzero(proposed != current)),
                rank_imbalance=imbalance(after.rank_slots.sum(axis=0)),
                round_trip_us=after_us,
                speedup=before_us / after_us,
            )
    return best
