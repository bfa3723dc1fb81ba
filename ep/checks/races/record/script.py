"""Run a case's rounds on one rank while every hook records."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ep.backends import load
from ep.checks.case import Case, Trip
from ep.checks.on_rank.execute import Executor
from ep.checks.on_rank.scripts import RankResult
from ep.checks.on_rank.trip_state import TripState
from ep.checks.races import events
from ep.checks.races.record.blocks import Room
from ep.checks.races.record.collectives import CollectiveRecorder
from ep.checks.races.record.patching import Patches
from ep.checks.races.record.recording_device import RecordingDevice
from ep.checks.races.record.streams import hook_streams
from ep.checks.races.record.torch_hooks import TorchRecorder
from ep.checks.races.record.trace import Trace
from ep.checks.races.record.triton_hooks import hook_triton
from ep.contract.group import Group
from ep.interpreter import device

PRETEND_SMS = 24  # for each rank. Few, so that a call of a few dozen tokens already takes a large call's path.
H100_SMS, H100_SM_WARPS, H100_SM_BLOCKS = 132, 64, 32


@dataclass(frozen=True, kw_only=True)
class Recording:
    folder: Path
    room: Room | None = None  # in place of all that an H100 could hold


def record_case(group: Group, backend: str, case: Case, recording: Recording) -> RankResult:
    executor = RecordedExecutor(group, load(backend), case)
    with executor.recording(recording):
        executor.execute()
        executor.read_results()
        executor.synchronize()
    # A GPU's variant of a kernel may convert to FP8 with instructions that the interpreter rounds differently.
    if not case.config.quantisation and not case.config.combine_format:
        executor.verify()
    executor.membership.leave()
    executor.close()
    return RankResult(wrong_result=min(executor.verifier.wrong_results, default=None))


class RecordedExecutor(Executor):
    _trace: Trace

    def __init__(self, group: Group, backend: type[Any], case: Case) -> None:
        super().__init__(group, backend, case)
        self._seed = case.rounds[0].seed
        self._priority = random.Random(self._seed).sample(range(1, group.size + 1), group.size)[group.rank]
        self._dispatches = 0

    @contextmanager
    def recording(self, recording: Recording) -> Iterator[None]:
        group = self.group
        sharers = group.size if self.case.races == "shared-gpu" else 1
        gpu = device.PretendGpu(multi_processor_count=PRETEND_SMS, sharers=sharers)
        self._trace = trace = Trace(recording.folder, group.rank, group.size)
        recorder = RecordingDevice(trace, gpu, lambda warps: recording.room or _room_on_h100(warps), self._seed)
        torch_recorder = TorchRecorder(trace)
        trace.board.set_priority(self._priority)
        group.barrier()
        try:
            with Patches() as patches, device.replaced_by(recorder), torch_recorder:
                hook_triton(patches, trace, recorder)
                hook_streams(patches, trace)
                torch_recorder.hook_host_reads(patches)
                CollectiveRecorder(trace, torch_recorder).hook(patches)
                yield
        except Exception as error:
            if unmodelled := _unmodelled_cause(error):
                trace.add(events.Unseen(what=str(unmodelled)))
            raise
        finally:
            trace.close()

    def _window(self) -> int:
        return self.case.trips + 1  # a look at the results would order the ranks

    def prepare(self, trip: Trip) -> TripState:
        with self._trace.pausing():
            return super().prepare(trip)

    def dispatch(self, state: TripState) -> None:
        # The rank that has led falls behind for the second half, so that each wait is met from both sides.
        if self._dispatches == (self.case.trips + 1) // 2:
            self._trace.board.take_turn()
            self._trace.board.set_priority(-self._priority)
        self._dispatches += 1
        self._trace.call, self._trace.round = f"dispatch ({state.trip})", state.trip.number
        super().dispatch(state)

    def _run_experts(self, state: TripState) -> torch.Tensor:
        self._trace.call, self._trace.round = f"the experts ({state.trip})", state.trip.number
        y = super()._run_experts(state)
        self._trace.call = f"combine ({state.trip})"
        return y

    def read_results(self) -> None:
        self._trace.call = "the use of the results"
        for state in self._unverified:
            for result in (state.combined, *vars(state.dispatched).values()):
                if isinstance(result, torch.Tensor):
                    result.clone()


def _room_on_h100(warps: int) -> Room:
    return Room(blocks=H100_SMS * max(1, min(H100_SM_BLOCKS, H100_SM_WARPS // warps)))


def _unmodelled_cause(error: BaseException | None) -> BaseException | None:
    """The interpreter wraps an error once for each function that it passes."""
    while error is not None and not isinstance(error, device.Unmodelled):
        error = error.__cause__
    return error
