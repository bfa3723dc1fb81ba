"""A right backend that is as unlike the reference as the contract allows. No check may fail it."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ep.backends.reference import Reference
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.group import Group
from ep.contract.limits import PLACEMENTS, Limits
from ep.verify.compare import bits

_SPARE_ROWS = 3  # in each batch


@dataclass
class Raw:
    """What `Foreign.dispatch` returns."""

    inner: Dispatched
    order: torch.Tensor  # row i of this result is row order[i] of the inner one; in the batched layout, of each batch


class _NearestReplica(Reference):
    """A slot stays on its own rank if that holds the expert, and otherwise goes to the last rank that does."""

    def _physical_ids(self, ids: torch.Tensor) -> torch.Tensor:
        chosen = self._replicas.physical_ids(ids, turns=torch.full_like(ids, -1))
        for turn in range(self.group.size):
            replica = self._replicas.physical_ids(ids, turns=torch.full_like(ids, turn))
            chosen = replica.where(self._replicas.rank_of[replica] == self.group.rank, chosen)
        return chosen


class Foreign:
    """A backend with its own result type, reordered rows and slots, garbage in the padding, and narrow limits.

    It also leaves the weights to the caller, except in the batched layout, where its capacity is an odd one.
    """

    limits = Limits(
        placements=PLACEMENTS,
        layouts=("rank", "expert", "batched"),
        modes=("throughput", "latency"),
        dtypes=(torch.bfloat16, torch.float32),
        hidden_multiple=8,
        max_hidden=7168,
        max_top_k=8,
        uneven_experts=False,
        strided_inputs=False,
        slots_in_place=False,
        weights_applied_by="caller",
        fp8=("fp32", "mxfp8", "nvfp4"),
        fp8_passthrough=("ue8m0", "nvfp4"),
        combine_formats=("fp8",),
        payloads=True,
        max_payloads=4,
        expert_alignment=True,
        sync_free=True,
        expert_maps=True,
        replicas=True,
        rank_masks=True,
    )

    def __init__(self, group: Group, config: Config) -> None:
        self.limits.require(config, group.size)
        self._inner = _NearestReplica(group, replace(config, combine_format=None))
        self._fp8_combine = config.combine_format == "fp8"
        self._grouped_by_expert = config.recv_layout.grouped_by_expert
        self._batched = config.recv_layout.batch_per_expert

    def dispatch(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor, **options: Any) -> Raw:
        if not x.is_contiguous():
            raise AssertionError("x must be contiguous")
        got = self._inner.dispatch(x, topk_ids, topk_weights, **options)
        if self._batched:
            return _reverse_batches(got)
        assert got.topk_ids is not None and got.topk_weights is not None
        is_padding = (got.topk_ids < 0).all(dim=1)
        bits(got.rows)[is_padding] = 0x7F
        got.topk_weights[got.topk_ids < 0] = torch.nan
        # Rows may come in any order, but an expert's rows must stay together, and the padding where it is.
        keys = got.topk_ids[:, 0] if self._grouped_by_expert else is_padding.int()
        return Raw(inner=got, order=_reverse_each_run(keys))

    def to_contract(self, raw: Raw) -> Dispatched:
        changes: dict[str, Any] = {}
        for name in ("rows", "scales", "topk_ids", "topk_weights"):
            tensor = getattr(raw.inner, name)
            if tensor is not None:
                changes[name] = _take(tensor, raw.order)
        changes["payloads"] = [_take(payload, raw.order) for payload in raw.inner.payloads]
        if not self._grouped_by_expert:
            changes["topk_ids"] = changes["topk_ids"].flip(1)
            changes["topk_weights"] = changes["topk_weights"].flip(1)
            changes["expert_counts"] = None  # they are optional in such a layout
        return replace(raw.inner, **changes)

    def from_contract(self, y: torch.Tensor, raw: Raw) -> torch.Tensor:
        if self._batched:
            return _take(y, raw.order[:, :-_SPARE_ROWS])  # reversing twice changes nothing
        return y[raw.order.argsort()]

    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor:
        if self._fp8_combine:
            y = _through_e4m3(y)
        return self._inner.combine(y, handle, weighted=self._batched)

    def set_active_ranks(self, mask: torch.Tensor) -> None:
        self._inner.set_active_ranks(mask)

    def close(self) -> None:
        self._inner.close()


def _through_e4m3(y: torch.Tensor) -> torch.Tensor:
    """The coarsest FP8 combine that the contract allows: one scale for each row, which is a power of two."""
    amax = y.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-4)
    scale = (amax.double() / 448).log2().ceil().exp2().float()
    return ((y / scale).to(torch.float8_e4m3fn).float() * scale).to(y.dtype)


def _take(values: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """The rows of a matrix, or of each batch, in this order."""
    return bits(values).take_along_dim(order[..., None], dim=-2).view(values.dtype)


def _reverse_batches(got: Dispatched) -> Raw:
    """Reverse each batch's live rows, put garbage in its dead ones, and add spare rows that repeat its last."""
    assert got.expert_counts is not None
    capacity, counts = got.rows.shape[1], got.expert_counts[:, None]
    row = torch.arange(capacity + _SPARE_ROWS, device=got.rows.device)
    bits(got.rows)[row[:capacity] >= counts] = 0x7F
    return Raw(inner=got, order=torch.where(row < counts, counts - 1 - row, row.clamp(max=capacity - 1)))


def _reverse_each_run(keys: torch.Tensor) -> torch.Tensor:
    """The permutation that reverses each run of equal keys, and leaves the runs in their order."""
    run_number = (keys.diff(prepend=keys[:1]) != 0).cumsum(0)
    position = torch.arange(len(keys), device=keys.device)
    return (run_number * len(keys) - position).argsort()
