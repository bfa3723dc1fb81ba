"""The native kernels over every model and batch size, against their peers, their floors and their targets.

    python benchmarks/grid.py OUT_DIR [--part NAME]... [--backend NAME]... [--model NAME]... [--launches N]

It needs one GPU. Each run adds its results to OUT_DIR and prints the report of all that are there, so a peer that
needs an environment of its own, such as a second version of one, is timed by another run into the same folder.
A peer that is not installed is left out. With --launches 0, nothing is timed.
"""

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from ep.backends.survey import survey
from ep.git import current_commit
from ep.perf.measure.bench import Bench, RankSetup, alternate
from ep.perf.results import read_results, write_results
from ep.report.text import figure
from ep.workloads.cases import BOTH, HOST, TimedWorkload
from ep.workloads.models import MODELS
from ep.workloads.own import row_formats_by_name

TOKENS = (1, 16, 32, 64, 128, 129, 256, 512, 4096)
ONE_MORE = (2, 17, 33, 65, 257, 513)  # than a size of the grid, which has 129 itself
FORMATS = ("fp8", "mxfp8", "nvfp4")
ONE_RANK = ((128, "rank"), (128, "expert"), (128, "batched"), (4096, "rank"), (4096, "expert"))
TUNED = "deepseek-v3"
NOISE = 0.02  # between two launches of a small call


def workload(model: str, tokens: int, variant: str, **options: object) -> TimedWorkload:
    name = f"{model}/{tokens}/{variant}"
    return TimedWorkload(name=name, model=MODELS[model], tokens=tokens, routing="uniform", **options)


def grid(models: list[str]) -> list[TimedWorkload]:
    return [workload(model, tokens, "bf16") for model in models for tokens in TOKENS]


def one_more(models: list[str]) -> list[TimedWorkload]:
    return [workload(model, tokens, "bf16") for model in models for tokens in ONE_MORE]


def quantised(models: list[str]) -> list[TimedWorkload]:
    formats = row_formats_by_name()
    return [
        workload(model, 4096, name, row_format=formats[name], operations=("dispatch",))
        for model in models
        for name in FORMATS
        if MODELS[model].hidden >= 2048
    ]


def one_rank(models: list[str]) -> list[TimedWorkload]:
    return [
        workload(TUNED, tokens, f"one-rank-{layout}", layout=layout, owned=True, any_mode=True)
        for tokens, layout in ONE_RANK
    ]


def host(models: list[str]) -> list[TimedWorkload]:
    return [workload(TUNED, tokens, "bf16", operations=HOST) for tokens in (128, 4096)]


class Part(NamedTuple):
    workloads: Callable[[list[str]], list[TimedWorkload]]
    setup: RankSetup
    peers: tuple[str, ...] = ()


STREAMS = RankSetup(placement="streams", ranks=8)
PARTS = {
    "grid": Part(grid, STREAMS, peers=("flashinfer",)),
    "quantised": Part(quantised, STREAMS),
    "one-more": Part(one_more, STREAMS),
    # These peers need processes, of which a GPU can time only one.
    "one-rank": Part(one_rank, RankSetup(placement="processes", ranks=1), peers=("deepep", "nccl-ep")),
    # Processes take turns on the GPU, but a call that waits for nothing holds the host no longer for that.
    "host": Part(host, RankSetup(placement="processes", ranks=2)),
}


def measure(name: str, backends: list[str] | None, models: list[str], launches: int, out: Path) -> None:
    part = PARTS[name]
    setups = {}
    for backend in ("native", *part.peers):
        if backends and backend not in backends:
            continue
        if backend != "native" and (reason := survey(backend).unavailable):
            print(f"Leaving out {backend}: {reason}", file=sys.stderr)
        else:
            setups[backend] = part.setup
    if setups:
        bench = Bench(setups=setups, workloads=part.workloads(models), runner="grid", commit=current_commit())
        with closing(bench):
            write_results(alternate([bench], launches)[0], out / f"{name}-{time.time_ns()}.json")


class Timings:
    """The medians of every results file in a folder. Two builds of one peer are two peers."""

    def __init__(self, folder: Path) -> None:
        own: defaultdict[str, list[float]] = defaultdict(list)
        peers: defaultdict[tuple[str, str, str], list[float]] = defaultdict(list)
        self.floor_us: dict[str, float] = {}
        self.failures: list[str] = []
        for results in map(read_results, sorted(folder.glob("*.json"))):
            self.failures += [f"{failure.backend} {failure.case}: {failure.message}" for failure in results.failures]
            for timed in results.measurements:
                if timed.backend == "native":
                    own[timed.case] += timed.launches_us
                    self.floor_us[timed.case] = timed.floor_us or 0.0
                else:
                    peers[timed.case, timed.backend, results.modules[timed.backend]["sha256"]] += timed.launches_us
        self.own_us = {case: median(launches) for case, launches in own.items()}
        self.peer_us: dict[str, float] = {}  # of the fastest peer
        for (case, _, _), launches in peers.items():
            self.peer_us[case] = min(median(launches), self.peer_us.get(case, float("inf")))

    def speed_ups(self, cases: list[str]) -> dict[str, float]:
        paired = [case for case in cases if case in self.own_us and case in self.peer_us]
        return {case: self.peer_us[case] / self.own_us[case] for case in paired}

    def of_floor(self, cases: list[str]) -> dict[str, float]:
        return {case: self.floor_us[case] / self.own_us[case] for case in cases if case in self.own_us}

    def times_us(self, cases: list[str]) -> dict[str, float]:
        return {case: self.own_us[case] for case in cases if case in self.own_us}

    def cell(self, case: str) -> str:
        """The time, with the speed-up over the peer or, where none ran, the share of the floor."""
        if case not in self.own_us:
            return "-"
        if case in self.peer_us:
            return f"{figure(self.own_us[case])} ({self.speed_ups([case])[case]:.2f})"
        return f"{figure(self.own_us[case])} ({self.of_floor([case])[case]:.0%})"


