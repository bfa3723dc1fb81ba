"""One rank's part of one dispatch and combine: its inputs, its stand-in experts, and the check of both results."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.expert_map import ExpertMap
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.topology import Topology
from ep.ranks import state
from ep.transport.nodes import find_topology
from ep.verify import oracle
from ep.verify.compare import (
    HOST_ELEMENTS,
    Mismatch,
    WrongRow,
    bits,
    keeping_wrong_row,
    require_bits,
    require_close,
    require_form,
    row_chunks,
)
from ep.verify.dispatch_check import DispatchCheck
from ep.verify.inputs import Inputs, draw_inputs, expert_gains
from ep.verify.quantiser import decode_elements
from ep.verify.replicas import Served, served_slots
from ep.workloads.traffic import RankIds

_WantedAndBound = tuple[torch.Tensor, torch.Tensor]

# Stream ranks share their inputs. While those are small, the oracle takes no longer for all tokens than for one rank's.
_shared_results: WeakKeyDictionary[Inputs, dict[oracle.Arithmetic, _WantedAndBound]] = WeakKeyDictionary()


def topology_of(group: Group) -> Topology:
    """The first call on a group is collective; its answer is kept."""
    kept = state(group)
    if "topology" not in kept:
        kept["topology"] = find_topology(group)
    return kept["topology"]


class RoundTrip:
    """`x`, `scales`, `topk_ids`, `topk_weights`, `payloads` and `bias` are this rank's inputs, on its device.

    Each check looks at every element, needs no communication, and raises Mismatch.
    """

    def __init__(self, group: Group, limits: Limits, inputs: Inputs, nodes: int, *, weighted: bool = True) -> None:
        config = inputs.config
        self.rank = group.rank
        self.device = group.device
        self.limits = limits
        self.inputs = inputs
        self.config = config
        self.span = inputs.span(group.rank)
        self.held = inputs.expert_map.held_by(group.rank)

        self.arithmetic = oracle.Arithmetic(
            weights=limits.who_weights(config, weighted=weighted), rounding_steps=limits.roundings(config), nodes=nodes
        )
        self._local_gains = _local_gains(inputs.expert_map, group.rank, config.hidden, config.dtype).to(self.device)
        elements = inputs.ids.size * config.hidden
        self._shares_oracle = group.streams and elements <= HOST_ELEMENTS
        self._oracle_device = torch.device("cpu") if elements <= HOST_ELEMENTS * group.size else self.device
        self._all_rows = inputs.rows(self._oracle_device)
        self._dispatch_check = self._new_dispatch_check()

        self.x = self._copy_own(self._all_rows)
        self.scales = None
        if inputs.scales is not None:
            self.x = self.x.view(config.row_dtype)
            self.scales = self._copy_own(inputs.scales)
        self.topk_ids = self._copy_own(torch.from_numpy(inputs.ids))
        self.topk_weights = self._copy_own(torch.from_numpy(inputs.weights))
        self.payloads = [self._copy_own(payload) for payload in inputs.payloads]
        self.bias = None if inputs.bias is None else self._copy_own(inputs.bias)

    @classmethod
    def of_routing(
        cls, group: Group, config: Config, limits: Limits, ids: RankIds, *, seed: int = 0, passthrough: bool = False
    ) -> "RoundTrip":
        """Collective. The ranks may have different numbers of tokens."""
        tokens = [len(rank_ids) for rank_ids in ids]
        flat_ids = np.concatenate(ids).astype(np.int64)
        inputs = draw_inputs(config, tokens, flat_ids, (seed, 0), passthrough=passthrough)
        return cls(group, limits, inputs, nodes=topology_of(group).nodes(config.ranks_per_node))

    @property
    def arrivals(self) -> oracle.Arrivals:
        return self._dispatch_check.wanted

    def experts(self, got: Dispatched) -> torch.Tensor:
        """The stand-in experts' output. It differs for each expert, and needs no host sync."""
        self.check_form(got)
        if self.config.recv_layout.batch_per_expert:
            return self._batched_experts(got)
        y = self._apply_gains(got.rows, self.ids_of(got))
        if self.arithmetic.weights == "caller":
            assert got.topk_weights is not None
            return (y * got.topk_weights).to(y.dtype)
        return y

    def ids_of(self, got: Dispatched) -> torch.Tensor:
        """The local ids of each row of `got`, also where the backend leaves them to the counts."""
        return self._dispatch_check.ids_of(got)

    def _batched_experts(self, got: Dispatched) -> torch.Tensor:
        """Every dead row of the output is NaN."""
        ids = self.ids_of(got)
        experts, capacity, _ = ids.shape
        shape = (experts, capacity, self.config.hidden)
        if self.device.type == "cuda":
            return self._apply_gains(got.rows.flatten(0, 1), ids.flatten(0, 1)).view(shape)
        # Most rows are dead, and on a CPU it takes no sync to leave them out.
        is_live = ids[:, :, 0] >= 0
        y = torch.full(shape, torch.nan, dtype=self.config.dtype)
        y[is_live] = self._apply_gains(bits(got.rows)[is_live].view(got.rows.dtype), ids[is_live])
        return y

    def _apply_gains(self, rows: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        config = self.config
        if config.quantisation:
            rows = decode_elements(rows, config.quantisation, config.dtype, hidden=config.hidden)
        # A row that names several experts goes through the highest. A padding row's -1 picks the last gains.
        expert = ids.amax(dim=1).clamp(-1, len(self.held) - 1)
        return rows * self._local_gains[expert]

    def check_form(self, got: Dispatched) -> None:
        """Check the types and shapes of a dispatch's result."""
        self._dispatch_check.check_form(got)

    @torch.no_grad()
    def check_dispatch(self, got: Dispatched, exact: bool | None = None) -> np.ndarray:
        """Return the rows of `got` that are not padding, in the oracle's order.

        `exact` is whether `got` must have no spare rows. By default it follows from the type of `num_rows`.
        """
        return self._dispatch_check.check(got, exact)

    @torch.no_grad()
    def served_slots(self, got: Dispatched) -> list[Served]:
        """The slots that `got` brings to this rank. With replicas, those are the backend's choice."""
        self.check_form(got)
        ids = self.ids_of(got).flatten(0, -2).cpu().numpy()
        weights = np.full(ids.shape, np.nan)
        if "topk_weights" in self.limits.routing_fields(self.config) and got.topk_weights is not None:
            weights = got.topk_weights.cpu().numpy()
        rows = bits(got.rows).flatten(0, -2).view(got.rows.dtype)
        tokens = self._dispatch_check.trace_tokens(rows, live=np.flatnonzero((ids >= 0).any(axis=1)))
        served = served_slots(self.inputs, self.rank, tokens=tokens, ids=ids, weights=weights)
        return served if self.limits.slots_in_place else [slot._replace(slot=None) for slot in served]

    def accept_choice(self, slot_ranks: np.ndarray) -> None:
        """Judge the results by this choice of replicas. With replicas, call it before any check but `check_form`."""
        self.inputs = replace(self.inputs, chosen_ranks=slot_ranks)
        self._dispatch_check = self._new_dispatch_check()

    def check_numbers(self, name: str, value: object, wanted: np.ndarray) -> None:
        """Check a tensor that has an integer for each local expert."""
        self._dispatch_check.check_per_expert(name, value, wanted)

    @torch.no_grad()
    def check_combine(self, out: torch.Tensor, other: torch.Tensor | None = None) -> None:
        """Check `out` against the oracle. Given `other`, another backend's result, check it against that instead."""
        config, first = self.config, self.span.start
        shape = (self.span.stop - first, config.hidden)
        require_form(f"combine, rank {self.rank}", out, shape, [config.dtype], self.device)
        gains = expert_gains(config.num_experts, config.hidden, config.dtype).to(self._oracle_device)
        for chunk in row_chunks(len(out), config.top_k * config.hidden):
            wanted, bound = self._combined(slice(first + chunk.start, first + chunk.stop), gains)
            if other is not None:
                # Two right results may lie on opposite sides of the exact one.
                wanted, bound = other[chunk].to(self._oracle_device).double(), 2 * bound
            with keeping_wrong_row(partial(self._wrong_row, out, chunk.start)), self._tracing_nan(out[chunk], wanted):
                require_close(partial(self._name_token, chunk.start), out[chunk].to(self._oracle_device), wanted, bound)

    @contextmanager
    def _tracing_nan(self, out: torch.Tensor, wanted: torch.Tensor) -> Iterator[None]:
        """Add to the block's Mismatch where the NaN in a batched result may have come from."""
        try:
            yield
        except Mismatch as mismatch:
            row = mismatch.index
            is_batched = self.config.recv_layout.batch_per_expert
            if is_batched and row is not None and out[row].isnan().any() and wanted[row].isfinite().all():
                mismatch.args = (f"{mismatch}; the dead rows of y hold NaN, and so may the weights of unused slots",)
            raise

    @torch.no_grad()
    def check_unchanged(self, x: torch.Tensor) -> None:
        """Check that the calls left their inputs as they were. `x` is what the rows held after the calls."""
        inputs, span = self.inputs, self.span
        now_and_before = {
            "x": (x, self._all_rows[span]),
            "topk_ids": (self.topk_ids, torch.from_numpy(inputs.ids[span]).to(self.topk_ids.dtype)),
            "topk_weights": (self.topk_weights, torch.from_numpy(inputs.weights[span])),
        }
        if self.scales is not None and inputs.scales is not None:
            now_and_before["scales"] = (self.scales, inputs.scales[span])
        if self.bias is not None and inputs.bias is not None:
            now_and_before["bias"] = (self.bias, inputs.bias[span])
        for number, payload in enumerate(inputs.payloads):
            now_and_before[f"payload {number}"] = (self.payloads[number], payload[span])
        for name, (now, before) in now_and_before.items():
            require_unchanged(self.rank, name, now.to(before.device), before)

    def _new_dispatch_check(self) -> DispatchCheck:
        return DispatchCheck(
            self.inputs,
            rank=self.rank,
            device=self.device,
            sent_rows=self._all_rows,
            any_order=self.limits.row_order != "source",
            slots_in_place=self.limits.slots_in_place,
            routing_fields=self.limits.routing_fields(self.config),
        )

    def _copy_own(self, all_tokens: torch.Tensor) -> torch.Tensor:
        """A contiguous copy of this rank's tokens, on its device."""
        own = all_tokens[self.span]
        return torch.empty(own.shape, dtype=own.dtype, device=self.device).copy_(own)

    def _combined(self, tokens: slice, gains: torch.Tensor) -> _WantedAndBound:
        arithmetic = self.arithmetic
        if not self._shares_oracle:
            return oracle.combined(self.inputs, tokens, self._all_rows, gains, arithmetic)
        results = _shared_results.setdefault(self.inputs, {})
        if arithmetic not in results:
            results[arithmetic] = oracle.combined(self.inputs, slice(None), self._all_rows, gains, arithmetic)
        wanted, bound = results[arithmetic]
        return wanted[tokens], bound[tokens]

    def _wrong_row(self, out: torch.Tensor, first: int, index: int) -> WrongRow:
        return WrongRow(call="combine", token=self.span.start + first + index, values=out[first + index].detach().cpu())

    def _name_token(self, first: int, index: int) -> str:
        return f"combine, rank {self.rank}, token {first + index}"


@lru_cache(maxsize=64)
def _local_gains(expert_map: ExpertMap, rank: int, hidden: int, dtype: torch.dtype) -> torch.Tensor:
    """The gains of one rank's experts, then a row of NaN for padding, whose content must never reach a result."""
    gains = expert_gains(expert_map.num_experts, hidden, dtype)
    return torch.cat([gains[list(expert_map.held_by(rank))], gains.new_full((1, hidden), torch.nan)])


def require_unchanged(rank: int, name: str, now: torch.Tensor, before: torch.Tensor) -> None:
    if now.shape != before.shape:
        raise Mismatch(f"the input {name} was reshaped, rank {rank}: got {list(now.shape)}, was {list(before.shape)}")
    require_bits(
        lambda row: f"the input {name} was changed, rank {rank}, row {row}", now.flatten(0, -2), before.flatten(0, -2)
    )
