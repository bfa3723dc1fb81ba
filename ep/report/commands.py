"""The commands that a report suggests after a case has not passed."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from ep.perf.gate.baselines import Baseline
from ep.perf.gate.compare import Outcome
from ep.perf.gate.verdict import RESHAPED, CaseVerdict, Cause
from ep.perf.names import backend_option
from ep.report.text import one_line

_MOST_NAMED_CASES = 4
_COMMIT = re.compile(r"[0-9a-f]{40}")
_WITH_REASON = ("--accept", "say why")


class Paths(NamedTuple):
    """The files that the suggested commands name."""

    results: Path | str = "results.json"
    baselines: Path | str | None = "perf_baselines"  # None: the run was judged against a base alone
    base: Path | str | None = None


DEFAULT_PATHS = Paths()


def next_commands(worst: CaseVerdict, cases: list[CaseVerdict], paths: Paths) -> dict[str, str]:
    """By label: how to time `worst` again and, where that would settle it, how to update the baselines of `cases`."""
    lines = {"Rerun": _rerun(worst, paths)}
    if bisect := _bisect(worst):
        lines["Bisect"] = bisect
    folder = str(paths.baselines or DEFAULT_PATHS.baselines)
    update = ["ep", "baseline", "update", str(paths.results), "--baselines", folder]
    awaits_acceptance = worst.outcome != Outcome.FAILED and any(case.needs_acceptance for case in cases)
    if _is_slower(worst) or awaits_acceptance:
        lines["Accept"] = shlex.join([*update, *_accept_options(cases)])
    elif worst.outcome == Outcome.MISSING:
        lines["Retire"] = shlex.join([*update, "--prune", *_WITH_REASON])
    elif worst.outcome == Outcome.NO_BASELINE:
        lines["Record"] = shlex.join([*update, *_record_options(cases)])
    return {label: one_line(line) for label, line in lines.items()}


def _accept_options(cases: list[CaseVerdict]) -> list[str]:
    acceptable = [case for case in cases if _is_slower(case) or case.needs_acceptance]
    # With no case named, an acceptance covers those that are slower than their stored baseline.
    covered_by_default = all(
        case.stored and case.stored.outcome == Outcome.REGRESSION and not case.needs_acceptance for case in acceptable
    )
    return [*_case_options(acceptable, may_omit=covered_by_default), *_WITH_REASON]


def _record_options(cases: list[CaseVerdict]) -> list[str]:
    new = [case for case in cases if case.outcome == Outcome.NO_BASELINE]
    if any(RESHAPED in case.labels for case in new):  # these replace baselines, which takes a reason
        return [*_case_options(new, may_omit=False), *_WITH_REASON]
    return _case_options(new, may_omit=len(new) == len(cases))


def _rerun(case: CaseVerdict, paths: Paths) -> str:
    only = ["--case", case.case] if case.case.strip("*") else []
    if case.imported:
        gate = ["ep", "gate", str(paths.results)]
        if paths.baselines:
            gate += ["--baselines", str(paths.baselines)]
        if paths.base:
            gate += ["--base", str(paths.base)]
        return f"{shlex.join(gate + only)}  # after you have timed it again and imported all its launches"
    bench = ["ep", "bench", "--backend", backend_option(case.backend), *only]
    if case.measurement and (ranks := case.measurement.settings.get("ranks")):
        bench += ["--ranks", str(ranks)]
    # Not results.json, which the command that accepts the change reads.
    return shlex.join([*bench, "--out", "rerun.json"])


def _bisect(case: CaseVerdict) -> str | None:
    """For a slowdown that came at some time since the stored baseline's commit."""
    if case.imported or not _is_slower(case) or not isinstance(case.reference, Baseline):
        return None
    commit = _COMMIT.match(case.reference.commit or "")
    if commit is None:
        return None
    backend = backend_option(case.backend)
    return shlex.join(["ep", "bisect", "--good", commit[0][:12], "--backend", backend, "--case", case.case])


def _is_slower(case: CaseVerdict) -> bool:
    # A sick runner's cases are inconclusive with no deciding reference, and their times must not be accepted.
    both_sides_miss_baseline = case.cause == Cause.RUNNER and case.against == "stored"
    return case.outcome == Outcome.REGRESSION or both_sides_miss_baseline


def _case_options(cases: list[CaseVerdict], *, may_omit: bool) -> list[str]:
    """A --case for each case. A long list is left out if the command means the same without it."""
    if may_omit and len(cases) > _MOST_NAMED_CASES:
        return []
    options = []
    for name in dict.fromkeys(case.case for case in cases):
        options += ["--case", name]
    return options
