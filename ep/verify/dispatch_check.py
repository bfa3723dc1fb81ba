"""Compares what dispatch gave one rank with what the oracle says that it must get."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch

from ep.contract.dispatched import Dispatched
from ep.contract.validation import INTEGERS
from ep.verify import by_expert, oracle, quantiser
from ep.verify.compare import (
    HOST_ELEMENTS,
    Mismatch,
    RowName,
    WrongRow,
    bits,
    fingerprints,
    keeping_wrong_row,
    pair_rows,
    require_bits,
    require_form,
    require_rows_equal,
    row_chunks,
)
from ep.verify.inputs import Inputs
from ep.verify.quantised_pairing import lookalikes, pair_quantised
from ep.verify.replicas import tokens_by_signs


@dataclass(frozen=True)
class _Received:
    """A dispatch's result, with its routing copied to the host."""

    result: Dispatched
    ids: np.ndarray
    weights: np.ndarray | None  # zero where the id is -1, as the oracle has them; None if they stay at the sender


class DispatchCheck:
    """`sent_rows` is every rank's rows, on the device that is to compare them. `device` is the rank's own.

    `routing_fields` says which of `topk_ids` and `topk_weights` the backend delivers. The others are never read.
    Without `slots_in_place`, each row's slots are sorted on both sides before they are compared.
    """

    def __init__(
        self,
        inputs: Inputs,
        *,
        rank: int,
        device: torch.device,
        sent_rows: torch.Tensor,
        any_order: bool,
        slots_in_place: bool,
        routing_fields: Collection[str],
    ) -> None:
        self._inputs = inputs
        self._config = inputs.config
        self._rank = rank
        self._device = device
        self._sent_rows = sent_rows
        self._any_order = any_order
        self._slots_in_place = slots_in_place or inputs.config.recv_layout.row_per_slot
        self._has_ids = "topk_ids" in routing_fields
        self._has_weights = "topk_weights" in routing_fields
        self._layout = inputs.config.recv_layout
        self._local_experts = len(inputs.expert_map.held_by(rank))
        self._label = f"dispatch, rank {rank}"

    @cached_property
    def wanted(self) -> oracle.Arrivals:
        wanted = oracle.arrivals(self._inputs, self._rank)
        if self._slots_in_place:
            return wanted
        ids, weights = _sort_slots(wanted.ids, wanted.weights)
        return replace(wanted, ids=ids, weights=weights)

    @cached_property
    def _live_rows(self) -> np.ndarray:
        """The oracle's rows that are not padding."""
        return np.flatnonzero(self.wanted.token >= 0)

    def check_form(self, got: Dispatched) -> None:
        """Check types and shapes, which needs no host sync."""
        config = self._config
        if not isinstance(got, Dispatched):
            raise Mismatch(f"{self._label}: got {type(got).__name__}, wanted ep.Dispatched")
        size = self._leading_shape(got.rows)
        slots = config.recv_layout.slots_per_row(config.top_k)
        self._require_form("rows", got.rows, (*size, config.row_columns), [config.row_dtype])
        if self._has_ids:
            self._require_routing("ids", got.topk_ids, (*size, slots), INTEGERS)
        else:  # then these say which expert a row is for
            self._require_form("expert_counts", got.expert_counts, (self._local_experts,), INTEGERS)
            if self._layout.has_offsets:
                self._require_form("expert_offsets", got.expert_offsets, (self._local_experts + 1,), INTEGERS)
        if self._has_weights:
            self._require_routing("weights", got.topk_weights, (*size, slots), [torch.float32])
        if config.quantisation:
            self._require_form("scales", got.scales, (*size, config.scale_columns), [config.scale_dtype])
        if sent := self._inputs.payloads:
            if not isinstance(got.payloads, list | tuple) or len(got.payloads) != len(sent):
                came = len(got.payloads) if isinstance(got.payloads, list | tuple) else type(got.payloads).__name__
                raise Mismatch(f"{self._label}, payloads: got {came}, wanted a list of {len(sent)} tensors")
            for number, payload in enumerate(sent):
                self._require_form(
                    f"payload {number}", got.payloads[number], (*size, payload.shape[1]), [payload.dtype]
                )

    def _require_routing(self, name: str, value: object, shape: Sequence[int], dtypes: Sequence[torch.dtype]) -> None:
        """`name` is "ids" or "weights"."""
        if value is None and self._layout.grouped_by_expert:
            raise Mismatch(
                f"{self._label}, topk_{name}: got NoneType, wanted a tensor of shape {list(shape)};"
                f" if your kernels return no {name}, declare Limits(delivers_{name}=False)"
            )
        self._require_form(f"topk_{name}", value, shape, dtypes)

    def _leading_shape(self, rows: object) -> tuple[int, ...]:
        """The dimensions that count the rows, of which the backend chooses the last."""
        is_batched, columns = self._layout.batch_per_expert, self._config.row_columns
        if isinstance(rows, torch.Tensor) and rows.dim() == (3 if is_batched else 2):
            return (self._local_experts, rows.shape[1]) if is_batched else (len(rows),)
        came = f"shape {list(rows.shape)}" if isinstance(rows, torch.Tensor) else type(rows).__name__
        wanted = f"[{self._local_experts} local experts, capacity, {columns}]" if is_batched else f"[rows, {columns}]"
        raise Mismatch(
            f"{self._label}, rows: got {came}, wanted a tensor of shape {wanted} in the {self._layout.name} layout"
        )

    def ids_of(self, got: Dispatched) -> torch.Tensor:
        """The ids of a result of the right form, whether or not the backend delivers them. It needs no host sync."""
        if self._has_ids:
            assert got.topk_ids is not None
            return got.topk_ids
        assert got.expert_counts is not None
        if self._layout.batch_per_expert:
            return by_expert.ids_in_batches(got.expert_counts, got.rows.shape[1])
        assert got.expert_offsets is not None
        return by_expert.ids_from_offsets(got.expert_offsets, got.expert_counts, len(got.rows))

    def check(self, got: Dispatched, exact: bool | None) -> np.ndarray:
        """Check all of `got`. Return its rows that are not padding, in the oracle's order.

        Batched rows are numbered through all the batches.
        """
        self.check_form(got)
        if self._layout.batch_per_expert:
            return self._check_batches(got)
        self._check_size(got, exact)
        self._check_counts(got)
        self._check_scale_strides(got)
        return self._check_matrix(got, self.ids_of(got).cpu().numpy().astype(np.int64))

    def _check_batches(self, got: Dispatched) -> np.ndarray:
        capacity, counts = got.rows.shape[1], self.wanted.counts
        if counts.max(initial=0) > capacity:
            raise Mismatch(
                f"{self._label}, rows: got a capacity of {capacity} rows for each expert,"
                f" wanted at least the {counts.max()} that are sent to local expert {counts.argmax()}"
            )
        self.check_per_expert("expert_counts", got.expert_counts, counts)
        self._check_scale_strides(got)
        order = self._check_matrix(by_expert.live_rows_of_batches(got, self.wanted), self.wanted.ids)
        experts, rows = by_expert.place_in_batches(self.wanted)
        return (experts * capacity + rows)[order]

    def _check_matrix(self, got: Dispatched, ids: np.ndarray) -> np.ndarray:
        """Check a result whose rows are one matrix of the right size, and return them in the oracle's order."""
        self._check_padding(ids)
        if self._config.recv_layout.grouped_by_expert:
            # Whatever the order inside an expert's group, each row's expert is fixed.
            wanted_ids = self.wanted.ids
            require_rows_equal(lambda row: f"{self._label}, row {row}", "topk_ids", ids[: len(wanted_ids)], wanted_ids)

        weights = None
        if self._has_weights and got.topk_weights is not None:
            weights = np.where(ids >= 0, got.topk_weights.detach().cpu().numpy(), 0)
            if not self._slots_in_place:
                ids, weights = _sort_slots(ids, weights)
        received = _Received(got, ids, weights)
        try:
            self._check_rows(received, self._live_rows)
            return self._live_rows
        except Mismatch:
            if not self._any_order:
                raise
        paired_rows = self._pair_with_oracle(received)
        self._check_rows(received, paired_rows)
        return paired_rows

    def trace_tokens(self, rows: torch.Tensor, live: np.ndarray) -> np.ndarray:
        """For each of the 2-d `rows`, the token whose values it holds; -1 if there is none or it is not `live`."""
        tokens = np.full(len(rows), -1)
        if not len(live) or not len(self._sent_rows):
            return tokens
        if self._config.quantisation and self._inputs.scales is None:
            tokens[live] = tokens_by_signs(self._take(rows, live), self._sent_rows, self._config.quantisation)
        else:
            sent = self._value_fingerprints(self._sent_rows, np.arange(len(self._sent_rows)))
            token_of = {fingerprint: token for token, fingerprint in enumerate(sent.tolist())}
            tokens[live] = [
                token_of.get(fingerprint, -1) for fingerprint in self._value_fingerprints(rows, live).tolist()
            ]
        return tokens

    def check_per_expert(self, name: str, value: object, wanted: np.ndarray) -> None:
        """Check a tensor that has an integer for each local expert."""
        numbers = self._require_form(name, value, wanted.shape, INTEGERS).cpu().numpy()
        require_rows_equal(lambda expert: f"{self._label}, local expert {expert}", name, numbers, wanted)

    def _require_form(
        self, name: str, value: object, shape: Sequence[int], dtypes: Sequence[torch.dtype]
    ) -> torch.Tensor:
        return require_form(f"{self._label}, {name}", value, shape, dtypes, self._device)

    def _check_size(self, got: Dispatched, exact: bool | None) -> None:
        size = len(self.wanted.token)
        if not isinstance(got.num_rows, int | torch.Tensor) or int(got.num_rows) != size:
            raise Mismatch(f"{self._label}, num_rows: got {got.num_rows}, wanted {size}")
        if exact is None:
            exact = isinstance(got.num_rows, int)
        if exact and len(got.rows) != size:
            raise Mismatch(f"{self._label}: got {len(got.rows)} rows, wanted {size}")
        if len(got.rows) < size:
            raise Mismatch(f"{self._label}: got {len(got.rows)} rows, wanted at least {size}")

    def _check_counts(self, got: Dispatched) -> None:
        """The counts are optional unless the layout groups by expert."""
        if got.expert_counts is not None or self._config.recv_layout.grouped_by_expert:
            self.check_per_expert("expert_counts", got.expert_counts, self.wanted.counts)
        if self.wanted.offsets is not None:
            self.check_per_expert("expert_offsets", got.expert_offsets, self.wanted.offsets)

    def _check_scale_strides(self, got: Dispatched) -> None:
        if not self._config.quantisation or self._config.scale_layout != "column":
            return
        assert got.scales is not None
        if min(got.scales.shape[-2:]) > 1 and got.scales.numel() and got.scales.stride(-2) != 1:
            raise Mismatch(f"{self._label}, scales: got strides {list(got.scales.stride())}, wanted column-major")

    def _check_padding(self, ids: np.ndarray) -> None:
        is_padding = np.ones(len(ids), bool)
        is_padding[self._live_rows] = False
        stale = np.flatnonzero(is_padding & (ids != -1).any(axis=1))
        if len(stale):
            raise Mismatch(
                f"{self._label}, padding row {stale[0]}, topk_ids: got {ids[stale[0]].tolist()}, wanted only -1;"
                f" {len(stale)} of {is_padding.sum()} padding rows name an expert"
            )

    def _check_rows(self, received: _Received, rows: np.ndarray) -> None:
        """Row `rows[i]` of the result must be the oracle's i-th live row."""
        wanted, live = self.wanted, self._live_rows
        tokens = wanted.token[live]
        row_name = partial(self._name_row, rows, tokens)
        with keeping_wrong_row(partial(self._wrong_row, received, rows, live)):
            _require_ids(row_name, received.ids[rows], wanted.ids[live])
            if received.weights is not None:
                require_rows_equal(row_name, "topk_weights", received.weights[rows], wanted.weights[live])
        for chunk in row_chunks(len(rows), self._config.hidden):
            with keeping_wrong_row(partial(self._wrong_row, received, rows[chunk], live[chunk])):
                self._check_values(received.result, rows[chunk], tokens[chunk])
        self._check_payloads(received.result, rows, tokens)

    def _check_payloads(self, got: Dispatched, rows: np.ndarray, tokens: np.ndarray) -> None:
        def row_name(number: int, index: int) -> str:
            return f"{self._name_row(rows, tokens, index)}, payload {number}"

        for number, sent in enumerate(self._inputs.payloads):
            require_bits(partial(row_name, number), self._take(got.payloads[number], rows), self._take(sent, tokens))

    def _check_values(self, got: Dispatched, rows: np.ndarray, tokens: np.ndarray) -> None:
        """Row `rows[i]` of `got` must hold the values and the scales of token `tokens[i]`."""
        row_format, device = self._config.quantisation, self._sent_rows.device
        row_name: RowName = partial(self._name_row, rows, tokens)

        def scales_name(index: int) -> str:
            return f"{row_name(index)}, scales"

        values = self._take(got.rows, rows)
        sent = self._sent_rows[torch.from_numpy(tokens).to(device)]
        if row_format is None:
            require_bits(row_name, values, sent)
            return
        assert got.scales is not None
        scales = self._take(got.scales, rows)
        if self._inputs.scales is not None:
            require_bits(scales_name, scales, self._take(self._inputs.scales, tokens))
            require_bits(row_name, values, sent)
            return
        quantiser.require_quantised(row_name, self._config, x=sent, codes=values, stored_scales=scales)

    def _wrong_row(self, received: _Received, rows: np.ndarray, wanted_rows: np.ndarray, index: int) -> WrongRow:
        row, wanted_row = rows[index], wanted_rows[index]
        weight = None
        if received.weights is not None and np.array_equal(received.ids[row], self.wanted.ids[wanted_row]):
            weights = received.weights[row]
            weight = next(iter(weights[weights != self.wanted.weights[wanted_row]].tolist()), None)
        values = self._take(received.result.rows, rows[index : index + 1])[0].cpu()
        return WrongRow(call="dispatch", token=int(self.wanted.token[wanted_row]), values=values, weight=weight)

    def _name_row(self, rows: np.ndarray, tokens: np.ndarray, index: int) -> str:
        starts = self._inputs.starts
        source = bisect_right(starts, tokens[index]) - 1
        return f"{self._label}, {self._place(rows[index])} (token {tokens[index] - starts[source]} of rank {source})"

    def _place(self, row: int) -> str:
        """Where the backend put the row that the oracle has at `row`."""
        if not self._layout.batch_per_expert:
            return f"row {row}"
        experts, rows = by_expert.place_in_batches(self.wanted)
        return f"local expert {experts[row]}, row {rows[row]}"

    def _pair_with_oracle(self, received: _Received) -> np.ndarray:
        """For each of the oracle's live rows, the row of the result that stands for it."""
        wanted, live = self.wanted, self._live_rows
        no_weights = np.zeros((len(live), 0), np.float32)
        got_weights = no_weights if received.weights is None else received.weights[live]
        wanted_weights = no_weights if received.weights is None else wanted.weights[live]
        got_keys = [
            _routing_fingerprints(received.ids[live], got_weights),
            self._value_fingerprints(received.result.rows, live),
        ]
        wanted_keys = [
            _routing_fingerprints(wanted.ids[live], wanted_weights),
            self._value_fingerprints(self._sent_rows, wanted.token[live]),
        ]
        for number, sent_payload in enumerate(self._inputs.payloads):  # equal rows may differ in these
            got_keys.append(fingerprints(bits(self._take(received.result.payloads[number], live))))
            wanted_keys.append(fingerprints(bits(self._take(sent_payload, wanted.token[live]))))
        paired = live[pair_rows(np.stack(got_keys, axis=1), np.stack(wanted_keys, axis=1))]
        row_format, got = self._config.quantisation, received.result
        if row_format and self._inputs.scales is None and (received.weights is None or row_format.approximate):
            # At most signs were hashed, and short rows of different tokens may agree in those.
            assert got.scales is not None
            for group in lookalikes(np.stack(wanted_keys, axis=1)):
                rows = paired[group]
                sent = self._take(self._sent_rows, wanted.token[live[group]])
                paired[group] = rows[
                    pair_quantised(self._take(got.rows, rows), self._take(got.scales, rows), sent, row_format)
                ]
        return paired

    def _value_fingerprints(self, values: torch.Tensor, rows: np.ndarray) -> np.ndarray:
        # Quantising may round a tie either way, but it keeps the sign. So then only the signs are hashed.
        row_format = self._config.quantisation
        dispatch_quantises = row_format is not None and self._inputs.scales is None
        if dispatch_quantises and row_format and row_format.approximate:  # a zero of these may have either sign
            return np.zeros(len(rows), np.int64)
        parts = []
        for chunk in row_chunks(len(rows), self._config.hidden):
            taken = self._take(values, rows[chunk])
            if not dispatch_quantises:
                parts.append(fingerprints(bits(taken)))
            elif taken.dtype == self._config.dtype:
                parts.append(fingerprints(bits(taken) < 0))
            else:
                parts.append(fingerprints(quantiser.sign_bits(taken)))
        return np.concatenate(parts)

    def _take(self, values: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
        """`values[rows]`, on the device that compares. It indexes integers, since torch cannot index every FP8 type."""
        device = self._sent_rows.device
        whole = bits(values.detach())
        if values.numel() <= HOST_ELEMENTS:
            whole = whole.to(device)
        return whole[torch.from_numpy(rows).to(whole.device)].to(device).view(values.dtype)


def _routing_fingerprints(ids: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weight_bits = weights.astype(np.float32).view(np.int32)
    return fingerprints(torch.from_numpy(np.concatenate([ids, weight_bits], axis=1)))


def _sort_slots(ids: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's slots, from the highest id down. The bits of their weights order the slots of one expert."""
    order = np.lexsort((weights.astype(np.float32).view(np.int32), -ids), axis=1)
    return np.take_along_axis(ids, order, axis=1), np.take_along_axis(weights, order, axis=1)


def _require_ids(row_name: RowName, ids: np.ndarray, wanted: np.ndarray) -> None:
    try:
        require_rows_equal(row_name, "topk_ids", ids, wanted)
    except Mismatch as mismatch:
        if np.array_equal(np.sort(ids, axis=1), np.sort(wanted, axis=1)):
            advice = "if your kernels reorder a row's slots, declare Limits(slots_in_place=False)"
            mismatch.args = (f"{mismatch}; {advice}",)
        raise
