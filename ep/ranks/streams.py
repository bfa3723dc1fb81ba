"""Ranks that are threads of one process, each with its own CUDA stream."""

import ctypes
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

import torch

from ep.contract.errors import PeerError
from ep.contract.group import Group
from ep.ranks.diagnose import name_ranks

HOST_TIMEOUT_S = 1800.0  # as torch.distributed; the driver's own limit comes first


class ThreadBarrier:
    """Host barriers that carry a value from each rank. The last rank to arrive wakes the others, once each."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.host_timeout_s = HOST_TIMEOUT_S
        self._lock = threading.Lock()
        self._arrived: dict[str, dict[int, Any]] = {}
        self._inboxes: list[SimpleQueue[list[Any] | str]] = [SimpleQueue() for _ in range(size)]

    def wait(
        self, tag: str, rank: int, value: Any, phase: str, timeout_s: float, members: Sequence[int] | None = None
    ) -> list[Any]:
        """Ranks meet only at the same `tag`, so that one which skipped a call cannot stand in at another.

        `members` is the ranks that meet, if they are not all.
        """
        members = members or range(self.size)
        tag = f"{tag} of {list(members)}" if len(members) < self.size else tag
        with self._lock:
            arrived = self._arrived.setdefault(tag, {})
            arrived[rank] = value
            if len(arrived) == len(members):
                self._release(tag, [arrived[peer] for peer in members])
        try:
            outcome = self._inboxes[rank].get(timeout=timeout_s)
        except Empty:
            with self._lock:
                if self._arrived.get(tag) is arrived:
                    self._release(tag, name_ranks([peer for peer in members if peer not in arrived]))
            outcome = self._inboxes[rank].get_nowait()
        if isinstance(outcome, str):
            raise PeerError(f"rank {rank} timed out after {timeout_s:g} s waiting for {outcome} in {phase}")
        return list(outcome)

    def _release(self, tag: str, outcome: list[Any] | str) -> None:
        """Wake the ranks at `tag`, with every rank's value or with the names of those that did not come."""
        for peer in self._arrived.pop(tag):
            self._inboxes[peer].put(outcome)


class StreamGroup(Group):
    """One of the threads. Objects pass by reference; tensors in them are not synchronised."""

    streams = True

    def __init__(self, rank: int, barrier: ThreadBarrier, device: torch.device) -> None:
        self.rank, self.size, self.device, self.process_group = rank, barrier.size, device, None
        self._barrier = barrier

    def all_gather_object(self, value: Any) -> list[Any]:
        return self._barrier.wait("gather", self.rank, value, "a host collective", self._barrier.host_timeout_s)

    @contextmanager
    def together(self, phase: str, timeout_s: float, members: Sequence[int] | None = None) -> Iterator[None]:
        self._barrier.wait("enter", self.rank, None, phase, timeout_s, members)
        try:
            yield
        except Exception:
            self._barrier.wait("leave", self.rank, False, phase, timeout_s, members)
            raise
        launched = self._barrier.wait("leave", self.rank, True, phase, timeout_s, members)
        if not all(launched):
            failed = name_ranks(
                [peer for peer, ok in zip(members or range(self.size), launched, strict=True) if not ok]
            )
            raise PeerError(f"rank {self.rank} cannot finish {phase}: {failed} raised in it")


@cache
def _common_core() -> int:
    return ctypes.PyDLL(None).sched_getcpu()  # PyDLL holds on to the interpreter, so all threads get one answer


def share_one_core() -> None:
    """Keep this thread, and what it starts, to one core with the other stream ranks, each running until it waits.

    They take turns at the interpreter anyway. On several cores they pass it on at every torch call, and waking
    each other then takes longer than small calls do.
    """
    with suppress(OSError, AttributeError):  # only speed is lost where the system has no such calls, or refuses
        os.sched_setaffinity(0, {_common_core()})
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
