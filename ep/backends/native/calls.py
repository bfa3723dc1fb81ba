"""One call of dispatch or combine. Making it checks the arguments, `send()` starts it, and `receive()` ends it.

A call's fields keep the caller's tensors alive, because a side stream may read them after the caller has let them go.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ep.backends.native.gradients import new_grad_sink, track_combine, track_dispatch
from ep.backends.native.handle import Handle
from ep.backends.native.interop.casts import autocast_rows, float32_weights
from ep.backends.native.optional.batches import in_batches
from ep.backends.native.optional.payloads import pack_payloads, unpack_payloads
from ep.backends.native.session import Session, dense_rows
from ep.backends.native.transfer import CombineInputs, DispatchInputs, Transfer
from ep.contract.dispatched import Dispatched
from ep.contract.errors import Error, InputError, UnsupportedError
from ep.contract.rounding import round_up
from ep.contract.validation import INTEGERS, check_payloads, check_routing, check_rows, check_tensor


class DispatchCall:
    _ids: torch.Tensor  # as given, or as the handle recorded them
    _weights: torch.Tensor
    _transfer: Transfer[Dispatched]  # from `send` until `receive`

    def __init__(
        self,
        session: Session,
        x: torch.Tensor,
        topk_ids: torch.Tensor | None,
        topk_weights: torch.Tensor | None,
        stream: object,
        /,
        *,
        exact: bool = True,
        scales: torch.Tensor | None = None,
        payloads: Sequence[torch.Tensor] | None = None,
        handle: Handle | None = None,
        running_counts: torch.Tensor | None = None,
        grad_sink: bool = False,
        **unknown: Any,
    ) -> None:
        session.require_open()
        self._session = session
        self._x = x = autocast_rows(x, session.config.dtype)
        self._scales = scales
        self._payloads = payloads
        self._handle = handle
        self._running_counts = running_counts
        self._grad_sink = grad_sink
        if isinstance(handle, Handle):
            self._exact = handle.exact
        else:
            self._exact = bool(exact) and session.config.mode == "throughput"
        try:
            _check_options(session, stream, unknown)
            self._check_tensors(topk_ids, float32_weights(topk_weights))
        except Error as error:
            session.refuse(error)
            raise
        session.admit()
        # With a handle, the weights' gradient goes to the tensor that its own dispatch was given.
        self._given_weights = handle.tracked.given if handle is not None and handle.tracked else self._weights
        self._tracked = (x.requires_grad or self._given_weights.requires_grad) and torch.is_grad_enabled()

    def _check_tensors(self, topk_ids: torch.Tensor | None, topk_weights: torch.Tensor | None) -> None:
        session = self._session
        config, device = session.config, session.device
        tokens = check_rows(config, device, self._x, self._scales)
        if self._grad_sink:
            if not config.quantisation or self._scales is not None:
                raise InputError(
                    "grad_sink=True is for a dispatch that quantises: it needs a row format, and no scales="
                )
        elif self._x.requires_grad and config.quantisation and torch.is_grad_enabled():
            raise UnsupportedError(
                "FP8 rows carry no gradient: pass grad_sink=True and send it to the result's grad_sink,"
                " or dispatch x.detach()"
            )
        if self._payloads is not None or config.payload_bytes:
            self._payloads = check_payloads(config, device, tokens, [] if self._payloads is None else self._payloads)
            if self._payloads and not config.payload_bytes:
                raise InputError("payloads need room in the buffer: list their widths in Config(payload_bytes=)")
        if self._running_counts is not None:
            shape = (session.exchange.endpoint.held_experts,)
            check_tensor("running_counts", self._running_counts, shape, INTEGERS, device)
        if self._handle is None:
            if self._exact and session.on_gpu and torch.cuda.is_current_stream_capturing():
                raise InputError("an exact dispatch waits for the device and cannot be captured: use exact=False")
            self._ids, self._weights = check_routing(config, device, tokens, topk_ids, topk_weights)
            return
        if topk_ids is not None or topk_weights is not None:
            raise InputError("give either a handle, or topk_ids and topk_weights")
        session.check_handle(self._handle, rows_needed=False)
        self._ids, self._weights = self._handle.routing()
        if len(self._ids) != tokens:
            raise InputError(f"x has {tokens} tokens, but the handle's dispatch had {len(self._ids)}")

    def send(self, *, split: bool, owned: bool = False) -> None:
        """With `split`, the wait for the peers' rows is left to `receive`. With `owned`, nothing is borrowed."""
        session = self._session
        exchange = session.exchange
        weights = self._weights.detach() if self._weights.requires_grad else self._weights
        inputs = DispatchInputs(
            x=dense_rows(self._x),
            scales=None if self._scales is None else _packed(self._scales),
            ids=self._ids.contiguous(),
            weights=weights.contiguous(),
            kind=exchange.endpoint.geometry.dispatch_kind,
            exact=self._exact,
            earlier=self._handle,
            # The backward pass comes after a borrowed result's end, so under autograd results are owned.
            borrow=session.config.borrow and not (self._tracked or owned),
        )
        if session.placement and self._handle is None and session.placement.moves_experts:
            inputs.ids = session.guard(session.placement.physical_ids, inputs.ids)
        if self._payloads:
            inputs.payload = session.guard(pack_payloads, self._payloads, exchange.endpoint.geometry.payload_kind)
        self._transfer = session.guard(exchange.send_dispatch, inputs, split)

    def receive(self) -> Dispatched:
        return self.as_configured(self.receive_matrix())

    def receive_matrix(self) -> Dispatched:
        """The result as one matrix of rows, with its ids and weights, whatever the layout."""
        session = self._session
        got = session.guard(self._transfer.receive)
        if self._exact:
            try:
                session.exchange.endpoint.status.raise_flagged()
            except Error as error:
                session.refuse(error)  # the peers are about to wait for this rank's combine
                raise
        if session.placement:
            session.placement.drop_spare_experts(got)
        if self._payloads:
            got.payloads = unpack_payloads(got.payloads[0], self._payloads)
        if self._running_counts is not None and got.expert_counts is not None:
            self._running_counts.add_(got.expert_counts)
        if self._grad_sink:
            got.grad_sink = new_grad_sink(self._x, got.rows.shape[:1])
        if self._tracked:
            got = track_dispatch(session, got, self._x, self._given_weights)
        del self._transfer  # it holds the buffer's memory, which close() must be able to free
        return got

    def as_configured(self, got: Dispatched) -> Dispatched:
        session = self._session
        if session.batch_rows:
            got = in_batches(got, session.batch_rows)
        if got.scales is not None and session.config.scale_layout == "column":
            got.scales = column_major(got.scales)
        return got


