"""The one comment that a pull request gets. It has a section for each leg, and is edited in place by every run.

It uses the REST API directly, since a self-hosted runner need not have gh. A failure here fails nothing.
"""

import json
import os
import re
import time
import urllib.error
import urllib.request
from http.client import HTTPException
from pathlib import Path
from typing import Any

from flows import github
from flows.commands import PASSED, WORDS
from flows.leg import Leg, read_legs

_MARK = "<!-- ep-report -->"
_SECTION = re.compile(r"^<!-- ep-leg ([\w.-]+) (\w+) -->\n", re.MULTILINE)  # the leg's name, and the commit
_AUTHOR = "github-actions[bot]"  # whom the workflow's token stands for
_TIMEOUT_S = 20
_PAGE = 100
_MOST_PAGES = 30
_WRITES = 4
_SETTLE_S = 1.0
_NOT_ALLOWED = (401, 403, 404)


def comment_on_legs(folder: Path) -> int:
    """Put the legs whose files are in `folder` into the comment, beside those that other jobs have put there."""
    update_comment(read_legs(folder), alone=False)
    return PASSED


def update_comment(legs: list[Leg], *, alone: bool, verdict: str = "") -> None:
    """`alone` says that these are all the legs, so that no other job is writing. `verdict` then heads the comment."""
    request = github.event().get("pull_request") or {}
    if not (legs and request.get("number") and os.environ.get("GH_TOKEN") and os.environ.get("GITHUB_API_URL")):
        return
    number, head = int(request["number"]), request["head"]["sha"]
    sections = {leg.name: _section(leg) for leg in legs}
    try:
        if _call("GET", f"pulls/{number}")["head"]["sha"] != head:
            github.log("The pull request has a newer commit, whose run will write the comment.")
            return
        # Two jobs may each read the comment before either writes it, so each looks again until its part has stayed.
        for _ in range(_WRITES):
            if not _write(number, head, sections, alone=alone, verdict=verdict) or alone:
                return
            time.sleep(_SETTLE_S)
    except urllib.error.HTTPError as error:
        if error.code in _NOT_ALLOWED:
            github.log("No comment: the token lacks pull-requests: write, as it always does for a fork.")
        else:
            github.annotate("warning", f"The pull request's comment was not updated: {error}")
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        github.annotate("warning", f"The pull request's comment was not updated: {error}")


def _write(number: int, head: str, own: dict[str, str], *, alone: bool, verdict: str) -> bool:
    """Whether anything had to change."""
    comments = _our_comments(number)
    sections: dict[str, str] = {}
    for comment in [] if alone else reversed(comments):
        sections |= _sections_in(comment["body"], head)
    body = _body(sections | own, head, verdict)
    if not comments:
        _call("POST", f"issues/{number}/comments", body)
        return True
    first, *duplicates = comments
    is_current = first["body"].strip() == body
    if not is_current:
        _call("PATCH", f"issues/comments/{int(first['id'])}", body)
    for duplicate in duplicates:
        _call("DELETE", f"issues/comments/{int(duplicate['id'])}")
    return not is_current


def _our_comments(number: int) -> list[dict[str, Any]]:
    """Oldest first. Somebody else's is never ours, whatever it starts with."""
    ours = []
    for page in range(1, _MOST_PAGES + 1):
        comments = _call("GET", f"issues/{number}/comments?per_page={_PAGE}&page={page}")
        for comment in comments:
            if (comment["user"] or {}).get("login") == _AUTHOR and comment["body"].startswith(_MARK):
                ours.append(comment)
        if len(comments) < _PAGE:
            return ours
    if not ours:
        raise ValueError(f"it is not among the first {_MOST_PAGES * _PAGE} comments")
    return ours


def _section(leg: Leg) -> str:
    heading = f"### `{leg.name}`: {WORDS[leg.status]}" + (", since it left no record" if leg.absent else "")
    # A code block in the summary holds users' text as it is, which must not start a section.
    summary = leg.summary.replace("<!-- ep-", "<!-- ep\N{WORD JOINER}-").strip()
    if leg.status == PASSED:
        return f"{heading}\n\n{summary.partition(chr(10))[0]}"
    return f"{heading}\n\n{summary}".strip()


def _sections_in(body: str, head: str) -> dict[str, str]:
    """Those of an earlier commit are dropped."""
    _, *parts = _SECTION.split(body.replace("\r\n", "\n"))
    named = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return {name: text.strip() for name, commit, text in named if commit == head}


def _body(sections: dict[str, str], head: str, verdict: str) -> str:
    opening = " ".join(filter(None, [f"**ep** at {head}.", verdict, github.run_link()]))
    marks = {name: f"<!-- ep-leg {name} {head} -->\n" for name in sorted(sections)}
    # Short sections leave their room to the long ones.
    room = github.MAX_BODY_BYTES - len(opening) - sum(len(mark) + 4 for mark in marks.values())
    clipped = {}
    for place, name in enumerate(sorted(sections, key=lambda name: len(sections[name]))):
        clipped[name] = github.clipped(sections[name], room // (len(sections) - place))
        room -= len(clipped[name].encode())
    return "\n\n".join([f"{_MARK}\n{opening}", *(mark + clipped[name] for name, mark in marks.items())])


def _call(method: str, path: str, body: str | None = None) -> Any:
    request = urllib.request.Request(
        f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}/{path}",
        method=method,
        data=None if body is None else json.dumps({"body": body}).encode(),
        headers={"Accept": "application/vnd.github+json", "Content-Type": "application/json"},
    )
    request.add_unredirected_header("Authorization", f"Bearer {os.environ['GH_TOKEN']}")
    with urllib.request.urlopen(request, timeout=_TIMEOUT_S) as answer:
        return json.loads(answer.read() or "null")
