"""What combine, a cached dispatch and the backward pass need to know of a dispatch."""

from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(kw_only=True, eq=False)
class Handle:
    buffer_id: object
    serial: int  # dispatches of its buffer before this one
    tokens: int  # in the plan: across nodes, those of all segments
    top_k: int
    records: torch.Tensor = field(repr=False)  # the plan's routes, then its summary
    exact: bool = False
    rows: int = 0
    borrowed: bool = False
    links: torch.Tensor | None = field(default=None, repr=False)  # an owned result's; else they stay where they landed
    crossing: Any = field(default=None, repr=False)  # across nodes: which tokens went to which node
    tracked: tuple[torch.Tensor, torch.Tensor] | None = field(default=None, repr=False)
    """Under autograd, the weights as given and as received."""

    @property
    def summary_address(self) -> int:
        return self.records.data_ptr() + 12 * self.tokens * self.top_k

    def routing(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The ids and weights of the dispatch, as they were then."""
        if self.crossing is not None:
            return self.crossing.ids, self.crossing.weights
        routes = self.records[: 2 * self.tokens * self.top_k].view(2, self.tokens, self.top_k)
        return routes[0], routes[1].view(torch.float32)
