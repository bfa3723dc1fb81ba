"""Tests commits for a failing check, by each commit's own `ep check`. The check need not fail every time."""

import json
import os
import secrets
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import ceil, comb, log
from pathlib import Path
from typing import Any

from ep.contract.errors import Status
from ep.perf.bisect.commits import Commits
from ep.perf.bisect.evidence import Difference, UntestableError
from ep.perf.gate.compare import FALSE_ALARM_RATE
from ep.perf.sides.client import variables_for_side
from ep.perf.sides.worktrees import rank_python
from ep.ranks.job import current_job

_CHECK_TIMEOUT_S = 3600.0
_MOST_RUNS = 30  # of each commit in one comparison
_MISSED_BY_PROBE = 0.05
_MOST_MESSAGE_CHARACTERS = 500


@dataclass(frozen=True)
class Failure:
    message: str
    raised: bool | None  # the backend raised an exception; None where that commit's ep does not say


@dataclass(kw_only=True)
class WrongTester:
    commits: Commits
    options: list[str]  # for `ep check`
    launches: int  # how often a commit must pass for two ends to count as the same
    progress: Callable[[str], None]
    _failing_share: dict[str, float] = field(default_factory=dict)  # of a bad end's runs
    _sought: Failure | None = None

    def compare(self, earlier: str, later: str) -> Difference:
        """Worse if only `later` fails, so often that chance cannot have put all the failures on its side."""
        failures: list[Failure] = []
        for runs in range(1, _MOST_RUNS + 1):
            if failure := self._run(later):
                failures.append(failure)
            if failure := self._run(earlier):
                return Difference(outcome="same", text=f"the earlier commit fails too: {failure.message}")
            if not failures and runs >= self.launches:
                return Difference(outcome="same", text=f"both pass, in {runs} runs of each")
            chance = comb(runs, len(failures)) / comb(2 * runs, len(failures))  # Fisher's exact test
            if chance < FALSE_ALARM_RATE:
                break
        self._failing_share[later] = len(failures) / runs
        text = f"{len(failures)} of {runs} runs fail, and none of the earlier commit's: {failures[0].message}"
        return Difference(outcome="worse" if chance < FALSE_ALARM_RATE else "unsure", text=text)

    def is_bad(self, commit: str, good: str, bad: str) -> bool:
        if bad not in self._failing_share:  # the search has been resumed
            failed = sum(self._run(bad) is not None for _ in range(self.launches))
            self._failing_share[bad] = max(failed, 1) / self.launches
        share = self._failing_share[bad]
        runs = 1 if share == 1 else min(ceil(log(_MISSED_BY_PROBE) / log(1 - share)), _MOST_RUNS)
        return any(self._run(commit) for _ in range(runs))

    def _run(self, commit: str) -> Failure | None:
        self.commits.prepare(commit)
        job = current_job()
        arguments = rank_python(commit), self.options, secrets.token_hex(8), self.commits.left_s(_CHECK_TIMEOUT_S)
        if job:
            report, last_line = job.on_each_process(_run_check, *arguments, job.nodes_as_ranks)[0]
        else:
            report, last_line = _run_check(*arguments, False)
        if report is None:
            self.commits.left_s(_CHECK_TIMEOUT_S)  # a run that the budget cut short says nothing about the commit
            raise UntestableError(commit, last_line)
        failed = [check for check in report["checks"] if check["state"] == "failed"]
        if not failed:
            # A check that is skipped here, or excused as a known fault, has not passed.
            states = {check["state"] for check in report["checks"]}
            if report["status"] != Status.PASSED or "known" in states:
                raise UntestableError(commit, f"the check is {' or '.join(sorted(states - {'passed'})) or 'absent'}")
            return None
        kind = failed[0].get("failure_kind")
        message = f"{failed[0]['name']}: {failed[0]['message'].strip().partition(chr(10))[0]}"
        failure = Failure(message[:_MOST_MESSAGE_CHARACTERS], raised=kind == "exception" if kind else None)
        self._sought = self._sought or failure
        # A kernel that is compiled at its first call shows a broken build as an exception.
        if {self._sought.raised, failure.raised} == {True, False}:
            raise UntestableError(commit, f"it fails in another way than the bad commit: {failure.message}")
        return failure


def _run_check(
    python: str, options: list[str], attempt: str, timeout_s: float, nodes_as_ranks: bool
) -> tuple[dict[str, Any] | None, str]:
    """This process's part in one `ep check`: its report, if it wrote one, and the last line that it printed."""
    with tempfile.TemporaryDirectory(prefix="ep-bisect-") as out, tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [python, "-m", "ep", "check", "--exitfirst", f"--out={out}", *options],
            env=variables_for_side(attempt, nodes_as_ranks),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None, f"ep check did not end in {timeout_s:.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        last_line = log.read().strip().rpartition("\n")[2][:_MOST_MESSAGE_CHARACTERS] or "ep check printed nothing"
        report = Path(out, "checks.json")
        return json.loads(report.read_bytes()) if report.is_file() else None, last_line
