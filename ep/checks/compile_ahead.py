"""Fill a library's own compile cache before the checks start, with several sets of ranks side by side.

Nothing is known here of the library's compiler. Each set of ranks makes one tiny round trip with each of its share of
the configs, and the library compiles what that needs. No result is judged: a config that fails here fails again in its
check. The checks wait until these ranks have gone, because they would disturb those that measure the GPU's memory.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from ep.backends import load
from ep.backends.hooks import caches_compiles
from ep.checks.case import Case, Round
from ep.checks.on_rank.scripts import run_case
from ep.contract.errors import Error
from ep.ranks import Ranks
from ep.ranks.job import current_job
from ep.settings import Settings

_MOST_RANK_SETS = 8  # each holds a CUDA context and a buffer on every GPU
_LEAST_CASES_FOR_A_SET = 2  # starting ranks takes about as long as one compile
_MOST_FAILURES = 8  # in a row. A backend that fails everywhere must not cost a timeout for each config.


def compile_ahead(settings: Settings, cases: Iterable[Case], timeout_s: float) -> int:
    """Return how many cases ran. `timeout_s` must be that of the checks, since DeepEP compiles it in."""
    if current_job() or not caches_compiles(load(settings.backend)):
        return 0
    smallest = dict.fromkeys(_smallest_like(case, timeout_s) for case in cases if case.world_ranks == settings.ranks)
    rank_sets = min(_cores() // settings.ranks, len(smallest) // _LEAST_CASES_FOR_A_SET, _MOST_RANK_SETS)
    if rank_sets < 2:
        return 0
    work = _Work(settings, smallest)
    with ThreadPoolExecutor(rank_sets) as threads:
        try:
            for future in [threads.submit(work.run_on_new_ranks) for _ in range(rank_sets)]:
                future.result()
        finally:
            work.abandon()  # after Ctrl-C, each set of ranks only finishes the case that it has
    return work.done


def _smallest_like(case: Case, timeout_s: float) -> Case:
    """A case of one token a rank, which makes the same kinds of call on the same config."""
    rounds = dict.fromkeys(
        Round(tokens=(1,) * case.ranks, exact=round_.exact, passthrough=round_.passthrough, again=round_.again)
        for round_ in case.rounds
    )
    return Case(config=replace(case.config, timeout_s=timeout_s), rounds=tuple(rounds))


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Work:
    """The cases that are left, which the sets of ranks take in turn."""

    def __init__(self, settings: Settings, cases: Iterable[Case]) -> None:
        self.done = 0
        self._settings = settings
        self._left = deque(cases)
        self._failures = 0
        self._lock = threading.Lock()

    def run_on_new_ranks(self) -> None:
        with suppress(Error), Ranks(self._settings.ranks, self._settings.placement) as ranks:
            while case := self._take():
                self._run(ranks, case)

    def abandon(self) -> None:
        with self._lock:
            self._left.clear()

    def _take(self) -> Case | None:
        with self._lock:
            return self._left.popleft() if self._left and self._failures < _MOST_FAILURES else None

    def _run(self, ranks: Ranks, case: Case) -> None:
        try:
            ranks.run(run_case, self._settings.backend, case, False, timeout_s=case.config.timeout_s, per_phase=True)
        except Error:
            with self._lock:
                self._failures += 1
        else:
            with self._lock:
                self.done += 1
                self._failures = 0
