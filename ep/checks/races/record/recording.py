"""Put every hook in place, on one rank."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ep.checks.races import events
from ep.checks.races.record.blocks import BLOCK_THREAD, Room
from ep.checks.races.record.collectives import CollectiveRecorder
from ep.checks.races.record.patching import Patches
from ep.checks.races.record.recording_device import RecordingDevice
from ep.checks.races.record.streams import hook_streams
from ep.checks.races.record.torch_hooks import TorchRecorder
from ep.checks.races.record.trace import Trace
from ep.checks.races.record.triton_hooks import hook_triton
from ep.contract.group import Group
from ep.interpreter import Unmodelled, device

PRETEND_SMS = 32  # few, so that a call of a few dozen tokens already takes a large call's path


@dataclass(frozen=True, kw_only=True)
class Recording:
    folder: Path
    priorities: tuple[int, ...]  # of each rank, from 1 up
    room: Room
    seed: int = 0
    lockstep: bool = False
    shares_gpu: bool = False


@contextmanager
def recorded(group: Group, recording: Recording) -> Iterator[Trace]:
    """Collective. All that came before is ordered before all that is recorded."""
    gpu = device.PretendGpu(multi_processor_count=PRETEND_SMS, sharers=group.size if recording.shares_gpu else 1)
    trace = Trace(recording.folder, group.rank, group.size)
    recorder = RecordingDevice(trace, gpu, recording.room, recording.seed)
    torch_recorder = TorchRecorder(trace)
    threads_before = set(threading.enumerate())
    trace.board.set_priority(recording.priorities[group.rank], lockstep=recording.lockstep)
    group.barrier()
    try:
        with Patches() as patches, device.replaced_by(recorder), torch_recorder:
            hook_triton(patches, trace, recorder)
            hook_streams(patches, trace)
            torch_recorder.hook_host_reads(patches)
            CollectiveRecorder(trace, torch_recorder).hook(patches)
            yield trace
    except Exception as error:
        if unmodelled := _unmodelled_cause(error):
            trace.add(events.Unseen(what=str(unmodelled)))
        raise
    finally:
        for thread in set(threading.enumerate()) - threads_before:
            if thread.name != BLOCK_THREAD:
                trace.add(events.Unseen(what=f"the backend's own thread {thread.name}"))
        trace.close()


def _unmodelled_cause(error: BaseException | None) -> BaseException | None:
    """The interpreter wraps an error once for each function that it passes."""
    while error is not None and not isinstance(error, Unmodelled):
        error = error.__cause__
    return error
