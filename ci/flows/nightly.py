"""After a night's legs: extend the history branch, write the page, and keep one issue up to date."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flows import github
from flows.commands import ANY_STATUS, EP, FAILED, PASSED, UNJUDGED, WORDS, FlowError, git, head_commit, run
from flows.culprit import HISTORY_BRANCH as BRANCH
from flows.leg import Leg, read_legs, with_absent
from flows.runner_types import read_file

LABEL = "ep-nightly"
_PUSHES = 5
_NO_SUCH_BRANCH = 2  # git ls-remote --exit-code


@dataclass
class HistoryUpdate:
    changes: list[str] = field(default_factory=list)  # recent slowdowns, and cases that fail
    whole: bool = True  # tonight's runs were stored, and every stored run could be read


def record(runners: Path, folder: Path, baselines: Path, site: Path) -> int:
    enabled = read_file(runners).enabled
    legs = with_absent(read_legs(folder), enabled, folder)
    timed_types = {runner.name for runner in enabled if runner.gpus_per_node}
    files = []
    for leg in legs:
        if _holds_a_run(leg.folder / "results.json"):
            files.append(leg.folder / "results.json")
        elif leg.status == PASSED and leg.name in timed_types:
            github.annotate("error", f"{leg.name} has a GPU and left no times")
            leg.status = UNJUDGED
    try:
        history = _update_history(files, baselines, site)
    except FlowError as error:
        # A regression is still reported when the history cannot be stored.
        github.annotate("error", str(error))
        history = HistoryUpdate(whole=False)

    body = _report(legs, "\n".join(history.changes))
    github.add_summary(body)
    if history.changes or any(leg.status == FAILED for leg in legs):
        status = FAILED
    elif legs and history.whole and all(leg.status == PASSED for leg in legs):
        status = PASSED
    else:
        status = UNJUDGED
    _update_issue(status, body)
    print(f"The night's verdict: {WORDS[status]}")
    return status


def _holds_a_run(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        results = json.loads(path.read_bytes())
        return any(results.get(part) for part in ("measurements", "failures", "sick"))
    except (ValueError, AttributeError) as error:
        github.annotate("warning", f"{path} is damaged, and was left out: {error}")
        return False


def _update_history(files: list[Path], baselines: Path, site: Path) -> HistoryUpdate:
    remote = git("remote", "get-url", "origin").stdout.strip()
    for pushes_left in reversed(range(_PUSHES)):
        with tempfile.TemporaryDirectory() as store:
            if git("ls-remote", "--exit-code", remote, f"refs/heads/{BRANCH}", allow=(0, _NO_SUCH_BRANCH)).returncode:
                if not files:
                    return HistoryUpdate()
                git("init", store)
            else:
                git("clone", "--no-local", "--depth=1", f"--branch={BRANCH}", "--", remote, store)
            if files:
                github.log(run(*EP, "history", "add", f"--store={store}", *files).stdout)
            git("-C", store, "add", "--all")
            if git("-C", store, "status", "--porcelain").stdout:
                git("-C", store, "commit", "--message=Add a night's runs")
                # Another writer may have come first. Runs are separate files, so starting again loses nothing.
                allow = (0, 1) if pushes_left else (0,)
                if git("-C", store, "push", "--", remote, f"HEAD:refs/heads/{BRANCH}", allow=allow).returncode:
                    continue
            return _write_page(store, baselines, site / "index.html")
    raise AssertionError("the last push raises")


def _write_page(store: str, baselines: Path, page: Path) -> HistoryUpdate:
    page.unlink(missing_ok=True)
    options = [f"--store={store}", f"--out={page}", "--json", "--fail-on-change"]
    if baselines.is_dir():
        options.append(f"--baselines={baselines}")
    done = run(*EP, "history", "report", *options, allow=(PASSED, FAILED, UNJUDGED))
    if not (page.is_file() and done.stdout):
        raise FlowError(f"ep history report wrote no page:\n{done.stderr}", UNJUDGED)
    report = json.loads(done.stdout)
    for message in report["unreadable"]:
        github.annotate("error", f"A stored run cannot be read: {message}")
    github.set_output("page", True)
    # Pages refuses a name that two of a run's artifacts have, and a re-run keeps the earlier attempts' artifacts.
    github.set_output("page-artifact", f"github-pages-{os.environ.get('GITHUB_RUN_ATTEMPT', '1')}")
    github.set_output("publish", _has_pages())
    changes = _changes(report) if done.returncode == FAILED else []
    github.log("\n".join(changes))
    return HistoryUpdate(changes=changes, whole=not report["unreadable"])


def _changes(report: dict[str, Any]) -> list[str]:
    """Why the history failed, from the fields of its JSON report."""
    lines = []
    for runner in report["runners"]:
        for case in runner["cases"]:
            for finding in case["findings"]:
                if finding["recent"] and finding["kind"] != "unconfirmed" and finding["change_percent"] > 0:
                    commits = f"{finding['from_commit'] or 'unknown'}..{finding['to_commit'] or 'unknown'}"
                    lines.append(
                        f"{finding['date'][:10]}  {finding['kind']}  time {finding['change_percent']:+.1f}%  "
                        f"{runner['runner']}  {case['backend']}: {case['case']}  "
                        f"({'; '.join([commits, *finding['also_changed']])})"
                    )
        lines += [f"failing  {runner['runner']}  {case['backend']}: {case['case']}" for case in runner["failing"]]
    return lines or ["The history shows a recent change, which its page describes."]


def _has_pages() -> bool:
    """A new repository has no Pages site, and a private one on a free plan cannot have one. That fails no night."""
    answer = run("gh", "api", f"repos/{os.environ.get('GITHUB_REPOSITORY')}/pages", allow=ANY_STATUS)
    if answer.returncode and answer.stdout.startswith("{") and json.loads(answer.stdout).get("status") == "404":
        github.annotate("notice", "This repository has no Pages site. The history page is among the run's artifacts.")
        return False
    return True


def _report(legs: list[Leg], changes: str) -> str:
    table = ["| Runner type | Verdict |", "|---|---|", *(f"| {leg.name} | {WORDS[leg.status]} |" for leg in legs)]
    head = f"The nightly run of {head_commit()}. {github.run_link()}\n\n" + "\n".join(table)
    details = [f"## History\n\n{github.fenced(changes)}"] if changes else []
    details += [f"## {leg.name}\n\n{leg.summary}" for leg in legs if leg.status != PASSED and leg.summary]
    share = (github.MAX_BODY_BYTES - len(head)) // max(len(details), 1)
    return github.clipped(
        "\n\n".join([head, *(github.clipped(part, share) for part in details)]), github.MAX_BODY_BYTES
    )


def _update_issue(status: int, body: str) -> None:
    if status == UNJUDGED:  # a sick or absent runner neither blames the code nor clears it
        return
    found = json.loads(run("gh", "issue", "list", f"--label={LABEL}", "--state=open", "--json=number").stdout)
    number = str(min(issue["number"] for issue in found)) if found else None
    if status == PASSED:
        if number:
            run("gh", "issue", "close", number, f"--comment=Every runner type passed. {github.run_link()}")
    elif number:
        run("gh", "issue", "edit", number, "--body-file=-", stdin=body)
    else:
        run("gh", "label", "create", LABEL, "--force", "--color=d93f0b", "--description=Found by the nightly run")
        run("gh", "issue", "create", "--title=Nightly regression", f"--label={LABEL}", "--body-file=-", stdin=body)
