"""What combine, a cached dispatch and the backward pass need to know of a dispatch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ep.contract.rounding import ceil_div


class Run(NamedTuple):
    """One node's rows in one piece."""

    node: int
    first: int  # the run's first row, counted among all of that node's
    box_rows: slice


class Pieces:
    """The order of rows in a box, a tensor that goes to or comes from the other nodes.

    Rows are ordered by piece and then by node, so that each piece is one all-to-all.
    """

    def __init__(self, node_rows: list[int], count: int) -> None:
        totals = np.array(node_rows)
        self.total_rows = sum(node_rows)
        self._steps = np.maximum(ceil_div(totals, count), 1)  # each node's rows in a full piece
        bounds = np.minimum(np.arange(count + 1)[:, None] * self._steps, totals)
        self._rows = np.diff(bounds, axis=0)  # [pieces, nodes], as is the next
        self._starts = self._rows.cumsum().reshape(self._rows.shape) - self._rows
        self._tables: tuple[torch.Tensor, torch.Tensor] | None = None

    def piece(self, box: torch.Tensor, piece: int) -> tuple[torch.Tensor, list[int]]:
        """One piece's bytes, and its number of rows for each node."""
        rows = self._rows[piece].tolist()
        return box.narrow(0, int(self._starts[piece, 0]), sum(rows)).view(torch.uint8), rows

    def runs(self, piece: int) -> Iterator[Run]:
        """The runs of a piece that are not empty."""
        starts = self._starts[piece].tolist()
        for node, rows in enumerate(self._rows[piece].tolist()):
            if rows:
                yield Run(node, piece * int(self._steps[node]), slice(starts[node], starts[node] + rows))

    def tables(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """The steps and starts, which the first call copies to the device."""
        if self._tables is None:
            self._tables = torch.from_numpy(self._steps).to(device), torch.from_numpy(self._starts).to(device)
        return self._tables

    def locate(self, order: torch.Tensor) -> torch.Tensor:
        """Turn each [token, node] number among that node's rows into a row of the box. -1 stays -1."""
        steps, starts = self.tables(order.device)
        number = order.clamp(min=0)
        return torch.where(order >= 0, starts.gather(0, number // steps) + number % steps, -1)


@dataclass(kw_only=True)
class Crossing:
    """Which of a dispatch's tokens went to which node."""

    ids: torch.Tensor  # this rank's own, as it gave them
    weights: torch.Tensor
    box_rows: torch.Tensor  # [tokens, nodes]: the token's row in the box that was sent, or -1
    sent: Pieces
    received: Pieces


class TrackedWeights(NamedTuple):
    """The weights of a dispatch under autograd."""

    given: torch.Tensor
    received: torch.Tensor


@dataclass(kw_only=True, eq=False)
class Handle:
    buffer_id: object
    serial: int  # dispatches of its buffer before this one
    tokens: int  # in the plan: across nodes, those of all segments
    top_k: int
    records: torch.Tensor = field(repr=False)  # int32: the plan's routes, then its summary
    exact: bool = False
    mask: object = field(default=None, repr=False)  # stands for the ranks that were active
    rows: int = 0
    borrowed: bool = False
    links: torch.Tensor | None = field(default=None, repr=False)  # an owned result's; else they stay where they landed
    crossing: Crossing | None = field(default=None, repr=False)  # only across nodes
    tracked: TrackedWeights | None = field(default=None, repr=False)

    @property
    def summary_address(self) -> int:
        route_words = 3 * self.tokens * self.top_k
        return self.records.data_ptr() + 4 * route_words

    def routing(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids and weights of the dispatch, as they were then."""
        if self.crossing is not None:
            return self.crossing.ids, self.crossing.weights
        routes = self.records[: 2 * self.tokens * self.top_k].view(2, self.tokens, self.top_k)
        return routes[0], routes[1].view(torch.float32)
