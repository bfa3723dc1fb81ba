"""One rank's part in timing a workload, and in checking what the timed calls left behind."""

from collections.abc import Callable
from typing import Any

import torch

from ep.backends.hooks import BuiltBackend
from ep.contract.dispatched import Dispatched
from ep.perf.measure.fitting import Fit
from ep.perf.measure.stopwatch import Reading, Recording, Stopwatch, Work
from ep.ranks import phase
from ep.verify.compare import bits
from ep.verify.round_trip import RoundTrip
from ep.workloads.traffic import RankIds
from ep.workloads.workload import DECODE_TOKENS

WARM_UPS = 3
_CPU_SAMPLES = 2
_HOST_SAMPLES = 50
_EAGER_SAMPLES = 10
_DECODE_GRAPH_SAMPLES = 100
_PREFILL_GRAPH_SAMPLES = 25

# How an operation is timed, as the prefix of its name. The usual way is in a graph, if the backend can be captured.
USUAL, EAGER, HOST = "", "eager-", "host-"

Sampler = Callable[[Any], Reading]
Call = Callable[[], None]


class TimedCalls:
    """A backend with fixed inputs. `dispatch` and `combine` hold all that is timed; the experts run between them."""

    def __init__(self, watch: Stopwatch, backend: BuiltBackend, fit: Fit, ids: RankIds) -> None:
        self.watch = watch
        self.fit = fit
        self.hooks = backend
        self.backend = backend.instance  # timed calls go straight to it
        self.trip = trip = RoundTrip.of_routing(watch.group, fit.config, fit.limits, ids, passthrough=fit.passthrough)
        self._ids = trip.topk_ids.to(backend.id_dtype)
        self._options: dict[str, Any] = {} if trip.scales is None else {"scales": trip.scales}
        if trip.payloads:
            self._options["payloads"] = trip.payloads
        if not fit.exact and fit.config.mode == "throughput":
            self._options["exact"] = False
        self._raw: Any = None  # what the last dispatch returned, before any translation
        self._y: Any = None  # the experts' output
        self._out: Any = None  # what the last combine returned

    def dispatch(self) -> None:
        self._raw = self.backend.dispatch(self.trip.x, self._ids, self.trip.topk_weights, **self._options)

    def combine(self) -> None:
        self._out = self.backend.combine(self._y, self._handle)

    def round_trip(self) -> None:
        self.dispatch()
        self.skip_experts()
        self.combine()

    def skip_experts(self) -> None:
        """Let the next combine follow the last dispatch, on the experts' output from before."""
        self._handle = (self._raw if self.has_own_handle else self.received()).handle

    @property
    def has_own_handle(self) -> bool:
        """Whether a combine can follow a dispatch without `to_contract`, which must not be timed."""
        return hasattr(self._raw, "handle")

    def received(self) -> Dispatched:
        return self.hooks.to_contract(self._raw)

    def run_experts(self, captured: bool = False) -> None:
        """Make `y` for the last dispatch; at its old address, if a graph has `captured` that."""
        got = self.received()
        y = self.trip.experts(got)
        self._handle = got.handle
        if self.fit.config.borrow and self.fit.limits.combine_buffer:
            y = self._y.copy_(y) if captured else self.backend.combine_buffer(got.handle).copy_(y)
        y = self.hooks.from_contract(y, self._raw)
        self._y = self._y.copy_(y) if captured else y

    def spoil_results(self) -> None:
        """So that a call which writes nothing cannot pass on what an earlier one left."""
        got = self.received()
        got.rows.view(torch.uint8).fill_(0xFF)
        for values in (got.scales, *(got.payloads or ())):
            if values is not None:
                bits(values).zero_().bitwise_not_()
        if self._out is not None:
            self._out.fill_(torch.nan)

    def check_dispatch(self) -> None:
        phase("the check of dispatch")
        self._settle()
        self.trip.check_dispatch(self.received())

    def check_combine(self) -> None:
        phase("the check of combine")
        self._settle()
        self.trip.check_combine(self._out)

    def _settle(self) -> None:
        self.watch.settle()
        self.hooks.check()


