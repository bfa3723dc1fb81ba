"""What `OneNode` and `ManyNodes` take, once a call's arguments have been checked, and what they give back."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from ep.backends.native.formats import RowKind
from ep.backends.native.handle import Handle

Result_co = TypeVar("Result_co", covariant=True)


@dataclass(kw_only=True, slots=True)
class DispatchInputs:
    x: torch.Tensor  # each row is contiguous
    scales: torch.Tensor | None  # if `x` is quantised already; this and the next two are contiguous
    ids: torch.Tensor
    weights: torch.Tensor
    kind: RowKind
    exact: bool
    earlier: Handle | None  # a dispatch of the same routing, whose row count spares an exact one its host sync
    borrow: bool
    payload: torch.Tensor | None = None  # all payloads as one contiguous row of bytes for each token


@dataclass(kw_only=True, slots=True)
class CombineInputs:
    y: torch.Tensor  # each row is contiguous, here and in `bias`
    handle: Handle
    kind: RowKind
    weighted: bool
    bias: torch.Tensor | None
    packed: RowKind | None = None  # in an FP8 combine, the rows as they travel


class Transfer(Protocol[Result_co]):
    """A call that has been sent. Its fields keep alive every tensor that its unfinished work refers to."""

    def receive(self) -> Result_co:
        """Issue whatever is left of the call on the current stream, and return its result."""
