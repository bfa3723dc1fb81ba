"""The profiles of slower cases in words and a table, for the terminal and for Markdown."""

import re
import shlex

from ep.perf.cause.changes import KernelChange, KernelTime, SideProfile
from ep.perf.cause.collect import CaseProfile
from ep.report.github import escape_markdown, fenced
from ep.report.text import aligned, figure, indented, one_line

_MOST_FINDINGS = 5
_MOST_ROWS = 10
_MOST_NAME_CHARACTERS = 100
_MOST_TROUBLE_CHARACTERS = 500
_LEAST_IDLE_SHARE = 0.25  # of the change in the call's time


def render_profiles(profiles: list[CaseProfile]) -> str:
    lines = []
    for profile in profiles:
        lines += ["", one_line(_heading(profile)), *indented(map(one_line, _findings(profile)))]
        if rows := _table(profile):
            lines += indented(aligned(rows, text_columns=1), 4)
        if command := _trace_command(profile):
            lines.append(one_line(f"  Traces: {command}"))
    return "\n".join(lines)


def profiles_markdown(profiles: list[CaseProfile]) -> str:
    blocks = []
    for profile in profiles:
        blocks.append(f"#### {escape_markdown(_heading(profile))}")
        blocks.append("\n".join(f"- {escape_markdown(line)}" for line in _findings(profile)))
        details = aligned(rows, text_columns=1) if (rows := _table(profile)) else []
        if command := _trace_command(profile):
            details += ["", one_line(command)]
        if details:
            blocks.append(fenced("\n".join(details)))
    return "\n\n".join(blocks)


def _heading(profile: CaseProfile) -> str:
    times = [f"{figure(profile.sides[side].call_us)} us" for side in ("base", "candidate") if side in profile.sides]
    heading = f"Profile of {profile.backend} {profile.case}"
    return f"{heading}: {' -> '.join(times)} under the profiler" if times else heading


def _findings(profile: CaseProfile) -> list[str]:
    lines = [
        f"The {side} could not be profiled: {message[:_MOST_TROUBLE_CHARACTERS]}"
        for side, message in profile.trouble.items()
    ]
    base, candidate = profile.sides.get("base"), profile.sides.get("candidate")
    if candidate is None:
        return lines
    if not candidate.on_gpu:
        lines.append("There is no GPU, so torch's operators stand in for kernels.")
    if base:
        lines += _differences(profile.changes, base, candidate)
    elif not profile.trouble:
        lines.append("A stored baseline has no profile. With --base-ref, two commits' kernels are compared.")
    return [*lines, *_waiting(base, candidate)]


def _differences(changes: list[KernelChange], base: SideProfile, candidate: SideProfile) -> list[str]:
    # A kernel that is launched differently is a cause. One that only takes longer may be waiting for it.
    edited = [change for change in changes if change.changed or change.kind in ("appeared", "vanished")]
    edited.sort(key=lambda change: -abs(change.change_us))
    slower = [change for change in changes if change.kind == "slower" and not change.changed]
    chosen = [*edited[:_MOST_FINDINGS], *slower[:_MOST_FINDINGS]]
    lines = [_describe(change, base, candidate) for change in chosen]
    if more := len(edited) + len(slower) - len(chosen):
        lines.append(f"{more} more kernels changed, which the JSON report lists.")
    added_us = candidate.call_us - base.call_us
    if added_us > 0 and candidate.idle_us - base.idle_us > _LEAST_IDLE_SHARE * added_us:
        lines.append(f"The time between kernels grew: {figure(base.idle_us)} -> {figure(candidate.idle_us)} us.")
    return lines or ["No kernel is slower or launched differently under the profiler."]


def _describe(change: KernelChange, base: SideProfile, candidate: SideProfile) -> str:
    name = short_name(change.name)
    if change.kind in ("appeared", "vanished"):
        kernel = (candidate if change.kind == "appeared" else base).kernels[change.name]
        launches = f" in {kernel.launches:.3g} launches" if kernel.launches > 1 else ""
        return f"{name} {change.kind}{_on_ranks(kernel)}: {figure(kernel.time_us)} us{launches}."
    before_us, after_us = base.kernels[change.name].time_us, candidate.kernels[change.name].time_us
    text = f"{name} takes the same time"
    if change.kind != "same":
        percent = f", {100 * change.change_us / before_us:+.1f}%" if before_us else ""
        times = f"{figure(before_us)} -> {figure(after_us)} us{percent}"
        text = f"{name} is {figure(abs(change.change_us))} us {change.kind} ({times})"
    if change.changed:
        return f"{text}: {', '.join(f'{key} {old} -> {new}' for key, (old, new) in change.changed.items())}."
    return f"{text}, and is launched as before." if candidate.on_gpu else f"{text}."


def _on_ranks(kernel: KernelTime) -> str:
    if kernel.only_ranks is None:
        return ""
    if len(kernel.only_ranks) == 1:
        return f" on rank {kernel.only_ranks[0]}"
    listed = ", ".join(map(str, kernel.only_ranks[:8]))
    return f" on ranks {listed}" if len(kernel.only_ranks) <= 8 else f" on {len(kernel.only_ranks)} ranks"


def _waiting(base: SideProfile | None, candidate: SideProfile) -> list[str]:
    if candidate.ranks == 1:
        return []
    if not candidate.tells_ranks_apart:
        return ["The ranks share a GPU and their kernels could not be told apart, so it is unknown which was last."]
    wait = candidate.wait
    if wait is None:
        return ["No one rank kept the others waiting."]
    text = (
        f"The others waited {figure(wait.wait_us)} us for rank {wait.rank} in {short_name(wait.kernel)},"
        f" in {wait.steps} of {wait.of_steps} calls."
    )
    if base and base.wait:
        text += f" In the base they waited {figure(base.wait.wait_us)} us for rank {base.wait.rank}."
    elif base and base.tells_ranks_apart:
        text += " In the base they waited for no one rank."
    return [text]


def _table(profile: CaseProfile) -> list[list[str]]:
    """The longest kernels of either side, with how the candidate launches them."""
    sides = {side: profile.sides[side].kernels for side in ("base", "candidate") if side in profile.sides}
    kernels = {name: kernel for of_side in sides.values() for name, kernel in of_side.items()}
    if not kernels:
        return []
    keys = [key for key in ("grid", "block", "registers", "spilled bytes") if _any_has(kernels, key)]
    rows = [["kernel", *(f"{side} us" for side in sides), *keys]]
    for name in sorted(kernels, key=lambda name: -kernels[name].time_us)[:_MOST_ROWS]:
        times = [figure(of_side[name].time_us) if name in of_side else "-" for of_side in sides.values()]
        rows.append([short_name(name), *times, *(kernels[name].setup.get(key, "-") for key in keys)])
    return rows


def _any_has(kernels: dict[str, KernelTime], key: str) -> bool:
    return any(key in kernel.setup for kernel in kernels.values())


def _trace_command(profile: CaseProfile) -> str | None:
    if "candidate" not in profile.traces or not profile.sides["candidate"].on_gpu:
        return None
    base = ["--base", profile.traces["base"]] if "base" in profile.traces else []
    return shlex.join(["ep", "trace", profile.traces["candidate"], *base])


def short_name(kernel: str) -> str:
    """A C++ kernel without its return type and parameters. Its template arguments often are what changed."""
    name = re.sub(r"^void |\(anonymous namespace\)::|at::native::", "", kernel)
    name = re.sub(r"(?<=\S)\([^()]*\)$", "", name)
    return name if len(name) <= _MOST_NAME_CHARACTERS else f"{name[: _MOST_NAME_CHARACTERS - 3]}..."
