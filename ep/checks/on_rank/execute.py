"""Execute a case's rounds on one rank, with no barrier and no host sync between them, and check the results later."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import torch

from ep.backends.hooks import BuiltBackend
from ep.checks.case import Case, Trip
from ep.checks.drawing import draw_trip
from ep.checks.on_rank import hazards
from ep.checks.on_rank.membership import Membership
from ep.checks.on_rank.pressure import Pressure
from ep.checks.on_rank.trip_state import INITIAL_COUNT, TripState, clone_dispatched
from ep.checks.on_rank.verifier import Verifier
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.ranks import phase
from ep.ranks.graphs import capture
from ep.verify.compare import bits, require_in_memory
from ep.verify.round_trip import RoundTrip, topology_of

# A window is the trips that are executed between two looks at the results.
_WINDOW_TRIPS = 32
_WINDOW_ELEMENTS = 2**26
_UNREAD_TRIPS = 2  # a window's last results are checked with the next, so that they too must outlive later calls
_SPLIT_CALLS = ("split", "stream")

# Stream ranks are threads. Taking turns at host work is faster than passing the interpreter back and forth.
_host_work = threading.RLock()
_draw_shared_trip = lru_cache(maxsize=2 * _WINDOW_TRIPS)(draw_trip)


def forget_shared_inputs() -> None:
    _draw_shared_trip.cache_clear()


class Executor:
    """Makes one rank's calls of one backend, under the hazards that each round asks for."""

    def __init__(self, group: Group, backend: type[Any], case: Case) -> None:
        self.group = group
        self.backend = backend
        self.limits: Limits = backend.limits
        self.case = case
        self.config = case.config
        self.nodes = topology_of(group).nodes(case.config.ranks_per_node)
        self.buffers: dict[int, BuiltBackend] = {}
        self.verifier = Verifier(case)
        self.membership = Membership(group, case)
        self._in_progress: dict[Trip, TripState] = {}
        self._unverified: list[TripState] = []
        self._trips_prepared = 0
        self._delay = hazards.RankDelay(group)
        self._pressure = Pressure(group, case)
        self._side_stream: torch.cuda.Stream | None = None

    def open(self, number: int = 0) -> BuiltBackend:
        if number not in self.buffers:
            phase("construction")
            self.buffers[number] = BuiltBackend(self.backend(self.group, self.config))
        return self.buffers[number]

    def close(self) -> None:
        phase("close")
        self._pressure.finish()
        while self.buffers:
            self.buffers.popitem()[1].close()

    def execute(self) -> None:
        """Collective. Make the case's calls in order. Stop early if any rank has found a wrong result."""
        for round_ in self.case.rounds:
            self.open(round_.buffer)
        schedule = self.case.schedule()
        trips = [trip for call, trip in schedule if call == "dispatch"]
        window = self._window()
        dispatches = 0
        for call, trip in schedule:
            round_ = self.case.rounds[trip.number]
            is_masked = self.group.rank in round_.masked
            if call == "combine":
                if is_masked:
                    del self._in_progress[trip]
                else:
                    self.combine(self._in_progress[trip])
                continue
            if round_.reopen and trip == Trip(trip.number, 0):
                self.synchronize()
                self.buffers.pop(round_.buffer).close()
                self.open(round_.buffer)
            if call == "graph":
                self._capture_and_replay(trip.number, window)
                continue
            if dispatches % window == 0:
                if dispatches:
                    self.verify(leave=_UNREAD_TRIPS)
                    if any(self.membership.gather(bool(self.verifier.wrong_results)).values()):
                        return
                # A copy to the device waits for it, so inputs go there ahead of their calls.
                with _host_work:
                    for later in trips[dispatches : dispatches + window]:
                        self._in_progress[later] = self.prepare(later)
            dispatches += 1
            self.membership.enter(round_, self.buffers, self.verify)
            if not is_masked:
                self.dispatch(self._in_progress[trip])

    def _window(self) -> int:
        most_tokens = max(sum(round_.tokens) for round_ in self.case.rounds)
        elements = max(1, most_tokens * self.config.hidden * self.config.top_k)
        if self.config.recv_layout.batch_per_expert:  # its results have the same size for any number of tokens
            elements = self.config.recv_capacity(self.group.size) * self.config.hidden
        return max(2, min(_WINDOW_TRIPS, _WINDOW_ELEMENTS // elements))

    def prepare(self, trip: Trip) -> TripState:
        """Draw a trip's inputs, and put this rank's on its device."""
        phase(f"drawing inputs ({trip})")
        round_ = self.case.rounds[trip.number]
        draw = _draw_shared_trip if self.group.streams else draw_trip
        with _host_work:
            inputs = draw(self.config, round_, trip)
        round_trip = RoundTrip(self.group, self.limits, inputs, self.nodes, weighted=not round_.unweighted)
        if round_.int32_ids:
            round_trip.topk_ids = round_trip.topk_ids.int()
        self._trips_prepared += 1
        state = TripState(trip=trip, round=round_, position=self._trips_prepared, round_trip=round_trip)
        for name, values in state.inputs().items():
            setattr(round_trip, name, hazards.restride(values, round_.strides))
        round_trip.payloads = [hazards.restride(payload, round_.strides) for payload in round_trip.payloads]
        if round_.running_counts and not trip.cached:
            dtype = torch.int32 if round_.int32_ids else torch.int64
            shape = (len(round_trip.held),)
            state.running_counts = torch.full(shape, INITIAL_COUNT, dtype=dtype, device=self.group.device)
        return state

    def dispatch(self, state: TripState) -> None:
        round_, round_trip, config = state.round, state.round_trip, self.config
        if round_.dirty != "none":
            hazards.dirty_memory(self.group, config, round_.dirty)
        x = hazards.spoil("x", round_trip.x, round_.spoil, config)
        ids = hazards.spoil("ids", round_trip.topk_ids, round_.spoil, config)
        weights = hazards.spoil("weights", round_trip.topk_weights, round_.spoil, config)
        arguments: tuple[Any, ...] = (x, ids, weights)
        options: dict[str, Any] = {"scales": round_trip.scales, "running_counts": state.running_counts}
        payloads = round_trip.payloads
        if round_.overwrite:
            payloads = [hazards.restride(payload.clone(), round_.strides) for payload in payloads]
        options["payloads"] = list(payloads) or None
        if state.trip.cached:
            arguments = (x, None, None)
            options["handle"] = self._in_progress.pop(state.trip._replace(cached=False)).live.handle
        elif not round_.exact and config.mode == "throughput":
            options["exact"] = False

        state.raw = self._call("dispatch", state, arguments, options)
        if self.limits.plain_results:
            require_in_memory(f"dispatch, rank {self.group.rank}", state.raw)
        state.live = self.buffers[round_.buffer].to_contract(state.raw)
        state.x_after = round_trip.x
        if round_.overwrite:
            state.x_after = round_trip.x.clone()
            for reused in (round_trip.x, *payloads):
                bits(reused).fill_(1)

    def combine(self, state: TripState) -> None:
        round_ = state.round
        y = self._run_experts(state)
        given = hazards.spoil("y", y, round_.spoil, self.config)
        given = self.buffers[round_.buffer].from_contract(given, state.raw)
        options: dict[str, Any] = {"bias": state.round_trip.bias}
        if round_.unweighted:
            options["weighted"] = False

        combined = self._call("combine", state, (given, state.live.handle), options)
        # A borrowed result does not last. A copy made at once also shows one that is handed over incomplete.
        needs_copy = self.config.borrow or round_.call in _SPLIT_CALLS
        state.combined = combined.clone() if needs_copy and isinstance(combined, torch.Tensor) else combined
        if round_.overwrite and round_.output == "new":
            y.fill_(torch.nan)
        self._unverified.append(state)
        if not round_.again or state.trip.cached:  # otherwise the next dispatch needs its handle
            self._in_progress.pop(state.trip, None)

    def _run_experts(self, state: TripState) -> torch.Tensor:
        """The experts' output, in the memory that the round asks for."""
        round_, live = state.round, state.live
        phase(f"the experts ({state.trip})")
        with self._delayed(state, "experts"):
            y = state.round_trip.experts(live)
            will_be_overwritten = self.config.borrow or round_.output == "rows"
            state.dispatched = clone_dispatched(live) if will_be_overwritten else live
        if round_.output == "rows":
            return live.rows.copy_(y)
        if round_.output == "buffer":
            return self.buffers[round_.buffer].instance.combine_buffer(live.handle).copy_(y)
        y = hazards.restride(y, round_.strides)
        if y.numel() < _WINDOW_ELEMENTS and not round_.overwrite:
            state.y_before, state.y_after = y.clone(), y
        return y

    def _call(self, name: str, state: TripState, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Call "dispatch" or "combine", whole or split, with those of the options that are not None."""
        round_, buffer = state.round, self.buffers[state.round.buffer]
        options = {option: value for option, value in options.items() if value is not None}
        phase(f"{name} ({state.trip})")
        if round_.call not in _SPLIT_CALLS:
            with self._delayed(state, name):
                return getattr(buffer.instance, name)(*arguments, **options)

        rows = arguments[0]
        if self.group.device.type == "cuda" and round_.output == "new" and not buffer.translates_output:
            # The input is ready only after a long kernel: a call that does not wait for this stream reads rubbish.
            saved = rows.clone()
            bits(rows).fill_(1)
            hazards.keep_busy(self.group)
            bits(rows).copy_(bits(saved))
        if round_.call == "stream":
            if self._side_stream is None:
                self._side_stream = torch.cuda.Stream(self.group.device)
            options["stream"] = self._side_stream
            if state.position % 2:  # every other time, the side stream is the later one
                with torch.cuda.stream(self._side_stream):
                    hazards.keep_busy(self.group)
                    hazards.keep_busy(self.group)
        with self._pressure.on(round_, state.trip, name):
            pending = getattr(buffer.instance, f"start_{name}")(*arguments, **options)
        with self._delayed(state, f"{name} wait"):
            return pending.wait()

    @contextmanager
    def _delayed(self, state: TripState, step: str) -> Iterator[None]:
        is_slow = state.round.delay == self.group.rank
        with self._pressure.on(state.round, state.trip, step), self._delay.slow(step) if is_slow else nullcontext():
            yield

    def dispatch_and_combine(self, state: TripState) -> None:
        self.dispatch(state)
        self.combine(state)

    def _capture_and_replay(self, number: int, window: int) -> None:
        """Capture a round once, and replay it with each repeat's inputs."""
        warm_up = self.prepare(Trip(number, 0))
        captured = self.prepare(Trip(number, 0))
        self.dispatch_and_combine(warm_up)
        phase(f"graph capture ({captured.trip})")
        graph, _ = capture(self.group, lambda: self.dispatch_and_combine(captured))
        self._unverified.remove(captured)

        static_inputs, repeats = captured.inputs(), captured.round.repeats
        for first in range(0, repeats, window):
            last = min(first + window, repeats)
            # All of a window's inputs go to the device first, so that no copy waits between two replays.
            for state in [self.prepare(Trip(number, repeat)) for repeat in range(first, last)]:
                phase(f"graph replay ({state.trip})")
                for name, values in state.inputs().items():
                    bits(static_inputs[name]).copy_(bits(values))
                for static, payload in zip(captured.round_trip.payloads, state.round_trip.payloads, strict=True):
                    bits(static).copy_(bits(payload))
                if captured.running_counts is not None:
                    captured.running_counts.fill_(INITIAL_COUNT)
                with self._pressure.on(state.round, state.trip, "replay"):
                    graph.replay()
                state.dispatched = clone_dispatched(captured.dispatched)
                state.combined = captured.combined.clone()
                state.x_after = captured.x_after.clone()
                if captured.running_counts is not None:
                    state.running_counts = captured.running_counts.clone()
                self._unverified.append(state)
            self.verify()

    def synchronize(self) -> None:
        """Wait for the device, and let the backend raise what it has flagged."""
        phase("waiting for the device")
        for buffer in self.buffers.values():
            buffer.check()  # first, because its wait is bounded
        if self.group.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    def verify(self, leave: int = 0) -> None:
        """Check the finished trips, up to the first wrong one. The last `leave` of them are left for later."""
        self.synchronize()
        if self.config.has_replicas:
            phase("finding out which replicas served the slots")
            self._unverified = self.verifier.trace_replicas(self._unverified, self.membership.gather)
        with _host_work:
            while len(self._unverified) > leave:
                state = self._unverified.pop(0)
                if not self.verifier.wrong_results:
                    phase(f"comparing ({state.trip})")
                    self.verifier.check(state)
