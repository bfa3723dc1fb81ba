"""Send one check's cases to the ranks, until one fails or the check's time is spent."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import hypothesis

from ep.checks.case import Case
from ep.checks.case_runner import CaseFailure, CaseResult, CaseRunner
from ep.checks.catalog.design import Check, Designer, Unfit
from ep.checks.edges import REFUSAL_EDGES, edges_of, rounds_with_rows, verified_edges
from ep.checks.expectation import Expectation
from ep.checks.known import KnownFault
from ep.checks.outcome import CheckResult
from ep.interpreter import Unmodelled

_MOST_DRAWN_CASES = {"smoke": 20, "pr": 500, "nightly": 10**6}
# The other scripts do not compare their results with the oracle.
_ROUND_TRIP_SCRIPTS = ("rounds", "gradients", "closed", "lone-close", "cycles", "killed-rank", "old-counters")


@dataclass(frozen=True)
class FailedCase:
    case: Case
    failure: CaseFailure


class _Stop(BaseException):
    """Ends a check. It is no Exception, so that Hypothesis lets it through and does not run the case again."""

    def __init__(self, failed: FailedCase | None = None, unmodelled: Unmodelled | None = None) -> None:
        self.failed, self.unmodelled = failed, unmodelled


class CaseLoop:
    """Counts and notes go into `outcome`. Cases that reach an edge of an `avoided` fault are left out."""

    def __init__(
        self,
        check: Check,
        *,
        case_runner: CaseRunner,
        designer: Designer,
        outcome: CheckResult,
        avoided: Sequence[KnownFault],
    ) -> None:
        self._check = check
        self._case_runner = case_runner
        self._designer = designer
        self._outcome = outcome
        self._avoided = avoided
        self._began = time.monotonic()
        self._start_up_s = 0.0  # starting the ranks does not count against the check's time
        # The first cases that Hypothesis draws have no token. A property must not pass on those alone.
        self._awaits_rows = check.strategy is not None

    def run(self) -> FailedCase | None:
        check, designer = self._check, self._designer
        failed = None
        try:
            if check.strategy:
                designer.config()  # raises Unfit here, and not inside Hypothesis, if no config suits the backend
                self._run_drawn(check.strategy(designer))
            if check.cases:
                for case in check.cases(designer):
                    self._run_case(case)
        except Unfit as unfit:
            self._outcome.note(str(unfit))
        except _Stop as stop:
            if stop.unmodelled:
                raise stop.unmodelled from None
            failed = stop.failed
        for reason in designer.unfit:
            self._outcome.note(reason)
        return failed

    def _run_drawn(self, cases: hypothesis.strategies.SearchStrategy[Case]) -> None:
        settings = self._case_runner.settings

        @hypothesis.seed(settings.seed)
        @hypothesis.settings(
            max_examples=_MOST_DRAWN_CASES[settings.tier],
            phases=[hypothesis.Phase.generate],
            database=None,
            deadline=None,
            derandomize=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(cases)
        def holds(case: Case) -> None:
            self._run_case(case)

        holds()

    def _run_case(self, case: Case) -> None:
        case_runner, outcome = self._case_runner, self._outcome
        if self._is_out_of_time():
            outcome.note(f"stopped after its {self._designer.budget_s:.0f} s of the time budget")
            raise _Stop
        expected = case_runner.expectation(case)
        if expected.owed == "nothing":
            outcome.note(expected.why)
            return
        edges = edges_of(case, case_runner.target.nodes(case.config, case.ranks))
        if avoided := [fault for fault in self._avoided if edges.intersection(fault.avoid)]:
            reached = {edge for fault in avoided for edge in edges.intersection(fault.avoid)}
            outcome.avoided = sorted(reached.union(outcome.avoided))
            outcome.note(f"left out cases that reach a known fault: {avoided[0].reason}")
            return

        asked_at = time.monotonic()
        for _ in range(self._check.attempts):
            try:
                result = case_runner.judge(case)
            except Unmodelled as unmodelled:
                raise _Stop(unmodelled=unmodelled) from None
            if result.failure:
                break
        if outcome.cases == 0:
            self._start_up_s = time.monotonic() - asked_at - result.time_s
        if result.unjudged:
            outcome.unjudged = result.unjudged
            if result.ends_check:
                raise _Stop
            return
        self._count(case, expected, edges, result)
        if result.failure:
            raise _Stop(FailedCase(case, result.failure))
        if self._awaits_rows and rounds_with_rows(case):
            self._awaits_rows = False
        self._designer.pace_s = result.time_s / case.trips

    def _is_out_of_time(self) -> bool:
        if not self._check.share or self._outcome.cases < 2 or self._awaits_rows:
            return False
        return time.monotonic() - self._began - self._start_up_s > self._designer.budget_s

    def _count(self, case: Case, expected: Expectation, edges: set[str], result: CaseResult) -> None:
        outcome = self._outcome
        outcome.cases += 1
        wants_result = not self._check.tests_refusals and expected.owed != "refusal"
        if result.refusal and wants_result:
            outcome.untested += 1
        if result.failure:
            return
        if case.races != "off":  # a stand-in for a GPU reaches none of its edges
            outcome.trips += case.trips if case.compares_results else 0
            return

        if not result.refusal:
            outcome.edges.update(verified_edges(case, self._case_runner.target.nodes(case.config, case.ranks)))
        elif not wants_result:
            outcome.edges.update(edges & REFUSAL_EDGES)
        if result.refusal:
            outcome.refused += 1
            if expected.owed == "either":
                outcome.note(f"refused cleanly: {expected.why}")
        elif case.script in _ROUND_TRIP_SCRIPTS:
            outcome.trips += case.trips
