"""Turn a failing case into a reproducer: the smallest case that fails in the same way, saved for `ep replay`."""

import re
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ep.checks.case import Case, SavedCase, write_case
from ep.checks.case_runner import CaseFailure, CaseRunner
from ep.checks.outcome import CheckResult
from ep.checks.shrink import shrink
from ep.contract.errors import Error
from ep.settings import Settings

_RUNS_BEFORE_SHRINKING, _RUNS_AFTER_SHRINKING = 2, 4  # a failure that shows in this many runs counts as steady
_RUNS_OF_FLAKY = 10  # to estimate how often any other shows
_REPLAYS_OF_FLAKY = 50
_GPU_CONFIRMATIONS = 3
# While a hang is shrunk, a candidate counts as hung after a short timeout: so many times the slowest run that ended.
_HANG_FACTOR = 3
_LEAST_HANG_S = {"cpu": 0.5, "gpu": 5.0}  # on a GPU, a new shape may have to be compiled
_LEAST_HANG_SEARCH_S = 4.0  # a shorter search is not worth the whole timeout that confirms its result
_HANG_SEARCHES = 2


@dataclass(frozen=True, kw_only=True)
class Reproducer:
    case: Case
    failure: CaseFailure
    runs: int = 1
    failed_runs: int = 1

    @property
    def is_flaky(self) -> bool:
        return self.failed_runs < self.runs


class Minimiser:
    """Looks, until `deadline`, for the smallest case that fails as `case` did."""

    def __init__(self, case_runner: CaseRunner, case: Case, failure: CaseFailure, *, deadline: float) -> None:
        self._case_runner = case_runner
        self._case = case
        self._failure = failure
        self._deadline = deadline
        self._expected = case_runner.expectation(case)
        self._on_cpu = case_runner.target.placement == "cpu"
        self._failures = {case: failure}
        self._slowest_run_s = 0.0
        self._identifies_row = failure.identifies_row

    def minimise(self) -> Reproducer:
        if self._case.races != "off":  # its schedule is seeded, and its report names the lines
            return Reproducer(case=self._case, failure=self._failure)
        found = self._repeat(self._case, _RUNS_BEFORE_SHRINKING)
        if found.is_flaky or self._case.script not in ("rounds", "gradients") or self._expected.owed != "right":
            return found
        if self._failure.kind == "hang":
            return self._smallest_hang() or found
        for_repeating_s = (self._deadline - time.monotonic()) / 4
        smallest = self._shrink(self._fails_reliably, self._deadline - for_repeating_s)
        return self._repeat(smallest, _RUNS_AFTER_SHRINKING)

    def _shrink(self, fails: Callable[[Case], bool], deadline: float) -> Case:
        any_shape = not self._case_runner.target.limits.compiles_each_shape
        return shrink(
            self._case,
            fails,
            deadline,
            configs=any_shape,
            ranks=any_shape or self._on_cpu,
            is_valid=lambda case: self._case_runner.expectation(case) == self._expected,
        )

    def _smallest_hang(self) -> Reproducer | None:
        """Search with a short timeout. The result counts only if it also hangs for the whole of the real one."""
        for _ in range(_HANG_SEARCHES):
            if self._deadline - time.monotonic() < _LEAST_HANG_SEARCH_S:
                return None
            smallest = self._shrink(self._seems_to_hang, self._deadline)
            if smallest == self._case:
                return None
            if self._fails(smallest):
                return Reproducer(case=smallest, failure=self._failures[smallest])
            # It was only slow. The next search knows how slow, and so waits longer.
        return None

    def _seems_to_hang(self, case: Case) -> bool:
        whole_s = self._case_runner.timeout_s
        short_s = _HANG_FACTOR * self._slowest_run_s if self._slowest_run_s else whole_s / 10
        short_s = min(whole_s, max(short_s, _LEAST_HANG_S["cpu" if self._on_cpu else "gpu"]))
        result = self._case_runner.judge(case, short_s, margin_s=0)
        self._slowest_run_s = max(self._slowest_run_s, result.time_s)
        return self._is_same_fault(result.failure)

    def _fails(self, case: Case) -> bool:
        result = self._case_runner.judge(case)
        self._slowest_run_s = max(self._slowest_run_s, result.time_s)
        if result.failure is None or not self._is_same_fault(result.failure):
            return False
        self._failures.setdefault(case, result.failure)
        return True

    def _is_same_fault(self, failure: CaseFailure | None) -> bool:
        first = self._failure
        return failure is not None and failure.kind == first.kind and failure.error_class == first.error_class

    def _fails_reliably(self, case: Case) -> bool:
        # A wrong value can be right by chance, and one element often is: such a case would be a poor reproducer.
        confirmations = _GPU_CONFIRMATIONS if self._failure.kind == "wrong" and not self._on_cpu else 1
        if not all(self._fails(case) for _ in range(confirmations)):
            return False
        # A row of a few elements cannot be told from others, and knowing whose it is says more than a smaller case.
        if self._identifies_row and not self._failures[case].identifies_row:
            return False
        self._identifies_row = self._failures[case].identifies_row
        return True

    def _repeat(self, case: Case, steady_runs: int) -> Reproducer:
        """Find out how often a case that has failed once fails."""
        wanted_runs = 1 if self._failure.kind == "hang" else steady_runs  # each hang costs a timeout
        runs = failed_runs = 1
        while runs < wanted_runs and time.monotonic() < self._deadline:
            runs += 1
            if self._fails(case):
                failed_runs += 1
            else:
                wanted_runs = _RUNS_OF_FLAKY
        return Reproducer(case=case, failure=self._failures[case], runs=runs, failed_runs=failed_runs)


def record_failure(outcome: CheckResult, reproducer: Reproducer, settings: Settings) -> None:
    """Save the reproducer, and mark the check as failed with a message that says how to replay it."""
    lines = [reproducer.failure.message]
    if reproducer.is_flaky:
        lines.append(f"It does not always repeat: it showed in {reproducer.failed_runs} of {reproducer.runs} runs.")
    saved = SavedCase(
        case=reproducer.case,
        backend=_portable(settings.backend),
        placement=settings.placement,
        check=outcome.name,
        message="\n".join(lines),
        attempts=_REPLAYS_OF_FLAKY if reproducer.is_flaky else 1,
    )
    heading = "Smallest case:" if reproducer.case.races == "off" else "Case:"
    lines += [heading, *(f"  {line}" for line in str(reproducer.case).splitlines())]
    file_name = re.sub(r"[^\w.-]+", "-", outcome.name)
    path = settings.out / "cases" / f"{file_name}.json"
    try:
        write_case(path, saved)
    except (OSError, Error) as error:
        lines.append(f"The case could not be saved: {error}")
    else:
        outcome.case_file = path
        lines.append(f"Replay: {shlex.join(['ep', 'replay', str(path)])}")
    outcome.state = "failed"
    outcome.message = "\n".join(lines)
    outcome.detail = reproducer.failure.detail
    outcome.failure_kind = reproducer.failure.kind
    outcome.cause = reproducer.failure.raised or reproducer.failure.message


def _portable(backend: str) -> str:
    """A file's name from the working directory, so that a case from CI replays in another checkout."""
    file, _, name = backend.rpartition(":")
    inside = file.endswith(".py") and Path(file).is_relative_to(Path.cwd())
    return f"{Path(file).relative_to(Path.cwd())}:{name}" if inside else backend
