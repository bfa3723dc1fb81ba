"""Where a step's time went on each rank, and the frontier-decode-batch-trace.v1 summary of it."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ep.analysis.trace.file import COPY, Trace
from ep.analysis.trace.kernel_rules import COMPONENTS, LABELS, PARTS_OF_COLLECTIVE, Rules
from ep.analysis.trace.labels import label_work
from ep.analysis.trace.steps import Side, find_steps, whole_trace

SCHEMA = "frontier-decode-batch-trace.v1"
TOTALS = ("gpu_kernel_busy", "non_kernel_gap", "execute_wall")

_LEAST_WAIT_SHARE = 0.01  # of the time in collectives; a smaller wait makes no rank a straggler
_TIMING = {
    "gpu": "CUDA graph-on GPU execute annotations",
    "host": "GPU span of the work launched inside host execute annotations",
    "whole": "GPU span of the whole trace",
}


@dataclass(frozen=True, kw_only=True, eq=False)
class RankSteps:
    """One rank's selected steps."""

    path: str
    rank: int | None
    selected: str
    side: Side
    histogram: dict[str, int]
    times_ms: dict[str, np.ndarray]  # a value for each step, for every label and total
    kernels: int
    other_ms: dict[str, float]  # the mean time per step of each kernel that no rule matched
    notes: list[str]

    @property
    def steps(self) -> int:
        return len(self.times_ms["execute_wall"])


@dataclass(frozen=True, kw_only=True)
class Straggler:
    index: int  # into the list of ranks
    wait_ms: float  # how much longer the others spend in collectives, per step
    last_in_steps: int | None  # None if the ranks' steps cannot be paired


def measure_steps(
    trace: Trace, rules: Rules, *, step: str | None = None, whole: bool = False, preferred: Collection[str] = ()
) -> RankSteps:
    steps = whole_trace(trace) if whole else find_steps(trace, step, preferred)
    count = len(steps.wall_us)
    # The kernels inside the steps, in order of step. The arrays below have an entry for each.
    inside = np.flatnonzero((steps.step_of >= 0) & (trace.name != COPY))
    inside = inside[np.argsort(steps.step_of[inside], kind="stable")]
    step_of, name, duration_ms = steps.step_of[inside], trace.name[inside], trace.duration_us[inside] / 1000
    label = label_work(trace, rules)[inside]
    plain_matmul = np.array([rules.is_plain_matmul(kernel) for kernel in trace.kernel_names])[name]
    heads = _output_heads(step_of=step_of, name=name, duration_ms=duration_ms, label=label, plain_matmul=plain_matmul)
    label[heads] = LABELS.index("output_head")

    cell = label * count + step_of  # in a table of labels by steps
    sums = np.bincount(cell, weights=duration_ms, minlength=len(LABELS) * count).reshape(len(LABELS), count)
    times_ms = dict(zip(LABELS, sums, strict=True))
    busy_ms, wall_ms = sums.sum(axis=0), steps.wall_us / 1000
    times_ms["collective"] = sum(times_ms[part] for part in PARTS_OF_COLLECTIVE) + times_ms["collective"]
    times_ms |= {"gpu_kernel_busy": busy_ms, "non_kernel_gap": wall_ms - busy_ms, "execute_wall": wall_ms}

    other = label == LABELS.index("other")
    other_ms = np.bincount(name[other], weights=duration_ms[other]) / count
    notes = list(steps.notes)
    if (devices := len(np.unique(trace.device[inside]))) > 1:
        notes.append(f"the kernels come from {devices} GPUs, but a trace should hold one rank")
    return RankSteps(
        path=str(trace.path),
        rank=trace.rank,
        selected=steps.selected,
        side=steps.side,
        histogram=steps.histogram,
        times_ms=times_ms,
        kernels=len(inside),
        notes=[f"{trace.path}: {note}" for note in notes],
        other_ms={trace.kernel_names[index]: float(other_ms[index]) for index in np.flatnonzero(other_ms)},
    )


