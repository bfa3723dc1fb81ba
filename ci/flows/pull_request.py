"""The jobs around a pull request's legs: which to run, whether a fork's may, and whether all passed."""

import json
import os
from pathlib import Path

from flows import github
from flows.commands import FAILED, PASSED, WORDS, FlowError
from flows.comment import update_comment
from flows.leg import limit_minutes, read_legs, with_absent
from flows.pickup import probe_matrix
from flows.runner_types import RunnerType, find_type, read_file
from flows.weakening import refuse_weakening

FORK_ENVIRONMENT = "gpu-forks"
_SPARE_MINUTES = 15  # the leg stops itself first, so that its files are still uploaded


def check(path: Path) -> int:
    """Read the runners file, and nothing from git or GitHub."""
    print(f"{path} enables {', '.join(runner.name for runner in _enabled(path))}.")
    return PASSED


def plan(path: Path, mode: str, only: str) -> int:
    """Set the outputs `matrix`, `probes` and `needs-approval`. A type that is named runs even if it is disabled."""
    chosen = [find_type(path, only)] if only else _enabled(path)
    if mode == "baseline" and not all(runner.gpus_per_node for runner in chosen):
        raise FlowError("a type with no GPU is not timed, so it has no baseline")
    if not any(runner.gpus_per_node for runner in chosen):
        github.annotate("warning", f"{path} enables no GPU runner type, so speed is not checked")
    if mode == "pr":
        _refuse_weakening_early(path)
    matrix = [
        {"name": runner.name, "labels": runner.labels, "minutes": limit_minutes(runner, mode) + _SPARE_MINUTES}
        for runner in chosen
    ]
    github.set_output("matrix", matrix)
    github.set_output("probes", probe_matrix(chosen))
    github.set_output("needs-approval", _is_from_a_fork() and any(runner.self_hosted for runner in chosen))
    github.log(json.dumps(matrix))
    return PASSED


def _enabled(path: Path) -> list[RunnerType]:
    if enabled := read_file(path).enabled:
        return enabled
    raise FlowError(f"{path} enables no runner type, so nothing would be checked")


def _refuse_weakening_early(path: Path) -> None:
    """This only saves the wait for the legs: `required` compares again, and cannot pass without the base."""
    try:
        base = github.base_commit()
    except FlowError as error:
        github.annotate("warning", f"The runner types were not compared with the base's: {error}")
        return
    if base:
        refuse_weakening(path, base)


def _is_from_a_fork() -> bool:
    details = github.event()
    request = details.get("pull_request")
    if not request:
        return False
    # The repository of a fork that was deleted is null.
    return (request["head"]["repo"] or {}).get("id") != details["repository"]["id"]


def approved() -> int:
    """GitHub creates a missing environment with no reviewers and lets the job through, so look for a real approval."""
    if not _is_from_a_fork():
        return PASSED
    # On most plans a private repository's environments cannot have reviewers. A re-run stands in for their approval:
    # it takes write access, and runs the same commit.
    private = github.event()["repository"].get("private")
    if private and int(os.environ.get("GITHUB_RUN_ATTEMPT", "1")) > 1:
        github.log(f"Approved by {os.environ.get('GITHUB_TRIGGERING_ACTOR')}, who started this run again.")
        return PASSED
    for review in github.api(f"actions/runs/{os.environ['GITHUB_RUN_ID']}/approvals"):
        if review["state"] == "approved" and any(place["name"] == FORK_ENVIRONMENT for place in review["environments"]):
            return PASSED
    if private:
        advice = "someone with write access approves it by reading the change and choosing Re-run failed jobs"
    else:
        advice = f"give the environment {FORK_ENVIRONMENT} required reviewers, and re-run the failed jobs"
    raise FlowError(f"nobody approved this fork's code: {advice}", FAILED)


def required(needs: str, runners: Path, folder: Path | None) -> int:
    """Pass only if every job did. GitHub itself counts a skipped job as a success.

    A job of many legs also succeeds when some were skipped, so with `folder` each enabled type must show its record.
    """
    try:
        results = {name: job["result"] for name, job in json.loads(needs).items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FlowError("give the workflow's toJSON(needs)") from None
    rows = list(results.items())
    unpassed = [f"{name} ({result})" for name, result in rows if result != "success"]
    if folder:
        legs = with_absent(read_legs(folder), _enabled(runners), folder)
        try:
            if base := github.base_commit():
                refuse_weakening(runners, base)
        except FlowError:
            update_comment(legs, alone=True, verdict="The required check failed, whatever the legs say.")
            raise
        for leg in legs:
            result = WORDS[leg.status] + (": it left no record" if leg.absent else "")
            rows.append((f"leg {leg.name}", result))
            if leg.status != PASSED:
                unpassed.append(f"leg {leg.name} ({result})")
        verdict = "Not every job passed." if unpassed or not results else "Every job passed."
        update_comment(legs, alone=True, verdict=verdict)
    github.add_summary("\n".join(["| Job | Result |", "|---|---|", *(f"| {job} | {result} |" for job, result in rows)]))
    if unpassed or not results:
        raise FlowError(f"not every job passed: {', '.join(unpassed) or 'none ran'}", FAILED)
    github.log(f"Passed: {', '.join(job for job, _ in rows)}")
    return PASSED
