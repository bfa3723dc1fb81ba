"""What a round's `pressure` does to a rank on a GPU. Every delay is bounded, and is drawn from the round's seed."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ep.checks.case import Case, Round, Trip
from ep.contract.group import Group

# From about 0.1 to 3 ms. A rank is overtaken only if it stalls for longer than the host takes to issue a call.
_LEAST_DELAY_CYCLES, _MOST_DELAY_CYCLES = 200_000, 6_000_000
_CHANCE_AFTER_LAUNCH, _CHANCE_AFTER_OTHER_CALL = 0.5, 0.03
_TRAFFIC_BYTES, _TRAFFIC_PASSES = 2**28, 6


class Pressure:
    def __init__(self, group: Group, case: Case) -> None:
        """Collective. Everything is loaded and allocated here, since that can wait for a kernel that is spinning."""
        self._group = group
        self._traffic: _Traffic | None = None
        kinds = {round_.pressure for round_ in case.rounds} - {"none"}
        if not kinds:
            return
        torch.cuda._sleep(1)
        # Ranks that are streams share a GPU, and need only one neighbour between them.
        if "traffic" in kinds and (not group.streams or group.rank == 0):
            self._traffic = _Traffic(group.device)
        group.barrier()

    def finish(self) -> None:
        if self._traffic:
            self._traffic.stream.synchronize()

    @contextmanager
    def on(self, round_: Round, trip: Trip, step: str) -> Iterator[None]:
        """Bracket one step of a round trip, such as "dispatch"."""
        if round_.pressure == "none" or torch.cuda.is_current_stream_capturing():
            yield
            return
        # All ranks make the same draws, and so agree on the one that is late.
        draws = random.Random(f"{round_.seed} {trip} {step}")
        is_late = draws.randrange(self._group.size) == self._group.rank
        if round_.pressure == "inner-delays" and is_late:
            with _delays_between_launches(draws):
                yield
            return
        if round_.pressure == "traffic" and self._traffic and step != "experts":
            self._traffic.start()
        yield


class _Traffic:
    """Memory-bound kernels on a stream of their own."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device)
        self._words = torch.zeros(_TRAFFIC_BYTES // 4, dtype=torch.int32, device=device)
        self.start()
        self.stream.synchronize()

    def start(self) -> None:
        """At the point that the current stream has reached."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for _ in range(_TRAFFIC_PASSES):
                self._words.add_(1)


def _delay(draws: random.Random) -> None:
    """Hold up the current stream. Short delays are as likely as long ones."""
    torch.cuda._sleep(int(_LEAST_DELAY_CYCLES * (_MOST_DELAY_CYCLES / _LEAST_DELAY_CYCLES) ** draws.random()))


@contextmanager
def _delays_between_launches(draws: random.Random) -> Iterator[None]:
    """Any call from Python into C may launch a kernel, and Triton's `launch` surely does."""

    def after_call(frame: Any, event: str, function: Any) -> None:
        if event == "c_return":
            chance = _CHANCE_AFTER_LAUNCH if function.__name__ == "launch" else _CHANCE_AFTER_OTHER_CALL
            if draws.random() < chance:
                _delay(draws)

    earlier_profiler = sys.getprofile()
    sys.setprofile(after_call)
    try:
        yield
    finally:
        sys.setprofile(earlier_profiler)