def _output_heads(
    *, step_of: np.ndarray, name: np.ndarray, duration_ms: np.ndarray, label: np.ndarray, plain_matmul: np.ndarray
) -> list[int]:
    """The output head is a library matmul like any other, so only its place gives it away.

    It is a step's last and longest plain matmul, follows all attention and expert work, and runs once where the
    layers' matmuls repeat.
    """
    in_layers = np.isin(label, [LABELS.index("attention"), LABELS.index("moe")])
    last_layer_kernel = np.full(step_of[-1] + 1, -1)
    np.maximum.at(last_layer_kernel, step_of[in_layers], np.flatnonzero(in_layers))
    matmuls = np.flatnonzero(plain_matmul)
    heads = []
    step_starts = np.flatnonzero(np.diff(step_of[matmuls])) + 1
    for step_matmuls in np.split(matmuls, step_starts):
        if len(step_matmuls) < 3:
            continue
        last, earlier = step_matmuls[-1], step_matmuls[:-1]
        follows_layers = 0 <= last_layer_kernel[step_of[last]] < last
        is_longest = duration_ms[last] > duration_ms[earlier].max()
        if not (follows_layers and is_longest):
            continue
        earlier_names = set(name[earlier].tolist())
        others_repeat = len(earlier_names) < len(earlier)
        if others_repeat and name[last] not in earlier_names:
            heads.append(last)
    return heads


def statistics(values_ms: np.ndarray) -> dict[str, float]:
    ordered = np.sort(values_ms)
    return {
        "mean_ms": float(ordered.mean()),
        "n": len(ordered),
        "p50_ms": float(np.median(ordered)),
        "p95_ms": float(ordered[math.ceil(len(ordered) * 95 / 100) - 1]),
        "population_std_ms": float(ordered.std()),
    }


def summary(ranks: Sequence[RankSteps], label: str) -> dict[str, Any]:
    """The format is another project's, so it has exactly these keys and none of ours."""

    def means(name: str) -> list[float]:
        return [float(rank.times_ms[name].mean()) for rank in ranks]

    return {
        "contract": {
            "component_time": "sum of CUDA kernel durations inside execute range",
            "timing": "; ".join(sorted({_TIMING[rank.side] for rank in ranks})),
            "tp_aggregation": "per-rank; slowest rank mean approximates critical path",
        },
        "label": label,
        "rank_summary": {
            "component_rank_mean_ms": {name: float(np.mean(means(name))) for name in COMPONENTS},
            "ranks": len(ranks),
            "slowest_rank_execute_mean_ms": max(means("execute_wall")),
            "slowest_rank_kernel_busy_mean_ms": max(means("gpu_kernel_busy")),
        },
        "ranks": [
            {
                "components": {name: statistics(rank.times_ms[name]) for name in COMPONENTS},
                "execute_annotation_histogram": rank.histogram,
                **{name: statistics(rank.times_ms[name]) for name in TOTALS},
                "selected_execute_annotation": rank.selected,
                "steps": rank.steps,
                "trace": rank.path,
            }
            for rank in ranks
        ],
        "schema": SCHEMA,
    }


def straggler(ranks: Sequence[RankSteps]) -> Straggler | None:
    """The rank that the others wait for, if any stands out.

    A collective ends at about the same time on every rank, so the last to arrive spends the least time in it.
    That needs no common clock, which traces from several nodes do not have.
    """
    means = np.array([rank.times_ms["collective"].mean() for rank in ranks])
    if len(ranks) < 2 or means.min() == 0:
        return None
    index = int(means.argmin())
    wait_ms = float(np.delete(means, index).mean() - means[index])
    if wait_ms < _LEAST_WAIT_SHARE * means.mean():
        return None
    if len({rank.steps for rank in ranks}) > 1:
        return Straggler(index=index, wait_ms=wait_ms, last_in_steps=None)
    times_ms = np.array([rank.times_ms["collective"] for rank in ranks])
    return Straggler(index=index, wait_ms=wait_ms, last_in_steps=int((times_ms.argmin(axis=0) == index).sum()))


def largest_others(ranks: Sequence[RankSteps], count: int) -> list[tuple[str, float]]:
    """Unmatched kernels, with their time per step averaged over the ranks."""
    totals: dict[str, float] = {}
    for rank in ranks:
        for kernel, time_ms in rank.other_ms.items():
            totals[kernel] = totals.get(kernel, 0) + time_ms / len(ranks)
    return sorted(totals.items(), key=lambda item: -item[1])[:count]
