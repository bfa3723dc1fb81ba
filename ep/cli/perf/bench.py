"""ep bench: how fast are these backends here?"""

import json
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ep.cli.check import JsonOption, NodesAsRanksOption, PlacementOption, RanksOption, RanksPerDomainOption
from ep.cli.workload_options import (
    ExpertsOption,
    FormatOption,
    HiddenOption,
    LayoutOption,
    ModelOption,
    OperationOption,
    TokensOption,
    TopKOption,
    WorkloadOption,
    table_from_options,
)
from ep.contract.errors import Status
from ep.git import current_commit
from ep.overwriting import check_output
from ep.perf.results import FORMAT, VERSION, Key, Results, results_json, write_results
from ep.ranks.placing import declared_limits, resolve_settings
from ep.report.bench_table import render_bench_table
from ep.report.text import one_line
from ep.settings import Settings, load_settings, project_workloads
from ep.workloads.cases import LAUNCHES, TimedWorkload, matching, select
from ep.workloads.extra_cases import select_any, with_extras
from ep.workloads.own import read_workloads, timed_workloads

if TYPE_CHECKING:
    from ep.perf.measure.bench import Bench

CaseOption = Annotated[list[str] | None, typer.Option(help="Cases that match this glob. Default: the gated set.")]
LaunchesOption = Annotated[int, typer.Option(min=1, max=1000, help="Fresh launches; each is one sample.")]
RanksPerNodeOption = Annotated[int | None, typer.Option(help="Treat each block of this many ranks as a node.")]


def command(
    out: Annotated[Path, typer.Option(help="Write the results here.")] = Path("results.json"),
    backend: Annotated[list[str] | None, typer.Option(help="Repeat it to time backends side by side.")] = None,
    case: CaseOption = None,
    launches: LaunchesOption = LAUNCHES,
    ranks: RanksOption = None,
    ranks_per_node: RanksPerNodeOption = None,
    placement: PlacementOption = None,
    routing: Annotated[
        Path | None, typer.Option(help="Time these expert ids (CSV or .npy) instead, or a named routing, such as zipf.")
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Name the cases, and time none.")] = False,
    nodes_as_ranks: NodesAsRanksOption = False,
    as_json: JsonOption = False,
    ranks_per_domain: RanksPerDomainOption = None,
    workload: WorkloadOption = None,
    model: ModelOption = None,
    experts: ExpertsOption = None,
    top_k: TopKOption = None,
    hidden: HiddenOption = None,
    tokens: TokensOption = None,
    layout: LayoutOption = None,
    row_format: FormatOption = None,
    operation: OperationOption = None,
) -> None:
    """Time dispatch and combine, and check the results. Exits 1 if a case fails, and 3 if none could run."""
    described = table_from_options(
        workload,
        routing,
        model=model,
        experts=experts,
        top_k=top_k,
        hidden=hidden,
        tokens=tokens,
        layouts=layout,
        formats=row_format,
        operations=operation,
    )
    own = timed_workloads(read_workloads(described or project_workloads(Path.cwd())))

    def chosen(patterns: list[str] | None) -> list[TimedWorkload]:
        if described:
            return matching(own, patterns)
        return select(patterns, routing) if routing else select_any(patterns, own=own)

    def with_extras_of(
        by_backend: list[Settings], workloads: list[TimedWorkload], patterns: list[str] | None
    ) -> list[TimedWorkload]:
        for settings in [] if described or routing else by_backend:
            workloads = with_extras(workloads, declared_limits(settings), patterns)
        return workloads

    if list_only:
        named = [load_settings(backend=name) for name in backend] if backend else [load_settings()]
        listed = with_extras_of(named, chosen(case or ["*"]), case)
        names = [name for timed in listed for name in timed.cases]
        typer.echo(json.dumps(names, indent=2) if as_json else "\n".join(names))
        return
    usual = chosen(case)
    routing_files = [Path(file) for timed in usual if (file := timed.routing_name.file)]
    check_output("--out", out, writes=FORMAT, inputs=[routing, Path(model) if model else None, *routing_files])
    settings = load_settings(
        ranks=ranks, ranks_per_node=ranks_per_node, ranks_per_domain=ranks_per_domain, placement=placement
    )
    from ep.ranks.job import run_job

    def main() -> int:
        by_backend = [resolve_settings(replace(settings, backend=name)) for name in backend or [settings.backend]]
        workloads = with_extras_of(by_backend, usual, case)
        selection = case or (["*/routing/*"] if routing else None)
        if described:
            selection = [name for timed in workloads for name in timed.cases]
        results, bench = time_and_save(by_backend, workloads, selection=selection, launches=launches, out=out)
        document = {"format": FORMAT, "version": VERSION} | results_json(results)
        typer.echo(json.dumps(document, indent=2) if as_json else render_bench_table(results))
        say_skipped(bench.skipped)
        untimed = bench.untimed_workloads()
        for line in untimed.values():
            say(f"ep: {line}")
        if results.failures:
            return Status.FAILED
        return Status.PASSED if results.measurements and not untimed else Status.UNJUDGED

    raise typer.Exit(run_job(main, nodes_as_ranks=nodes_as_ranks))


def time_and_save(
    by_backend: list[Settings], workloads: list[TimedWorkload], *, selection: list[str] | None, launches: int, out: Path
) -> tuple[Results, "Bench"]:
    """`by_backend` has the resolved settings of each. The bench is returned for what it has skipped."""
    from ep.perf.measure.bench import Bench, pool, timed_setups
    from ep.perf.measure.examine import examine

    setups = timed_setups(by_backend, workloads)
    diagnosis = examine(by_backend[0])
    out.parent.mkdir(parents=True, exist_ok=True)
    bench = Bench(
        setups=setups,
        workloads=workloads,
        runner=diagnosis.key,
        commit=current_commit(),
        selection=selection,
        progress=say,
    )
    finished = []
    with closing(bench):
        for launch in range(launches):
            finished.append(bench.launch(None, f"{launch + 1}/{launches}"))
            results = replace(pool(finished), sick=diagnosis.sick)
            write_results(results, out)  # a run that is stopped keeps its finished launches
    return results, bench


def say(line: str) -> None:
    """Progress goes to stderr, where it cannot spoil JSON."""
    print(one_line(line), file=sys.stderr, flush=True)


def say_skipped(skipped: dict[Key, str]) -> None:
    for line in skipped_lines(skipped):
        say(line)


def skipped_lines(skipped: dict[Key, str]) -> list[str]:
    by_reason: dict[tuple[str, str], list[str]] = {}
    for (backend, case), reason in sorted(skipped.items()):
        by_reason.setdefault((backend, reason), []).append(case)
    return [
        f"Skipped {len(cases)} cases of {backend}, such as {cases[0]}: {reason}"
        for (backend, reason), cases in by_reason.items()
    ]
