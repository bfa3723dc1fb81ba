"""The steps of ep suite, and what each outcome means for its reports and exit status."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from ep.checks.settings import Settings
from ep.cli.bench import say, say_skipped
from ep.cli.check import scratch_for_hypothesis
from ep.contract.errors import Error, Status
from ep.contract.stored import write_atomic
from ep.perf.cases import Workload
from ep.perf.references import load_stored
from ep.perf.results import Results, write_results
from ep.perf.verdict import Verdict
from ep.perf.worktrees import rank_python
from ep.report.github import escape_markdown
from ep.report.outputs import write_reports
from ep.report.summary import Paths, verdict_json
from ep.report.terminal import render_terminal
from ep.report.text import one_line, quoted_lines

if TYPE_CHECKING:
    from ep.runner import Diagnosis

_FILES = ("junit.xml", "results.json", "base.json", "checks.json", "gate.json", "summary.md")
_WORDS = {Status.PASSED: "PASSED", Status.FAILED: "FAILED", Status.USAGE: "NOT RUN", Status.UNJUDGED: "NOT JUDGED"}


@dataclass(kw_only=True)
class Suite:
    settings: Settings
    workloads: list[Workload]
    selection: list[str] | None
    launches: int
    provisional: bool
    base_commit: str | None
    base_trouble: str | None
    as_json: bool
    _markdown: list[str] = field(default_factory=list)
    _document: dict[str, Any] = field(default_factory=dict)

    @property
    def _paths(self) -> Paths:
        out, based = self.settings.out, self.base_commit and not self.base_trouble
        baselines = self.settings.baselines or Path("perf_baselines")
        baselines = baselines.relative_to(Path.cwd()) if baselines.is_relative_to(Path.cwd()) else baselines
        return Paths(out / "results.json", baselines, out / "base.json" if based else None)

    def run(self) -> int:
        from ep.perf.bench import can_time, current_commit
        from ep.perf.examine import examine

        self.settings.clear_out(*_FILES)
        step = "start"
        try:
            self.settings = settings = self.settings.resolved()
            step, diagnosis = "doctor", examine(settings)
            self._document["doctor"] = diagnosis.to_json()
            say(f"Runner {diagnosis.key}")
            for finding in diagnosis.warnings:
                self._note(f"Warning: {finding}")
            date = datetime.now(UTC).isoformat(timespec="seconds")
            untimed = Results(runner=diagnosis.key, date=date, commit=current_commit(), sick=diagnosis.sick)
            write_results(untimed, self._paths.results)
            if diagnosis.sick and settings.runner:
                return self.stop(step, Status.UNJUDGED, "\n".join(["the runner is sick", *diagnosis.sick]))

            step = "check"
            if status := self._check():
                why = "the checks failed" if status == Status.FAILED else "nothing could be checked"
                return self._finish(status, f"{why}, so nothing was timed")
            if not can_time(settings.placement, self.workloads):
                return self._finish(Status.PASSED, "the results are right; performance was not judged: it needs a GPU")
            step = "bench"
            return self._time(diagnosis)
        except Error as error:
            return self.stop(step, error.status, str(error))

    def stop(self, step: str, status: Status, message: str) -> int:
        """End on a step that could not be done."""
        from ep.report.junit import write_step_junit  # only this needs junit-xml

        if step == "build":
            self.settings.clear_out(*_FILES)
        write_step_junit(self.settings.out / "junit.xml", step, status, message)
        first, _, rest = message.partition("\n")
        if rest:
            typer.echo("\n".join(quoted_lines(rest)), err=True)
            self._markdown.append("\n".join(f"    {line}" for line in quoted_lines(rest)))
        return self._finish(status, first)

    def _note(self, line: str) -> None:
        say(line)
        self._markdown.append(escape_markdown(one_line(line)[:1000]))

    def _check(self) -> Status:
        from ep.checks.run import run_checks
        from ep.report.checks import checks_markdown, render_checks, show_progress, write_checks_junit

        with scratch_for_hypothesis():
            report = run_checks(self.settings, show_progress)
        self._document["checks"] = report.to_json()
        write_atomic(self.settings.out / "checks.json", json.dumps(report.to_json(), indent=2) + "\n")
        write_checks_junit(self.settings.out / "junit.xml", report)
        self._markdown.append(checks_markdown(report))
        typer.echo(render_checks(report), err=self.as_json)
        return report.status

    def _time(self, diagnosis: "Diagnosis") -> int:
        from ep.perf.bench import Bench, current_commit, timed_layouts
        from ep.perf.gated_run import run_gated

        settings, paths = self.settings, self._paths
        stored = load_stored(paths.baselines or "", diagnosis.key, base_ref=self.base_commit)

        def bench(commit: str | None, side: str) -> Bench:
            return Bench(
                layouts=timed_layouts([settings], self.workloads), workloads=self.workloads, runner=diagnosis.key,
                commit=commit, selection=self.selection, python=rank_python(side) if self.base_commit else None,
                progress=(lambda line: say(f"{side}: {line}")) if self.base_commit else say,
            )  # fmt: skip

        if self.base_trouble:
            self._note(f"Warning: the base was not timed, because {self.base_trouble[-900:]}")
        candidate = bench(current_commit(), "candidate")
        run = run_gated(
            candidate, stored, base=bench(self.base_commit, "base") if paths.base else None,
            launches=self.launches, nightly=settings.tier == "nightly", sick=diagnosis.sick,
        )  # fmt: skip
        write_results(run.results, paths.results)
        if run.base and paths.base:
            write_results(run.base, paths.base)
        say_skipped(candidate.skipped)
        typer.echo(render_terminal(run.verdict, paths), err=self.as_json)
        self._document["gate"] = verdict_json(run.verdict, paths)

        status = run.verdict.status
        if run.results.failures:
            return self._finish(Status.FAILED, "a timed case failed", run.verdict)
        if status == Status.PASSED:
            return self._finish(status, "the results are right, and no case is slower", run.verdict)
        why = "a case is slower" if status == Status.FAILED else "performance was not judged in full"
        if self.provisional:
            return self._finish(Status.PASSED, f"the results are right; {why}, which does not block here", run.verdict)
        excused = status == Status.UNJUDGED and not settings.runner
        return self._finish(Status.PASSED if excused else status, f"the results are right; {why}", run.verdict)

    def _finish(self, status: Status, reason: str, verdict: Verdict | None = None) -> int:
        out, line = self.settings.out, one_line(f"ep suite {_WORDS[status]}: {reason}.")
        preface = "\n\n".join([f"**{escape_markdown(line[:1000])}**", *self._markdown])
        write_reports(
            out, verdict, self._paths, merge_junit=[out / "junit.xml"], skip_unjudged=not status, preface=preface
        )
        if self.as_json:
            head = {"format": "ep-suite", "version": 1, "status": int(status), "reason": reason}
            typer.echo(json.dumps(head | self._document, indent=2))
        else:
            typer.secho(f"{line} Reports are in {out}", bold=True, fg="red" if status else "green")
        return status
