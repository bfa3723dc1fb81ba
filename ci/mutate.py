"""Take each synchronising step out of the native backend, or weaken it, and report the check that notices.

    ci/python ci/mutate.py [--list] [--seeds 3] [--jobs 4] [--only CHECK]... [MUTANT]...

MUTANT and CHECK are globs. A mutant must be caught with every seed, or be explained in ci/survivors.toml. The command
also fails if that file explains a mutant that is caught, or one that no longer exists.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from importlib.util import cache_from_source
from pathlib import Path

from sync_steps import Mutant, find_mutants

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
_TIMEOUT_S = 3600  # of one mutant with one seed


@dataclass(frozen=True, kw_only=True)
class Trial:
    caught_by: str = ""  # empty if every check passed
    message: str = ""
    time_s: float = 0.0


@cache
def _ranks_in_copy(folder: Path, placement: str) -> tuple[Ranks, Path]:
    """This process's copy of the package, and ranks that import it. They import the kernels anew after a stop."""
    copy = folder / str(os.getpid())
    shutil.copytree(ROOT / "ep", copy / "ep")
    return Ranks(_RANKS, placement, cwd=copy, env={"PYTHONDONTWRITEBYTECODE": ""}), copy


@contextmanager
def _applied(mutant: Mutant | None, copy: Path) -> Iterator[None]:
    if mutant is None:
        yield
        return
    path = copy / mutant.path
    bytecode, original = Path(cache_from_source(str(path))), path.read_text()
    try:
        path.write_text(mutant.source)
        bytecode.unlink(missing_ok=True)  # Python tells a change by size and second, which may both be the same
        yield
    finally:
        path.write_text(original)
        bytecode.unlink(missing_ok=True)


def try_mutant(settings: Settings, folder: Path, job: tuple[Mutant | None, int]) -> Trial:
    """Run the checks up to the first that fails. A job is a mutant, or None for the unchanged code, and a seed."""
    mutant, seed = job
    settings = replace(settings, seed=seed, out=folder / "out")
    ranks, copy = _ranks_in_copy(folder, settings.placement)
    began, trial = time.monotonic(), Trial()
    with _applied(mutant, copy):
        checker = Checker(settings, ranks, shrink_s=0)
        for check in checks_of_backend(settings):
            outcome = checker.run(check)
            if outcome.state == "failed":
                trial = Trial(caught_by=outcome.name, message=outcome.message.partition("\n")[0])
                break
        ranks.stop()
    return replace(trial, time_s=time.monotonic() - began)


def judge(trials: list[Trial], explanation: str | None) -> tuple[bool, str]:
    """Whether a mutant's trials, one for each seed, are as they should be, and what to say of them."""
    caught = [trial for trial in trials if trial.caught_by]
    checks = ", ".join(dict.fromkeys(trial.caught_by for trial in caught))
    if not caught:
        return (True, f"survived: {explanation}") if explanation else (False, "SURVIVED, and is not explained")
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
    parser.add_argument("--placement", default="cpu")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) // _RANKS))
    parser.add_argument("--no-control", action="store_true", help="take it that the unchanged code passes")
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
    controls = [] if given.no_control else [(None, seed) for seed in seeds]
    jobs = [*controls, *((every[name], seed) for name in names for seed in seeds)]
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("fork").Pool(given.jobs) as pool:
        answers = pool.imap(partial(try_mutant, settings, Path(folder)), jobs)
        for _ in controls:
            if (control := answers.next(_TIMEOUT_S)).caught_by:
                print(f"The unchanged code fails {control.caught_by}, so no mutant can be judged: {control.message}")
                return 1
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
