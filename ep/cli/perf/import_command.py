"""ep import: timings measured elsewhere."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from ep.contract.errors import InputError, Status
from ep.overwriting import check_output
from ep.perf.importers.files import import_files
from ep.perf.importers.launches import MAX_RANKS
from ep.perf.results import FORMAT, VERSION, Results, write_results
from ep.report.text import one_line, quoted_lines
from ep.settings import ImportMapping, project_settings


def command(
    files: Annotated[list[Path], typer.Argument(help="Each log or JSON file is one launch, or one node's part of it.")],
    runner: Annotated[str, typer.Option(metavar="KEY", help="The type of machine that was timed.")],
    out: Annotated[Path, typer.Option(help="The results file to write.")] = Path("results.json"),
    backend: Annotated[str | None, typer.Option(help="File the cases under this name, not the format's own.")] = None,
    mapping: Annotated[
        str | None, typer.Option(metavar="NAME", help="Read the files as this table of tool.ep.mappings says.")
    ] = None,
    commit: Annotated[str | None, typer.Option(help="The commit that was timed.")] = None,
    date: Annotated[str | None, typer.Option(help="ISO 8601 or Unix seconds. Default: the newest file's.")] = None,
    software: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VERSION", help="Record a version, such as driver=580.65.")
    ] = None,
    where: Annotated[list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Read only these CSV rows.")] = None,
    ranks: Annotated[
        int | None, typer.Option(min=1, max=MAX_RANKS, help="How many ranks a launch has, if its log does not say.")
    ] = None,
    files_per_launch: Annotated[int, typer.Option(min=1, help="Join this many logs in a row as one launch.")] = 1,
    allow_missing_ranks: Annotated[
        bool, typer.Option("--allow-missing-ranks", help="Time the ranks that are there, with a warning.")
    ] = False,
    ignore_error: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A line that holds this is no sign of a failed run.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print what was imported as JSON.")] = False,
) -> None:
    """Turn the logs and reports of benchmarks, trace summaries or CSV into a results file."""
    check_output("--out", out, writes=FORMAT, inputs=files)
    imported = import_files(
        files,
        runner=runner,
        backend=backend or mapping,
        mapping=None if mapping is None else _mapping_named(mapping),
        commit=commit,
        date=date,
        software=_pairs("--software", software),
        where=_pairs("--where", where),
        ranks=ranks,
        files_per_launch=files_per_launch,
        allow_missing_ranks=allow_missing_ranks,
        ignore_errors=ignore_error or (),
    )
    results = imported.results
    write_results(results, out)
    for note in imported.notes:
        print(one_line(f"ep: note: {note}"), file=sys.stderr)
    if as_json:
        print(json.dumps({"format": FORMAT, "version": VERSION, **asdict(results), "notes": imported.notes}, indent=2))
    else:
        _print_table(results)
        print(f"Wrote {out}")
    if results.failures:
        raise typer.Exit(Status.FAILED)


def _mapping_named(name: str) -> ImportMapping:
    mappings = project_settings(Path.cwd(), ["mappings"]).mappings
    if name not in mappings:
        raise InputError(f"pyproject.toml has no [tool.ep.mappings.{name}]; it has {', '.join(mappings) or 'none'}")
    return mappings[name]


def _print_table(results: Results) -> None:
    if results.measurements:
        print(f"{'launches':>8} {'median us':>12} {'GB/s':>8}  backend: case")
    for measurement in results.measurements:
        time_us = median(measurement.launches_us)
        rate = f"{measurement.logical_bytes / time_us / 1e3:.2f}" if measurement.logical_bytes else "-"
        name = one_line(f"{measurement.backend}: {measurement.case}")
        print(f"{len(measurement.launches_us):>8} {time_us:>12.2f} {rate:>8}  {name}")
    for failure in results.failures:
        print(one_line(f"FAILED {failure.backend}: {failure.case}"), *quoted_lines(failure.message), sep="\n")


def _pairs(option: str, texts: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in texts or ():
        name, equals, value = (piece.strip() for piece in text.partition("="))
        if not name or not equals or name in pairs:
            raise InputError(f"{option} takes NAME=VALUE, with each name once, got {text!r}")
        pairs[name] = value
    return pairs
