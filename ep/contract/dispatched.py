"""What dispatch returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(kw_only=True, eq=False)
class Dispatched:
    """The rows that this rank's experts must process.

    N is `num_rows` for an exact result, and the backend's capacity for a sync-free one. S is `top_k` in
    the rank layout and 1 in the expert layout. A padding row has only ids of -1; the rest of it is undefined.

    In the batched layout, N stands for the two dimensions [local experts, capacity], and S is 1. Only `rows`,
    `expert_counts` and `handle` are needed there, and `scales` with quantised rows. An expert's first
    `expert_counts` rows are live, and all that follows them is undefined.
    """

    rows: torch.Tensor
    """[N, config.row_columns] in `config.row_dtype`. Unless rows are quantised, those are `hidden` and `dtype`."""
    scales: torch.Tensor | None = None
    """With FP8, [N, config.scale_columns] in `config.scale_dtype`. Packed scales begin at the lowest byte."""
    payloads: Sequence[torch.Tensor] = field(default_factory=list)
    """Each tensor of `dispatch(payloads=)`, as [N, its columns] in its own dtype."""
    topk_ids: torch.Tensor | None = None
    """[N, S] local expert numbers; -1 for an unused slot or another rank's expert. See `Limits.delivers_ids`."""
    topk_weights: torch.Tensor | None = None
    """[N, S] float32. Defined only where the id is not -1. See `Limits.delivers_weights`."""
    num_rows: int | torch.Tensor | None = None
    """Rows in use, alignment padding included: an int if exact, else a 0-d tensor on the device."""
    expert_counts: torch.Tensor | None = None
    """[local experts] the number of slots that chose each local expert."""
    expert_offsets: torch.Tensor | None = None
    """In the expert layout, [local experts + 1]: each expert's first row, then `num_rows`."""
    grad_sink: torch.Tensor | None = None
    """From `ep.Buffer.dispatch(grad_sink=True)`: [N, hidden] zeros, whose gradient goes back to `x` unquantised."""
    handle: Any
    """Opaque; combine takes it."""
