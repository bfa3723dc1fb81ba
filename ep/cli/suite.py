"""ep suite: doctor, check, bench, gate and report."""

import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ep.checks.settings import load_settings, project_table
from ep.cli.bench import CaseOption, LaunchesOption, RanksPerNodeOption, say
from ep.cli.check import BackendOption, JsonOption, NodesAsRanksOption, PlacementOption, RanksOption, TimeoutOption
from ep.cli.suite_run import Suite
from ep.contract.errors import InputError, Status
from ep.perf.cases import LAUNCHES, select
from ep.perf.worktrees import BuildError, resolve, two_sides
from ep.runner.key import parse_key

# Set for the second start of the command, inside the candidate's environment: why the base did not build, if so.
_BUILT = "EP_SIDES_BUILT"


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
    build: Annotated[str | None, typer.Option(help="With --base-ref: the command that builds a worktree.")] = None,
    provisional: Annotated[bool, typer.Option("--provisional", help="Report speed, but do not block on it.")] = False,
    case: CaseOption = None,
    launches: LaunchesOption = LAUNCHES,
    nodes_as_ranks: NodesAsRanksOption = False,
    as_json: JsonOption = False,
) -> None:
    """Examine the runner, check a backend, time it, and gate the times."""
    settings = load_settings(
        backend=backend, ranks=ranks, ranks_per_node=ranks_per_node, placement=placement, tier=tier, seed=seed, out=out,
        routing=routing, timeout=timeout, runner=runner, baselines=baselines,
    )  # fmt: skip
    if tier is None and "tier" not in project_table(Path.cwd())[1]:
        settings = replace(settings, tier="smoke")
    if settings.runner:
        parse_key(settings.runner)
    suite = Suite(
        settings=settings, workloads=select(case), selection=case, launches=launches, provisional=provisional,
        base_commit=resolve(base_ref) if base_ref else None, base_trouble=os.environ.get(_BUILT), as_json=as_json,
    )  # fmt: skip
    if suite.base_commit and _BUILT not in os.environ:
        raise typer.Exit(_start_again_built(suite, suite.base_commit, build))
    if build and not base_ref:
        raise InputError("--build builds the two sides of --base-ref: give that too, or build before the suite")
    from ep.ranks.job import run_job

    raise typer.Exit(run_job(suite.run, nodes_as_ranks=nodes_as_ranks))


def _start_again_built(suite: Suite, base_commit: str, build: str | None) -> int:
    """Build both sides, then run this command in the candidate's environment, so that the checks load it too."""
    with two_sides(base_commit) as (candidate, base):
        base_trouble = ""
        for side, name in ((candidate, "candidate"), (base, "base")) if build else ():
            say(f"building the {name}")
            try:
                side.build(build or "")
            except BuildError as error:
                if side is candidate:
                    return suite.stop("build", Status.FAILED, str(error))
                base_trouble = str(error)  # a change that mends the build must be able to pass
        variables = candidate.variables() | {_BUILT: base_trouble[-10_000:]}
        with subprocess.Popen([candidate.python, "-m", "ep", *sys.argv[1:]], env=variables) as process:
            # Each of its steps is bounded. A signal is passed on, so that the worktrees are still removed.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda caught, _: process.send_signal(caught))
            status = process.wait()
        return status if status >= 0 else Status.UNJUDGED
