"""Dispatch and combine inside one node. Each returns a call that finishes it; with `split`, that holds the wait."""

from collections.abc import Callable

import torch

from ep.backends.native.geometry import RowKind
from ep.backends.native.handle import Handle
from ep.backends.native.node import NodeEnd
from ep.contract.dispatched import Dispatched
from ep.kernels.direct import MOST_TOKENS


class OneNode:
    def __init__(self, end: NodeEnd) -> None:
        self.end = end

    def dispatch(
        self,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        ids: torch.Tensor,
        weights: torch.Tensor,
        kind: RowKind,
        *,
        exact: bool,
        like: Handle | None = None,
        borrow: bool = False,
        split: bool = False,
    ) -> Callable[[], Dispatched]:
        """`like` is an earlier dispatch of the same routing, whose row count spares an exact one its sync."""
        end = self.end
        handle, plan = end.begin(ids)
        num_rows = like.rows if exact and like is not None else None
        planned = exact and like is None
        if planned:
            end.run("dispatch", [end.plan(plan, ids, weights, tell_host=True)])
            self.synchronize("dispatch")
            end.status.raise_peer_failure()
            num_rows = end.status.num_rows
        delivery = end.prepare(handle, plan, kind, num_rows, borrow)
        if not (planned or split or handle.tokens > MOST_TOKENS) and (
            direct := end.direct(delivery, x, scales, ids, weights)
        ):
            launches = [direct]
        else:
            launches = [] if planned else [end.plan(plan, ids, weights, tell_host=False)]
            launches += end.scatter(delivery, x, scales, 0, final=True, wait=not split)
        rest = end.finish(delivery, wait=split)
        end.run("dispatch", launches if split else launches + rest)

        def finish() -> Dispatched:
            if split:
                end.run("dispatch", rest)
            return delivery.got

        return finish

    def combine(
        self, y: torch.Tensor, handle: Handle, kind: RowKind, weighted: bool, bias: torch.Tensor | None, split: bool
    ) -> Callable[[], torch.Tensor]:
        end = self.end
        out = y.new_empty(handle.tokens, kind.hidden)
        offer, launches = end.stage(y, handle, kind, weighted)
        rest = end.gather(offer, handle, kind, out, bias, 0, announce=not split, wait=True, final=True)
        end.run("combine", launches + (end.meet(offer, announce=True, wait=False) if split else rest))

        def finish(inputs: object = (y, bias, handle)) -> torch.Tensor:  # the launches hold only their addresses
            if split:
                end.run("combine", rest)
            return out

        return finish

    def synchronize(self, phase: str) -> None:
        if self.end.group.device.type == "cuda":
            torch.cuda.current_stream(self.end.group.device).synchronize()

    def close(self) -> None:
        pass
