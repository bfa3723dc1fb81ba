"""ep gate: the verdict on a results file."""

import json
from pathlib import Path
from typing import Annotated

import typer

from ep.contract.errors import InputError
from ep.contract.stored import write_atomic
from ep.perf.gate import judge, select
from ep.perf.references import load_stored
from ep.perf.results import read_results
from ep.report.github import render_annotations, render_markdown
from ep.report.summary import Paths, verdict_json
from ep.report.terminal import render_terminal


def command(
    results: Annotated[Path, typer.Argument(help="The results.json to judge.")],
    baselines: Annotated[Path | None, typer.Option(help="The folder of stored baselines and tolerances.")] = None,
    base: Annotated[Path | None, typer.Option(help="The base commit's results from the same runner.")] = None,
    base_ref: Annotated[
        str | None, typer.Option(help="Hold the run to this git commit's copy of the baselines and tolerances.")
    ] = None,
    base_baselines: Annotated[Path | None, typer.Option(help="Like --base-ref, with the copy in a folder.")] = None,
    case: Annotated[list[str] | None, typer.Option(help="Only cases that match this pattern. Repeatable.")] = None,
    nightly: Annotated[bool, typer.Option("--nightly", help="No software change excuses a missed baseline.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the verdict as JSON.")] = False,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML here.")] = None,
    merge_junit: Annotated[
        list[Path] | None, typer.Option(help="Copy this report's tests into the --junit file. Repeatable.")
    ] = None,
    markdown: Annotated[Path | None, typer.Option(help="Write a Markdown summary here.")] = None,
    annotations: Annotated[bool, typer.Option("--annotations", help="Print GitHub annotations.")] = False,
) -> None:
    """Judge timings against stored baselines, the base commit's timings, or both."""
    if baselines is None and (base_ref is not None or base_baselines):
        raise InputError("--base-ref and --base-baselines protect the folder given with --baselines: give that too")
    if merge_junit and not junit:
        raise InputError("--merge-junit needs --junit FILE to write to")
    inputs = {path.resolve() for path in (results, base) if path}
    if clash := next((path for path in (junit, markdown) if path and path.resolve() in inputs), None):
        raise InputError(f"{clash} holds timings that are being judged, and would be overwritten")
    if base and len(inputs) == 1:
        raise InputError(f"{results} is both the candidate and the base, so the comparison would show nothing")

    run = select(read_results(results), case) if case else read_results(results)
    stored = load_stored(baselines, run.runner, base_ref=base_ref, base_directory=base_baselines) if baselines else None
    verdict = judge(run, stored, read_results(base) if base else None, nightly=nightly)
    paths = Paths(results, baselines, base)

    typer.echo(json.dumps(verdict_json(verdict, paths), indent=2) if as_json else render_terminal(verdict, paths))
    if annotations:
        for line in render_annotations(verdict, paths):
            typer.echo(line, err=as_json)  # GitHub reads both streams
    if markdown:
        write_atomic(markdown, render_markdown(verdict, paths))
    if junit:
        from ep.report.junit import write_junit  # only this needs junit-xml

        write_junit(junit, verdict, paths, merge=merge_junit or ())
    raise typer.Exit(verdict.status)
