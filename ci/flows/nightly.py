"""After a night's legs: extend the history branch, write the page, and keep one issue up to date."""

import json
import tempfile
from pathlib import Path

from flows import github
from flows.commands import EP, FAILED, PASSED, UNJUDGED, WORDS, FlowError, git, run
from flows.leg import Leg, read_legs
from flows.runner_types import read_types

BRANCH = "perf-history"
LABEL = "ep-nightly"
_PUSHES = 5
_NO_SUCH_BRANCH = 2  # git ls-remote --exit-code


def record(runners: Path, folder: Path, baselines: Path, site: Path) -> int:
    legs = read_legs(folder)
    came = {leg.name for leg in legs}
    absent = [name for name, runner in read_types(runners).items() if runner.enabled and name not in came]
    legs += [Leg(name=name, status=UNJUDGED, folder=folder / name) for name in absent]
    try:
        changes = _update_history(_timed(legs), baselines, site)
    except FlowError as error:
        # A regression is still reported when the history cannot be stored.
        github.annotate("error", str(error))
        changes, stored = "", False
    else:
        stored = True

    body = _report(legs, changes)
    github.add_summary(body)
    status = FAILED if changes or any(leg.status == FAILED for leg in legs) else PASSED
    if status == PASSED and not (stored and all(leg.status == PASSED for leg in legs)):
        status = UNJUDGED
    _update_issue(status, body)
    print(f"The night's verdict: {WORDS[status]}")
    return status


def _timed(legs: list[Leg]) -> list[Path]:
    files = []
    for path in (leg.folder / "results.json" for leg in legs):
        try:
            results = json.loads(path.read_bytes()) if path.is_file() else {}
            files += [path] * any(results.get(part) for part in ("measurements", "failures", "sick"))
        except (ValueError, AttributeError) as error:
            github.annotate("warning", f"{path} is damaged, and was left out: {error}")
    return files


def _update_history(files: list[Path], baselines: Path, site: Path) -> str:
    """The history's account of a recent slowdown, or "" if it shows none."""
    remote = git("remote", "get-url", "origin").stdout.strip()
    for pushes_left in reversed(range(_PUSHES)):
        with tempfile.TemporaryDirectory() as store:
            if git("ls-remote", "--exit-code", remote, f"refs/heads/{BRANCH}", allow=(0, _NO_SUCH_BRANCH)).returncode:
                if not files:
                    return ""
                git("init", store)
            else:
                git("clone", "--no-local", "--depth=1", f"--branch={BRANCH}", "--", remote, store)
            if files:
                print(run(*EP, "history", "add", f"--store={store}", *files).stdout, end="")
            git("-C", store, "add", "--all")
            if git("-C", store, "status", "--porcelain").stdout:
                git("-C", store, "commit", "--message=Add a night's runs")
                # Another writer may have come first. Runs are separate files, so starting again loses nothing.
                allow = (0, 1) if pushes_left else (0,)
                if git("-C", store, "push", "--", remote, f"HEAD:refs/heads/{BRANCH}", allow=allow).returncode:
                    continue
            return _write_page(store, baselines, site / "index.html")
    raise AssertionError("the last push raises")


def _write_page(store: str, baselines: Path, page: Path) -> str:
    page.unlink(missing_ok=True)
    options = [f"--store={store}", f"--out={page}", *[f"--baselines={baselines}"] * baselines.is_dir()]
    report = run(*EP, "history", "report", "--fail-on-change", *options, allow=(PASSED, FAILED, UNJUDGED))
    if not page.is_file():
        raise FlowError(f"ep history report wrote no page:\n{report.stderr}", UNJUDGED)
    print(report.stdout + report.stderr, end="")
    github.set_output("page", True)
    return report.stdout.rpartition("\nWrote ")[0] if report.returncode == FAILED else ""


def _report(legs: list[Leg], changes: str) -> str:
    commit = git("rev-parse", "HEAD").stdout.strip()
    table = ["| Runner type | Verdict |", "|---|---|", *(f"| {leg.name} | {WORDS[leg.status]} |" for leg in legs)]
    head = f"The nightly run of {commit}. {github.run_link()}\n\n" + "\n".join(table)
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
