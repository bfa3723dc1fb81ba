"""Dispatch, combine and their backward passes as torch operators, with the shapes of their results.

Each runs the eager call. `key` names the buffer, and a handle is its `tensors` and `numbers` (see `flat_handle`).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._library.effects import EffectType

from ep.backends.native.calls import CombineCall, DispatchCall, column_major
from ep.backends.native.gradients import combine_backward, dispatch_backward, new_grad_sink
from ep.backends.native.handle import record_words
from ep.backends.native.interop.compiling import SESSIONS
from ep.backends.native.interop.flat_handle import device_tensor_count, device_tensors, restore_handle
from ep.backends.native.interop.inductor import keep_in_order
from ep.backends.native.interop.ranges import profiler_range
from ep.backends.native.session import Session

# Dispatch returns these three first, then its handle's tensors, then any scales, and last the payloads.
ROWS, IDS, WEIGHTS, HANDLE = range(4)
# With a gradient sink, that comes last of all.
GRAD_SINK = -1


def _dispatch(
    key: str,
    x: Tensor,
    topk_ids: Tensor | None,
    topk_weights: Tensor | None,
    scales: Tensor | None,
    payloads: list[Tensor],
    earlier_tensors: list[Tensor],
    numbers: list[int],
    grad_sink: bool,
) -> list[Tensor]:
    """`numbers` are those of the result's handle. With an earlier handle, `topk_weights` only takes the gradient."""
    session = SESSIONS[key]
    earlier = restore_handle(session, earlier_tensors, numbers) if earlier_tensors else None
    with profiler_range("ep.dispatch"):
        call = DispatchCall(
            session,
            x,
            topk_ids,
            topk_weights if earlier is None else None,
            None,
            exact=False,
            scales=scales,
            payloads=payloads or None,
            handle=earlier,
            grad_sink=grad_sink,
        )
        call.send(split=False, owned=True)
        matrix = call.receive_matrix()
        got = call.as_configured(matrix)
    if crossing := got.handle.crossing:  # shapes and dtypes must not depend on how these were made
        crossing.ids, crossing.box_rows = crossing.ids.int(), crossing.box_rows.contiguous()
    results = [got.rows, matrix.topk_ids, matrix.topk_weights, *device_tensors(got.handle), got.scales, *got.payloads]
    return [result for result in (*results, got.grad_sink) if result is not None]


def _dispatch_shapes(
    key: str,
    x: Tensor,
    topk_ids: Tensor | None,
    topk_weights: Tensor | None,
    scales: Tensor | None,
    payloads: list[Tensor],
    earlier_tensors: list[Tensor],
    numbers: list[int],
    grad_sink: bool,
) -> list[Tensor]:
    session = SESSIONS[key]
    config, endpoint = session.config, session.exchange.endpoint
    geometry = endpoint.geometry
    planned_tokens, rows = numbers[:2]
    row_shape = (endpoint.held_experts, session.batch_rows) if session.batch_rows else (rows,)
    results = [
        x.new_empty((*row_shape, config.row_columns), dtype=config.row_dtype),
        x.new_empty((rows, geometry.id_columns), dtype=torch.int64),
        x.new_empty((rows, geometry.id_columns), dtype=torch.float32),
        x.new_empty(record_words(planned_tokens, config.top_k, endpoint.local_experts), dtype=torch.int32),
    ]
    if geometry.node_size > 1:
        results.append(x.new_empty(rows, dtype=torch.int64))
    if geometry.segments > 1:
        results.append(x.new_empty((x.shape[0], config.top_k), dtype=torch.int32))
        results.append(x.new_empty((x.shape[0], config.top_k), dtype=torch.float32))
        results.append(x.new_empty((x.shape[0], geometry.segments), dtype=torch.int64))
    if config.quantisation:
        row_scales = x.new_empty((*row_shape, config.scale_columns), dtype=config.scale_dtype)
        results.append(column_major(row_scales) if config.scale_layout == "column" else row_scales)
    results += [payload.new_empty((*row_shape, *payload.shape[1:])) for payload in payloads]
    if grad_sink:
        results.append(new_grad_sink(x, row_shape))
    return results


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.key, x, _, weights, _, payloads, earlier_tensors, ctx.numbers, ctx.grad_sink = inputs
    ctx.x_needed = x.requires_grad
    ctx.weights_needed = weights is not None and weights.requires_grad
    ctx.payloads, ctx.earlier_tensors = len(payloads), len(earlier_tensors)
    count = device_tensor_count(SESSIONS[ctx.key])
    ctx.save_for_backward(output[IDS], *output[HANDLE : HANDLE + count], *earlier_tensors[count:])


def _dispatch_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    ids, *tensors = ctx.saved_tensors
    rows_grad = grads[GRAD_SINK if ctx.grad_sink else ROWS].flatten(0, -2) if ctx.x_needed else None
    weights_grad = grads[WEIGHTS] if ctx.weights_needed else None
    found = torch.ops.ep.dispatch_backward(ctx.key, tensors, ctx.numbers, ids, rows_grad, weights_grad)
    x_grad = found[0] if ctx.x_needed else None
    weights_grad = found[-1] if ctx.weights_needed else None
    return None, x_grad, None, weights_grad, None, [None] * ctx.payloads, [None] * ctx.earlier_tensors, None, None


