"""ep suite: doctor, check, bench, gate and report."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Annotated, NoReturn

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
from ep.cli.perf.bench import CaseOption, LaunchesOption, RanksPerNodeOption, say
from ep.cli.suite_run import Suite, clear_reports
from ep.contract.errors import Status
from ep.contract.runner_key import parse_runner_key
from ep.coverage.settings import suite_settings
from ep.perf.sides.worktrees import BuildError, build_side, prepared_sides, resolve
from ep.workloads.cases import LAUNCHES
from ep.workloads.extra_cases import select_any
from ep.workloads.own import read_workloads, timed_workloads

# Set for the second start of the command, inside the candidate's environment: why the base did not build, if so.
_BUILT = "EP_SIDES_BUILT"
_LAST_REPORT_S = 20  # after a signal; under a launcher the suite takes up to 10 s to say which process was lost


def command(
    out: Annotated[Path | None, typer.Option(help="For every report. Default: ep-out.")] = None,
    backend: BackendOption = None,
    ranks: RanksOption = None,
    ranks_per_node: RanksPerNodeOption = None,
    placement: PlacementOption = None,
    tier: Annotated[str | None, typer.Option(help="smoke (the default), pr or nightly.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: 0.")] = None,
    routing: Annotated[Path | None, typer.Option(help="Also check these expert ids: CSV or .npy.")] = None,
    timeout: TimeoutOption = None,
    runner: Annotated[
        str | None, typer.Option(metavar="KEY", help="Pass only on this type of machine, with everything judged.")
    ] = None,
    baselines: Annotated[Path | None, typer.Option(help="Default: perf_baselines.")] = None,
    base_ref: Annotated[str | None, typer.Option(help="Also time this commit, and use its baselines.")] = None,
    build: Annotated[str | None, typer.Option(help="The command that builds the backend, for each side.")] = None,
    provisional: Annotated[bool, typer.Option("--provisional", help="Report speed, but do not block on it.")] = False,
    case: CaseOption = None,
    launches: LaunchesOption = LAUNCHES,
    nodes_as_ranks: NodesAsRanksOption = False,
    as_json: JsonOption = False,
    ranks_per_domain: RanksPerDomainOption = None,
) -> None:
    """Examine the runner, check a backend, time it, and gate the times."""
    clear_reports(out)
    options = {
        "backend": backend,
        "ranks": ranks,
        "ranks_per_node": ranks_per_node,
        "ranks_per_domain": ranks_per_domain,
        "placement": placement,
        "tier": tier,
        "seed": seed,
        "out": out,
        "routing": routing,
        "timeout": timeout,
        "runner": runner,
        "baselines": baselines,
    }
    settings = suite_settings(Path.cwd(), options)
    if settings.runner:
        parse_runner_key(settings.runner)
    suite = Suite(
        settings=settings,
        options=options,
        workloads=select_any(case, own=timed_workloads(read_workloads(settings.workloads))),
        selection=case,
        launches=launches,
        provisional=provisional,
        base_commit=resolve(base_ref) if base_ref else None,
        base_trouble=os.environ.get(_BUILT),
        as_json=as_json,
    )
    if (base_ref or build) and _BUILT not in os.environ:
        raise typer.Exit(_start_again_built(suite, build))
    from ep.ranks.job import run_job

    raise typer.Exit(run_job(suite.run, nodes_as_ranks=nodes_as_ranks))


def _start_again_built(suite: Suite, build: str | None) -> int:
    """Build the sides, then run this command in the candidate's environment, so that the checks load it too."""
    signal.signal(signal.SIGTERM, stop_on_signal)
    with prepared_sides(suite.base_commit, will_build=bool(build)) as sides:
        try:
            build_side("candidate", sides.candidate, build, say)
        except BuildError as error:
            return suite.stop("build", Status.FAILED, str(error))
        base_trouble = ""
        try:
            if sides.base:
                build_side("base", sides.base, build, say)
        except BuildError as error:
            base_trouble = str(error)  # a change that mends the build must be able to pass
        # An environment holds no NUL, and only so much.
        trouble = {_BUILT: base_trouble.replace("\0", "")[-10_000:]}
        return _run_again(sides.candidate.python, sides.candidate.variables() | sides.trees.variables() | trouble)


def _run_again(python: Path, variables: dict[str, str]) -> int:
    process = subprocess.Popen([python, "-m", "ep", *sys.argv[1:]], env=variables)

    def pass_on(number: int, _frame: object) -> None:
        process.send_signal(number)
        signal.signal(signal.SIGALRM, stop_on_signal)
        signal.alarm(_LAST_REPORT_S)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGINT, pass_on)
    status = process.wait()  # each of its steps is bounded
    signal.alarm(0)
    return status if status >= 0 else Status.UNJUDGED


def stop_on_signal(_number: int, _frame: object) -> NoReturn:
    """Leave by an exception, so that the builds are ended and the worktrees removed before this process has gone."""
    say("ep: stopped by a signal")
    sys.exit(Status.UNJUDGED)
