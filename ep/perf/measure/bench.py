"""Time backends in fresh launches, and pool what they measured."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path

from ep.backends import load
from ep.backends.precompile import Call, precompiling
from ep.contract.errors import Error, Status, UnavailableError
from ep.perf.measure.fitting import config_for
from ep.perf.measure.launch import time_workload
from ep.perf.names import backend_name
from ep.perf.results import Failure, Key, Measurement, Results, merge
from ep.ranks import RankError, Ranks
from ep.ranks.job import current_job
from ep.runner import software
from ep.runner.cards import card_id
from ep.settings import Settings
from ep.workloads.cases import REHEARSAL, TimedWorkload, narrow

WORKLOAD_TIMEOUT_S = 600.0  # a library may compile its kernels for each shape
PROFILE_TIMEOUT_S = 120.0  # the timed launches have compiled them
MOST_FAILURES = 3  # in a row: the backend is then taken to be broken, and its other cases are not tried
_MOST_CPU_VALUES = 2**21  # that a rank sends in a user's workload

Progress = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class RankSetup:
    """Where a backend's ranks run."""

    placement: str
    ranks: int
    ranks_per_node: int | None = None
    backend: str | None = field(default=None, compare=False)  # what the ranks load, if not the name in results


def can_time(placement: str, workloads: Sequence[TimedWorkload]) -> bool:
    return placement != "cpu" or all(_fits_a_cpu(workload) for workload in workloads)


def _fits_a_cpu(workload: TimedWorkload) -> bool:
    """Its times there say nothing about a kernel, but a project can try its settings out with them."""
    values = workload.tokens * workload.model.top_k * workload.model.hidden
    return _is_rehearsal([workload]) or (workload.owner is not None and values <= _MOST_CPU_VALUES)


def _is_rehearsal(workloads: Sequence[TimedWorkload]) -> bool:
    return all(workload.name == REHEARSAL.name for workload in workloads)


def timed_setups(by_backend: Sequence[Settings], workloads: Sequence[TimedWorkload]) -> dict[str, RankSetup]:
    """Where each backend is timed, by its name in results. `by_backend` has the resolved settings of each."""
    placements = {settings.placement for settings in by_backend}
    if not all(can_time(placement, workloads) for placement in placements):
        raise UnavailableError(
            "timing needs a GPU; --case '*/rehearsal' tries the steps out without one,"
            f" and so does a workload of your own with tokens x top-k x hidden up to {_MOST_CPU_VALUES}"
        )
    # Processes take turns on a GPU, so only one can be timed. Backends that are shown beside it must do the same work.
    one_rank = "processes" in placements and not _is_rehearsal(workloads)
    job = current_job()
    if one_rank and job and job.launch_env.count > job.launch_env.local_count:
        raise UnavailableError("the placement processes times one rank, which cannot stand for several nodes: use gpus")
    setups: dict[str, RankSetup] = {}
    for settings in by_backend:
        name = backend_name(settings.backend, settings.baselines)
        if name in setups and setups[name].backend != settings.backend:  # the same file of another checkout
            name = settings.backend
        setups[name] = RankSetup(
            placement=settings.placement,
            ranks=1 if one_rank else settings.ranks,
            ranks_per_node=None if one_rank else settings.ranks_per_node,
            backend=settings.backend,
        )
    return setups


