"""Differentiable exchanges of rows, between processes or between stream ranks."""

from typing import Any

import torch
import torch.distributed as dist

from ep.contract.errors import PeerError
from ep.contract.group import Group


def all_to_all(group: Group, rows: torch.Tensor, send_counts: list[int], receive_counts: list[int]) -> torch.Tensor:
    """Send `send_counts[r]` of the 2-d `rows` to each rank r in turn; return what came, in rank order."""
    return _Exchange.apply(rows, group, send_counts, receive_counts)


def all_gather(group: Group, rows: torch.Tensor) -> torch.Tensor:
    """Every rank's `rows`, which must be as many on each."""
    return _Exchange.apply(rows, group, None, [len(rows)] * group.size)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, group: Group, send_counts: list[int] | None, receive_counts: list[int]
    ) -> torch.Tensor:
        ctx.group, ctx.counts = group, (send_counts, receive_counts)
        if group.streams:
            return _copy_between_streams(group, rows, send_counts)
        received = rows.new_empty(sum(receive_counts), rows.shape[1])
        try:
            if send_counts is None:
                dist.all_gather(list(_bytes(received).chunk(group.size)), _bytes(rows), group=group.process_group)
            else:
                dist.all_to_all_single(
                    _bytes(received), _bytes(rows), receive_counts, send_counts, group=group.process_group
                )
        except RuntimeError as error:
            raise PeerError(f"rank {group.rank} lost a peer in a collective: {error}") from error
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        send_counts, receive_counts = ctx.counts
        back = all_to_all(ctx.group, gradients[0], receive_counts, send_counts or receive_counts)
        if send_counts is None:
            back = back.unflatten(0, (ctx.group.size, -1)).sum(dim=0)
        return back, None, None, None


def _bytes(rows: torch.Tensor) -> torch.Tensor:
    """Gloo moves only some dtypes, and bytes arrive bit for bit."""
    width = rows.shape[1] * rows.itemsize
    if not len(rows):
        return rows.new_empty(0, width, dtype=torch.uint8)
    return rows.contiguous().view(-1).view(torch.uint8).view(len(rows), width)


def _copy_between_streams(group: Group, rows: torch.Tensor, send_counts: list[int] | None) -> torch.Tensor:
    """Stream ranks have no process group, so they read each other's tensors, with the host keeping order."""

    def meet(value: Any) -> list[Any]:
        if rows.is_cuda:
            torch.cuda.current_stream().synchronize()
        return group.all_gather_object(value)

    offers = meet([rows] * group.size if send_counts is None else rows.split(send_counts))
    received = torch.cat([offer[group.rank] for offer in offers])
    meet(None)  # an owner may reuse its memory only after every copy from it
    return received
