"""Autograd: the backward of dispatch is a combine, and the backward of combine a dispatch.

Each function is attached to a result that has been computed already, so split calls need nothing special.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch.autograd.function import once_differentiable

from ep.backends.native.handle import Handle, TrackedWeights
from ep.backends.native.interop.ranges import profiler_range
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched

Gradient = torch.Tensor | None


class Mover(Protocol):
    """Moves unquantised rows of any width along a handle's routing."""

    config: Config

    def dispatch_along(self, rows: torch.Tensor, handle: Handle, weights: torch.Tensor | None = None) -> Dispatched: ...

    def combine_along(self, rows: torch.Tensor, handle: Handle) -> torch.Tensor: ...


def dispatch_backward(
    mover: Mover, handle: Handle, *, ids: torch.Tensor, rows_grad: Gradient, weights_grad: Gradient
) -> tuple[Gradient, Gradient]:
    """The gradients of `x` and of the weights, each from its own, if that is given. `ids` are the result's."""
    with profiler_range("ep.dispatch_backward"):
        x_grad = None if rows_grad is None else mover.combine_along(rows_grad, handle)
        if weights_grad is None:
            return x_grad, None
        if mover.config.recv_layout.row_per_slot:
            # A row does not record its slot, so the slot numbers are sent along as weights.
            _, weights = handle.routing()
            slots = torch.arange(weights.shape[1], dtype=torch.float32, device=weights.device)
            numbered = slots.expand_as(weights).contiguous()
            got = mover.dispatch_along(numbered, handle, numbered)
            assert got.topk_ids is not None
            used = (got.topk_ids >= 0) & (got.topk_weights == slots)
        else:
            used = ids >= 0
        return x_grad, mover.combine_along(torch.where(used, weights_grad, 0), handle)


def combine_backward(
    mover: Mover, handle: Handle, out_grad: torch.Tensor, *, y: torch.Tensor | None, weighted: bool
) -> tuple[torch.Tensor, Gradient]:
    """The gradient of the experts' rows and, if those are given as `y`, of the rows' weights."""
    with profiler_range("ep.combine_backward"):
        got = mover.dispatch_along(out_grad, handle)
        assert got.topk_ids is not None and got.topk_weights is not None
        # Padding may hold NaN, so it is selected away rather than multiplied by zero.
        real = (got.topk_ids >= 0).any(1, keepdim=True)
        y_grad = torch.where(real, got.rows, 0)
        weights_grad = None if y is None else torch.where(real, (y_grad.float() * y).sum(1, keepdim=True), 0)
        if weighted:
            y_grad = (y_grad * got.topk_weights).to(y_grad.dtype)
        return y_grad, weights_grad


def new_grad_sink(x: torch.Tensor, row_shape: Sequence[int]) -> torch.Tensor:
    """Zeros in the shape of the unquantised rows, which take no memory."""
    return x.new_zeros(()).expand(*row_shape, x.shape[1])


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weights: torch.Tensor, mover: Mover, got: Dispatched
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert got.topk_ids is not None and got.topk_weights is not None
        ctx.mover, ctx.handle = mover, got.handle
        ctx.save_for_backward(got.topk_ids.clone() if ctx.needs_input_grad[1] else None)  # the caller may change them
        rows = got.rows if got.grad_sink is None else got.grad_sink
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(rows)
        if not ctx.needs_input_grad[1]:
            ctx.mark_non_differentiable(got.topk_weights)
        return rows, got.topk_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, rows_grad: torch.Tensor, weights_grad: torch.Tensor) -> tuple[Any, ...]:
        (ids,) = ctx.saved_tensors
        grads = dispatch_backward(
            ctx.mover,
            ctx.handle,
            ids=ids,
            rows_grad=rows_grad if ctx.needs_input_grad[0] else None,
            weights_grad=weights_grad if ctx.needs_input_grad[1] else None,
        )
        return *grads, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: torch.Tensor,
        row_weights: torch.Tensor | None,
        bias: torch.Tensor | None,
        mover: Mover,
        handle: Handle,
        weighted: bool,
        result: list[torch.Tensor],  # in a list, so that autograd does not take it for an input
    ) -> torch.Tensor:
        ctx.mover, ctx.handle, ctx.weighted = mover, handle, weighted
        ctx.save_for_backward(y if ctx.needs_input_grad[1] else None)
        return result[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out_grad: torch.Tensor) -> tuple[Any, ...]:
        y_grad = weights_grad = None
        if any(ctx.needs_input_grad[:2]):
            (y,) = ctx.saved_tensors
            y_grad, weights_grad = combine_backward(ctx.mover, ctx.handle, out_grad, y=y, weighted=ctx.weighted)
        bias_grad = out_grad if ctx.needs_input_grad[2] else None
        return y_grad, weights_grad, bias_grad, None, None, None, None


def track_dispatch(mover: Mover, got: Dispatched, x: torch.Tensor, weights: torch.Tensor) -> Dispatched:
    rows, row_weights = _Dispatch.apply(x, weights, mover, got)
    # The graph keeps the plain handle: one that led back to the graph would be a cycle, and free its memory late.
    handle = replace(got.handle, tracked=TrackedWeights(given=weights, received=row_weights))
    if got.grad_sink is not None:
        return replace(got, grad_sink=rows, topk_weights=row_weights, handle=handle)
    return replace(got, rows=rows, topk_weights=row_weights, handle=handle)


def track_combine(
    mover: Mover, out: torch.Tensor, *, y: torch.Tensor, handle: Handle, weighted: bool, bias: torch.Tensor | None
) -> torch.Tensor:
    row_weights = handle.tracked.received if weighted and handle.tracked else None
    return _Combine.apply(y, row_weights, bias, mover, replace(handle, tracked=None), weighted, [out])