@dataclass(kw_only=True)
class Bench:
    """One checkout's backends. `python` starts the ranks, if this interpreter is not to; it must hold the same ep."""

    setups: dict[str, RankSetup]
    workloads: Sequence[TimedWorkload]
    runner: str
    commit: str | None
    python: str | None = None
    progress: Progress = lambda line: None
    selection: list[str] | None = None  # the patterns that chose the workloads, unless they are the gated set
    skipped: dict[Key, str] = field(default_factory=dict)
    """Cases outside a backend's limits, and why."""
    _failed: set[Key] = field(default_factory=set)
    _ranks: dict[RankSetup, Ranks] = field(default_factory=dict)

    def close(self) -> None:
        while self._ranks:
            self._ranks.popitem()[1].close()

    def untimed_workloads(self) -> dict[tuple[str, str], str]:
        """A message for each backend and workload of the user's, where it has skipped every case."""
        cases: dict[str, list[str]] = {}
        for workload in self.workloads:
            if workload.owner:
                cases.setdefault(workload.owner, []).extend(workload.cases)
        return {
            (backend, owner): f"{backend} timed no case of workload {owner}: {self.skipped[backend, names[0]]}"
            for owner, names in cases.items()
            for backend in self.setups
            if all((backend, case) in self.skipped for case in names)
        }

    def launch(self, keys: Sequence[Key] | None, label: str) -> Results:
        """One fresh launch of each backend: of all cases, or of `keys`. A case that has failed is not tried again."""
        date = datetime.now(UTC).isoformat(timespec="seconds")
        results = Results(runner=self.runner, date=date, commit=self.commit, selection=self.selection)
        results.software = software()
        results.card = card_id(self.runner)
        for name, setup in self.setups.items():
            cases = {(name, case) for workload in self.workloads for case in workload.cases}
            if keys is not None:
                cases &= set(keys)
            cases -= self._failed | self.skipped.keys()
            if not cases:
                continue
            self.progress(f"[{label}] timing {len(cases)} cases of {name} on {setup.ranks} ranks ({setup.placement})")
            try:
                self._time_cases(name, sorted(case for _, case in cases), results)
            except Error as error:
                # A case that has failed says more than that the rest could not be judged.
                if error.status != Status.UNJUDGED or not (self._failed or results.failures):
                    raise
                self.progress(f"the other cases of {name} were not timed: {error}")
        self._failed |= {failure.key for failure in results.failures}
        return results

    def profile(self, key: Key, folder: Path) -> None:
        """Run one case under the profiler in fresh ranks, and leave its traces in `folder`."""
        name, case = key
        setup, (workload,) = self.setups[name], narrow(self.workloads, {case})
        arguments = self._backend_for(name), asdict(workload), setup.ranks_per_node, str(folder)
        ranks = self._ranks_for(setup)
        try:
            ranks.run(time_workload, *arguments, timeout_s=PROFILE_TIMEOUT_S)
        finally:
            ranks.stop()

    def _time_cases(self, name: str, cases: list[str], results: Results) -> None:
        """Add one launch of these cases to `results`."""
        ranks = self._ranks_for(self.setups[name])
        workloads = narrow(self.workloads, set(cases))
        try:
            is_first_launch = not ranks.starts
            with self._precompiling(name, workloads) if is_first_launch else nullcontext():
                self._launch_backend(ranks, name, workloads, results)
        finally:
            ranks.stop()

    def _backend_for(self, name: str) -> str:
        """Another interpreter looks for a file from its own working directory, so that it never loads ours."""
        if self.python:
            return name
        return self.setups[name].backend or name

    def _precompiling(self, name: str, workloads: list[TimedWorkload]) -> AbstractContextManager[None]:
        setup = self.setups[name]
        ranks_per_gpu = setup.ranks if setup.placement == "streams" else 1
        backend = self._backend_for(name)

        def calls() -> Iterator[Call]:
            """Made on demand: the backend is loaded here only if there is something to compile."""
            for workload in workloads:
                config = config_for(
                    load(backend).limits,
                    workload,
                    ranks=setup.ranks,
                    ranks_per_gpu=ranks_per_gpu,
                    ranks_per_node=setup.ranks_per_node,
                )
                for tokens in workload.token_counts(setup.ranks):
                    yield Call(config=config, ranks=setup.ranks, tokens=tokens)

        return precompiling(backend, setup.placement, calls(), self.python)

    def _ranks_for(self, setup: RankSetup) -> Ranks:
        if setup not in self._ranks:
            self._ranks[setup] = Ranks(setup.ranks, setup.placement, python=self.python)
        return self._ranks[setup]

    def _launch_backend(self, ranks: Ranks, name: str, workloads: list[TimedWorkload], results: Results) -> None:
        setup = self.setups[name]
        streak: list[str] = []  # the messages of the latest failures in a row
        for workload in workloads:
            if len(streak) >= MOST_FAILURES:
                results.failures += [Failure(backend=name, case=case, message=streak[-1]) for case in workload.cases]
                continue
            arguments = self._backend_for(name), asdict(workload), setup.ranks_per_node
            try:
                answer = ranks.run(time_workload, *arguments, timeout_s=WORKLOAD_TIMEOUT_S)[0]
            except RankError as error:
                if error.status == Status.UNJUDGED:
                    raise
                streak.append(str(error))
                results.failures += [Failure(backend=name, case=case, message=str(error)) for case in workload.cases]
                continue
            streak.clear()
            timed = [replace(Measurement(**values), backend=name) for values in answer.get("measurements", ())]
            results.measurements += timed
            if timed:
                results.modules[name] = answer["module"]
            for case in set(workload.cases) - {measurement.case for measurement in timed}:
                self.skipped[name, case] = answer.get("skipped", "this backend can only dispatch at this size")


def alternate(benches: Sequence[Bench], launches: int, keys: Sequence[Key] | None = None) -> list[Results]:
    """Each bench's pooled launches. They take turns, AB BA AB, so that a runner's drift favours neither."""
    runs: list[list[Results]] = [[] for _ in benches]
    for launch in range(launches):
        turns = list(enumerate(benches))
        if launch % 2:
            turns.reverse()
        for side, bench in turns:
            runs[side].append(bench.launch(keys, f"{launch + 1}/{launches}"))
    return [pool(side) for side in runs]


def pool(launches: list[Results]) -> Results:
    """A case that failed in any launch has no time: the others may have been fast by being wrong."""
    pooled = merge(launches, fresh=True)
    failed = {failure.key for failure in pooled.failures}
    sound = [measurement for measurement in pooled.measurements if measurement.key not in failed]
    return replace(pooled, measurements=sound)
