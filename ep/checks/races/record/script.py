"""Run a case's rounds on one rank while every hook records."""

from dataclasses import dataclass

import torch

from ep.backends import load
from ep.checks.case import Case, Trip
from ep.checks.on_rank.execute import Executor
from ep.checks.on_rank.trip_state import TripState
from ep.checks.on_rank.verifier import WrongResult
from ep.checks.races.events import FIRST_THREAD, Access
from ep.checks.races.record.kernel_list import kernels_beside
from ep.checks.races.record.recording import Recording, recorded
from ep.checks.races.record.sites import current_site
from ep.checks.races.record.trace import Trace
from ep.contract.group import Group


@dataclass(frozen=True, kw_only=True)
class RecordedResult:
    wrong_result: WrongResult | None
    kernels: set[str]  # that the backend has, whether they ran or not


def record_case(group: Group, recording: Recording, backend: str, case: Case) -> RecordedResult:
    executor = RecordedExecutor(group, load(backend), case)
    with recorded(group, recording) as trace:
        executor.record(trace)
    if case.compares_results:
        executor.verify()
    executor.membership.leave()
    executor.close()
    wrong_result = min(executor.verifier.wrong_results, default=None)
    return RecordedResult(wrong_result=wrong_result, kernels=kernels_beside(trace.kernel_modules))


class RecordedExecutor(Executor):
    _trace: Trace
    _dispatches = 0
    _is_recording = False

    def record(self, trace: Trace) -> None:
        self._trace, self._is_recording = trace, True
        self.execute()
        trace.call, trace.round = "the use of the results", None
        for state in self._unverified:
            for result in (state.combined, *vars(state.dispatched).values()):
                if isinstance(result, torch.Tensor):
                    result.clone()
        self.synchronize()
        self._is_recording = False

    def verify(self, leave: int = 0) -> None:
        """While recording, that is only before a masked rank rejoins, and the results can wait."""
        if self._is_recording:
            self.synchronize()
        else:
            super().verify(leave)

    def _window(self) -> int:
        return self.case.trips + 1  # a look at the results would order the ranks

    def prepare(self, trip: Trip) -> TripState:
        with self._trace.board.busy(), self._trace.pausing():
            return super().prepare(trip)

    def dispatch(self, state: TripState) -> None:
        # The rank that has led falls behind for the second half, so that each wait is met from both sides.
        if self._dispatches == (self.case.trips + 1) // 2:
            self._trace.board.reverse_priority()
        self._dispatches += 1
        self._trace.call, self._trace.round = f"dispatch ({state.trip})", state.trip.number
        self._make_inputs_now(state)
        super().dispatch(state)

    def _make_inputs_now(self, state: TripState) -> None:
        """They were drawn ahead. In a model the kernel just before has written them, and may not have ended yet."""
        trace = self._trace
        with trace.host_launch("the router") as block:
            for tensor in (*state.inputs().values(), *state.round_trip.payloads):
                runs = trace.addresses.span(tensor.data_ptr(), tensor.nbytes)
                trace.add(
                    Access(block=block, site=current_site(), threads=FIRST_THREAD, runs=runs, writes=True, changes=True)
                )

    def _run_experts(self, state: TripState) -> torch.Tensor:
        self._trace.call, self._trace.round = f"the experts ({state.trip})", state.trip.number
        y = super()._run_experts(state)
        self._trace.call = f"combine ({state.trip})"
        return y
