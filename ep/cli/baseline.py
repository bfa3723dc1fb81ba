"""ep baseline update: the only writer of baselines."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ep.perf.baseline_update import Change, SlowerError, update_baselines
from ep.perf.compare import MIN_LAUNCHES
from ep.perf.results import read_results
from ep.report.text import aligned, figure

command = typer.Typer(no_args_is_help=True, help="Keep the stored baselines.")


@command.command()
def update(
    results: Annotated[list[Path], typer.Argument(help="Results files. Launches of one runner key are pooled.")],
    baselines: Annotated[Path, typer.Option(help="The folder of stored baselines.")] = Path("perf_baselines"),
    case: Annotated[list[str] | None, typer.Option(help="Only cases that match this pattern. Repeatable.")] = None,
    accept: Annotated[
        str | None, typer.Option(metavar="REASON", help="Accept slower times, and store this reason with them.")
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Retire cases that no longer run. Needs --accept.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the changes and write nothing.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the changes as JSON.")] = False,
) -> None:
    """Make measured launches the stored baselines, and print what changes."""
    # A file named twice would count its launches twice.
    runs = [read_results(path) for path in {path.resolve(): path for path in results}.values()]
    try:
        changes = update_baselines(runs, baselines, cases=case or (), accept=accept, prune=prune, dry_run=dry_run)
    except SlowerError as error:
        _print_changes(error.changes, as_json, written=False)
        raise
    _print_changes(changes, as_json, written=not dry_run)
    if not as_json:
        count = sum(change.action != "unchanged" for change in changes)
        typer.echo(f"{'Would change' if dry_run else 'Changed'} {count} of {len(changes)} baselines in {baselines}.")
    if few := sum(0 < change.launches < MIN_LAUNCHES for change in changes):
        typer.echo(f"Warning: {few} baselines have one launch, too few to judge by. Record 5 to 10.", err=True)


def _print_changes(changes: list[Change], as_json: bool, *, written: bool) -> None:
    if as_json:
        report = {"format": "ep-baseline-changes", "version": 1, "written": written}
        typer.echo(json.dumps(report | {"changes": [asdict(change) for change in changes]}, indent=2))
        return
    rows = [["action", "runner", "backend", "case", "from us", "to us", "change", "launches"]]
    for change in changes:
        step = f"{change.to_us / change.from_us - 1:+.2%}" if change.from_us and change.to_us else "-"
        names = [change.action, change.runner, change.backend, change.case]
        rows.append([*names, figure(change.from_us), figure(change.to_us), step, str(change.launches)])
    typer.echo("\n".join(aligned(rows, 4)))
