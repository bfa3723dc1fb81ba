"""Finds the steps of a trace, selects one kind of step, and says which step each kernel belongs to."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Literal

import numpy as np

from ep.analysis.trace.file import COPY, Range, Trace
from ep.contract.errors import InputError

Side = Literal["gpu", "host", "whole"]

WHOLE = "whole trace"

# vLLM's names: execute_context_0(0)_generation_4(4), or execute_4_context_0(sq0sk0...)_generation_4(sq4sk9...)
_REQUESTS_AND_TOKENS = r"(\d{1,9})(?:\((?:sq)?(\d{1,12})[^)]*\))?"
_EXECUTE = re.compile(rf"execute_(?:\d+_)?context_{_REQUESTS_AND_TOKENS}_generation_{_REQUESTS_AND_TOKENS}")
_OLD_EXECUTE = re.compile(r"execute_new_(\d{1,9})_cached_(\d{1,9})")
# SGLang's: step[DECODE bs=4], step[EXTEND bs=1 toks=107], or with context lengths, step[DECODE bs=2 g_sk=30]
_SGLANG_STEP = re.compile(r"step\[(\w+) bs=(\d{1,9})( toks=\d+)?[^\]]*\]")
_SGLANG_DECODE_MODES = ("DECODE", "TARGET_VERIFY")
_STEP_PREFIXES = ("execute_", "step[")
_ROUNDING_US = 0.002  # times are printed to the nanosecond, and a GPU range starts with its first kernel


@dataclass(frozen=True, kw_only=True, eq=False)
class Steps:
    selected: str
    side: Side
    histogram: dict[str, int]
    wall_us: np.ndarray  # [steps]
    step_of: np.ndarray  # for each piece of GPU work, its step or -1
    notes: list[str]


def step_kind(name: str) -> str:
    """The name without the parts that change from step to step: context lengths, or a step number."""
    if (found := _EXECUTE.fullmatch(name)) and found[2] and found[4]:
        return "execute_context_{}({})_generation_{}({})".format(*found.groups())
    if found := _SGLANG_STEP.fullmatch(name):
        return "step[{} bs={}{}]".format(*found.groups(""))
    return re.sub(r"#\d+$", "", name)


def whole_trace(trace: Trace) -> Steps:
    wall_us = (trace.start_us - trace.start_us[0] + trace.duration_us).max(keepdims=True)
    _, executes = _execute_ranges(trace)
    histogram = _histogram(executes)
    step_of = np.zeros(len(trace.name), np.int64)
    return Steps(selected=WHOLE, side="whole", histogram=histogram, wall_us=wall_us, step_of=step_of, notes=[])


def find_steps(trace: Trace, wanted: str | None = None, preferred: Collection[str] = ()) -> Steps:
    """The steps named `wanted`; by default, those of a `preferred` kind or else the most frequent decode-only kind."""
    side, executes = _execute_ranges(trace)
    notes: list[str] = []
    if wanted is None:
        kind = _default_kind(trace, executes, preferred, notes)
        ranges = [step for step in executes if step_kind(step.name) == kind]
        on_host = [step for step in trace.host_ranges if step_kind(step.name) == kind]
    else:
        side, ranges = _named_ranges(trace, wanted)
        on_host = _matching(trace.host_ranges, wanted)
    selected = _common_name(ranges) or str(wanted)
    step_of, wall_us = _by_both(trace, ranges, on_host) if side == "gpu" else _by_launch_time(trace, ranges)
    # The profiler often stops before the GPU has begun the last step, which would count as a step of zero time.
    has_kernels = np.bincount(step_of[(step_of >= 0) & (trace.name != COPY)], minlength=len(wall_us)) > 0
    if not has_kernels.any():
        raise InputError(f"{trace.path}: no kernel belongs to any {selected!r} range. {_advice(trace)}")
    if not has_kernels.all():
        notes.append(f"left out {np.count_nonzero(~has_kernels)} of {len(wall_us)} steps, which have no kernels")
    # The steps that stay are numbered anew. The extra entry at the end maps -1, which is no step, to itself.
    renumbered = np.full(len(wall_us) + 1, -1)
    renumbered[np.flatnonzero(has_kernels)] = np.arange(np.count_nonzero(has_kernels))
    histogram = _histogram(executes)
    histogram.setdefault(selected, len(ranges))
    return Steps(
        selected=selected,
        side=side,
        histogram=histogram,
        wall_us=wall_us[has_kernels],
        step_of=renumbered[step_of],
        notes=notes,
    )


def _common_name(ranges: list[Range]) -> str | None:
    """The name that all of them have or, failing that, their kind."""
    names = {step.name for step in ranges}
    if len(names) == 1:
        return names.pop()
    kinds = {step_kind(name) for name in names}
    if len(kinds) == 1:
        return kinds.pop()
    return None


def _execute_ranges(trace: Trace) -> tuple[Side, list[Range]]:
    on_gpu = [step for step in trace.gpu_ranges if step.name.startswith(_STEP_PREFIXES)]
    if on_gpu:
        return "gpu", _join_streams(on_gpu)
    return "host", [step for step in trace.host_ranges if step.name.startswith(_STEP_PREFIXES)]


def _matching(ranges: list[Range], wanted: str) -> list[Range]:
    names = {step.name for step in ranges}
    chosen = {name for name in names if wanted in (name, step_kind(name))}
    # A bracket is tried as text first, since SGLang's names have them.
    for pattern in (wanted.replace("[", "[[]"), wanted):
        chosen = chosen or {name for name in names if fnmatchcase(name, pattern)}
    return [step for step in ranges if step.name in chosen]


def _named_ranges(trace: Trace, wanted: str) -> tuple[Side, list[Range]]:
    if on_gpu := _matching(trace.gpu_ranges, wanted):
        return "gpu", _join_streams(on_gpu)
    if on_host := _matching(trace.host_ranges, wanted):
        return "host", on_host
    raise InputError(f"{trace.path}: no range is named {wanted!r}. {_advice(trace)}")


def _join_streams(ranges: list[Range]) -> list[Range]:
    """The profiler repeats one host range on every stream that it launched to. Together they are one step."""
    joined: list[Range] = []
    # For each name, device and external id: the index of its latest step, and the streams that are in that step.
    latest: dict[tuple[str, int, int], tuple[int, set[int]]] = {}
    for part in ranges:
        key = (part.name, part.process, part.external_id)
        index, streams = latest.get(key, (-1, set()))
        on_another_stream = bool(streams) and part.thread not in streams
        # Without an external id, only overlapping in time shows that two ranges are one.
        if on_another_stream and (part.external_id or part.start_us < joined[index].end_us):
            step = joined[index]
            reach_us = part.start_us - step.start_us + part.duration_us
            joined[index] = step._replace(duration_us=max(step.duration_us, reach_us))
            streams.add(part.thread)
        else:
            latest[key] = (len(joined), {part.thread})
            joined.append(part)
    return joined


def _requests(name: str) -> tuple[int, int] | None:
    """How many prefill and decode requests a step had, if its name says."""
    if found := _EXECUTE.fullmatch(name):
        return int(found[1]), int(found[3])
    if found := _OLD_EXECUTE.fullmatch(name):
        return int(found[1]), int(found[2])
    if found := _SGLANG_STEP.fullmatch(name):
        return (0, int(found[2])) if found[1] in _SGLANG_DECODE_MODES else (int(found[2]), 0)
    return None


def _default_kind(trace: Trace, executes: list[Range], preferred: Collection[str], notes: list[str]) -> str:
    if not executes:
        raise InputError(f"{trace.path}: has no execute_* or step[*] annotations to use as steps. {_advice(trace)}")
    counts = Counter(step_kind(step.name) for step in executes)
    decode_requests: dict[str, int] = {}  # of the decode-only kinds
    unknown = []
    for kind in counts:
        requests = _requests(kind)
        if requests is None:
            unknown.append(kind)
            continue
        prefills, decodes = requests
        if prefills == 0 and decodes > 0:
            decode_requests[kind] = decodes
    candidates = [kind for kind in counts if kind in preferred] or list(decode_requests) or unknown
    if not candidates:
        raise InputError(f"{trace.path}: has no decode-only step. {_advice(trace)}")
    kind = max(candidates, key=lambda kind: (counts[kind], decode_requests.get(kind, 0), kind))
    if kind in unknown and len(counts) > 1:
        notes.append(f"no name says which steps are decode-only, so the most frequent, {kind!r}, was taken")
    return kind


def _histogram(executes: list[Range]) -> dict[str, int]:
    """Steps of each kind, under their own name where they all share one."""
    names_by_kind: dict[str, list[str]] = {}
    for step in executes:
        names_by_kind.setdefault(step_kind(step.name), []).append(step.name)
    return {names[0] if len(set(names)) == 1 else kind: len(names) for kind, names in names_by_kind.items()}


def _advice(trace: Trace) -> str:
    counts = Counter(step_kind(step.name) for step in trace.host_ranges)
    counts |= Counter(step_kind(step.name) for step in _join_streams(trace.gpu_ranges))
    spans: Counter[str] = Counter()
    for step in trace.host_ranges + trace.gpu_ranges:
        spans[step_kind(step.name)] += round(step.duration_us)
    listed = ", ".join(f"{kind[:100]!r} ({counts[kind]})" for kind, _ in spans.most_common(8))
    if not listed:
        return "Use --whole to take the whole trace as one step."
    return f"Use --whole to take the whole trace as one step, or --step NAME with one of its ranges: {listed}."


def _by_both(trace: Trace, on_gpu: list[Range], on_host: list[Range]) -> tuple[np.ndarray, np.ndarray]:
    """A step has all that its host range launched, and the other work that starts inside its GPU range.

    The GPU range alone would not do. The profiler draws it around the kernels that were launched directly in the host
    range, so it can end before those of a nested range, or those of the backward pass, which has its own thread.
    """
    gpu_step_of = _by_gpu_time(trace, on_gpu)
    gpu_wall_us = np.array([step.duration_us for step in on_gpu])
    # If threads run steps side by side, the time of a launch does not say whose it is.
    side_by_side = any(b.start_us < a.end_us and a.thread != b.thread for a, b in pairwise(on_host))
    if not on_host or side_by_side:
        return gpu_step_of, gpu_wall_us
    launched_in = _launching_step(trace, on_host)
    if (launched_in < 0).all():
        return gpu_step_of, gpu_wall_us

    # A GPU range is part of the step that launched its last work. One that has no host range is a step of its own.
    count = len(on_host) + len(on_gpu)
    owner = np.full(len(on_gpu), -1)
    in_both = (gpu_step_of >= 0) & (launched_in >= 0)
    np.maximum.at(owner, gpu_step_of[in_both], launched_in[in_both])
    owner = np.where(owner < 0, np.arange(len(on_host), count), owner)
    step_of = np.where((launched_in < 0) & (gpu_step_of >= 0), owner[gpu_step_of], launched_in)

    first, last = _spans(trace, launched_in, count)
    gpu_start = np.array([step.start_us for step in on_gpu]) - trace.start_us[0]
    np.minimum.at(first, owner, gpu_start)
    np.maximum.at(last, owner, gpu_start + gpu_wall_us)
    steps = np.union1d(np.arange(len(on_host)), owner)
    steps = steps[np.argsort(first[steps], kind="stable")]
    renumbered = np.full(count + 1, -1)
    renumbered[steps] = np.arange(len(steps))
    return renumbered[step_of], (last - first)[steps]


def _by_gpu_time(trace: Trace, ranges: list[Range]) -> np.ndarray:
    """A kernel belongs to the step in which it starts, on its own device; where steps overlap, to the later one."""
    step_of = np.full(len(trace.name), -1)
    origin = trace.start_us[0]  # at epoch times, a float cannot hold the rounding allowance
    bounds = np.array([(step.start_us, step.end_us) for step in ranges]) - origin
    several_devices = trace.device.min() != trace.device.max()
    for index, (low, high) in enumerate(np.searchsorted(trace.start_us - origin, bounds - _ROUNDING_US)):
        if several_devices:
            on_device = trace.device[low:high] == ranges[index].process
            step_of[low:high][on_device] = index
        else:
            step_of[low:high] = index
    return step_of


def _by_launch_time(trace: Trace, ranges: list[Range]) -> tuple[np.ndarray, np.ndarray]:
    """A kernel belongs to the step that launched it, from any thread. The wall time is that of the GPU's work."""
    step_of = _launching_step(trace, ranges)
    first, last = _spans(trace, step_of, len(ranges))
    return step_of, last - first


def _launching_step(trace: Trace, ranges: list[Range]) -> np.ndarray:
    step_of = np.full(len(trace.name), -1)
    order = np.argsort(trace.launch_us)
    bounds = np.array([(step.start_us, step.end_us) for step in ranges])
    for index, (low, high) in enumerate(np.searchsorted(trace.launch_us[order], bounds)):
        step_of[order[low:high]] = index
    return step_of


def _spans(trace: Trace, step_of: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """When each step's first work starts and its last ends, counted from the start of the trace."""
    start = trace.start_us - trace.start_us[0]
    # Work outside every step has the index -1, and so lands in an extra entry at the end.
    first, last = np.full(steps + 1, np.inf), np.full(steps + 1, -np.inf)
    np.minimum.at(first, step_of, start)
    np.maximum.at(last, step_of, start + trace.duration_us)
    return first[:-1], last[:-1]
