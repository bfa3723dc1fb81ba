"""What a search for a slow commit times, where and with which tolerance; and the profile of what it finds."""

from contextlib import closing, suppress
from pathlib import Path

from ep.contract.errors import Error, InputError, UnavailableError
from ep.contract.limits import Limits
from ep.perf.bisect.answer import Answer
from ep.perf.bisect.commits import Commits
from ep.perf.bisect.slow import SlowTester
from ep.perf.cause.collect import CaseProfile, profile_cases
from ep.perf.gate.baselines import read_store
from ep.perf.measure.bench import timed_setups
from ep.perf.measure.examine import examine
from ep.perf.names import default_baselines, path_from_here
from ep.perf.sides.client import SideClient
from ep.perf.sides.side_bench import DESCRIBE_TIMEOUT_S
from ep.perf.sides.worktrees import rank_python
from ep.ranks.placing import declared_limits, resolve_settings, resolve_with
from ep.settings import Settings
from ep.workloads.extra_cases import select_any
from ep.workloads.own import read_workloads, timed_workloads

_LEAST_PROFILE_S = 30.0


def slow_tester(commits: Commits, settings: Settings, *, case: str, bad: str, launches: int) -> SlowTester:
    """The checkout's settings and workloads hold for every commit, so that all are timed on the same work."""
    workloads = select_any([case], own=timed_workloads(read_workloads(settings.workloads)))
    cases = [name for workload in workloads for name in workload.cases]
    if len(cases) != 1:
        raise InputError(f"--case must match one case, and {case!r} matches {len(cases)}; ep bench --list has all")
    settings = _resolve(settings, commits, bad)
    ((name, setup),) = timed_setups([settings], workloads).items()
    diagnosis = examine(settings)
    if diagnosis.sick:
        raise UnavailableError("\n".join(["the runner is sick, so its times would blame no commit", *diagnosis.sick]))
    tolerances = read_store(settings.baselines or default_baselines(), diagnosis.key).tolerances
    return SlowTester(
        commits=commits,
        key=(name, cases[0]),
        setup=setup,
        workloads=workloads,
        runner=diagnosis.key,
        tolerance=tolerances.for_case(diagnosis.key, (name, cases[0])),
        launches=launches,
        progress=commits.progress,
    )


def _resolve(settings: Settings, commits: Commits, bad: str) -> Settings:
    """The backend may load only once it is built, or only in the commits under test. The bad one then describes it."""
    if not commits.build and declared_limits(settings):
        return resolve_settings(settings)
    commits.prepare(bad)
    with closing(SideClient(rank_python(bad))) as client:
        backend = path_from_here(settings.backend, commits.checkout)
        facts = client.ask("describe", timeout_s=DESCRIBE_TIMEOUT_S, backend=backend)
    if not facts["found"]:
        raise InputError(f"the bad commit has no backend {backend}")
    return resolve_with(
        settings, Limits(placements=facts["placements"], multi_node=True, rank_counts=facts.get("rank_counts"))
    )


def profile_commit(tester: SlowTester, answer: Answer, folder: Path) -> list[CaseProfile]:
    """The first slow commit against its parent."""
    if answer.commit and answer.parent:
        with suppress(Error):  # the budget is spent, or a second build has failed
            if tester.commits.left_s(_LEAST_PROFILE_S) < _LEAST_PROFILE_S:
                return []
            return profile_cases([tester.key], tester.bench(answer.commit), tester.bench(answer.parent), folder)
    return []
