"""What each operation's time is, from the samples that `timing.py` takes and checks."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from statistics import median

from ep.perf.measure.gemm import Gemm
from ep.perf.measure.timing import EAGER, HOST, USUAL, TimedCalls, sample_alone, sample_apart, sample_pairs
from ep.ranks import phase
from ep.workloads.cases import BOTH
from ep.workloads.workload import DECODE_TOKENS

_TAIL_SAMPLES = 1000  # ten of them lie beyond the 99th percentile
_CHAIN_TAIL_SAMPLES = 200
_CHAIN_SAMPLES = 15
_DECODE_PAIRS = 128
_PREFILL_PAIRS = 16
_CPU_PAIRS = 3


@dataclass(frozen=True)
class Timed:
    time_us: float
    beside_us: dict[str, float] | None = None  # as in Measurement


def time_operations(calls: TimedCalls, operations: list[str]) -> dict[str, Timed]:
    """Collective. Operations that the backend cannot run are left out."""
    phase("the first dispatch")
    calls.dispatch()
    if calls.fit.combines:
        phase("the first combine")
        calls.run_experts()
        calls.combine()
    has_pairs = calls.fit.combines and calls.has_own_handle

    def wanted(prefix: str, *names: str) -> bool:
        return any(prefix + name in operations for name in names)

    found: dict[str, Timed] = {}
    for style in (USUAL, EAGER, HOST):
        if wanted(style, *BOTH):
            found |= {style + name: Timed(median(times)) for name, times in sample_apart(calls, style).items()}
        if has_pairs and wanted(style, "round-trip"):
            found[f"{style}round-trip"] = Timed(median(sample_pairs(calls, style, calls.round_trip)))
        if has_pairs and wanted(style, "chain"):
            found[f"{style}chain"] = Timed(median(_periods_us(calls, style, _CHAIN_SAMPLES)))
    if wanted("p99-", *BOTH):
        found |= {f"p99-{name}": _tail(times) for name, times in sample_apart(calls, USUAL, _TAIL_SAMPLES).items()}
    if has_pairs and wanted("p99-", "round-trip"):
        found["p99-round-trip"] = _tail(sample_pairs(calls, USUAL, calls.round_trip, _TAIL_SAMPLES))
    if has_pairs and wanted("p99-", "chain"):
        found["p99-chain"] = _tail(_periods_us(calls, USUAL, _CHAIN_TAIL_SAMPLES))
    if wanted("overlap-", *BOTH):
        found |= _overlaps(calls)
    return {operation: timed for operation, timed in found.items() if operation in operations}


def _tail(times_us: list[float]) -> Timed:
    """The least sample that 99% of the samples do not exceed."""
    return Timed(sorted(times_us)[ceil(0.99 * len(times_us)) - 1], {"median": median(times_us)})


def _periods_us(calls: TimedCalls, style: str, samples: int) -> list[float]:
    """Each sample is a whole chain, over its length. An event inside it would itself hold the next kernel back."""
    pairs = _DECODE_PAIRS if calls.fit.config.max_tokens <= DECODE_TOKENS else _PREFILL_PAIRS
    if calls.watch.group.device.type == "cpu":
        pairs = _CPU_PAIRS

    def chain() -> None:
        for _ in range(pairs):
            calls.round_trip()

    return [time_us / pairs for time_us in sample_pairs(calls, style, chain, samples)]


def _overlaps(calls: TimedCalls) -> dict[str, Timed]:
    phase("the first GEMM")
    calls.watch.settle()  # cuBLAS syncs the device as it starts, which a kernel that waits for this rank would block
    gemm = Gemm(calls.fit.config, calls.watch.group.device)
    calls.watch.settle()

    def beside_gemm(call: Callable[[], None]) -> Callable[[], None]:
        def both() -> None:
            gemm.run_beside(call)

        both.__name__ = f"overlap_{call.__name__}"  # by which the profiler knows it
        return both

    gemm_us = median(sample_alone(calls, lambda: gemm.run_beside(lambda: None)))
    alone_us = sample_apart(calls, USUAL)
    return {
        f"overlap-{name}": Timed(median(times_us), {"call": median(alone_us[name]), "gemm": gemm_us})
        for name, times_us in sample_apart(calls, USUAL, around=beside_gemm).items()
    }
