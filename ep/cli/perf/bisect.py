"""ep bisect: which commit made this case slower, or this check fail?"""

import hashlib
import json
import signal
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ep.cli.check import (
    BackendOption,
    JsonOption,
    NodesAsRanksOption,
    PlacementOption,
    RanksOption,
    RanksPerDomainOption,
    TimeoutOption,
)
from ep.cli.out_folder import OutFolder
from ep.cli.perf.bench import RanksPerNodeOption, say
from ep.cli.suite import stop_on_signal
from ep.contract.errors import InputError
from ep.files import write_atomic
from ep.git import commit_of, git, top_folder
from ep.perf.bisect.ancestry import Ancestry
from ep.perf.bisect.answer import Answer, find_first_bad, not_started
from ep.perf.bisect.commits import Commits, folder_for_commits
from ep.perf.bisect.evidence import BudgetSpentError, Tester, UntestableError
from ep.perf.bisect.search import Search
from ep.perf.bisect.state import open_state, save_state
from ep.perf.bisect.wrong import WrongTester
from ep.perf.names import path_from_here
from ep.ranks.job import run_job
from ep.report.cause.bisect import answer_lines
from ep.settings import load_settings
from ep.workloads.cases import LAUNCHES

if TYPE_CHECKING:
    from ep.perf.cause.collect import CaseProfile


def command(
    good: Annotated[str, typer.Option(help="A commit that is fast, or right.")],
    bad: Annotated[str, typer.Option(help="A later one that is not.")] = "HEAD",
    case: Annotated[str | None, typer.Option(help="The benchmark case that is slower.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Instead, the check that fails: a name or a glob.")] = None,
    backend: BackendOption = None,
    build: Annotated[str | None, typer.Option(help="The command that builds the backend, for each commit.")] = None,
    launches: Annotated[int, typer.Option(min=2, max=1000, help="Of each commit, in a comparison.")] = LAUNCHES,
    budget: Annotated[float | None, typer.Option(min=0, help="Stop after this many seconds.")] = None,
    state: Annotated[Path | None, typer.Option(help="The file to resume from. Default: one in .git.")] = None,
    restart: Annotated[bool, typer.Option("--restart", help="Forget an unfinished search.")] = False,
    out: Annotated[Path | None, typer.Option(help="For bisect.json, and a slow commit's profile.")] = None,
    baselines: Annotated[Path | None, typer.Option(help="For its tolerances. Default: perf_baselines.")] = None,
    ranks: RanksOption = None,
    ranks_per_node: RanksPerNodeOption = None,
    ranks_per_domain: RanksPerDomainOption = None,
    placement: PlacementOption = None,
    runner: Annotated[str | None, typer.Option(metavar="KEY", help="Time only on this type of machine.")] = None,
    tier: Annotated[str | None, typer.Option(help="With --only, as for ep check.")] = None,
    seed: Annotated[int | None, typer.Option(help="With --only, as for ep check.")] = None,
    timeout: TimeoutOption = None,
    nodes_as_ranks: NodesAsRanksOption = False,
    as_json: JsonOption = False,
) -> None:
    """Find the first slow or wrong commit. Exits 0 if it names one, and 3 if it cannot."""
    deadline = None if budget is None else time.monotonic() + budget
    if bool(case) == bool(only):
        raise InputError("give either --case, for a slower benchmark case, or --only, for a failing check")
    sys.dont_write_bytecode = True  # the backend may be imported from the checkout
    checkout = top_folder(Path.cwd())
    ancestry = Ancestry(checkout)
    line = ancestry.line(_resolve("--good", good), _resolve("--bad", bad))
    given: dict[str, Any] = {
        "backend": backend and path_from_here(backend, checkout),
        "ranks": ranks,
        "ranks_per_node": ranks_per_node,
        "ranks_per_domain": ranks_per_domain,
        "placement": placement,
        "tier": tier,
        "seed": seed,
        "timeout": timeout,
    }
    given = {name: value for name, value in given.items() if value is not None}
    settings = load_settings(baselines=baselines, runner=runner, **given)
    question = {"good": line[0], "bad": line[-1], "case": case, "only": only or None, "build": build, **given}
    question["folder"] = str(Path.cwd().relative_to(checkout))
    run = _Run(ancestry, line, question, state or _default_state(checkout, question), restart)
    commits = Commits(checkout=checkout, build=build, deadline=deadline, progress=say)

    def main() -> int:
        if only:
            options = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
            options += [f"--only={pattern}" for pattern in only]
            answer = run.search(WrongTester(commits=commits, options=options, launches=launches, progress=say))
            return _report(answer, "wrong", [], out, as_json)
        from ep.perf.bisect.timing_setup import profile_commit, slow_tester

        assert case
        try:
            tester = slow_tester(commits, settings, case=case, bad=line[-1], launches=launches)
        except (UntestableError, BudgetSpentError) as error:  # the bad commit was built, to describe the backend
            return _report(not_started(ancestry, line, error), "slow", [], out, as_json)
        with closing(tester):
            answer = run.search(tester)
            profiles = profile_commit(tester, answer, out / "profiles") if out else []
        return _report(answer, "slow", profiles, out, as_json)

    signal.signal(signal.SIGTERM, stop_on_signal)
    with folder_for_commits(checkout):
        raise typer.Exit(run_job(main, nodes_as_ranks=nodes_as_ranks))


def _resolve(option: str, ref: str) -> str:
    try:
        return commit_of(Path.cwd(), ref)
    except InputError as error:
        raise InputError(f"{option} {ref} is no commit here (a shallow clone must fetch it): {error}") from None


def _default_state(checkout: Path, question: dict[str, Any]) -> Path:
    name = hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()[:16]
    return Path(git(checkout, "rev-parse", "--absolute-git-dir").rstrip("\n"), "ep-bisect", f"{name}.json")


@dataclass
class _Run:
    ancestry: Ancestry
    line: list[str]
    question: dict[str, Any]
    state_file: Path
    restart: bool

    def search(self, tester: Tester) -> Answer:
        state = open_state(self.state_file, self.question, restart=self.restart)
        if state.comparisons:
            say(f"going on from {self.state_file}")
        save_state(state, self.state_file)  # a file that cannot be written is found before any work is done
        search = Search(
            ancestry=self.ancestry,
            tester=tester,
            state=state,
            save=lambda: save_state(state, self.state_file),
            progress=say,
        )
        return find_first_bad(search, self.line)


def _report(answer: Answer, word: str, profiles: list["CaseProfile"], out: Path | None, as_json: bool) -> int:
    text = "\n".join(answer_lines(answer, word))
    document = answer.to_json()
    if profiles:
        from ep.perf.cause.collect import profiles_json
        from ep.report.cause.profiles import render_profiles

        text += f"\n{render_profiles(profiles)}"
        document["profiles"] = profiles_json(profiles)
    document["summary"] = text
    typer.echo(json.dumps(document, indent=2) if as_json else text)
    if out is None:
        return answer.status
    folder = OutFolder(out)
    with folder.writing("bisect.json") as path:
        write_atomic(path, json.dumps(document, indent=2) + "\n")
    return folder.final_status(answer.status)
