"""Run checks on a backend, and give each its outcome in the light of the known faults."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import islice

from ep.backends.precompile import Call, precompiling
from ep.checks.case import Case
from ep.checks.case_loop import CaseLoop, FailedCase
from ep.checks.case_runner import CaseRunner
from ep.checks.catalog.design import TIERS, Check, Designer, Unfit
from ep.checks.catalog.selection import checks_of_backend, matches
from ep.checks.compile_ahead import compile_ahead
from ep.checks.edges import edges_of
from ep.checks.known import KnownFault, read_known_faults
from ep.checks.outcome import CheckResult, Report
from ep.checks.reach import edges_out_of_reach
from ep.checks.reproducer import Minimiser, Reproducer, record_failure
from ep.contract.errors import describe_error
from ep.interpreter import Unmodelled
from ep.ranks import Ranks
from ep.ranks.job import JobError
from ep.ranks.placing import resolve_settings
from ep.settings import Settings

# Seconds for the checks that go on while there is time. Named cases come on top.
_CPU_BUDGET_S = {"smoke": 20, "pr": 120, "nightly": 1800}
_GPU_BUDGET_S = {"smoke": 20, "pr": 60, "nightly": 1800}
_INTERPRETED_PR_BUDGET_S = 50  # the native kernels' named cases alone take most of that tier's time on a CPU
_MOST_HANGS = 3  # each costs a timeout, and a backend that hangs at all often hangs everywhere
_SHRINK_S = 80.0  # in all; a failure gets a quarter of what is left
_PRECOMPILED_CASES = 60  # of each check; a sweep seldom has time for more
_CASES_AHEAD_OF_A_SWEEP = 8  # where the checks wait for the compiles

# Called with a check's outcome, the number of checks that are done, and the number of all.
Progress = Callable[[CheckResult, int, int], None]


def budget_s(settings: Settings) -> float:
    by_tier = _CPU_BUDGET_S if settings.placement == "cpu" else _GPU_BUDGET_S
    return settings.budget or by_tier[settings.tier]


class Checker:
    """`settings` must be resolved. `shrink_s=0` reports failing cases as they are."""

    def __init__(self, settings: Settings, ranks: Ranks, shrink_s: float = _SHRINK_S) -> None:
        self.settings = settings
        self.known = read_known_faults(settings)
        self.case_runner = CaseRunner(settings, ranks)
        self._shrink_left_s = shrink_s
        self._hangs = 0

    def run(self, check: Check) -> CheckResult:
        if self._hangs >= _MOST_HANGS:
            message = f"not run, after {_MOST_HANGS} checks had hung"
            return CheckResult(name=check.name, state="skipped", message=message)
        began = time.monotonic()
        outcome = CheckResult(name=check.name)
        listed = [fault for fault in self.known if matches(check.name, fault.check)]
        # A check that is listed must show its fault. Any other stays clear of all known faults.
        avoided = [] if listed else self.known
        designer = self._designer(check)
        loop = CaseLoop(check, case_runner=self.case_runner, designer=designer, outcome=outcome, avoided=avoided)
        try:
            failed = loop.run()
        except Unmodelled as unmodelled:
            message = f"the backend uses {unmodelled}, which cannot run on a CPU"
            return CheckResult(name=check.name, state="skipped", message=message, time_s=time.monotonic() - began)
        if failed:
            self._judge_failure(outcome, failed, listed)
        elif designer.unmet:
            outcome.state, outcome.message = "failed", designer.unmet
            _excuse_if_known(outcome, designer.unmet, listed)
        elif outcome.unjudged:
            outcome.state, outcome.message = "skipped", outcome.unjudged
        elif outcome.cases == outcome.untested:
            outcome.state = "skipped"
            outcome.message = "; ".join(outcome.notes[:3]) or "it has no case for this backend"
        elif listed and not self._is_promoted(check) and not _is_listed_by_chance(check, listed):
            outcome.state = "failed"
            outcome.message = (
                f"passes, but {self.settings.known_faults} lists it as a known fault ({listed[0].reason}):"
                f" remove or narrow the entry for {listed[0].check}"
            )
        outcome.time_s = time.monotonic() - began
        return outcome

    def _is_promoted(self, check: Check) -> bool:
        """Whether the tier has this check only for the backend's limits. A wide entry may not have had it in mind."""
        return check.promoted_from is not None and TIERS.index(check.promoted_from) > TIERS.index(self.settings.tier)

    def _judge_failure(self, outcome: CheckResult, failed: FailedCase, listed: Sequence[KnownFault]) -> None:
        case, failure = failed.case, failed.failure
        if _excuse_if_known(outcome, failure.message, listed):
            return
        if failure.kind == "hang":
            self._hangs += 1
        began = time.monotonic()
        try:
            reproducer = Minimiser(self.case_runner, case, failure, deadline=began + self._shrink_left_s / 4).minimise()
        except (Exception, SystemExit) as error:  # whatever goes wrong now, the check has failed
            outcome.note(f"the case was not shrunk: {describe_error(error)}")
            reproducer = Reproducer(case=case, failure=failure)
        self._shrink_left_s = max(0, self._shrink_left_s - (time.monotonic() - began))
        record_failure(outcome, reproducer, self.settings)

    def _designer(self, check: Check) -> Designer:
        return Designer(
            target=self.case_runner.target,
            seed=self.settings.seed,
            tier=self.settings.tier,
            memory_bytes=self.case_runner.memory_bytes,
            budget_s=check.share * self._budget_s(),
            fixed=dict(check.fixed),
        )

    def _budget_s(self) -> float:
        if self.case_runner.target.interpreted and self.settings.tier == "pr":
            return self.settings.budget or _INTERPRETED_PR_BUDGET_S
        return budget_s(self.settings)

    def precompiling(self, checks: Sequence[Check]) -> AbstractContextManager[None]:
        """Compile for a library that has a cache of its own now, and for native kernels while the block lasts."""
        compile_ahead(self.settings, self._cases_ahead(checks), self.case_runner.timeout_s)
        return precompiling(self.settings.backend, self.settings.placement, self._calls_ahead(checks))

    def _calls_ahead(self, checks: Sequence[Check]) -> Iterator[Call]:
        for check in checks:
            for case in self._first_cases(check, _PRECOMPILED_CASES):
                yield from _calls_of(case)

    def _cases_ahead(self, checks: Sequence[Check]) -> Iterator[Case]:
        """The checks' cases, without those that reach a known fault."""
        avoided = {edge for fault in self.known for edge in fault.avoid}
        for check in checks:
            for case in self._first_cases(check, _CASES_AHEAD_OF_A_SWEEP if check.share else _PRECOMPILED_CASES):
                if not avoided & edges_of(case, self.case_runner.target.nodes(case.config, case.ranks)):
                    yield case

    def _first_cases(self, check: Check, most: int) -> Iterator[Case]:
        """Those of them that the backend must get right. A drawn case is not known ahead."""
        if check.cases is None:
            return
        with suppress(Unfit):
            for case in islice(check.cases(self._designer(check)), most):
                if self.case_runner.expectation(case).owed == "right":
                    yield case


