"""The batched layout. Inside the backend, autograd included, its result is the expert layout's one matrix of rows."""

import torch

from ep.contract.dispatched import Dispatched


def mark_dead_rows(got: Dispatched, batch_rows: int) -> None:
    """Make the dead rows padding, which the backward pass needs and the kernels leave out."""
    assert got.topk_ids is not None and got.topk_weights is not None and got.expert_counts is not None
    counts = got.expert_counts[: len(got.rows) // batch_rows]
    is_dead = torch.arange(batch_rows, device=counts.device) >= counts[:, None]
    got.topk_ids.masked_fill_(is_dead.view(-1, 1), -1)
    got.topk_weights.masked_fill_(is_dead.view(-1, 1), 0)


def in_batches(got: Dispatched, batch_rows: int) -> Dispatched:
    """The result as the caller gets it."""
    shape = (len(got.rows) // batch_rows, batch_rows)
    return Dispatched(
        rows=got.rows.unflatten(0, shape),
        scales=None if got.scales is None else got.scales.unflatten(0, shape),
        payloads=[payload.unflatten(0, shape) for payload in got.payloads],
        expert_counts=got.expert_counts,
        grad_sink=None if got.grad_sink is None else got.grad_sink.unflatten(0, shape),
        handle=got.handle,
    )
