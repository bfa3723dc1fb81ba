"""One leg of a workflow: the suite on one runner type, and the record that later jobs read."""

import json
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from flows import github
from flows.commands import FAILED, PASSED, UNJUDGED, WORDS, FlowError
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

    @property
    def summary(self) -> str:
        path = self.folder / "summary.md"
        return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def limit_minutes(runner: RunnerType, mode: str) -> int:
    return runner.timeout_minutes * (_NIGHTLY_TIMES_LONGER if mode == "nightly" else 1)


def run_leg(runner: RunnerType, mode: str, out: Path, options: list[str]) -> int:
    _empty(out)
    leg = Leg(name=runner.name, status=UNJUDGED, folder=out)
    _write_record(leg)
    arguments = ["suite", f"--out={out.resolve()}", *runner.suite_options(), *MODES[mode], *options]
    arguments += ["--provisional"] * (runner.provisional or mode == "baseline")
    trouble = ""
    try:
        # Without baselines or a GPU, nothing would be timed against the base commit.
        if mode == "pr" and runner.gpus_per_node and (base := github.base_commit()):
            arguments.append(f"--base-ref={base}")
        leg.status = launch(runner, arguments, 60 * limit_minutes(runner, mode))
    except (FlowError, OSError) as error:
        trouble = str(error)
    # salloc, pip and Python all exit 1 for reasons of their own. Only the suite's report can blame the code.
    if not leg.summary and leg.status in (PASSED, FAILED):
        leg.status, trouble = UNJUDGED, f"it ended with status {leg.status} and wrote no report; the log says why"
    _write_record(leg)

    heading = f"{runner.name}: {WORDS[leg.status]}"
    if runner.provisional and runner.gpus_per_node:
        heading += " (provisional: speed does not block)"
    github.add_summary("\n\n".join([f"## {heading}", github.fenced(trouble) if trouble else "", leg.summary]))
    github.set_output("status", leg.status)
    if leg.status == PASSED:
        print(heading)
    else:
        github.annotate("error", f"{heading}: {trouble}" if trouble else heading)
    return leg.status


def read_legs(folder: Path) -> list[Leg]:
    """The legs whose files were downloaded into `folder`."""
    legs = []
    for path in sorted(folder.rglob(_RECORD)):
        try:
            record = json.loads(path.read_bytes())
            legs.append(Leg(name=str(record["name"]), status=range(len(WORDS))[record["status"]], folder=path.parent))
        except (ValueError, LookupError, TypeError) as error:
            github.annotate("warning", f"{path} is damaged, and was left out: {error!r}")
    return legs


def _write_record(leg: Leg) -> None:
    record = {"format": "ep-leg", "version": 1, **asdict(leg)}
    del record["folder"]
    (leg.folder / _RECORD).write_text(json.dumps(record) + "\n")


def _empty(out: Path) -> None:
    """A self-hosted machine keeps the last job's files, and a stale report must not stand for this run."""
    if (out / _RECORD).is_file():
        shutil.rmtree(out)
    elif out.exists() and any(out.iterdir()):
        raise FlowError(f"{out} holds files that are not an earlier leg's: give an empty folder")
    out.mkdir(parents=True, exist_ok=True)
