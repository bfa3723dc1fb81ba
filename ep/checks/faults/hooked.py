"""The reference backend with a hook before and after each call, for faults to hang on."""

from typing import Any

import torch

from ep.backends.reference import Reference
from ep.contract.dispatched import Dispatched

Tensor = torch.Tensor


class Hooked(Reference):
    calls = 0  # finished dispatches of this backend

    def before_dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Not called for a dispatch on a cached handle."""
        return x, ids, weights

    def after_dispatch(self, got: Dispatched) -> None:
        """Change `got` in place."""

    def after_combine(self, out: Tensor) -> None:
        """Change `out` in place. Not called if it is empty."""

    def dispatch(self, x: Tensor, topk_ids: Any = None, topk_weights: Any = None, **options: Any) -> Dispatched:  # type: ignore[override]
        if topk_ids is not None:
            x, topk_ids, topk_weights = self.before_dispatch(x, topk_ids, topk_weights)
        got = super().dispatch(x, topk_ids, topk_weights, **options)
        self.calls += 1
        with torch.no_grad():
            self.after_dispatch(got)
        return got

    def combine(self, y: Tensor, handle: Any, **options: Any) -> Tensor:  # type: ignore[override]
        out = super().combine(y, handle, **options)
        if len(out):
            with torch.no_grad():
                self.after_combine(out)
        return out
