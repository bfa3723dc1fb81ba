"""Dispatch and combine as torch.compile traces them: a call of an operator, and its result put back together.

A call that an operator cannot make runs eagerly, between two graphs. So does one that is sure to be refused, which
then raises what it always does.
"""

from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

from ep.backends.native.calls import CombineCall, DispatchCall
from ep.backends.native.handle import Handle, TrackedWeights, summary_views
from ep.backends.native.interop import operators
from ep.backends.native.interop.casts import autocast_rows, float32_weights
from ep.backends.native.interop.eager import eagerly
from ep.backends.native.interop.flat_handle import assemble_handle, device_tensor_count, handle_numbers, handle_tensors
from ep.backends.native.interop.ranges import profiler_range
from ep.backends.native.session import Session
from ep.contract.dispatched import Dispatched

Tensor = torch.Tensor

_DISPATCH_OPTIONS = ("exact", "scales", "payloads", "handle", "running_counts", "grad_sink")
_COMBINE_OPTIONS = ("weighted", "bias")


def dispatch(
    key: str, session: Session, x: Tensor, topk_ids: Tensor | None, topk_weights: Tensor | None, options: dict[str, Any]
) -> Dispatched:
    if not _dispatch_has_operator(session, x, topk_ids, topk_weights, options):
        return eagerly(_eager_dispatch, session, x, topk_ids, topk_weights, options)  # type: ignore[no-any-return]
    earlier: Handle | None = options.get("handle")
    payloads = [payload.detach() for payload in options.get("payloads") or ()]
    grad_sink = bool(options.get("grad_sink"))
    x = autocast_rows(x, session.config.dtype)
    if earlier is None:
        weights = float32_weights(topk_weights)
        earlier_tensors, numbers = [], _sync_free_numbers(session, x)
    else:
        weights = earlier.tracked.given if earlier.tracked is not None else None
        earlier_tensors, numbers = handle_tensors(earlier), handle_numbers(earlier)

    operator = operators.RECOMPUTABLE.dispatch if _in_checkpoint() else operators.ORDERED.dispatch
    results = operator(key, x, topk_ids, weights, options.get("scales"), payloads, earlier_tensors, numbers, grad_sink)

    got = _dispatched(session, results, numbers, earlier=earlier, payloads=len(payloads))
    if grad_sink:
        got.grad_sink = results[operators.GRAD_SINK]
    if session.config.quantisation or not x.requires_grad:
        got.rows = got.rows.detach()
    if weights is not None and weights.requires_grad:
        got.handle.tracked = TrackedWeights(given=weights, received=results[operators.WEIGHTS])
    elif got.topk_weights is not None:
        got.topk_weights = got.topk_weights.detach()
    if options.get("running_counts") is not None:
        options["running_counts"].add_(got.expert_counts)
    return got


def combine(key: str, session: Session, y: Tensor, handle: Handle, options: dict[str, Any]) -> Tensor:
    if not _combine_has_operator(session, y, handle, options):
        return eagerly(_eager_combine, session, y, handle, options)  # type: ignore[no-any-return]
    dtype = session.config.dtype
    y, bias = autocast_rows(y, dtype), autocast_rows(options.get("bias"), dtype)
    weighted = bool(options.get("weighted", True)) and session.exchange.endpoint.geometry.weighted
    row_weights = handle.tracked.received if weighted and handle.tracked is not None else None
    operator = operators.RECOMPUTABLE.combine if _in_checkpoint() else operators.ORDERED.combine
    return operator(key, y, handle_tensors(handle), handle_numbers(handle), weighted, row_weights, bias)


@torch.compiler.assume_constant_result
def _in_checkpoint() -> bool:
    """Whether a part of the function is being traced as a graph of its own, as a checkpoint's is."""
    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


def _sync_free_numbers(session: Session, x: Tensor) -> list[int]:
    """`handle_numbers` of the handle that a sync-free dispatch of `x` will return."""
    endpoint = session.exchange.endpoint
    geometry = endpoint.geometry
    tokens = x.shape[0] if geometry.segments == 1 else geometry.segments * geometry.segment_tokens
    rows = endpoint.held_experts * session.batch_rows if session.batch_rows else geometry.capacity
    return [tokens, rows, 0, endpoint.mask]


def _dispatched(
    session: Session, results: list[Tensor], numbers: list[int], *, earlier: Handle | None, payloads: int
) -> Dispatched:
    endpoint = session.exchange.endpoint
    exact = earlier is not None and earlier.exact
    handle_end = operators.HANDLE + device_tensor_count(session)
    handle = assemble_handle(session, results[operators.HANDLE : handle_end], numbers, exact=exact)
    if handle.crossing is not None and earlier is not None and earlier.crossing is not None:
        handle.crossing.sent, handle.crossing.received = earlier.crossing.sent, earlier.crossing.received
        handle.crossing.piece_rows = earlier.crossing.piece_rows
    num_rows, counts, offsets = summary_views(handle.records, endpoint.local_experts)
    got = Dispatched(rows=results[operators.ROWS], expert_counts=counts[: endpoint.held_experts], handle=handle)

    rest = results[handle_end:]
    if session.config.quantisation:
        got.scales, rest = rest[0].detach(), rest[1:]
    got.payloads = [payload.detach() for payload in rest[:payloads]]
    if not session.batch_rows:
        got.topk_ids, got.topk_weights = results[operators.IDS], results[operators.WEIGHTS]
        got.num_rows = handle.rows if exact else num_rows
        got.expert_offsets = offsets[: endpoint.held_experts + 1] if endpoint.geometry.by_expert else None
    return got


def _is_owned_handle(session: Session, handle: object) -> bool:
    return isinstance(handle, Handle) and handle.buffer_id is session.exchange.endpoint.id and not handle.borrowed


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _dispatch_has_operator(
    session: Session, x: object, topk_ids: object, topk_weights: object, options: dict[str, Any]
) -> bool:
    if session.is_closed or not isinstance(x, Tensor) or x.dim() != 2:
        return False
    if any(name not in _DISPATCH_OPTIONS for name in options):
        return False
    if session.config.quantisation and _needs_gradient(x) and not options.get("grad_sink"):
        return False
    if options.get("handle") is not None:
        return topk_ids is None and topk_weights is None and _is_owned_handle(session, options["handle"])
    return not options.get("exact", True) or session.config.mode == "latency"


def _combine_has_operator(session: Session, y: object, handle: Handle, options: dict[str, Any]) -> bool:
    if session.is_closed or not isinstance(y, Tensor) or not _is_owned_handle(session, handle):
        return False
    if any(name not in _COMBINE_OPTIONS for name in options):
        return False
    row_weights = handle.tracked.received if handle.tracked is not None else None
    return not (session.config.combine_format and _needs_gradient(y, row_weights, options.get("bias")))


def _eager_dispatch(
    session: Session, x: Tensor, topk_ids: Tensor | None, topk_weights: Tensor | None, options: dict[str, Any]
) -> Dispatched:
    """The result is owned, since the compiler takes a graph's inputs to stay as they are."""
    with profiler_range("ep.dispatch"):
        call = DispatchCall(session, x, topk_ids, topk_weights, None, **options)
        call.send(split=False, owned=True)
        return call.receive()


def _eager_combine(session: Session, y: Tensor, handle: Handle, options: dict[str, Any]) -> Tensor:
    with profiler_range("ep.combine"):
        call = CombineCall(session, y, handle, None, **options)
        call.send(split=False)
        return call.receive()
