"""Record the order that torch.distributed's calls give.

A collective is taken to be what it is under NCCL: work on the group's own stream, which follows the current stream,
and which the current stream follows from `wait()` on. It orders a rank only after those from which it gets data.
"""

import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ep.checks.races import events
from ep.checks.races.record.patching import Patches
from ep.checks.races.record.sites import current_site
from ep.checks.races.record.torch_hooks import TorchRecorder
from ep.checks.races.record.trace import Trace

# The position of the argument that each method reads, and of the one that it writes.
_READS_AND_WRITES = {
    **dict.fromkeys(("allreduce", "allreduce_coalesced", "broadcast", "reduce"), (0, 0)),
    **dict.fromkeys(("allgather", "_allgather_base", "allgather_coalesced", "allgather_into_tensor_coalesced"), (1, 0)),
    **dict.fromkeys(("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"), (1, 0)),
    **dict.fromkeys(("all_gather_single", "all_gather_single_coalesced", "all_to_all_single"), (1, 0)),
    **dict.fromkeys(("reduce_scatter_single", "reduce_scatter_single_coalesced"), (1, 0)),
    **dict.fromkeys(("gather", "scatter", "alltoall", "alltoall_base"), (1, 0)),
    **dict.fromkeys(("barrier", "monitored_barrier"), (None, None)),
    "send": (0, None),
    "recv": (None, 0),
}
_FIRST_GROUP_STREAM = 1000


@dataclass(frozen=True, kw_only=True)
class _Pending:
    work: Any  # kept, so that its id is not used again
    token: int
    keys: list[Hashable]
    blocks_host: bool


