"""The jobs around a pull request's legs: which to run, whether a fork's may, and whether all passed."""

import json
import os
from pathlib import Path

from flows import github
from flows.commands import FAILED, PASSED, FlowError, git, run
from flows.leg import limit_minutes
from flows.runner_types import RunnerType, find_type, parse_types, read_types

FORK_ENVIRONMENT = "gpu-forks"
_SPARE_MINUTES = 15  # the leg stops itself first, so that its files are still uploaded


def plan(path: Path, mode: str, only: str) -> int:
    """Set the output `matrix`. A type that is named runs even if it is disabled."""
    chosen = [find_type(path, only)] if only else [runner for runner in read_types(path).values() if runner.enabled]
    if not chosen:
        raise FlowError(f"{path} enables no runner type, so nothing would be checked")
    if mode == "baseline" and not all(runner.gpus_per_node for runner in chosen):
        raise FlowError("a type with no GPU is not timed, so it has no baseline")
    if not any(runner.gpus_per_node for runner in chosen):
        github.annotate("warning", f"{path} enables no GPU runner type, so speed is not checked")
    if mode == "pr":
        _warn_of_weaker_gates(path, chosen)
    matrix = [
        {"name": runner.name, "labels": runner.labels, "minutes": limit_minutes(runner, mode) + _SPARE_MINUTES}
        for runner in chosen
    ]
    github.set_output("matrix", matrix)
    print(json.dumps(matrix))
    return PASSED


def _warn_of_weaker_gates(path: Path, chosen: list[RunnerType]) -> None:
    if not (base := github.base_commit()):
        return
    try:
        before = parse_types(git("show", f"{base}:./{os.path.relpath(path)}").stdout.encode(), base)
    except FlowError:  # this change adds or repairs the file
        return
    gating = {runner.key for runner in chosen if not runner.provisional}
    for runner in before.values():
        if runner.enabled and not runner.provisional and runner.key not in gating:
            github.annotate("warning", f"This change stops gating speed on {runner.name} ({runner.key}).")


def approved() -> int:
    """GitHub creates a missing environment with no reviewers and lets the job through, so look for a real approval."""
    details = github.event()
    request = details.get("pull_request")
    if not request or (request["head"]["repo"] or {}).get("id") == details["repository"]["id"]:
        return PASSED
    address = f"repos/{os.environ['GITHUB_REPOSITORY']}/actions/runs/{os.environ['GITHUB_RUN_ID']}/approvals"
    for review in json.loads(run("gh", "api", address).stdout):
        if review["state"] == "approved" and any(place["name"] == FORK_ENVIRONMENT for place in review["environments"]):
            return PASSED
    raise FlowError(f"nobody approved this fork's code: give the environment {FORK_ENVIRONMENT} reviewers", FAILED)


def required(needs: str) -> int:
    """Pass only if every job did. GitHub itself counts a skipped job as a success."""
    try:
        results = {name: job["result"] for name, job in json.loads(needs).items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FlowError("give the workflow's toJSON(needs)") from None
    github.add_summary(
        "\n".join(["| Job | Result |", "|---|---|", *map("| {0[0]} | {0[1]} |".format, results.items())])
    )
    unpassed = [f"{name} ({result})" for name, result in results.items() if result != "success"]
    if unpassed or not results:
        raise FlowError(f"not every job passed: {', '.join(unpassed) or 'none ran'}", FAILED)
    print(f"Passed: {', '.join(results)}")
    return PASSED
