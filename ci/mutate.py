"""Take each synchronising step out of the native backend, or weaken it, and report the check that notices.

    ci/python ci/mutate.py [--list] [--seeds 3] [--jobs 4] [--only CHECK]... [--every-check] [MUTANT]...

MUTANT and CHECK are globs. A mutant must be caught with every seed, or be explained in ci/survivors.toml. The command
also fails if that file explains a mutant that is caught, or one that no longer exists.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import textwrap
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from importlib.util import cache_from_source
from itertools import product
from pathlib import Path

from sync_steps import find_mutants, with_probes

from ep.checks.catalog.selection import checks_of_backend
from ep.checks.run import Checker
from ep.ranks import Ranks
from ep.ranks.placing import resolve_settings
from ep.settings import Settings

ROOT = Path(__file__).parents[1]
SURVIVORS = ROOT / "ci" / "survivors.toml"
# The race checks have no rank that fails, so the steps that report a failure need the others.
CHECKS = ("races", "peers")
_RANKS = 2
_PROBES = "reached"  # a folder in the ranks' working directory
_TIMEOUT_S = 3600  # of one mutant with one seed


@dataclass(frozen=True, kw_only=True)
class Job:
    sources: dict[str, str]  # the changed files, by path
    checks: tuple[str, ...]
    seed: int
    every_check: bool = False  # go on after a check has failed


@dataclass(frozen=True, kw_only=True)
class Trial:
    caught_by: str = ""  # empty if every check passed
    message: str = ""
    reached: frozenset[int] = frozenset()  # the probes that have run
    time_s: float = 0.0


@cache
def _ranks_in_copy(folder: Path, placement: str) -> tuple[Ranks, Path]:
    """This process's copy of the package, and ranks that import it. They import the kernels anew after a stop."""
    copy = folder / str(os.getpid())
    shutil.copytree(ROOT / "ep", copy / "ep")
    return Ranks(_RANKS, placement, cwd=copy, env={"PYTHONDONTWRITEBYTECODE": ""}), copy


@contextmanager
def _changed(copy: Path, sources: dict[str, str]) -> Iterator[None]:
    def write(path: str, source: str) -> None:
        (copy / path).write_text(source)
        # Python tells a change by the size and the second, which may both be the same.
        Path(cache_from_source(str(copy / path))).unlink(missing_ok=True)

    originals = {path: (copy / path).read_text() for path in sources}
    for path, source in sources.items():
        write(path, source)
    try:
        yield
    finally:
        for path, source in originals.items():
            write(path, source)


def run_job(settings: Settings, folder: Path, job: Job) -> Trial:
    """Run the job's checks, up to the first that fails unless it asks for every one."""
    if not job.checks:
        return Trial(message="no check reaches it")
    settings = replace(settings, seed=job.seed, only=job.checks, out=folder / "out")
    ranks, copy = _ranks_in_copy(folder, settings.placement)
    shutil.rmtree(copy / _PROBES, ignore_errors=True)
    (copy / _PROBES).mkdir()
    began, failures = time.monotonic(), []
    with _changed(copy, job.sources):
        checker = Checker(settings, ranks, shrink_s=0)
        for check in checks_of_backend(settings):
            outcome = checker.run(check)
            if outcome.state == "failed":
                failures.append(outcome)
                if not job.every_check:
                    break
        ranks.stop()
    first_message = (failures[0].cause or failures[0].message) if failures else ""
    return Trial(
        caught_by=", ".join(outcome.name for outcome in failures),
        message=textwrap.indent(first_message, "    ").lstrip(),
        reached=frozenset(int(path.name) for path in (copy / _PROBES).iterdir()),
        time_s=time.monotonic() - began,
    )