class Target(NamedTuple):
    what: str
    values: dict[str, float]  # by case
    bound: float
    is_most: bool = False  # the bound is an upper one
    style: str = "{:.2f}"

    def row(self) -> list[str]:
        wanted = f"{'at most' if self.is_most else 'at least'} {self.style.format(self.bound)}"
        if not self.values:
            return [self.what, wanted, "not measured", "-"]
        sign = -1 if self.is_most else 1
        worst = min(self.values, key=lambda case: sign * self.values[case])
        met = sum(sign * value >= sign * self.bound for value in self.values.values())
        where = f" at `{worst}`" if len(self.values) > 1 else ""
        return [self.what, wanted, self.style.format(self.values[worst]) + where, f"{met} of {len(self.values)}"]


def cases_of(workloads: list[TimedWorkload]) -> list[str]:
    return [case for workload in workloads for case in workload.cases]


def steps(timings: Timings) -> dict[str, float]:
    """What one more token costs. The cases are named by the larger size."""
    growth = {}
    for operation in BOTH:
        for model in MODELS:
            for tokens in TOKENS:
                before, after = (f"{operation}/{model}/{count}/bf16" for count in (tokens, tokens + 1))
                if before in timings.own_us and after in timings.own_us:
                    growth[after] = timings.own_us[after] / timings.own_us[before] - 1
    return growth


def targets(timings: Timings) -> Iterator[Target]:
    models = list(MODELS)
    pairs = timings.speed_ups(cases_of(grid(models)))
    yield Target("Each pair of the grid, speed-up", pairs, 1 - NOISE)
    yield Target("Their geometric mean", {"": geometric_mean(pairs.values())} if pairs else {}, 1.15)
    wide = [model for model in models if MODELS[model].hidden >= 2048]
    shares = {
        "Dispatch, hidden 2048 or more": ([f"dispatch/{model}/4096/bf16" for model in wide], 0.88),
        "Combine, the same": ([f"combine/{model}/4096/bf16" for model in wide], 0.92),
        "Quantising dispatch, the same": (cases_of(quantised(models)), 0.75),
        "FP8 dispatch of DeepSeek-V3": ([f"dispatch/{TUNED}/4096/fp8"], 0.90),
        "Dispatch, top-22 of hidden 1024": (["dispatch/nemotron-3-super/4096/bf16"], 0.55),
    }
    for what, (cases, share) in shares.items():
        yield Target(f"{what}, of the floor at 4096 tokens", timings.of_floor(cases), share, style="{:.1%}")
    yield Target("One more token", steps(timings), 0.05, is_most=True, style="{:+.1%}")
    for tokens, most_us in ((32, 28), (64, 35), (128, 52)):
        times_us = timings.times_us([f"combine/{TUNED}/{tokens}/bf16"])
        yield Target(f"Combine of DeepSeek-V3, {tokens} tokens", times_us, most_us, is_most=True, style="{:.1f} us")
    yield Target("One rank, speed-up", timings.speed_ups(cases_of(one_rank(models))), 1.2)
    host_us = timings.times_us(cases_of(host(models)))
    yield Target("Host time of an eager call with peers", host_us, 70, is_most=True, style="{:.0f} us")


def print_table(columns: list[str], rows: list[list[str]], *, numbers: bool = True) -> None:
    print(f"| {' | '.join(columns)} |")
    print("|---|" + ("--:|" if numbers else "---|") * (len(columns) - 1))
    for row in rows:
        print(f"| {' | '.join(row)} |")
    print()


def report(timings: Timings) -> None:
    print_table(["Target", "Wanted", "Worst", "Met"], [target.row() for target in targets(timings)], numbers=False)
    for operation in BOTH:
        rows = [[model, *(timings.cell(f"{operation}/{model}/{size}/bf16") for size in TOKENS)] for model in MODELS]
        print_table([f"{operation.capitalize()}, tokens", *map(str, TOKENS)], rows)
    shares = timings.of_floor([f"dispatch/{model}/4096/{name}" for model in MODELS for name in ("bf16", *FORMATS)])
    rows = []
    for model in MODELS:
        cases = [f"dispatch/{model}/4096/{name}" for name in ("bf16", *FORMATS)]
        rows.append([model, *(f"{shares[case]:.0%}" if case in shares else "-" for case in cases)])
    print_table(["Dispatch of 4096 tokens, of the floor", "bf16", *FORMATS], rows)
    print_table(["One rank", "Time"], [[case, timings.cell(case)] for case in cases_of(one_rank([]))])
    print_table(["Host", "Time"], [[case, figure(timings.own_us.get(case))] for case in cases_of(host([]))])
    for failure in timings.failures:
        print(f"Failed: {failure}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--backend", action="append", help="time only these")
    parser.add_argument("--model", action="append", choices=MODELS)
    parser.add_argument("--launches", type=int, default=3)
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    if given.launches > 0:
        for name in given.part or PARTS:
            measure(name, given.backend, given.model or list(MODELS), given.launches, given.out)
    timings = Timings(given.out)
    report(timings)
    return 1 if timings.failures else 0


if __name__ == "__main__":
    sys.exit(main())
