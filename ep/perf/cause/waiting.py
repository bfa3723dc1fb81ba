"""Which rank the others wait for: the one that reaches a kernel late, while all leave that kernel together."""

from collections import Counter
from dataclasses import dataclass
from statistics import median

from ep.perf.cause.steps import KernelRun, Profile, Step

_LEAST_SHARE_OF_STEPS = 0.75
_LEAST_SHARE_OF_CALL = 0.01
_LEAST_WAIT_US = 2.0  # ranks start about this far apart


@dataclass(frozen=True, kw_only=True)
class Wait:
    rank: int
    kernel: str  # in which the others wait
    wait_us: float
    steps: int  # in which this rank was the last
    of_steps: int


def find_wait(profile: Profile) -> Wait | None:
    """None unless one rank is the last in most calls."""
    if not profile.tells_ranks_apart or profile.ranks < 2:
        return None
    least_us = max(_LEAST_WAIT_US, _LEAST_SHARE_OF_CALL * median(profile.spans_us))
    waits = [wait for step in profile.steps if (wait := _longest_wait(step)) and wait.wait_us >= least_us]
    if not waits:
        return None
    ((rank, count),) = Counter(wait.rank for wait in waits).most_common(1)
    if count < _LEAST_SHARE_OF_STEPS * len(profile.steps):
        return None
    own = [wait for wait in waits if wait.rank == rank]
    return Wait(
        rank=rank,
        kernel=Counter(wait.kernel for wait in own).most_common(1)[0][0],
        wait_us=median(wait.wait_us for wait in own),
        steps=count,
        of_steps=len(profile.steps),
    )


def _longest_wait(step: Step) -> Wait | None:
    waits = []
    by_rank = [_numbered(runs) for runs in step]
    for key in by_rank[0]:
        if all(key in own for own in by_rank):
            runs = [own[key] for own in by_rank]
            last = max(range(len(runs)), key=lambda rank: runs[rank].start_us)
            others = runs[:last] + runs[last + 1 :]
            late_us = runs[last].start_us - max(run.start_us for run in others)
            # What the others lost is what the last rank made up in this kernel.
            trails_us = max(0.0, runs[last].end_us - median(run.end_us for run in others))
            waits.append(Wait(rank=last, kernel=key[0], wait_us=late_us - trails_us, steps=1, of_steps=1))
    return max(waits, key=lambda wait: wait.wait_us, default=None)


def _numbered(runs: list[KernelRun]) -> dict[tuple[str, int], KernelRun]:
    """By name, and by how often the rank has launched that kernel in this call."""
    seen: Counter[str] = Counter()
    numbered = {}
    for run in runs:
        seen[run.name] += 1
        numbered[run.name, seen[run.name]] = run
    return numbered
