"""What combine, a cached dispatch and the backward pass need to know of a dispatch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch


class Run(NamedTuple):
    """One node's rows in one piece."""

    node: int
    box_rows: slice


class Pieces:
    """The order of rows in a box, a tensor that goes to or comes from the other nodes.

    A piece's rows are together and in order of node, so that it is one all-to-all. The box holds `in_flight` pieces,
    and a later piece takes the place of the one so many before it.
    """

    def __init__(self, rows: np.ndarray, in_flight: int) -> None:
        """`rows` is [pieces, nodes]."""
        piece_rows = rows.sum(axis=1)
        room = np.array([piece_rows[place::in_flight].max(initial=0) for place in range(in_flight)])
        piece_starts = (room.cumsum() - room)[np.arange(len(rows)) % in_flight]
        self.box_rows = int(room.sum())
        self._rows = rows
        self._starts = piece_starts[:, None] + rows.cumsum(axis=1) - rows
        self._device_starts: torch.Tensor | None = None

    def piece(self, box: torch.Tensor, piece: int) -> tuple[torch.Tensor, list[int]]:
        """One piece's bytes, and its number of rows for each node."""
        rows = self._rows[piece].tolist()
        return box.narrow(0, int(self._starts[piece, 0]), sum(rows)).view(torch.uint8), rows

    def runs(self, piece: int) -> Iterator[Run]:
        """The runs of a piece that are not empty."""
        starts = self._starts[piece].tolist()
        for node, rows in enumerate(self._rows[piece].tolist()):
            if rows:
                yield Run(node, slice(starts[node], starts[node] + rows))

    def starts(self, device: torch.device) -> torch.Tensor:
        """The first row of each [piece, node] in the box. The first call copies them to the device."""
        if self._device_starts is None:
            self._device_starts = torch.from_numpy(self._starts).to(device)
        return self._device_starts


@dataclass(kw_only=True)
class Crossing:
    """Which of a dispatch's tokens went to which node."""

    ids: torch.Tensor  # this rank's own, as it gave them
    weights: torch.Tensor
    box_rows: torch.Tensor  # [tokens, nodes]: the token's row in the box that was sent, or -1
    sent: Pieces
    received: Pieces
    piece_rows: torch.Tensor | None  # on the host, what an exact call's `sent` and `received` were made from


class TrackedWeights(NamedTuple):
    """The weights of a dispatch under autograd."""

    given: torch.Tensor
    received: torch.Tensor


def record_words(tokens: int, top_k: int, local_experts: int) -> int:
    """The length of a handle's records: three planes of routes, and then the summary."""
    return 3 * tokens * top_k + 2 * local_experts + 2


def summary_views(records: torch.Tensor, local_experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The row count, the expert counts and the expert offsets, at the end of a handle's records."""
    offsets_start = -1 - local_experts
    return records[-1], records[offsets_start - local_experts : offsets_start], records[offsets_start:]


@dataclass(kw_only=True, eq=False)
class Handle:
    buffer_id: object
    serial: int  # dispatches of its buffer before this one
    tokens: int  # in the plan: across nodes, those of all segments
    top_k: int
    records: torch.Tensor = field(repr=False)  # int32: the plan's routes, then its summary
    exact: bool = False
    mask: int = 0  # changes of the active ranks before its dispatch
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
