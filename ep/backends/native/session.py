"""The state of a buffer between calls: open, busy, broken or closed; and the order of its calls across streams."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
import triton

from ep.backends.native.formats import row_kind
from ep.backends.native.handle import Handle
from ep.backends.native.interop.compiling import breaks_graph
from ep.backends.native.interop.ranges import profiler_range
from ep.backends.native.many_nodes import ManyNodes
from ep.backends.native.one_node import OneNode
from ep.backends.native.optional.batches import mark_dead_rows
from ep.backends.native.optional.placement import Placement
from ep.backends.native.transfer import CombineInputs, DispatchInputs, Result_co, Transfer
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.errors import Error, InputError, PeerError, StateError, UnsupportedError
from ep.contract.validation import check_mask

Result = TypeVar("Result")


class Call(Protocol[Result_co]):
    """A dispatch or combine that has been admitted."""

    def send(self, *, split: bool) -> None: ...

    def receive(self) -> Result_co: ...


class Pending(Generic[Result]):
    """A call that has been started."""

    event: torch.cuda.Event | None
    """For a call on a side stream, recorded when its result is complete."""

    def __init__(self, session: "Session", call: Transfer[Result], event: torch.cuda.Event | None = None) -> None:
        self.event = event
        self._unfinished: tuple[Session, Transfer[Result]] | None = session, call

    @breaks_graph
    def wait(self) -> Result:
        """The result, ready for work on the current stream. On a GPU this does not block the host."""
        if self._unfinished is not None:
            session, call = self._unfinished
            with profiler_range("ep.wait"):
                self._result = session.finish(call)
            self._unfinished = None  # lets the call's inputs go
        return self._result


@dataclass
class _SideStreamCall(Generic[Result]):
    """A call that has been issued whole on a side stream."""

    call: Call[Result]  # keeps the inputs alive: the side stream reads them until `event`
    result: Result
    event: torch.cuda.Event

    def receive(self) -> Result:
        stream = torch.cuda.current_stream()
        stream.wait_event(self.event)
        # They were allocated on the side stream, which must not reuse them while this one still reads them.
        for tensor in _tensors(self.result):
            tensor.record_stream(stream)
        return self.result


def dense_rows(rows: torch.Tensor) -> torch.Tensor:
    """`rows` with each row contiguous; the kernels take any stride between rows."""
    return rows if rows.stride()[1] == 1 else rows.contiguous()


class Session:
    def __init__(self, exchange: OneNode | ManyNodes, config: Config) -> None:
        self._exchange: OneNode | ManyNodes | None = exchange
        self.config = config
        self.batch_rows = exchange.endpoint.geometry.batch_rows
        # Only a map or a mask needs one.
        self.placement = None if config.expert_map is None else Placement(exchange.endpoint, config)
        self.device = exchange.endpoint.group.device
        self.on_gpu = self.device.type == "cuda"
        self._stream = torch.cuda.current_stream(self.device) if self.on_gpu else None
        self._failure: str | None = None
        self.pending: Pending[Any] | None = None

    @property
    def exchange(self) -> OneNode | ManyNodes:
        if self._exchange is None:
            raise StateError("the buffer is closed")
        return self._exchange

    @property
    def is_closed(self) -> bool:
        return self._exchange is None

    def require_open(self) -> None:
        if self._exchange is None:
            raise StateError("the buffer is closed")

    def check_handle(self, handle: object, *, rows_needed: bool) -> None:
        endpoint = self.exchange.endpoint
        if not isinstance(handle, Handle) or handle.buffer_id is not endpoint.id:
            raise StateError("the handle is not from a dispatch of this buffer")
        self._check_mask(handle)
        if rows_needed and handle.borrowed and endpoint.is_overwritten(handle):
            raise StateError("the handle is stale: a borrowed result lasts only until the second dispatch after it")

    def output_shape(self, handle: Handle) -> tuple[int, ...]:
        """The shape of the `y` that combine takes."""
        if self.batch_rows:
            return handle.rows // self.batch_rows, self.batch_rows, self.config.hidden
        return handle.rows, self.config.hidden

    def _check_mask(self, handle: Handle) -> None:
        if handle.mask != self.exchange.endpoint.mask:
            raise StateError("the handle is from a dispatch under another mask of active ranks")

    def set_active_ranks(self, mask: object) -> None:
        """It is not collective, so the peers are not told if it is refused."""
        endpoint = self.exchange.endpoint
        if isinstance(self.exchange, ManyNodes):
            raise UnsupportedError("this backend does not support rank masks on several nodes")
        if self.pending is not None:
            raise StateError("a call is pending: wait() for it before the mask changes")
        if self.on_gpu and torch.cuda.is_current_stream_capturing():
            raise InputError("set_active_ranks waits for the device and cannot be captured")
        active = check_mask(mask, endpoint.group.size)
        self.check()  # what the calls so far have flagged names ranks by the old mask
        self.placement = self.placement or Placement(endpoint, self.config)
        with torch.cuda.device(self.device) if self.on_gpu else nullcontext():
            self.placement.keep_to(active)
        self.check()  # a rejoining rank's counts are set when this returns

    def admit(self) -> None:
        """Begin a call whose arguments are right. If the buffer's state refuses it, the peers are told."""
        endpoint = self.exchange.endpoint
        try:
            if self._failure is not None:
                raise StateError(f"only close() works after: {self._failure}")
            if self.pending is not None:
                raise StateError("another call is pending: wait() for it first")
            if self.on_gpu and torch.cuda.current_device() != self.device.index:
                raise InputError(f"the current device is {torch.cuda.current_device()}, not the buffer's {self.device}")
            endpoint.status.raise_flagged()
        except Error as error:
            self.refuse(error)
            raise
        self._follow_last_call()

    def refuse(self, error: Error) -> None:
        """Tell the peers that this rank skips a call because of `error`."""
        endpoint = self.exchange.endpoint
        if isinstance(self.exchange, ManyNodes) or isinstance(error, PeerError):
            # Other nodes cannot see a refusal, so going on could pair this rank's next call with their current one.
            self._failure = self._failure or str(error)
        if not self.on_gpu:
            endpoint.refuse()
        elif not torch.cuda.is_current_stream_capturing():
            with torch.cuda.device(self.device):
                self._follow_last_call()
                endpoint.refuse()

    def _follow_last_call(self) -> None:
        """Calls share flags and scratch memory, so one on a new stream must wait for the last."""
        if self._stream is None:
            return
        if triton.runtime.driver.active.get_current_stream(self.device.index) != self._stream.cuda_stream:
            current = torch.cuda.current_stream()
            # A capture cannot wait for work outside it; whoever replays the graph orders it.
            if not torch.cuda.is_current_stream_capturing():
                current.wait_stream(self._stream)
            self._stream = current

    def guard(self, step: Callable[..., Result], *arguments: object) -> Result:
        """Run part of an admitted call. Anything that interrupts it leaves the ranks out of step for good."""
        try:
            result = step(*arguments)
            self.exchange.endpoint.status.raise_peer_failure()
        except BaseException as error:
            self._failure = self._failure or str(error) or type(error).__name__
            raise
        return result

    def start(self, call: Call[Result], stream: torch.cuda.Stream | None) -> Pending[Result]:
        """Start a call: split in two on the current stream, or whole on a side stream."""
        if stream is None:
            call.send(split=True)
            pending = Pending(self, call)
        else:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                call.send(split=False)
                result = call.receive()
            event = stream.record_event()
            pending = Pending(self, _SideStreamCall(call, result, event), event)
        self.pending = pending
        return pending

    def finish(self, call: Transfer[Result]) -> Result:
        """End the pending call, on the current stream."""
        self.require_open()
        self.pending = None
        self._follow_last_call()
        return call.receive()

    def dispatch_along(self, rows: torch.Tensor, handle: Handle, weights: torch.Tensor | None = None) -> Dispatched:
        """For the backward pass: dispatch rows of any dtype and width by a handle's routing."""
        self._check_mask(handle)
        self.admit()
        ids, recorded_weights = handle.routing()
        inputs = DispatchInputs(
            x=dense_rows(rows),
            scales=None,
            ids=ids,
            weights=recorded_weights if weights is None else weights,
            kind=row_kind(rows.dtype, rows.shape[1]),
            exact=handle.exact,
            earlier=handle,
            borrow=False,
        )
        transfer: Transfer[Dispatched] = self.guard(self.exchange.send_dispatch, inputs, False)
        got = self.guard(transfer.receive)
        if self.batch_rows:
            mark_dead_rows(got, self.batch_rows)
        return got

    def combine_along(self, rows: torch.Tensor, handle: Handle) -> torch.Tensor:
        """For the backward pass: bring such rows back, and sum them unweighted."""
        self._check_mask(handle)
        self.admit()
        kind = row_kind(rows.dtype, rows.shape[1])
        inputs = CombineInputs(y=dense_rows(rows), handle=handle, kind=kind, weighted=False, bias=None)
        transfer: Transfer[torch.Tensor] = self.guard(self.exchange.send_combine, inputs, False)
        return self.guard(transfer.receive)

    def check(self) -> None:
        exchange = self.exchange
        if self._failure is None:
            self._follow_last_call()
            self.guard(exchange.synchronize, "check")
        exchange.endpoint.status.raise_flagged()
        if self._failure is not None:
            raise StateError(f"only close() works after: {self._failure}")

    def close(self) -> None:
        if self._exchange is None:
            return
        # Kernels hold bare addresses, so they must end before the memory goes. Each of their waits is bounded.
        if self._stream is not None and isinstance(self._exchange, ManyNodes):
            # NCCL's kernels have no deadline of their own, so this wait has one, after which it stops them.
            with suppress(PeerError), torch.cuda.stream(self._stream):
                if self.pending is not None and self.pending.event is not None:
                    self._stream.wait_event(self.pending.event)
                self._exchange.synchronize("close")
        self._exchange.close()
        if self.on_gpu:
            torch.cuda.synchronize(self.device)  # replays of captured calls too, on whatever stream
        self._exchange.endpoint.spin_permit.give_back()
        self._exchange = self.pending = self.placement = None


def _tensors(result: object) -> list[torch.Tensor]:
    """The tensors of a call's result, with those of its handle."""
    parts = [result]
    if isinstance(result, Dispatched):
        parts = [*vars(result).values(), *vars(result.handle).values()]
    return [part for part in parts if isinstance(part, torch.Tensor)]
