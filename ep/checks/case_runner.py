"""Send one case to the ranks, and say whether the backend gave what it owed."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from ep.backends import load
from ep.backends.hooks import has_native_kernels, has_preload
from ep.checks.case import Case
from ep.checks.expectation import Expectation, Target, expectation
from ep.checks.on_rank.scripts import RankResult, find_gpus, preload, run_case
from ep.checks.on_rank.verifier import WrongResult
from ep.checks.races.judge import RaceJudge
from ep.contract.errors import PeerError, Status, UnavailableError
from ep.contract.limits import Limits
from ep.contract.printable import storable
from ep.interpreter import Unmodelled
from ep.ranks import RankError, Ranks
from ep.ranks.worker_pool import START_TIMEOUT_S
from ep.settings import Settings
from ep.verify.compare import Mismatch
from ep.verify.round_trip import topology_of

_TIMEOUT_S = {"cpu": 20.0, "gpu": 60.0}
_USUAL_CPU_RANKS, _USUAL_CPU_TOKENS = 4, 2000  # a larger case gets a longer timeout
_FIRST_GPU_CASE_FACTOR = 5  # some libraries build themselves on first use
_RECORDING_FACTOR = 3  # under the race checker, whose ranks take turns
_MARGIN_S = 3.0  # a backend's own timeout says more than ours, so it goes first


@dataclass(frozen=True)
class CaseFailure:
    kind: Literal["wrong", "exception", "crash", "hang", "race"]
    message: str
    detail: str = ""
    raised: str = ""  # if a rank raised: the error's type and message, without the rank and the phase
    error_class: str = ""
    identifies_row: bool = False  # the message says what the wrong row holds


@dataclass(frozen=True, kw_only=True)
class CaseResult:
    failure: CaseFailure | None = None
    refusal: str | None = None
    time_s: float = 0.0
    unjudged: str | None = None  # why the race checker can say nothing of the case
    ends_check: bool = False  # it could say no more of the check's other cases


def hang_timeout_s(settings: Settings, limits: Limits) -> float:
    usual_s = _TIMEOUT_S["cpu" if settings.placement == "cpu" else "gpu"]
    if limits.compiles_each_shape:
        usual_s *= 2
    return settings.timeout or usual_s


class CaseRunner:
    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self.settings, self.ranks = settings, ranks
        self.facts: dict[str, str] = {}
        limits = load(settings.backend).limits
        ranks.resize(settings.ranks)
        gpus = ranks.run(find_gpus)
        self.memory_bytes = min(of_rank.memory_bytes for of_rank in gpus)
        self.most_ranks = ranks.most(gpus[0].visible)
        topology = ranks.run(topology_of)[0]
        self.target = Target(
            limits=limits,
            ranks=settings.ranks,
            placement=settings.placement,
            ranks_per_node=settings.ranks_per_node,
            hosts=topology.hosts,
            nvlink_domains=topology.nvlink_domains,
            native_kernels=has_native_kernels(load(settings.backend)),
        )
        on_cpu = settings.placement == "cpu"
        self.timeout_s = hang_timeout_s(settings, limits)
        self._next_timeout_factor = 1 if on_cpu or settings.timeout else _FIRST_GPU_CASE_FACTOR
        self._in_sub_groups = False
        self._preloads = has_preload(load(settings.backend))
        self.race_judge = RaceJudge(settings.backend, limits, ranks)

    def expectation(self, case: Case) -> Expectation:
        ranks = case.world_ranks
        if ranks > self.most_ranks:
            return Expectation("nothing", f"it needs {ranks} ranks, and there can be {self.most_ranks} here")
        if ranks != self.target.ranks and self.target.hosts > 1:
            return Expectation("nothing", f"it needs {ranks} ranks, and the job has {self.target.ranks}")
        return expectation(case, self.target)

    def judge(self, case: Case, timeout_s: float | None = None, *, margin_s: float = _MARGIN_S) -> CaseResult:
        expected = self.expectation(case)
        timeout_s = (timeout_s or self.timeout_s) * self._slowness(case)
        limit_s = timeout_s * self._next_timeout_factor + margin_s
        self._next_timeout_factor = 1
        sent = replace(case, config=replace(case.config, timeout_s=timeout_s))
        may_refuse = expected.owed != "right"

        if self._in_sub_groups != (case.world != "whole"):
            self._in_sub_groups = not self._in_sub_groups
            self.ranks.stop()  # a library may rightly serve only one group in the life of a process
        self.ranks.resize(case.world_ranks)
        if self._preloads:
            with suppress(RankError):  # the case will meet the same error, and report it
                self.ranks.run(preload, self.settings.backend, timeout_s=START_TIMEOUT_S)
        self.ranks.start()
        if case.races != "off":
            return self._judge_races(case, expected, limit_s * _RECORDING_FACTOR)
        began = time.monotonic()
        try:
            results = self.ranks.run(
                run_case, self.settings.backend, sent, may_refuse, timeout_s=limit_s, per_phase=True
            )
        except RankError as error:
            if error.reply and error.reply.raised_a(Unmodelled):
                raise Unmodelled(error.reply.error_message) from None
            if error.status == Status.UNJUDGED:
                raise UnavailableError(str(error)) from None
            timed_out = time.monotonic() - began >= timeout_s
            return CaseResult(failure=_failure_from(error, expected, timed_out=timed_out))
        time_s = time.monotonic() - began

        results = [result for result in results if not result.idle]
        refusals = [result.refusal for result in results if result.refusal]
        only_some_refused = 0 < len(refusals) < len(results)
        if only_some_refused or any(result.out_of_step for result in results):
            self.ranks.stop()
        self.facts = self.facts or results[0].facts
        problem = self._problem(case, results, expected)
        cause = _first_wrong_result(results)
        identifies_row = cause is not None and cause.identifies_row
        return CaseResult(
            failure=CaseFailure("wrong", storable(problem), identifies_row=identifies_row) if problem else None,
            refusal=refusals[0] if refusals else None,
            time_s=time_s,
        )

    def _judge_races(self, case: Case, expected: Expectation, limit_s: float) -> CaseResult:
        began = time.monotonic()
        verdict = self.race_judge.judge(case, limit_s)
        result = CaseResult(time_s=time.monotonic() - began)
        if verdict.report:
            return replace(result, failure=CaseFailure("race", storable(verdict.report)))
        if verdict.unjudged:
            return replace(result, unjudged=verdict.unjudged, ends_check=True)
        if verdict.error is None:
            wrong = min((each.wrong_result for each in verdict.results if each.wrong_result), default=None)
            if wrong is None:
                return result
            message = f"{wrong.message}; this was with one rank far ahead, and blocks in a shuffled order"
            return replace(result, failure=CaseFailure("wrong", storable(message)))
        if verdict.error.status == Status.UNJUDGED:
            raise UnavailableError(str(verdict.error))
        # An error counts only if it is not the checker's own doing. Without the checker, a CPU has no side streams.
        rounds = [replace(round_, call="split") if round_.call == "stream" else round_ for round_ in case.rounds]
        unrecorded = self.judge(replace(case, races="off", rounds=tuple(rounds)))
        if unrecorded.failure:
            return unrecorded
        if rounds != list(case.rounds):
            without_streams = self.judge(replace(case, rounds=tuple(rounds)))
            if without_streams.failure or without_streams.unjudged:
                return without_streams
            return replace(result, unjudged=f"a call on a side stream cannot run on a CPU: {verdict.error}")
        return replace(
            result, unjudged=f"the backend cannot run under the race checker: {verdict.error}", ends_check=True
        )

    def _slowness(self, case: Case) -> float:
        """A factor for the timeout. On a CPU the ranks share the cores, and the kernels are interpreted."""
        if self.target.placement != "cpu":
            return 1
        most_tokens = max(sum(round_.tokens) for round_ in case.rounds)
        return max(1, case.world_ranks / _USUAL_CPU_RANKS, most_tokens / _USUAL_CPU_TOKENS)

    def _problem(self, case: Case, results: list[RankResult], expected: Expectation) -> str | None:
        """What is wrong with a case from which every rank has returned."""
        refused = [result for result in results if result.refusal]
        if expected.owed == "refusal":
            if accepting_ranks := [rank for rank, result in enumerate(results) if not result.refusal]:
                return f"rank {accepting_ranks[0]} accepted {expected.why}, wanted an error"
            if case.config.num_qps == 0 and any(result.built for result in results):
                return f"construction accepted {expected.why}; only a later call raised {refused[0].refusal}"
        unclean = [result.refusal for result in refused if not result.refused_with_ep_error]
        if unclean and self.target.limits.checks_input:
            return f"not refused cleanly ({expected.why}): raised {unclean[0]}, wanted ep.Error"
        cause = _first_wrong_result(results)
        if cause is None:
            return None
        if expected.owed == "right":
            return cause.message
        return f"neither right nor refused ({expected.why}): {cause.message}"


def _first_wrong_result(results: list[RankResult]) -> WrongResult | None:
    return min((result.wrong_result for result in results if result.wrong_result), default=None)


def _failure_from(error: RankError, expected: Expectation, *, timed_out: bool) -> CaseFailure:
    reply = error.reply
    if reply and reply.raised_a(Mismatch):
        return CaseFailure("wrong", storable(reply.error_message))
    message = str(error)
    if expected.owed != "right":
        message = f"not refused cleanly ({expected.why}): {message}"
    # The backend's own bounded wait has run out, just before ours would have.
    gave_up_waiting = timed_out and reply is not None and reply.raised_a(PeerError)
    failure = CaseFailure("hang" if gave_up_waiting else error.kind, storable(message), error.detail)
    if reply and failure.kind == "exception":
        return replace(failure, raised=reply.raised or "", error_class=reply.error_classes[0])
    return failure