class CollectiveRecorder:
    def __init__(self, trace: Trace, torch_recorder: TorchRecorder) -> None:
        self._trace = trace
        self._torch = torch_recorder
        self._bare_groups: dict[int, str] = {}  # the names of those that were made without a ProcessGroup, by id
        self._streams: dict[str, int] = {}
        self._calls: Counter[Hashable] = Counter()
        self._pending: dict[int, _Pending] = {}

    def hook(self, patches: Patches) -> None:
        for owner in (dist.ProcessGroup, torch._C._distributed_c10d.Backend):
            for name in _READS_AND_WRITES:
                patches.wrap(owner, name, partial(self._collective, name))
            patches.wrap(owner, "recv_anysource", partial(self._unmodelled, "a receive from any rank"))
        patches.wrap(dist.ProcessGroupGloo, "__init__", self._new_group)
        patches.wrap(dist.Work, "wait", self._wait)
        patches.wrap(dist.Work, "is_completed", self._is_completed)
        patches.wrap(dist.Work, "get_future", partial(self._unmodelled, "a collective's future"))
        for name in ("set", "add", "compare_set", "get", "wait", "check"):
            patches.wrap(dist.Store, name, partial(self._store_call, name))

    def _unmodelled(self, what: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._trace.add(events.Unseen(what=what))
        return original(*args, **kwargs)

    def _new_group(self, original: Callable[..., None], group: Any, store: Any, *args: Any, **kwargs: Any) -> None:
        with self._trace.in_host_call(), self._trace.pausing():
            original(group, store, *args, **kwargs)
            self._bare_groups[id(group)] = store.compare_set("ep/races", "", uuid.uuid4().hex).decode()

    def _collective(self, name: str, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        trace = self._trace
        if trace.paused:
            return original(group, *args, **kwargs)
        group_name = group.group_name if isinstance(group, dist.ProcessGroup) else self._bare_groups.get(id(group))
        if group_name is None:
            return self._unmodelled(f"{name} on a group that has no name", original, group, *args, **kwargs)
        rank = group.rank()
        if name in ("send", "recv"):
            peer, tag = (*args, *kwargs.values())[1:3]
            series: Hashable = (group_name, tag, *((rank, peer) if name == "send" else (peer, rank)))
            sources = [] if name == "send" else [peer]
        else:
            series = group_name
            sources = _sources(name, group, [*args, *kwargs.values()])
        self._calls[series] += 1
        call = (series, self._calls[series])

        stream = self._streams.setdefault(group_name, _FIRST_GROUP_STREAM + len(self._streams))
        trace.await_marks([trace.post()], stream=stream)
        read, written = (_argument(args, position) for position in _READS_AND_WRITES[name])
        if name == "broadcast":
            read, written = (read, []) if sources == [rank] else ([], written)
        self._record_accesses(name, stream, read, reads=True)
        trace.post((call, rank), stream=stream)
        self._record_accesses(name, stream, written, writes=True)
        done = trace.post(stream=stream)

        token = zlib.crc32(repr(call).encode()) + 1
        with trace.in_host_call(token if name == "monitored_barrier" else 0), trace.pausing():
            work = original(group, *args, **kwargs)
        keys = [done, *((call, source) for source in sources)]
        pending = _Pending(work=work, token=token, keys=keys, blocks_host=name.endswith("barrier"))
        if work is None:
            self._complete(pending)
        else:
            self._pending[id(work)] = pending
        return work

    def _record_accesses(self, name: str, stream: int, tensors: list[torch.Tensor], **kind: bool) -> None:
        trace = self._trace
        touches = [self._torch.touch(tensor) for tensor in tensors]
        with trace.host_launch(f"the collective {name}", stream=stream) as block:
            for touch in touches:
                trace.add(
                    events.Access(
                        block=block,
                        site=current_site(),
                        threads=events.FIRST_THREAD,
                        runs=touch.runs,
                        changes="writes" in kind,
                        **kind,  # type: ignore[arg-type]
                    )
                )

    def _wait(self, original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        pending = self._pending.get(id(work))
        if pending is None:
            return original(work, *args, **kwargs)
        with self._trace.in_host_call(pending.token):
            result = original(work, *args, **kwargs)
        self._complete(pending)
        return result

    def _is_completed(self, original: Callable[..., bool], work: Any) -> bool:
        with self._trace.in_host_call():
            is_completed = original(work)
        if is_completed and (pending := self._pending.get(id(work))):
            self._trace.await_marks(pending.keys, stream=events.HOST)
        return is_completed

    def _complete(self, pending: _Pending) -> None:
        self._trace.await_marks(pending.keys, stream=events.HOST if pending.blocks_host else self._trace.stream)

    def _store_call(
        self, name: str, original: Callable[..., Any], store: Any, key: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Whoever reads a key follows those who have written it."""
        trace = self._trace
        if trace.paused:
            return original(store, key, *args, **kwargs)
        keys: list[Hashable] = [("store", each) for each in ([key] if isinstance(key, str) else key)]
        if name in ("set", "add", "compare_set"):
            trace.post(keys[0])
        with trace.in_host_call():
            result = original(store, key, *args, **kwargs)
        if name != "set":
            trace.await_marks(keys, stream=events.HOST)
        return result


def _argument(args: Sequence[Any], position: int | None) -> list[torch.Tensor]:
    return [] if position is None or position >= len(args) else list(_flatten(args[position]))


def _flatten(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, list | tuple):
        for part in value:
            yield from _flatten(part)
    elif isinstance(value, torch.Tensor) and value.numel():
        yield value


def _sources(name: str, group: Any, arguments: list[Any]) -> list[int]:
    """The ranks of the group whose call must have begun before this one's can end."""
    everyone = list(range(group.size()))
    if name in ("broadcast", "scatter", "reduce", "gather"):
        roots = [each.rootRank for each in arguments if hasattr(each, "rootRank")]
        root = [*roots, *(each for each in arguments if type(each) is int), 0][0]
        if name in ("broadcast", "scatter"):
            return [root]
        return everyone if group.rank() == root else []
    if name in ("alltoall_base", "all_to_all_single") and arguments[2]:
        return [source for source in everyone if arguments[2][source]]
    if name == "alltoall":
        return [source for source in everyone if arguments[0][source].numel()]
    return everyone