def judge(trials: list[Trial], explanation: str | None) -> tuple[bool, str]:
    """Whether a mutant's trials, one for each seed, are as they should be, and what to say of them."""
    caught = [trial for trial in trials if trial.caught_by]
    checks = ", ".join(dict.fromkeys(trial.caught_by for trial in caught))
    if not caught:
        if explanation:
            return True, f"survived: {explanation}"
        return False, f"SURVIVED, and is not explained: {trials[0].message or 'every check passed'}"
    if explanation:
        return False, f"CAUGHT by {checks}, so its explanation is stale: {caught[0].message}"
    if len(caught) < len(trials):
        return False, f"CAUGHT WITH ONLY {len(caught)} of {len(trials)} seeds, by {checks}: {caught[0].message}"
    return True, f"caught by {checks}: {caught[0].message}"


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mutants", nargs="*", metavar="MUTANT")
    parser.add_argument("--list", action="store_true", help="name the mutants, and run nothing")
    parser.add_argument("--only", action="append", metavar="CHECK", help=f"default: {', '.join(CHECKS)}")
    parser.add_argument("--every-check", action="store_true", help="name every check that catches a mutant")
    parser.add_argument("--placement", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) // _RANKS))
    parser.add_argument("--no-control", action="store_true", help="do not try the unchanged code first")
    given = parser.parse_args()
    if min(given.seeds, given.jobs) < 1:
        parser.error("--seeds and --jobs must be at least 1")
    return given


def main() -> int:
    given = _arguments()
    every = {mutant.name: mutant for mutant in find_mutants(ROOT)}
    explained: dict[str, str] = tomllib.loads(SURVIVORS.read_text())
    names: list[str] = []
    for pattern in given.mutants or ["*"]:
        matching = [name for name in every if fnmatchcase(name, pattern)]
        if not matching:
            print(f"no mutant matches {pattern!r}; --list names them", file=sys.stderr)
            return 2
        names += [name for name in matching if name not in names]
    if given.list:
        print(*(f"{name}  {every[name].path}:{every[name].line}" for name in names), sep="\n")
        return 0

    problems = caught = 0
    for name in sorted(explained.keys() - every.keys()):
        print(f"{name}: NO SUCH MUTANT, so its explanation is stale")
        problems += 1
    only = tuple(given.only or CHECKS)
    settings = resolve_settings(Settings(backend="native", placement=given.placement, ranks=_RANKS, only=only))
    seeds = range(given.seed, given.seed + given.seeds)
    checks = [check.name for check in checks_of_backend(settings)]
    mutants = [every[name] for name in names]
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(given.jobs) as pool:
        run = partial(pool.imap, partial(run_job, settings, Path(folder)))

        # The unchanged code must pass. It also shows which checks reach each step, and only those need run again.
        has_probes = given.placement == "cpu" and not given.no_control
        probed = with_probes(ROOT, mutants, _PROBES) if has_probes else {}
        controls = [] if given.no_control else list(product(checks, seeds))
        answers = run([Job(sources=probed, checks=(check,), seed=seed) for check, seed in controls])
        reached = {}
        for check, seed in controls:
            control = answers.next(_TIMEOUT_S)
            if control.caught_by:
                print(f"The unchanged code fails {check}, so no mutant can be judged: {control.message}")
                return 1
            reached[check, seed] = control.reached

        jobs = []
        for (position, mutant), seed in product(enumerate(mutants), seeds):
            reaching = tuple(check for check in checks if not has_probes or position in reached[check, seed])
            sources = {mutant.path: mutant.source}
            jobs.append(Job(sources=sources, checks=reaching, seed=seed, every_check=given.every_check))
        answers = run(jobs)
        for name in names:
            trials = [answers.next(_TIMEOUT_S) for _ in seeds]
            is_right, verdict = judge(trials, explained.get(name))
            print(f"{name} ({sum(trial.time_s for trial in trials):.0f} s): {verdict}", flush=True)
            problems += not is_right
            caught += all(trial.caught_by for trial in trials)
    print(f"{caught} of {len(names)} mutants were caught with every seed. Problems: {problems}.")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
