"""After a failed night's suite: find the commit with `ep bisect`, and put it at the top of the leg's summary."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from flows import github
from flows.commands import ANY_STATUS, FlowError, git
from flows.launch import launch
from flows.runner_types import RunnerType

HISTORY_BRANCH = "perf-history"
_MOST_NIGHTS = 60
_WEEK_S = 7 * 24 * 3600
_SPARE_S = 120  # for ep bisect to stop by itself and report, before the leg's time is up
_SHARED_OPTIONS = ("--backend=", "--build=", "--baselines=")
_COMMIT = re.compile(r"[0-9a-f]{40,64}")


def name_culprit(runner: RunnerType, out: Path, options: list[str], left_s: float) -> None:
    """`options` are the suite's. Nothing here changes the leg's status."""
    budget_s = min(60 * runner.bisect_minutes, left_s - _SPARE_S)
    if budget_s <= 0:
        return
    folder = (out / "bisect").resolve()
    try:
        question = _question(runner, out, options)
        if question is None:
            return
        arguments = ["bisect", f"--out={folder}", f"--state={folder / 'state.json'}", f"--budget={budget_s:.0f}"]
        arguments += [*question, *runner.suite_options()]
        arguments += [option for option in options if option.startswith(_SHARED_OPTIONS)]
        launch(runner, arguments, budget_s + _SPARE_S)
        found = _read(folder / "bisect.json")
        text = _describe(found) if found else "The search for the commit did not run. The job's log says why."
    except (FlowError, OSError, ValueError, LookupError, TypeError) as error:
        text = f"The search for the commit failed:\n\n{github.fenced(str(error)[:1000])}"
    summary = out / "summary.md"
    summary.write_text(f"{text}\n\n{summary.read_text(encoding='utf-8', errors='replace')}", encoding="utf-8")


def _describe(found: dict[str, Any]) -> str:
    named = _COMMIT.fullmatch(found["commit"] or "")
    headline = f"The first bad commit is {named[0]}." if named else "No one commit was found."
    return f"**{headline}**\n\n{github.fenced(found['summary'])}"


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _question(runner: RunnerType, out: Path, options: list[str]) -> list[str] | None:
    """The options that say what to look for, and since when. None if the night failed in another way."""
    checks = _read(out / "checks.json")
    if failed := [check for check in checks.get("checks", ()) if check["state"] == "failed"]:
        # A night is timed only once its checks have passed.
        good = _last_good_night(runner, lambda run: bool(run["measurements"])) or _a_week_earlier()
        sought = [f"--only={failed[0]['name']}", f"--tier={checks['tier']}", f"--seed={checks['seed']}"]
    elif slower := [case for case in _read(out / "gate.json").get("cases", ()) if case["verdict"] == "regression"]:
        worst = slower[0]
        good = _last_good_night(runner, lambda run: _was_fast(run, worst)) or _baseline_commit(runner, worst, options)
        sought = [f"--case={worst['case']}"]
    else:
        return None
    if good is None:
        raise FlowError("no earlier commit is known to be good; the checkout needs fetch-depth: 0")
    return [f"--good={good}", *sought]


def _was_fast(run: dict[str, Any], case: dict[str, Any]) -> bool:
    """Whether that night's time was nearer to the baseline than to tonight's."""
    halfway_us = (case["stored"]["reference_us"] + case["stored"]["measured_us"]) / 2
    timed = [entry for entry in run["measurements"] if _key(entry) == _key(case)]
    return bool(timed) and median(timed[0]["launches_us"]) < halfway_us


def _key(entry: dict[str, Any]) -> tuple[str, str]:
    return entry["backend"], entry["case"]


def _last_good_night(runner: RunnerType, was_good: Callable[[dict[str, Any]], bool]) -> str | None:
    for run in _nights(runner):
        if run["runner"] == runner.key and not run["sick"] and was_good(run):
            return _as_ancestor(run["commit"])
    return None


def _nights(runner: RunnerType) -> Iterator[dict[str, Any]]:
    """This runner's stored runs, newest first, from the copy of the history's branch that the checkout has fetched."""
    branch = f"refs/remotes/origin/{HISTORY_BRANCH}"
    folder = re.sub(r"[^a-z0-9]+", "-", runner.key.lower())[:80].strip("-")
    listing = git("ls-tree", "--full-tree", "--name-only", branch, f"runs/{folder}/", allow=ANY_STATUS).stdout
    for name in sorted(listing.splitlines(), reverse=True)[:_MOST_NIGHTS]:
        try:
            yield json.loads(git("cat-file", "blob", f"{branch}:{name}").stdout)
        except ValueError:  # the history's report names a damaged run
            continue


def _baseline_commit(runner: RunnerType, case: dict[str, Any], options: list[str]) -> str | None:
    given = [option.partition("=")[2] for option in options if option.startswith("--baselines=")]
    for path in Path(given[-1] if given else "perf_baselines", runner.key).glob("*.json"):
        for baseline in _read(path)["cases"]:
            if _key(baseline) == _key(case):
                return _as_ancestor(baseline.get("commit"))
    return None


def _as_ancestor(recorded: str | None) -> str | None:
    """A baseline may have been timed on a branch, or with uncommitted changes."""
    commit = _COMMIT.match(recorded or "")
    if commit is None:
        return None
    return git("merge-base", "HEAD", commit[0], allow=ANY_STATUS).stdout.strip() or None


def _a_week_earlier() -> str | None:
    """A guess, which ep bisect tests before it relies on it. In a younger repository, the first commit."""
    now_s = int(git("log", "--max-count=1", "--format=%ct").stdout)
    earlier = git("rev-list", "--first-parent", "--max-count=1", f"--min-age={now_s - _WEEK_S}", "HEAD").stdout
    first = git("rev-list", "--first-parent", "--max-parents=0", "HEAD").stdout
    return (earlier or first).strip() or None
