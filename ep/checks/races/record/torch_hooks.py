"""Record what torch operations read and write. Each counts as a kernel on the current stream."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ep.checks.races import events
from ep.checks.races.events import FIRST_THREAD, Runs
from ep.checks.races.record.addresses import is_shared
from ep.checks.races.record.patching import Patches
from ep.checks.races.record.sites import current_site
from ep.checks.races.record.spins import Read, SpinWatch
from ep.checks.races.record.trace import Trace

# These touch only the elements of their first argument that the others select.
_SELECTING_READS = {"index", "index_select", "gather", "masked_select", "take", "embedding"}
_SELECTING_WRITES = {
    "index_put_", "_index_put_impl_", "index_copy_", "index_add_", "index_fill_", "index_reduce_", "put_",
    "scatter_", "scatter_add_", "scatter_reduce_", "masked_fill_", "masked_scatter_",
}  # fmt: skip
_WRITTEN_VALUES = {"values", "value", "source", "src"}
_PURE_WRITES = {"copy_", "fill_", "zero_", "index_put_", "index_copy_", "index_fill_", "scatter_", "masked_fill_"}
# These look at no element.
_WITHOUT_ACCESS = {"set_", "resize_", "from_file", "record_stream", "is_pinned", "is_same_size"}
_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
_POLLED_BYTES = 2**16  # a larger read is no poll


class Touch(NamedTuple):
    tensor: torch.Tensor
    runs: Runs
    reads: bool
    writes: bool


class TorchRecorder(TorchDispatchMode):
    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace
        self._known_storages: set[tuple[int, int]] = set()
        self._watch = SpinWatch()
        self._call = trace.call

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it would import the compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        trace, name = self._trace, func.overloadpacket.__name__
        if trace.paused or func.namespace in ("c10d", "profiler") or name in _WITHOUT_ACCESS | _UNDECLARED_VIEWS:
            return func(*args, **kwargs)
        if func.namespace.startswith("_c10d_functional"):
            trace.add(events.Unseen(what=f"the functional collective {name}"))
            with trace.in_host_call():
                return func(*args, **kwargs)
        if _is_composite(func):  # it gets here whole only in inference mode
            with self:
                return func.decompose(*args, **kwargs)
        if func.namespace != "aten":
            # A custom operator's own operations are what touches memory.
            with self:
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags:
            result = func(*args, **kwargs)
            if name == "lift_fresh":
                self._note_new(result)
            return result

        touches = list(self._touches(func, name, args, kwargs))
        result = self.record(name, touches, lambda: func(*args, **kwargs), makes_tensors=not _mutates(func))
        if name in ("_local_scalar_dense", "equal", "nonzero"):
            trace.synchronize(trace.stream)
        return result

    def record(self, name: str, touches: list[Touch], run: Callable[[], Any], *, makes_tensors: bool = False) -> Any:
        """Run an operation in its turn."""
        trace = self._trace
        shared = [touch for touch in touches if is_shared(touch.runs)]
        if shared:
            trace.board.take_turn()
        with trace.board.locked() if shared else nullcontext():
            before = [_bytes_of(touch.tensor) if touch.writes and shared else None for touch in touches]
            result = run()
            made = [tensor for tensor in _tensors(result) if makes_tensors]
            for tensor in made:
                self._note_new(tensor)
            if "empty" in name:
                return result
            site = current_site()
            with trace.host_launch(f"torch's {name}") as block:
                access = partial(events.Access, block=block, site=site, threads=FIRST_THREAD)
                for touch, old in zip(touches, before, strict=True):
                    changes = touch.writes and (old is None or old != _bytes_of(touch.tensor))
                    if touch.reads:
                        trace.add(access(runs=touch.runs, reads=True))
                    if touch.writes:
                        trace.add(access(runs=touch.runs, writes=True, changes=changes))
                    if changes and is_shared(touch.runs):
                        trace.board.note_change(is_signal=touch.tensor.nbytes <= 8)
                        self._watch.note_write()
                for tensor in made:
                    trace.add(access(runs=self.runs_of(tensor), writes=True, changes=True))
            is_news = [self._note_read(touch, site) for touch in shared if touch.reads]
        if is_news and not any(is_news):
            self._wait_if_spinning()
        return result

    def _touches(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Iterator[Touch]:
        if name.endswith("_like") or name.startswith("new_"):
            return
        parameters = func._schema.arguments
        given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs
        for position, parameter in enumerate(parameters):
            writes = parameter.alias_info is not None and parameter.alias_info.is_write
            only_writes = writes and (parameter.is_out or name in _PURE_WRITES)
            for tensor in _tensors(given.get(parameter.name)):
                self._note_storage(tensor)
                if position == 0 and name in _SELECTING_READS:
                    runs = self._runs_at(tensor, _selected_for_reading(func, tensor, args, kwargs))
                elif position == 0 and name in _SELECTING_WRITES:
                    runs = self._runs_at(tensor, _selected_for_writing(func, tensor, given))
                else:
                    runs = self.runs_of(tensor)
                if runs.starts:
                    yield Touch(tensor, runs, reads=not only_writes, writes=writes)

    def touch(self, tensor: torch.Tensor, *, reads: bool = False, writes: bool = False) -> Touch:
        self._note_storage(tensor)
        return Touch(tensor, self.runs_of(tensor), reads, writes)

    def runs_of(self, tensor: torch.Tensor) -> Runs:
        if tensor.is_contiguous():
            return self._trace.addresses.span(tensor.data_ptr(), tensor.nbytes)
        # The dimensions that are dense, in whatever order, make one range. The others repeat it.
        starts, length = np.zeros(1, dtype=np.int64), 1
        for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
            if stride == length:
                length *= size
            elif stride:
                starts = (starts[:, None] + stride * np.arange(size)).ravel()
        starts = self._trace.addresses.translate(tensor.data_ptr()) + starts * tensor.itemsize
        return Runs(starts.tolist(), (starts + length * tensor.itemsize).tolist(), [0] * len(starts))

    def _runs_at(self, tensor: torch.Tensor, offsets: torch.Tensor) -> Runs:
        if not offsets.numel():
            return Runs([], [], [])
        addresses = tensor.data_ptr() + np.unique(offsets.numpy()) * tensor.itemsize
        return self._trace.addresses.runs(addresses, np.arange(len(addresses)), tensor.itemsize)

    def _note_new(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self._known_storages.add((storage.data_ptr(), storage.nbytes()))
        if is_shared(self._trace.addresses.span(storage.data_ptr(), 1)):  # a mapping that was here may have gone
            self._trace.addresses.refresh()
        runs = self._trace.addresses.span(storage.data_ptr(), storage.nbytes())
        if storage.nbytes() and not is_shared(runs):
            self._trace.add(events.Allocation(runs=runs))

    def _note_storage(self, tensor: torch.Tensor) -> None:
        """Memory that no recorded operation has made may be a new mapping."""
        storage = tensor.untyped_storage()
        if (key := (storage.data_ptr(), storage.nbytes())) not in self._known_storages:
            self._known_storages.add(key)
            self._trace.addresses.refresh()

    def _note_read(self, touch: Touch, site: events.Site) -> bool:
        """Whether a read of shared memory brings the host news."""
        if self._call != self._trace.call:
            self._call, self._watch = self._trace.call, SpinWatch()
        if touch.tensor.nbytes > _POLLED_BYTES:
            return True
        peek = partial(_bytes_of, touch.tensor)
        key = (site, *touch.runs.starts, *touch.runs.ends)
        is_news = self._watch.note_read(key, Read(site, touch.runs, peek(), peek))
        if is_news:
            self._trace.note_progress()
        return is_news

    def _wait_if_spinning(self) -> None:
        trace, watch = self._trace, self._watch
        if not watch.is_spinning() or not watch.polls[0].site.feeds_loop_test:
            return
        poll = watch.polls[0]
        stuck = partial(
            events.Stuck, rank=trace.rank, kernel=None, call=trace.call, site=poll.site, address=poll.runs.starts[0]
        )
        if not trace.spin_until(watch.has_changed, stuck):
            watch.allow_tries()
        trace.note_woken(watch)

    def hook_host_reads(self, patches: Patches) -> None:
        """These methods read a tensor on the host, and pass no operator on their way."""
        trace = self._trace

        def to_list(original: Callable[..., Any], tensor: torch.Tensor) -> Any:
            if trace.paused or not tensor.numel():
                return original(tensor)
            with trace.pausing():
                values = self.record("tolist", [self.touch(tensor, reads=True)], lambda: original(tensor))
            trace.synchronize(trace.stream)
            return values

        def to_host(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not trace.paused:
                trace.synchronize(trace.stream)
            return original(tensor, *args, **kwargs)

        def to_numpy(original: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if not trace.paused and tensor.numel() and is_shared(self.touch(tensor).runs):
                line = current_site().lines[0]
                trace.add(events.Unseen(what=f"NumPy's accesses to shared memory ({line.file}:{line.number})"))
            return to_host(original, tensor, *args, **kwargs)

        patches.wrap(torch.Tensor, "tolist", to_list)
        patches.wrap(torch.Tensor, "cpu", to_host)
        patches.wrap(torch.Tensor, "numpy", to_numpy)


@cache
def _is_composite(func: Any) -> bool:
    return bool(func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


@cache
def _mutates(func: Any) -> bool:
    return bool(func._schema.is_mutable)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in an argument or a result that have elements in memory."""
    if isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)
    elif isinstance(value, torch.Tensor) and value.layout == torch.strided and value.is_cpu and value.numel():
        yield value


def _bytes_of(tensor: torch.Tensor) -> bytes:
    with _disable_current_modes():
        copy = tensor.detach().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)
        return torch._C.TensorBase.numpy(copy).tobytes()


def _offsets(tensor: torch.Tensor) -> torch.Tensor:
    """Each element's distance from the first."""
    offsets = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        offsets = offsets[..., None] + stride * torch.arange(size)
    return offsets


def _selected_for_reading(func: Any, tensor: torch.Tensor, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    options = {name: value for name, value in kwargs.items() if name != "out"}
    selected: torch.Tensor = func.overloadpacket(_offsets(tensor), *args[1:], **options)
    return selected


def _selected_for_writing(func: Any, tensor: torch.Tensor, given: dict[str, Any]) -> torch.Tensor:
    """Do the same to a tensor of zeros, with NaN for every value, which survives any reduction."""
    marks = torch.zeros(tensor.shape)
    others = dict(list(given.items())[1:])
    for name in _WRITTEN_VALUES & others.keys():
        value = others[name]
        others[name] = torch.full(value.shape, torch.nan) if isinstance(value, torch.Tensor) else torch.nan
    func(marks, **others)
    return _offsets(tensor)[marks.isnan()]
