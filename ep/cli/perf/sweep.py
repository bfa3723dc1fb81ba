"""ep sweep: how does the time follow the tokens and the SMs, for each backend?"""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from ep.cli.check import JsonOption, NodesAsRanksOption, PlacementOption, RanksOption, RanksPerDomainOption
from ep.cli.perf.bench import RanksPerNodeOption, skipped_lines, time_and_save
from ep.cli.workload_options import (
    ExpertsOption,
    FormatOption,
    HiddenOption,
    LayoutOption,
    ModelOption,
    OperationOption,
    TopKOption,
    WorkloadOption,
    table_from_options,
)
from ep.contract.errors import InputError, Status
from ep.files import write_atomic
from ep.overwriting import check_output
from ep.perf.results import FORMAT, Results, read_results
from ep.perf.sweep import curves_of, with_sm_limits
from ep.ranks.placing import resolve_settings
from ep.report.bench_table import failure_lines, fewest_sms_rows
from ep.report.text import aligned, indented, one_line
from ep.settings import load_settings
from ep.workloads.own import read_workloads, timed_workloads

_TOKENS = [1, 16, 128, 512, 4096]
_SMS = [8, 16, 32, 64, 128]
_MOST_LIMITS = 16


def command(
    out: Annotated[Path, typer.Option(help="Write the results here.")] = Path("sweep.json"),
    html: Annotated[Path | None, typer.Option(help="Write the page here. Default: beside the results.")] = None,
    backend: Annotated[list[str] | None, typer.Option(help="Repeat it to draw backends together.")] = None,
    tokens: Annotated[list[int] | None, typer.Option(help=f"On each rank. Repeatable. Default: {_TOKENS}.")] = None,
    num_sms: Annotated[
        list[int] | None,
        typer.Option(min=0, max=4096, help=f"A limit on a GPU's SMs; 0 for none. Repeatable. Default: {_SMS}."),
    ] = None,
    launches: Annotated[int, typer.Option(min=1, max=1000, help="Fresh launches; each is one sample.")] = 3,
    results: Annotated[Path | None, typer.Option(help="Draw these results again, and time nothing.")] = None,
    ranks: RanksOption = None,
    ranks_per_node: RanksPerNodeOption = None,
    ranks_per_domain: RanksPerDomainOption = None,
    placement: PlacementOption = None,
    nodes_as_ranks: NodesAsRanksOption = False,
    as_json: JsonOption = False,
    workload: WorkloadOption = None,
    model: ModelOption = None,
    experts: ExpertsOption = None,
    top_k: TopKOption = None,
    hidden: HiddenOption = None,
    routing: Annotated[Path | None, typer.Option(help="A named routing, or a CSV or .npy of expert ids.")] = None,
    layout: LayoutOption = None,
    row_format: FormatOption = None,
    operation: OperationOption = None,
) -> None:
    """Time backends over token counts and limits on SMs, and draw the curves against the floor."""
    page = html or (results or out).with_suffix(".html")
    inputs = [routing, Path(model) if model else None]
    check_output("--html", page, inputs=[*inputs, results])
    if results:
        stored = read_results(results)
        if not curves_of(stored):
            raise InputError(f"{results} has no case of a sweep, such as dispatch/deepseek-v3/128/bf16/16-sms")
        raise typer.Exit(_report(stored, [], page, as_json))
    check_output("--out", out, writes=FORMAT, inputs=inputs)
    if page.resolve() == out.resolve():
        raise InputError("--out is the results file, and --html the page: give them different names")
    limits = sorted(set(num_sms or _SMS) - {0})
    if len(limits) > _MOST_LIMITS:
        raise InputError(f"--num-sms takes up to {_MOST_LIMITS} values")
    has_shape = workload or model or experts or top_k or hidden
    tables = table_from_options(
        workload,
        routing,
        model=model if has_shape else "deepseek-v3",
        experts=experts,
        top_k=top_k,
        hidden=hidden,
        tokens=sorted(set(tokens or _TOKENS)),
        layouts=layout,
        formats=row_format,
        operations=operation,
    )
    unlimited = timed_workloads(read_workloads(tables))
    settings = load_settings(
        ranks=ranks, ranks_per_node=ranks_per_node, ranks_per_domain=ranks_per_domain, placement=placement
    )
    from ep.ranks.job import run_job

    def main() -> int:
        by_backend = [resolve_settings(replace(settings, backend=name)) for name in backend or [settings.backend]]
        # Ranks that are streams share the limit out, so it is rounded to what they get in all.
        sharers = max(resolved.ranks if resolved.placement == "streams" else 1 for resolved in by_backend)
        workloads = with_sm_limits(unlimited, sorted({max(1, sms // sharers) * sharers for sms in limits}))
        selection = [name for timed in workloads for name in timed.cases]
        timed, bench = time_and_save(by_backend, workloads, selection=selection, launches=launches, out=out)
        status = _report(timed, [*skipped_lines(bench.skipped), *bench.untimed_workloads().values()], page, as_json)
        return Status.UNJUDGED if status == Status.PASSED and bench.untimed_workloads() else status

    raise typer.Exit(run_job(main, nodes_as_ranks=nodes_as_ranks))


def _report(results: Results, skipped: list[str], page: Path, as_json: bool) -> Status:
    from ep.report.pages.sweep import sweep_page  # matplotlib takes most of a second to load

    write_atomic(page, sweep_page(results, skipped))
    lines = [f"Runner {results.runner}"]
    document = []
    for curves in curves_of(results):
        if fewest := curves.fewest_sms():
            lines += [curves.name, *indented(aligned(fewest_sms_rows(curves), text_columns=1))]
        document.append(asdict(curves) | {"fewest_sms": [asdict(found) for found in fewest]})
    lines += [*failure_lines(results), *skipped, f"The page is {page}"]
    if as_json:
        typer.echo(json.dumps({"format": "ep-sweep", "version": 1, "curves": document}, indent=2))
    typer.echo("\n".join(map(one_line, lines)), err=as_json)
    if results.failures:
        return Status.FAILED
    return Status.PASSED if results.measurements else Status.UNJUDGED