def _is_listed_by_chance(check: Check, listed: Sequence[KnownFault]) -> bool:
    """Whether it is a race check that only wide entries match, which may be older than the race checks."""
    return _is_race_check(check.name) and not any(fault.check.startswith("races") for fault in listed)


def _is_race_check(name: str) -> bool:
    return name.startswith("races/")


def _note_kernels_never_run(report: Report, kernels: list[str]) -> None:
    race_checks = [outcome for outcome in report.having("passed") if _is_race_check(outcome.name)]
    if kernels and race_checks:
        race_checks[-1].note(f"no race check ran these kernels: {', '.join(kernels)}")


def _excuse_if_known(outcome: CheckResult, message: str, listed: Sequence[KnownFault]) -> bool:
    """Mark `outcome` as known if a listed fault has this message."""
    fault = next((fault for fault in listed if fault.message in message), None)
    if fault:
        outcome.state = "known"
        outcome.message = fault.reason
        outcome.detail = message
    return fault is not None


def _calls_of(case: Case) -> Iterator[Call]:
    for round_ in case.rounds:
        aligned = round_.strides in ("dense", "columns")
        for tokens in round_.tokens:
            yield Call(config=case.config, ranks=case.ranks, tokens=tokens, aligned=aligned)


def run_checks(
    settings: Settings,
    progress: Progress | None = None,
    *,
    checks: Sequence[Check] | None = None,
    stop_early: bool = False,
    shrink_s: float = _SHRINK_S,
    needs_round_trip: bool = True,
) -> Report:
    """Run `checks`, or those that the settings choose, on ranks of their own."""
    began = time.monotonic()
    settings = resolve_settings(settings)
    if checks is None:
        checks = checks_of_backend(settings)
    report = Report(settings=settings, needs_round_trip=needs_round_trip)
    with Ranks(settings.ranks, settings.placement) as ranks:
        checker = Checker(settings, ranks, shrink_s)
        with checker.precompiling(checks):
            for check in checks:
                try:
                    outcome = checker.run(check)
                except JobError as error:  # the report must still be written, and name the ranks
                    outcome = CheckResult(name=check.name, state="failed", message=str(error))
                    stop_early = True
                except BaseException as error:
                    if isinstance(error, KeyboardInterrupt) or not report.having("failed"):
                        raise
                    # An earlier check's failure outranks this.
                    report.stopped = f"{check.name} could not run: {describe_error(error)}"
                    break
                report.outcomes.append(outcome)
                if progress:
                    progress(outcome, len(report.outcomes), len(checks))
                if stop_early and outcome.state == "failed":
                    break
    _note_kernels_never_run(report, checker.case_runner.race_judge.kernels_never_run)
    report.facts = checker.case_runner.facts
    # A backend may get a case right that is outside its limits.
    reached = {edge for outcome in report.outcomes for edge in outcome.edges}
    out_of_reach = edges_out_of_reach(checker.case_runner.target)
    report.out_of_reach = {edge: why for edge, why in out_of_reach.items() if edge not in reached}
    report.time_s = time.monotonic() - began
    return report
