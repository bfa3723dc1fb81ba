"""One leg of a workflow: the suite on one runner type, and the record that later jobs read."""

import hashlib
import json
import os
import platform
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from flows import github
from flows.commands import CI, FAILED, PASSED, UNJUDGED, WORDS, FlowError, head_commit
from flows.culprit import name_culprit
from flows.launch import launch
from flows.runner_types import RunnerType

MODES = {
    "pr": ["--tier=pr"],
    "nightly": ["--tier=nightly"],
    # The old baseline must not stop the run that is to replace it.
    "baseline": ["--tier=smoke", "--launches=10"],
}
_NIGHTLY_TIMES_LONGER = 4
_RECORD = "leg.json"


@dataclass(kw_only=True)
class Leg:
    name: str
    status: int
    folder: Path
    commit: str = ""  # the one that was checked out
    absent: bool = False  # it was skipped, cancelled or never started, and left no record

    @property
    def summary(self) -> str:
        path = self.folder / "summary.md"
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def limit_minutes(runner: RunnerType, mode: str) -> int:
    return runner.timeout_minutes * (_NIGHTLY_TIMES_LONGER if mode == "nightly" else 1)


def prepare(runner: RunnerType, mode: str) -> int:
    """The action's first step, and the only one with a token: fetch the base commit, and name the caches."""
    if mode == "pr":
        try:
            github.base_commit()
        except FlowError as error:  # the leg tries again, and records the failure
            github.log(str(error))
    github.set_output("name", runner.name)
    if not (os.environ.get("EP_VENV") or os.environ.get("EP_PYTHON")):
        # hashFiles sees only the caller's workspace, and these files are the action's.
        pins = (CI / "python").read_bytes() + (CI / "requirements.txt").read_bytes()
        parts = ["ep-pip", platform.machine(), platform.python_version(), hashlib.sha256(pins).hexdigest()]
        github.set_output("pip-key", "-".join(parts))
    return PASSED


def run_leg(runner: RunnerType, mode: str, out: Path, options: list[str]) -> int:
    _empty(out)
    leg = Leg(name=runner.name, status=UNJUDGED, folder=out, commit=head_commit())
    _write_record(leg)
    arguments = ["suite", f"--out={out.resolve()}", *runner.suite_options(), *MODES[mode], *options]
    if runner.provisional or mode == "baseline":
        arguments.append("--provisional")
    trouble = ""
    deadline = time.monotonic() + 60 * limit_minutes(runner, mode)
    try:
        # A CPU times nothing, but the suite still compares what the change checks with what the base did.
        if mode == "pr" and (base := github.base_commit()):
            arguments.append(f"--base-ref={base}")
        leg.status = launch(runner, arguments, 60 * limit_minutes(runner, mode))
    except (FlowError, OSError) as error:
        trouble = str(error)
    # salloc, pip and Python all exit 1 for reasons of their own. Only the suite's report can blame the code.
    if not leg.summary and leg.status in (PASSED, FAILED):
        leg.status, trouble = UNJUDGED, f"it ended with status {leg.status} and wrote no report; the log says why"
    _write_record(leg)
    if mode == "nightly" and leg.status == FAILED:
        name_culprit(runner, out, options, left_s=deadline - time.monotonic())

    heading = f"{runner.name}: {WORDS[leg.status]}"
    if runner.provisional and runner.gpus_per_node:
        heading += " (provisional: speed does not block)"
    github.add_summary("\n\n".join([f"## {heading}", github.fenced(trouble) if trouble else "", leg.summary]))
    github.set_output("status", leg.status)
    if leg.status == PASSED:
        github.log(heading)
    else:
        github.annotate("error", f"{heading}: {trouble}" if trouble else heading)
    return leg.status


def read_legs(folder: Path) -> list[Leg]:
    """The legs of the commit that is checked out, whose files were downloaded into `folder`."""
    legs, commit = [], head_commit()
    for path in sorted(folder.rglob(_RECORD)):
        try:
            leg = _read_record(path)
        except (ValueError, LookupError, TypeError) as error:
            github.annotate("warning", f"{path} is damaged, and was left out: {error!r}")
            continue
        if leg.commit in ("", commit):
            legs.append(leg)
        else:
            github.annotate("warning", f"{path} is the record of the commit {leg.commit}, and was left out")
    return legs


def with_absent(legs: list[Leg], expected: list[RunnerType], folder: Path) -> list[Leg]:
    came = {leg.name for leg in legs}
    names = [runner.name for runner in expected if runner.name not in came]
    return [*legs, *(Leg(name=name, status=UNJUDGED, folder=folder / name, absent=True) for name in names)]


def _read_record(path: Path) -> Leg:
    record = json.loads(path.read_bytes())
    if (record["format"], record["version"]) != ("ep-leg", 1):
        raise ValueError("it is not version 1 of ep-leg")
    name, status = record["name"], record["status"]
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name) or type(status) is not int or status not in WORDS:
        raise ValueError("its name or status is not one that a leg writes")
    leg = Leg(name=name, status=status, folder=path.parent, commit=record.get("commit", ""))
    if leg.status == PASSED and not leg.summary:
        raise ValueError("it says that the leg passed, and the suite's report is not beside it")
    return leg


def _write_record(leg: Leg) -> None:
    record = {"format": "ep-leg", "version": 1, "name": leg.name, "status": leg.status, "commit": leg.commit}
    (leg.folder / _RECORD).write_text(json.dumps(record) + "\n")


def _empty(out: Path) -> None:
    """A self-hosted machine keeps the last job's files, and a stale report must not stand for this run."""
    if (out / _RECORD).is_file():
        shutil.rmtree(out)
    elif out.exists() and any(out.iterdir()):
        raise FlowError(f"{out} holds files that are not an earlier leg's: give an empty folder")
    out.mkdir(parents=True, exist_ok=True)
