"""Put one rank's steps under pressure. Every delay is bounded, and is drawn from the round's seed."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from ep.checks.case import Case, Round, Trip
from ep.contract.group import Group

# From about 0.1 to 3 ms. A rank is overtaken only if it stalls for longer than the host takes to issue a call.
_LEAST_DELAY_CYCLES, _MOST_DELAY_CYCLES = 200_000, 6_000_000
_CHANCE_AFTER_LAUNCH, _CHANCE_AFTER_OTHER_CALL = 0.5, 0.03
_TRAFFIC_BYTES, _TRAFFIC_PASSES = 2**28, 6
_COLLECTIVE_BYTES = 2**20
_OCCUPIED_NS = 1_500_000


class Pressure:
    def __init__(self, group: Group, case: Case) -> None:
        """Collective. Everything is loaded and allocated here, since that can wait for a kernel that is spinning."""
        self._group = group
        kinds = {round_.pressure for round_ in case.rounds} - {"none"}
        self._side_stream = torch.cuda.Stream(group.device) if kinds else None
        # Ranks that share a process share a GPU, and need only one neighbour between them.
        self._has_neighbour = not group.streams or group.rank == 0
        if not kinds:
            return
        torch.cuda._sleep(1)
        if "traffic" in kinds and self._has_neighbour:
            self._traffic = torch.zeros(_TRAFFIC_BYTES // 4, dtype=torch.int32, device=group.device)
        if "collective" in kinds:
            self._reduced = torch.zeros(_COLLECTIVE_BYTES // 4, device=group.device)
        for kind in sorted(kinds):
            self._start_neighbour(kind)
        self.finish()
        group.barrier()

    def finish(self) -> None:
        if self._side_stream is not None:
            self._side_stream.synchronize()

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
        if round_.pressure == "delays" and is_late:
            _delay(draws)
        if step != "experts":
            self._start_neighbour(round_.pressure)
        yield

    def _start_neighbour(self, kind: str) -> None:
        """Start other work on the GPU, at the point that this rank's stream has reached."""
        if kind not in ("traffic", "collective", "few-sms") or not self._has_neighbour:
            return
        assert self._side_stream is not None
        self._side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._side_stream):
            if kind == "traffic":
                for _ in range(_TRAFFIC_PASSES):
                    self._traffic.add_(1)
            elif kind == "collective":
                dist.all_reduce(self._reduced, group=self._group.process_group)
            else:
                from ep.checks.pressure.occupy import occupy_sms

                occupy_sms(self._group.device, _OCCUPIED_NS)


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
