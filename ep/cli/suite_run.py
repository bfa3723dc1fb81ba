"""The steps of ep suite, and what each outcome means for its reports and exit status."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from ep.cli.check import scratch_for_hypothesis, write_check_reports
from ep.cli.out_folder import OutFolder, remove_report
from ep.cli.perf.bench import say, say_skipped
from ep.contract.errors import Error, Status, describe_with_traceback, status_of
from ep.coverage.narrowing import Coverage
from ep.files import write_atomic
from ep.git import current_commit
from ep.perf.gate.references import Stored, load_stored
from ep.perf.gate.verdict import Verdict
from ep.perf.names import default_baselines
from ep.perf.results import Results, write_results
from ep.perf.selection import is_extra
from ep.perf.sides.worktrees import Trees, rank_python
from ep.ranks.placing import declared_limits, resolve_settings
from ep.report.commands import Paths
from ep.report.coverage import coverage_markdown, render_coverage
from ep.report.github import escape_markdown
from ep.report.outputs import write_reports
from ep.report.terminal import render_terminal
from ep.report.text import one_line, quoted_lines
from ep.report.verdict_json import verdict_json
from ep.settings import Settings, project_table
from ep.workloads.cases import TimedWorkload
from ep.workloads.extra_cases import with_extras

if TYPE_CHECKING:
    from ep.checks.outcome import Report
    from ep.coverage.review import Review
    from ep.perf.cause.collect import CaseProfile
    from ep.perf.gated_run import GatedRun
    from ep.perf.results import Key
    from ep.runner import Diagnosis

_FILES = (
    "summary.md",
    "junit.xml",
    "results.json",
    "base.json",
    "checks.json",
    "gate.json",
    "coverage.json",
    "profiles.json",
)
_TRACES = "profiles"
_WORDS = {Status.PASSED: "PASSED", Status.FAILED: "FAILED", Status.USAGE: "NOT RUN", Status.UNJUDGED: "NOT JUDGED"}


def clear_reports(out: Path | None) -> None:
    """Remove an earlier run's reports before anything else can fail, or be killed. `out` is the option's value."""
    if out is None:
        out = Settings.out
        with suppress(Error):
            folder, table = project_table(Path.cwd())
            if isinstance(table.get("out"), str):
                out = folder / Path(table["out"]).expanduser()
    for name in _FILES:
        with suppress(OSError):  # the run tries again, and then says so
            remove_report(out / name)


@dataclass(kw_only=True)
class Suite:
    settings: Settings
    workloads: list[TimedWorkload]
    selection: list[str] | None
    launches: int
    provisional: bool
    base_commit: str | None
    base_trouble: str | None
    as_json: bool
    options: dict[str, Any] = field(default_factory=dict)  # the settings that the command line gives
    _step: str = "start"
    _review: "Review | None" = None
    _markdown: list[str] = field(default_factory=list)
    _document: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._out = OutFolder(self.settings.out)

    @property
    def _paths(self) -> Paths:
        out = self.settings.out
        times_base = self.base_commit and not self.base_trouble
        baselines = self.settings.baselines or default_baselines()
        if baselines.is_relative_to(Path.cwd()):
            baselines = baselines.relative_to(Path.cwd())
        return Paths(out / "results.json", baselines, out / "base.json" if times_base else None)

    def clear_out(self) -> None:
        self._out.clear(*_FILES)
        for trace in (self.settings.out / _TRACES).glob("*/*/*.json.gz"):
            with suppress(OSError):
                trace.unlink()

    def run(self) -> int:
        self.clear_out()
        try:
            return self._run_steps()
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a backend's code runs in this process too, and may call sys.exit()
            return self.stop(self._step, status_of(error), describe_with_traceback(error))

    def _run_steps(self) -> int:
        from ep.coverage.review import Review
        from ep.perf.measure.bench import can_time
        from ep.perf.measure.examine import examine

        self.settings = settings = resolve_settings(self.settings)
        self.workloads = with_extras(self.workloads, declared_limits(settings), self.selection)
        self._step = "doctor"
        diagnosis = examine(settings)
        self._document["doctor"] = diagnosis.to_json()
        say(f"Runner {diagnosis.key}")
        for finding in diagnosis.warnings:
            self._note(f"Warning: {finding}")
        date = datetime.now(UTC).isoformat(timespec="seconds")
        with self._out.writing("results.json") as path:
            write_results(Results(runner=diagnosis.key, date=date, commit=current_commit(), sick=diagnosis.sick), path)
        if diagnosis.sick and settings.runner:
            return self.stop("doctor", Status.UNJUDGED, "\n".join(["the runner is sick", *diagnosis.sick]))

        will_time = can_time(settings.placement, self.workloads)
        if self.base_commit:
            self._step = "coverage"
            say("comparing what is covered with the base")
            self._review = Review(
                settings, self.options, self.base_commit, Trees.from_environment(), rank_python("base")
            )
            self._review.compare_plans(self.base_trouble, will_time)

        self._step = "check"
        report = self._check()
        if report.status:
            why = "the checks failed" if report.status == Status.FAILED else "nothing could be checked"
            return self._finish(report.status, f"{why}, so nothing was timed")
        if self._review:
            self._step = "coverage"
            self._review.compare_known_faults(report)
        if not will_time:
            return self._finish(Status.PASSED, "the results are right; performance was not judged: it needs a GPU")
        self._step = "bench"
        return self._time(diagnosis)

    def stop(self, step: str, status: Status, message: str) -> int:
        """End on a step that could not be done."""
        if step == "build":
            self.clear_out()
        self._add_to_junit(step, status, message)
        first, _, rest = message.partition("\n")
        if rest:
            typer.echo("\n".join(quoted_lines(rest)), err=True)
            self._markdown.append("\n".join(f"    {line}" for line in quoted_lines(rest)))
        return self._finish(status, first)

    def _add_to_junit(self, step: str, status: Status, message: str) -> None:
        from ep.report.junit import write_step_junit  # only this needs junit-xml

        with self._out.writing("junit.xml") as path:
            write_step_junit(path, step, status, message)

    def _note(self, line: str) -> None:
        say(line)
        self._markdown.append(escape_markdown(one_line(line)[:1000]))

    def _check(self) -> "Report":
        from ep.checks.run import run_checks
        from ep.report.checks import ProgressLog, checks_markdown, render_checks

        with scratch_for_hypothesis():
            report = run_checks(self.settings, ProgressLog())
        typer.echo(render_checks(report), err=self.as_json)
        self._document["checks"] = report.to_json()
        self._markdown.append(checks_markdown(report))
        write_check_reports(self._out, report)
        return report

    def _time(self, diagnosis: "Diagnosis") -> int:
        from ep.perf.gated_run import run_gated
        from ep.perf.measure.bench import Bench, timed_setups
        from ep.perf.sides.side_bench import SideBench
        from ep.perf.untimed import unexcused_workloads

        settings, paths = self.settings, self._paths
        stored = load_stored(paths.baselines or "", diagnosis.key, base_ref=self.base_commit)
        new_cases = self._review.new_cases if self._review else set()
        setups = timed_setups([settings], self.workloads)
        if self.base_commit:
            recorded = {case for backend, case in stored.baselines if backend in setups}
            timed = {case for workload in self.workloads for case in workload.cases}
            new_cases = {*new_cases, *filter(is_extra, timed - recorded)}

        def bench(commit: str | None, side: str) -> Bench:
            common: dict[str, Any] = {
                "setups": setups,
                "workloads": self.workloads,
                "runner": diagnosis.key,
                "commit": commit,
                "selection": self.selection,
            }
            if self.base_commit:
                return SideBench(side=side, new_cases=new_cases, progress=lambda line: say(f"{side}: {line}"), **common)
            return Bench(progress=say, **common)

        candidate = bench(current_commit(), "candidate")
        run = run_gated(
            candidate,
            stored,
            base=bench(self.base_commit, "base") if paths.base else None,
            launches=self.launches,
            nightly=settings.tier == "nightly",
            sick=diagnosis.sick,
            traces=settings.out / _TRACES,
        )
        if self._review:
            run.verdict = self._compare_timed(self._review, run, stored, set(candidate.skipped))
        for judged in run.verdict.cases:
            if judged.case in new_cases and "new" not in judged.labels:
                judged.labels.append("new")
        say_skipped(candidate.skipped)
        typer.echo(render_terminal(run.verdict, paths), err=self.as_json)
        self._document["gate"] = verdict_json(run.verdict, paths)
        if run.profiles:
            self._report_profiles(run.profiles)
        with self._out.writing("results.json") as path:
            write_results(run.results, path)
        if run.base:
            with self._out.writing("base.json") as path:
                write_results(run.base, path)
        untimed = list(unexcused_workloads(candidate, settings).values())
        return self._finish(*self._judge_timing(run, untimed), run.verdict)

    def _report_profiles(self, profiles: list["CaseProfile"]) -> None:
        from ep.perf.cause.collect import profiles_json
        from ep.report.cause.profiles import profiles_markdown, render_profiles

        typer.echo(f"{render_profiles(profiles)}\n", err=self.as_json)
        self._markdown.append(profiles_markdown(profiles))
        self._document["profiles"] = profiles_json(profiles)
        # Not through OutFolder, whose trouble would end a provisional run's pass.
        with suppress(OSError):
            write_atomic(self.settings.out / "profiles.json", json.dumps(self._document["profiles"], indent=2) + "\n")

    def _compare_timed(self, review: "Review", run: "GatedRun", stored: Stored, skipped: set["Key"]) -> Verdict:
        """Add the timing's narrowings to the review, and return the gate's verdict on the rest."""
        from ep.perf.gate.judge import judge

        if run.base is None:
            return run.verdict
        lost = skipped & {measurement.key for measurement in run.base.measurements}
        if self.provisional and run.base_failures:
            self._note(f"Warning: the base gave no time for some cases: {run.base_failures[0].message}")
        review.compare_timed([case for _, case in lost], [] if self.provisional else run.base_failures)
        if not lost and not run.base_failures:
            return run.verdict
        # One command accepts these, so the gate must not ask for another.
        kept = [measurement for measurement in run.base.measurements if measurement.key not in lost]
        base = replace(run.base, measurements=kept, failures=[])
        return judge(run.results, stored, base, nightly=self.settings.tier == "nightly")

    def _judge_timing(self, run: "GatedRun", untimed: list[str]) -> tuple[Status, str]:
        verdict = run.verdict
        if run.results.failures:
            return Status.FAILED, "a timed case failed"
        if not run.results.measurements:
            status, why = Status.UNJUDGED, "no case was timed"
        elif untimed and verdict.status != Status.FAILED:
            status, why = Status.UNJUDGED, untimed[0]
        elif verdict.status == Status.PASSED:
            return Status.PASSED, "the results are right, and no case is slower"
        elif verdict.status == Status.FAILED:
            status, why = Status.FAILED, "a case is slower"
        else:
            blocks = self.settings.runner or verdict.needs_acceptance
            status = Status.UNJUDGED if blocks else Status.PASSED
            why = "performance was not judged in full"
        if self.provisional:
            return Status.PASSED, f"the results are right; {why}, which does not block here"
        return status, f"the results are right; {why}"

    def _report_coverage(self, coverage: Coverage) -> None:
        self._document["coverage"] = coverage.to_json()
        if text := render_coverage(coverage):
            typer.echo(text, err=self.as_json)
            self._markdown.insert(0, coverage_markdown(coverage))
        with self._out.writing("coverage.json") as path:
            write_atomic(path, json.dumps(coverage.to_json(), indent=2) + "\n")
        if coverage.unaccepted:
            self._add_to_junit("coverage", Status.UNJUDGED, text)

    def _finish(self, status: Status, reason: str, verdict: Verdict | None = None) -> int:
        out = self._out
        if self._review:
            self._report_coverage(coverage := self._review.coverage)
            if coverage.unaccepted and status == Status.PASSED:
                status = Status.UNJUDGED
                reason = "this change is not shown to cover all that its base does, and that is not accepted"

        def conclusion() -> tuple[Status, str]:
            final = out.final_status(status)
            return final, reason if final == status else f"its reports could not be written: {out.trouble[0]}"

        final, why = conclusion()
        heading = escape_markdown(one_line(f"ep suite {_WORDS[final]}: {why}.")[:1000])
        preface = "\n\n".join([f"**{heading}**", *self._markdown])
        with out.writing(""):
            junit = out.path / "junit.xml"
            merged = [junit] if junit.is_file() else []
            write_reports(out.path, verdict, self._paths, merge_junit=merged, skip_unjudged=not final, preface=preface)
        final, why = conclusion()  # the summary is written last, so none says PASSED if that failed
        if self.as_json:
            head = {"format": "ep-suite", "version": 1, "status": int(final), "reason": why}
            typer.echo(json.dumps(head | self._document, indent=2))
        else:
            where = "" if out.trouble else f" Reports are in {out.path}"
            typer.secho(one_line(f"ep suite {_WORDS[final]}: {why}.{where}"), bold=True, fg="red" if final else "green")
        return final
