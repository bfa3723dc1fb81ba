"""Ranks that are threads of one process, each with its own CUDA stream."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import torch

from ep.contract.errors import PeerError
from ep.contract.group import Group
from ep.ranks.blame import name_ranks

HOST_TIMEOUT_S = 1800.0  # as torch.distributed; the driver's own limit comes first
_TURN_S = 0.03


@dataclass(eq=False)
class _Guest:
    value: Any
    outcome: list[Any] | str | None = None  # every rank's value, or the ranks that did not come
    called: SimpleQueue[None] = field(default_factory=SimpleQueue)


class Meetings:
    """Host barriers that carry a value from each rank.

    Ranks leave a meeting one at a time, each when the one before has to wait again: threads that run together spend
    most of their time passing the interpreter's lock around. None waits longer than _TURN_S for its turn, since
    the rank that is running may need it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._lock = threading.Lock()
        self._open: dict[str, dict[int, _Guest]] = {}
        self._leaving: deque[_Guest] = deque()

    def meet(self, door: str, rank: int, value: Any, phase: str, timeout_s: float) -> list[Any]:
        """Ranks meet only at the same `door`, so that one which skipped a call cannot stand in at another."""
        guest, deadline = _Guest(value), time.monotonic() + timeout_s
        with self._lock:
            present = self._open.setdefault(door, {})
            present[rank] = guest
            if len(present) == self.size:
                self._adjourn(door, guest, [present[peer].value for peer in range(self.size)])
            last = guest.outcome is not None
        if not last:
            self.give_way()
            self._wait(door, guest, deadline)
        if not isinstance(guest.outcome, list):
            raise PeerError(f"rank {rank} timed out after {timeout_s:g} s waiting for {guest.outcome} in {phase}")
        return list(guest.outcome)

    def give_way(self) -> None:
        """Let the next rank run, because this one is about to wait."""
        with self._lock:
            if self._leaving:
                self._leaving.popleft().called.put(None)

    def _wait(self, door: str, guest: _Guest, deadline: float) -> None:
        while True:
            with suppress(Empty):
                return guest.called.get(timeout=_TURN_S)
            with self._lock:
                if guest.outcome is None and time.monotonic() > deadline:
                    absent = [peer for peer in range(self.size) if peer not in self._open[door]]
                    self._adjourn(door, guest, name_ranks(absent))
                if guest.outcome is not None:
                    with suppress(ValueError):
                        self._leaving.remove(guest)
                    return

    def _adjourn(self, door: str, running: _Guest, outcome: list[Any] | str) -> None:
        for guest in self._open.pop(door).values():
            guest.outcome = outcome
            if guest is not running:
                self._leaving.append(guest)


class StreamGroup(Group):
    """One of the threads. Objects pass by reference; tensors in them are not synchronised."""

    streams = True

    def __init__(self, rank: int, meetings: Meetings, device: torch.device) -> None:
        self.rank, self.size, self.device, self.process_group = rank, meetings.size, device, None
        self.meetings = meetings

    def all_gather_object(self, value: Any) -> list[Any]:
        return self.meetings.meet("gather", self.rank, value, "a host collective", HOST_TIMEOUT_S)

    @contextmanager
    def together(self, phase: str, timeout_s: float) -> Iterator[None]:
        self.meetings.meet("enter", self.rank, None, phase, timeout_s)
        try:
            yield
        except Exception:
            self.meetings.meet("leave", self.rank, False, phase, timeout_s)
            raise
        launched = self.meetings.meet("leave", self.rank, True, phase, timeout_s)
        if not all(launched):
            failed = name_ranks([peer for peer, ok in enumerate(launched) if not ok])
            raise PeerError(f"rank {self.rank} cannot finish {phase}: {failed} raised in it")