def _samples(calls: TimedCalls, asked: int | None, *, graph: bool, host: bool = False) -> int:
    if calls.watch.group.device.type == "cpu":
        return _CPU_SAMPLES
    if asked:
        return asked
    if host:
        return _HOST_SAMPLES
    if not graph:
        return _EAGER_SAMPLES
    if calls.fit.config.max_tokens <= DECODE_TOKENS:
        return _DECODE_GRAPH_SAMPLES
    return _PREFILL_GRAPH_SAMPLES


def sample_apart(
    calls: TimedCalls, style: str, samples: int | None = None, around: Callable[[Call], Call] = lambda call: call
) -> dict[str, list[float]]:
    """Dispatch and combine take turns, as in a model, and each has its own clock. `around` adds work to each call.

    Like the functions below, this is collective, and gives the slowest rank's microseconds in each sample.
    """
    watch, combines = calls.watch, calls.fit.combines
    graph = calls.fit.graph and style == USUAL
    host = style == HOST
    sample: Sampler = watch.host_sample if host else watch.sample
    samples = _samples(calls, samples, graph=graph, host=host)
    warm_ups = WARM_UPS if watch.group.device.type == "cuda" else 0
    dispatch, combine = _as_work(calls, around(calls.dispatch), around(calls.combine), graph=graph)

    phase("timing")
    watch.settle()
    dispatch_readings, combine_readings = [], []
    for _ in range(warm_ups + samples):
        dispatch_readings.append(sample(dispatch))
        if combines:
            if host:
                calls.skip_experts()
            elif not graph:
                calls.run_experts()
            combine_readings.append(sample(combine))
    times_us = {"dispatch": watch.slowest_us(dispatch_readings[warm_ups:])}
    if combines:
        times_us["combine"] = watch.slowest_us(combine_readings[warm_ups:])
    _check_both_ways(calls, sample, dispatch, combine)
    return times_us


def sample_alone(calls: TimedCalls, other: Call) -> list[float]:
    """Work that is none of the backend's, timed as its calls are."""
    watch, graph = calls.watch, calls.fit.graph
    work: Work = watch.record(other) if graph else other
    readings = [watch.sample(work) for _ in range(WARM_UPS + _samples(calls, None, graph=graph))]
    return watch.slowest_us(readings[WARM_UPS:])


def sample_pairs(calls: TimedCalls, style: str, pairs: Call, samples: int | None = None) -> list[float]:
    """`pairs` makes one round trip or many: combine follows dispatch at once, on the experts' output from before."""
    watch = calls.watch
    graph = calls.fit.graph and style == USUAL
    work: Work = watch.record(pairs) if graph else pairs
    phase("timing")
    readings = [watch.sample(work) for _ in range(WARM_UPS + _samples(calls, samples, graph=graph))]
    times_us = watch.slowest_us(readings[WARM_UPS:])
    calls.spoil_results()
    watch.settle()
    watch.sample(work)
    # Where rows arrive in any order, the old output lies in the wrong rows, so only its dispatch can be checked.
    if calls.fit.limits.row_order == "source":
        calls.check_combine()
    else:
        calls.check_dispatch()
    # That was one direction. The old output hides a wrong dispatch, and a combine may overwrite borrowed rows.
    dispatch, combine = _as_work(calls, calls.dispatch, calls.combine, graph=graph)
    _check_both_ways(calls, watch.sample, dispatch, combine)
    return times_us


def _as_work(calls: TimedCalls, dispatch_call: Call, combine_call: Call, *, graph: bool) -> tuple[Work, Work]:
    """The calls themselves, or a graph for dispatch and one for combine if the backend combines."""
    if not graph:
        return dispatch_call, combine_call
    phase("graph capture")
    dispatch = calls.watch.record(dispatch_call)
    if not calls.fit.combines:
        return dispatch, combine_call
    dispatch.graph.replay()
    calls.run_experts()
    combine = calls.watch.record(combine_call)
    combine.graph.replay()
    return dispatch, combine


def _check_both_ways(calls: TimedCalls, sample: Sampler, dispatch: Work, combine: Work) -> None:
    """Run the calls once more as they were timed, and check each.

    Both are checked whichever was asked for: a dispatch could be fast by leaving out what its combine needs.
    """
    calls.spoil_results()
    calls.watch.settle()
    sample(dispatch)
    calls.check_dispatch()
    if calls.fit.combines:
        calls.run_experts(captured=isinstance(combine, Recording))
        calls.watch.settle()
        sample(combine)
        calls.check_combine()