class CombineCall:
    _rows: torch.Tensor  # `y`, or the copy of it that is sent
    _transfer: Transfer[torch.Tensor]  # from `send` until `receive`

    def __init__(
        self,
        session: Session,
        y: torch.Tensor,
        handle: Handle,
        stream: object,
        /,
        *,
        weighted: bool = True,
        bias: torch.Tensor | None = None,
        **unknown: Any,
    ) -> None:
        self._session = session
        self._y = y = autocast_rows(y, session.config.dtype)
        self._handle = handle
        self._bias = bias = autocast_rows(bias, session.config.dtype)
        self._weighted = bool(weighted) and session.exchange.endpoint.geometry.weighted
        try:
            _check_options(session, stream, unknown)
            self._check_tensors()
            self._check_gradients()
        except Error as error:
            session.refuse(error)
            raise
        session.admit()
        if session.batch_rows:
            self._y = y.flatten(0, 1)

    def _check_gradients(self) -> None:
        tracked, bias = self._handle.tracked, self._bias
        self._weights_tracked = self._weighted and tracked is not None and tracked.received.requires_grad
        bias_tracked = bias is not None and bias.requires_grad
        self._tracked = (self._y.requires_grad or self._weights_tracked or bias_tracked) and torch.is_grad_enabled()
        if self._tracked and self._session.config.combine_format:
            raise UnsupportedError(
                "an FP8 combine carries no gradient: combine under torch.no_grad(), or use no combine_format"
            )

    def _check_tensors(self) -> None:
        config, device = self._session.config, self._session.device
        self._session.check_handle(self._handle, rows_needed=True)
        check_tensor("y", self._y, self._session.output_shape(self._handle), (config.dtype,), device)
        if self._bias is not None:
            ids, _ = self._handle.routing()
            check_tensor("bias", self._bias, (len(ids), config.hidden), (config.dtype,), device)

    def send(self, *, split: bool) -> None:
        """With `split`, the wait for the peers' rows, and their sum, are left to `receive`."""
        exchange = self._session.exchange
        endpoint = exchange.endpoint
        rows = dense_rows(self._y)
        # The weights' gradient needs `y` later, when the combine buffer will hold something else.
        needed_later = self._weights_tracked and endpoint.holds(rows)
        if needed_later or endpoint.staging_overwrites(rows, self._handle):
            rows = rows.clone()
        self._rows = rows
        inputs = CombineInputs(
            y=rows,
            handle=self._handle,
            kind=endpoint.geometry.combine_kind,
            weighted=self._weighted,
            bias=None if self._bias is None else dense_rows(self._bias),
            packed=endpoint.geometry.packed_kind,
        )
        self._transfer = self._session.guard(exchange.send_combine, inputs, split)

    def receive(self) -> torch.Tensor:
        out = self._session.guard(self._transfer.receive)
        if self._tracked:
            out = track_combine(
                self._session, out, y=self._rows, handle=self._handle, weighted=self._weighted, bias=self._bias
            )
        del self._transfer  # it holds the buffer's memory, which close() must be able to free
        return out


def _check_options(session: Session, stream: object, unknown: dict[str, Any]) -> None:
    if unknown:
        raise InputError(f"unknown option {next(iter(unknown))!r}")
    if stream is not None and not (isinstance(stream, torch.cuda.Stream) and stream.device == session.device):
        raise InputError(f"stream must be a CUDA stream on this rank's device, {session.device}")


def _packed(scales: torch.Tensor) -> torch.Tensor:
    """`scales` with a row stride equal to its length, which `contiguous` does not promise for a single row."""
    return scales.contiguous().view(-1).view(scales.shape)


def column_major(scales: torch.Tensor) -> torch.Tensor:
    """Each column contiguous and starting on 16 bytes, as grouped GEMMs load them."""
    *batches, rows, columns = scales.shape
    padded_rows = round_up(rows, 16 // scales.itemsize)
    return scales.new_empty((*batches, columns, padded_rows)).mT[..., :rows, :].copy_(scales)
