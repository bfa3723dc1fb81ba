"""A handle as the tensors and integers that an operator can take and return."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from ep.backends.native.handle import Crossing, Handle
from ep.backends.native.many_nodes import ManyNodes
from ep.backends.native.session import Session

# An owned result's serial number only tells whether its landing area is still free. This one says that it is not.
_LONG_AGO = -8


def device_tensors(handle: Handle) -> list[torch.Tensor]:
    """The device memory of an owned result's handle."""
    tensors = [handle.records]
    if handle.links is not None:
        tensors.append(handle.links)
    if handle.crossing is not None:
        tensors += [handle.crossing.ids, handle.crossing.weights, handle.crossing.box_rows]
    return tensors


def device_tensor_count(session: Session) -> int:
    geometry = session.exchange.endpoint.geometry
    return 1 + int(geometry.node_size > 1) + 3 * int(geometry.segments > 1)


def handle_tensors(handle: Handle) -> list[torch.Tensor]:
    """Its device tensors and then, if it is exact and crosses nodes, its row counts on the host."""
    if handle.crossing is None or handle.crossing.piece_rows is None:
        return device_tensors(handle)
    return [*device_tensors(handle), handle.crossing.piece_rows]


def handle_numbers(handle: Handle) -> list[int]:
    return [handle.tokens, handle.rows, int(handle.exact), handle.mask]


def assemble_handle(
    session: Session, tensors: Sequence[torch.Tensor], numbers: Sequence[int], *, exact: bool
) -> Handle:
    """A handle around its device tensors. Between nodes, it has the pieces of a sync-free call."""
    exchange = session.exchange
    tokens, rows, _, mask = numbers
    crossing = None
    if isinstance(exchange, ManyNodes):
        ids, weights, box_rows = tensors[-3:]
        crossing = Crossing(
            ids=ids, weights=weights, box_rows=box_rows, sent=exchange.padded, received=exchange.padded, piece_rows=None
        )
    return Handle(
        buffer_id=exchange.endpoint.id,
        serial=_LONG_AGO,
        tokens=tokens,
        top_k=session.config.top_k,
        records=tensors[0],
        exact=exact,
        mask=mask,
        rows=rows,
        links=tensors[1] if exchange.endpoint.geometry.node_size > 1 else None,
        crossing=crossing,
    )


def restore_handle(session: Session, tensors: Sequence[torch.Tensor], numbers: Sequence[int]) -> Handle:
    """The handle that `handle_tensors` and `handle_numbers` took apart."""
    exchange = session.exchange
    handle = assemble_handle(session, tensors[: device_tensor_count(session)], numbers, exact=bool(numbers[2]))
    if handle.exact and handle.crossing is not None and isinstance(exchange, ManyNodes):
        piece_rows = tensors[-1]
        sent, received = (exchange.pieces(rows) for rows in piece_rows.numpy())
        handle.crossing = replace(handle.crossing, sent=sent, received=received, piece_rows=piece_rows)
    return handle
