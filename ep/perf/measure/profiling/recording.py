"""One rank's part in profiling a case: the timing's own calls, each inside a range that `ep trace` takes as a step.

The stopwatch and the timed calls may be those of any commit since the first release, so they are used by name alone.
"""

import gzip
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from ep.perf.measure.profiling.spills import captured_functions, local_memory

STEP = "execute_call"
HEADER = "epProfile"  # the key of a trace that holds what the profiler does not record
_WARM_UPS = 3
_MOST_STEPS = 20
_MOST_CHAIN_STEPS = 2
_MARKER_VALUES = 8192  # more than one block of torch's fill kernel covers, so that each rank's marker has its own grid


def record_case(calls: Any, operation: str, time_operations: Callable[..., object], folder: str) -> None:
    """Collective. Run `operation` as `time_operations` times it, and have rank 0 save every process's trace."""
    plain = calls.watch
    operation = operation.removeprefix("p99-")
    recorder = _Recorder(plain.group, operation)
    calls.watch = _with_recorder(plain, recorder)
    try:
        time_operations(calls, [operation])
    finally:
        calls.watch = plain
    traces = plain.group.all_gather_object(recorder.trace())
    if plain.group.rank == 0:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for rank, trace in enumerate(traces):
            if trace is not None:
                name = "all-ranks" if plain.group.streams else f"rank-{rank}"
                Path(folder, f"{name}.json.gz").write_bytes(trace)


class _Recorder:
    """Every method is collective. Ranks that are streams share one process, and so one profiler."""

    def __init__(self, group: Any, operation: str) -> None:
        self.group = group
        self.on_gpu = group.device.type == "cuda"
        self.functions: set[int] = set()
        self._work_name = operation.removeprefix("eager-").removeprefix("host-").replace("-", "_")
        self._warm_ups = _WARM_UPS if self.on_gpu else 0
        self._most_steps = _MOST_CHAIN_STEPS if self._work_name == "chain" else _MOST_STEPS
        self._steps = 0
        self.has_ended = False
        self._open_step: ExitStack | None = None
        self._marker = None
        if group.streams and self.on_gpu:
            self._marker = torch.zeros((group.rank + 1) * _MARKER_VALUES, dtype=torch.int16, device=group.device)
        self._profiler = None
        self._settle()
        if group.rank == 0 or not group.streams:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # its notices would pass for the backend's prints
            on_device = [ProfilerActivity.CUDA] if self.on_gpu else []
            self._profiler = profile(activities=[ProfilerActivity.CPU, *on_device])
            with warnings.catch_warnings(action="ignore"):  # about schedules, of which there is none
                self._profiler.prepare_trace()  # before any graph is made, or its kernels may not be traced
        group.barrier()

    def wants(self, work: object) -> bool:
        return not self.has_ended and getattr(work, "__name__", None) == self._work_name

    def marked(self, work: Callable[[], object]) -> Callable[[], object]:
        """A graph runs on streams of its own, so a small kernel in front says whose the others on that stream are."""

        def run() -> None:
            if self._marker is not None:
                self._marker.fill_(1)
            work()

        return run

    @contextmanager
    def sample(self) -> Iterator[None]:
        """Around one run of the wanted work. Its step starts at `begin_step`, after the cache has been flushed."""
        if self._warm_ups:
            self._warm_ups -= 1
            yield
            return
        if self._steps == 0:
            self._settle()
            if self._profiler:
                self._profiler.start_trace()
            self.group.barrier()
        with ExitStack() as self._open_step:
            yield
        self._open_step = None
        self.group.barrier()  # no stream rank launches its experts inside the step
        self._steps += 1
        if self._steps == self._most_steps:
            self.end()

    def begin_step(self) -> None:
        if self._open_step and self._profiler:
            self._open_step.enter_context(record_function(STEP))

    def end(self) -> None:
        if self._steps and not self.has_ended:
            self.has_ended = True
            self._settle()
            if self._profiler:
                self._profiler.stop_trace()
            self.group.barrier()

    def trace(self) -> bytes | None:
        if self._profiler is None or not self.has_ended:
            return None
        with tempfile.TemporaryDirectory(prefix="ep-profile-") as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            document = json.loads(path.read_text(errors="replace"))
        document[HEADER] = {
            "version": 1,
            "rank": self.group.rank,
            "ranks": self.group.size,
            "streams": self.group.streams,
            "on_gpu": self.on_gpu,
            "kernels": local_memory(self.functions) if self.on_gpu else [],
        }
        return gzip.compress(json.dumps(document).encode(), compresslevel=3)

    def _settle(self) -> None:
        if self.on_gpu:
            torch.cuda.current_stream().synchronize()
        self.group.barrier()


def _with_recorder(watch: Any, recorder: _Recorder) -> Any:
    """A copy of the stopwatch that tells the recorder when the wanted work runs."""
    group, recordings = watch.group, []

    class Recording(type(watch)):  # type: ignore[misc]
        def record(self, work: Callable[[], object]) -> Any:
            if not recorder.wants(work):
                return super().record(work)

            def captured() -> None:
                recorder.marked(work)()
                if group.streams:
                    group.barrier()
                if group.rank == 0 or not group.streams:
                    recorder.functions |= captured_functions()
                if group.streams:
                    group.barrier()

            recordings.append(super().record(captured))
            return recordings[-1]

        def sample(self, work: Any) -> Any:
            is_recorded = any(work is recording for recording in recordings) and not recorder.has_ended
            if not recorder.on_gpu or not (is_recorded or recorder.wants(work)):
                return super().sample(work)  # on a CPU, that calls host_sample
            with recorder.sample():
                return super().sample(work if is_recorded else recorder.marked(work))

        def host_sample(self, work: Callable[[], object]) -> Any:
            if not recorder.wants(work):
                return super().host_sample(work)
            with recorder.sample():
                recorder.begin_step()
                group.barrier()
                reading = super().host_sample(recorder.marked(work))
                if group.streams:
                    group.barrier()
                return reading

        def _line_up(self) -> None:
            super()._line_up()
            recorder.begin_step()

        def slowest_us(self, readings: Any) -> list[float]:
            recorder.end()
            return super().slowest_us(readings)

        def median_us(self, readings: Any) -> float:  # older commits have only this
            recorder.end()
            return super().median_us(readings)

    copy: Any = object.__new__(Recording)
    vars(copy).update(vars(watch))
    return copy
