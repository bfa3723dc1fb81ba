"""Tests commits for a slower case, with the gate's statistics and tolerances."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ep.perf.bisect.commits import Commits, tree_of
from ep.perf.bisect.evidence import Difference, UntestableError
from ep.perf.gate.compare import MIN_LAUNCHES, Comparison, Outcome, compare, significance, usual_us
from ep.perf.gate.differences import shape_changes
from ep.perf.gate.judge import ROUNDS
from ep.perf.gate.tolerances import Tolerance
from ep.perf.measure.bench import WORKLOAD_TIMEOUT_S, RankSetup
from ep.perf.results import Key, Measurement
from ep.perf.sides.side_bench import SideBench
from ep.perf.sides.worktrees import Trees, rank_python
from ep.workloads.cases import TimedWorkload

_COMPARISONS = 4  # that can blame a commit in a usual search, and so share the gate's rate of false alarms
_CLEARLY_GOOD_SHARE = 0.25  # of the change between the ends
_PROBE_ROUNDS = 4
_OUTCOMES: dict[Outcome, Literal["worse", "unsure"]] = {Outcome.REGRESSION: "worse", Outcome.INCONCLUSIVE: "unsure"}


@dataclass(kw_only=True)
class SlowTester:
    commits: Commits
    key: Key
    setup: RankSetup
    workloads: Sequence[TimedWorkload]
    runner: str
    tolerance: Tolerance
    launches: int
    progress: Callable[[str], None]
    _benches: dict[str, SideBench] = field(default_factory=dict)
    _ends_us: dict[tuple[str, str], tuple[list[float], list[float]]] = field(default_factory=dict)
    _first: Measurement | None = None

    def __post_init__(self) -> None:
        self.commits.before_removal = self._close_bench

    def close(self) -> None:
        for commit in list(self._benches):
            self._close_bench(commit)

    def _close_bench(self, commit: str) -> None:
        if bench := self._benches.pop(commit, None):
            bench.close()

    def compare(self, earlier: str, later: str) -> Difference:
        before_us: list[float] = []
        after_us: list[float] = []
        for round_ in range(1, ROUNDS + 1):
            self._alternate({earlier: before_us, later: after_us})
            found = self._compare(before_us, after_us, significance(_COMPARISONS, round_))
            if found.outcome != Outcome.INCONCLUSIVE:
                break
            self.progress(f"{found.change_percent:+.2f}% is not clear from {len(after_us)} launches: measuring again")
        self._ends_us[earlier, later] = before_us, after_us
        return _as_difference(found)

    def is_bad(self, commit: str, good: str, bad: str) -> bool:
        if (good, bad) not in self._ends_us:  # the search has been resumed
            ends_us: dict[str, list[float]] = {good: [], bad: []}
            self._alternate(ends_us)
            self._ends_us[good, bad] = ends_us[good], ends_us[bad]
        good_us, bad_us = self._ends_us[good, bad]
        whole_percent = 100 * (usual_us(bad_us) / usual_us(good_us) - 1)
        times_us: list[float] = []
        for _ in range(_PROBE_ROUNDS):
            times_us += [self._launch(commit) for _ in range(max(MIN_LAUNCHES, len(times_us) // 2))]
            found = self._compare(good_us, times_us, significance(1))
            if found.outcome != Outcome.INCONCLUSIVE:
                return found.outcome == Outcome.REGRESSION
            assert found.interval_percent
            if not found.over_tolerance and found.interval_percent[1] < _CLEARLY_GOOD_SHARE * whole_percent:
                return False
        return found.change_percent > whole_percent / 2

    def _compare(self, before_us: list[float], after_us: list[float], level: float) -> Comparison:
        percent, floor_us = self.tolerance.same_runner_percent, self.tolerance.floor_us
        return compare(before_us, after_us, percent=percent, floor_us=floor_us, level=level)

    def _alternate(self, times_us: dict[str, list[float]]) -> None:
        """AB BA AB, so that a runner's drift favours neither."""
        for launch in range(self.launches):
            for commit in reversed(times_us) if launch % 2 else times_us:
                times_us[commit].append(self._launch(commit))

    def bench(self, commit: str) -> SideBench:
        self.commits.prepare(commit)
        if commit not in self._benches:
            checkout = self.commits.checkout
            self._benches[commit] = SideBench(
                side="base",
                trees=Trees(checkout=checkout, candidate=checkout, base=tree_of(commit)),
                python=rank_python(commit),
                setups={self.key[0]: self.setup},
                workloads=self.workloads,
                runner=self.runner,
                commit=commit,
            )
        return self._benches[commit]

    def _launch(self, commit: str) -> float:
        bench = self.bench(commit)
        bench.deadline = self.commits.deadline
        results = bench.launch([self.key], "")
        if not results.measurements:
            self._close_bench(commit)
            self.commits.left_s(WORKLOAD_TIMEOUT_S)  # a launch that the budget cut short says nothing about the commit
            raise UntestableError(commit, results.failures[0].message if results.failures else bench.skipped[self.key])
        (measurement,) = results.measurements
        self._first = self._first or measurement
        if shapes := shape_changes(self._first, measurement):
            raise UntestableError(commit, f"its case is other work: {', '.join(shapes)}")
        return measurement.launches_us[0]


def _as_difference(found: Comparison) -> Difference:
    assert found.interval_percent
    low, high = found.interval_percent
    text = (
        f"{found.reference_us:.5g} -> {found.measured_us:.5g} us, {found.change_percent:+.2f}% (95% interval {low:+.2f}"
        f" to {high:+.2f}%, {found.launches} launches of each; the tolerance is {found.tolerance_percent:.2f}%)"
    )
    if found.intermittent:
        text += f"; {found.slow_launches} launches were far slower than the rest"
    return Difference(
        outcome=_OUTCOMES.get(found.outcome, "same"),
        text=text,
        change_percent=found.change_percent,
        interval_percent=found.interval_percent,
    )
