"""Stand-ins for CUDA's streams and events. Work still runs at once, and the trace says which stream it was on."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import torch

from ep.checks.races.events import HOST
from ep.checks.races.record.patching import Patches
from ep.checks.races.record.trace import Trace
from ep.interpreter import device


class _Now:
    """A backend may keep a stream from one case to the next, so the stand-ins look the trace up each time."""

    trace: ClassVar[Trace | None] = None
    streams_made: ClassVar[int] = 0


class Stream:
    device = torch.device("cpu")

    def __init__(self, *args: Any, number: int | None = None, **kwargs: Any) -> None:
        if number is None:
            number = _Now.streams_made = _Now.streams_made % 900 + 1
        self.cuda_stream = self.stream_id = number
        self._entered_from: list[Stream] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.stream_id == self.stream_id

    def __hash__(self) -> int:
        return self.stream_id

    def __enter__(self) -> Self:
        self._entered_from.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *exception: object) -> None:
        set_stream(self._entered_from.pop())

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        self.record_event().synchronize()

    def query(self) -> bool:
        return self.record_event().query()


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._marks: list[Hashable] = []

    def record(self, stream: Stream | None = None) -> None:
        if _Now.trace:
            self._marks = [_Now.trace.post(stream=(stream or current_stream()).stream_id)]

    def wait(self, stream: Stream | None = None) -> None:
        if _Now.trace:
            _Now.trace.await_marks(self._marks, stream=(stream or current_stream()).stream_id)

    def synchronize(self) -> None:
        if _Now.trace:
            _Now.trace.await_marks(self._marks, stream=HOST)

    def query(self) -> bool:
        self.synchronize()
        return True


def current_stream(device: Any = None) -> Stream:
    return Stream(number=_Now.trace.stream if _Now.trace else 0)


def set_stream(stream: Stream) -> None:
    if _Now.trace:
        _Now.trace.stream = stream.stream_id
        _Now.trace.streams.add(stream.stream_id)


@contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    with stream if isinstance(stream, Stream) else current_stream():
        yield


def synchronize(device: Any = None) -> None:
    if _Now.trace:
        _Now.trace.synchronize(*sorted(_Now.trace.streams))


def hook_streams(patches: Patches, trace: Trace) -> None:
    patches.replace(_Now, "trace", trace)
    stand_ins = {
        "Stream": Stream,
        "Event": Event,
        "stream": on_stream,
        "set_stream": set_stream,
        "current_stream": current_stream,
        "default_stream": lambda device=None: Stream(number=0),
        "synchronize": synchronize,
        "is_current_stream_capturing": lambda: False,
        "get_device_properties": lambda *args, **kwargs: device.pretend_gpu(),
    }
    for module in (torch.cuda, torch.cpu):
        for name, stand_in in stand_ins.items():
            patches.replace(module, name, stand_in)
    patches.replace(torch.accelerator, "synchronize", synchronize)
    patches.replace(torch.Tensor, "record_stream", lambda tensor, stream: None)