def _dispatch_backward(
    key: str,
    tensors: list[Tensor],
    numbers: list[int],
    ids: Tensor,
    rows_grad: Tensor | None,
    weights_grad: Tensor | None,
) -> list[Tensor]:
    session = SESSIONS[key]
    grads = dispatch_backward(
        session, restore_handle(session, tensors, numbers), ids=ids, rows_grad=rows_grad, weights_grad=weights_grad
    )
    return [grad for grad in grads if grad is not None]


def _dispatch_backward_shapes(
    key: str,
    tensors: list[Tensor],
    numbers: list[int],
    ids: Tensor,
    rows_grad: Tensor | None,
    weights_grad: Tensor | None,
) -> list[Tensor]:
    session = SESSIONS[key]
    tokens = _own_tokens(session, tensors, numbers)
    results = []
    if rows_grad is not None:
        results.append(rows_grad.new_empty((tokens, session.config.hidden)))
    if weights_grad is not None:
        results.append(weights_grad.new_empty((tokens, session.config.top_k)))
    return results


def _combine(
    key: str,
    y: Tensor,
    tensors: list[Tensor],
    numbers: list[int],
    weighted: bool,
    row_weights: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    """The handle has the weights. `row_weights`, as dispatch returned them, only takes their gradient."""
    session = SESSIONS[key]
    with profiler_range("ep.combine"):
        call = CombineCall(session, y, restore_handle(session, tensors, numbers), None, weighted=weighted, bias=bias)
        call.send(split=False)
        return call.receive()


def _combine_shapes(
    key: str,
    y: Tensor,
    tensors: list[Tensor],
    numbers: list[int],
    weighted: bool,
    row_weights: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    session = SESSIONS[key]
    return y.new_empty((_own_tokens(session, tensors, numbers), session.config.hidden))


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key, y, tensors, ctx.numbers, ctx.weighted, row_weights, bias = inputs
    ctx.y_shape, ctx.y_needed = y.shape, y.requires_grad
    ctx.weights_needed = row_weights is not None and row_weights.requires_grad
    ctx.bias_needed = bias is not None and bias.requires_grad
    ctx.save_for_backward(y if ctx.weights_needed else None, *tensors)


def _combine_gradients(ctx: Any, out_grad: Tensor) -> tuple[Any, ...]:
    y, *tensors = ctx.saved_tensors
    y_grad = weights_grad = None
    if ctx.y_needed or ctx.weights_needed:
        found = torch.ops.ep.combine_backward(ctx.key, tensors, ctx.numbers, out_grad, y, ctx.weighted)
        y_grad = found[0].view(ctx.y_shape)
        weights_grad = found[1] if ctx.weights_needed else None
    return None, y_grad, [None] * len(tensors), None, None, weights_grad, out_grad if ctx.bias_needed else None


def _combine_backward(
    key: str, tensors: list[Tensor], numbers: list[int], out_grad: Tensor, y: Tensor | None, weighted: bool
) -> list[Tensor]:
    session = SESSIONS[key]
    rows = None if y is None else y.flatten(0, -2)
    grads = combine_backward(session, restore_handle(session, tensors, numbers), out_grad, y=rows, weighted=weighted)
    return [grad for grad in grads if grad is not None]


def _combine_backward_shapes(
    key: str, tensors: list[Tensor], numbers: list[int], out_grad: Tensor, y: Tensor | None, weighted: bool
) -> list[Tensor]:
    rows = numbers[1]
    results = [out_grad.new_empty((rows, out_grad.shape[1]))]
    if y is not None:
        results.append(out_grad.new_empty((rows, 1), dtype=torch.float32))
    return results


def _own_tokens(session: Session, tensors: list[Tensor], numbers: list[int]) -> int:
    """The tokens that this rank gave. Between nodes the plan has more."""
    if session.exchange.endpoint.geometry.segments == 1:
        return numbers[0]
    box_rows = tensors[device_tensor_count(session) - 1]
    return box_rows.shape[0]


def _define(name: str, call: Callable[..., Any], shapes: Callable[..., Any], *, ordered: bool) -> Any:
    """An ordered operator is never dropped, merged or moved past another, so all ranks make the same calls."""
    operator = torch.library.custom_op(f"ep::{name}", call, mutates_args=())
    operator.register_fake(shapes)
    if ordered:
        operator.register_effect(EffectType.ORDERED)
    keep_in_order(getattr(torch.ops.ep, name).default)
    return operator


class Operators(NamedTuple):
    dispatch: Callable[..., list[Tensor]]
    combine: Callable[..., Tensor]


def _define_forward(suffix: str, *, ordered: bool) -> Operators:
    dispatch = _define(f"dispatch{suffix}", _dispatch, _dispatch_shapes, ordered=ordered)
    dispatch.register_autograd(_dispatch_gradients, setup_context=_save_dispatch)
    combine = _define(f"combine{suffix}", _combine, _combine_shapes, ordered=ordered)
    combine.register_autograd(_combine_gradients, setup_context=_save_combine)
    return Operators(dispatch, combine)


ORDERED = _define_forward("", ordered=True)
# Torch cannot recompute an ordered operator, so a checkpoint inside a compiled function gets these.
RECOMPUTABLE = _define_forward("_recomputable", ordered=False)
_define("dispatch_backward", _dispatch_backward, _dispatch_backward_shapes, ordered=True)
_define("combine_backward", _combine_backward, _combine_backward_shapes, ordered=True)
