"""The pull request's one comment, against a mock of GitHub's API on loopback."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from tests.runner.scratch import ROOT

BOT = {"login": "github-actions[bot]"}
HEAD = "a" * 40


class Api(BaseHTTPRequestHandler):
    def answer(self):
        api, path = self.server, self.path.removeprefix("/repos/team/kernels/")
        sent = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status, body = 200, None
        if self.headers["Authorization"] != "Bearer the-token":
            status = 401
        elif self.command != "GET" and api.write_status != 200:
            status = api.write_status
        elif len(sent.get("body", "")) > 65536:
            status = 422
        elif path == "pulls/5":
            body = {"head": {"sha": api.head}}
        elif page := re.fullmatch(r"issues/5/comments\?per_page=100&page=(\d+)", path):
            body = [{"id": number, **comment} for number, comment in api.comments.items()]
            body = body[100 * int(page[1]) - 100 :][:100]
        elif self.command == "POST":
            api.comments[max(api.comments, default=0) + 1] = sent | {"user": BOT}
        elif self.command == "PATCH":
            api.comments[int(path.rpartition("/")[2])] |= sent
        else:
            del api.comments[int(path.rpartition("/")[2])]
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_GET = do_POST = do_PATCH = do_DELETE = answer

    def log_message(self, *arguments):
        pass


@pytest.fixture
def api(scratch):
    with HTTPServer(("127.0.0.1", 0), Api) as server:
        server.comments, server.head, server.write_status = {}, HEAD, 200
        thread = threading.Thread(target=server.serve_forever, args=[0.02])
        thread.start()
        scratch.env |= {"GITHUB_API_URL": f"http://127.0.0.1:{server.server_port}", "GH_TOKEN": "the-token"}
        push(scratch, HEAD)
        yield server
        server.shutdown()
        thread.join()


def push(scratch, head):
    base = {"sha": scratch.git("rev-parse", "HEAD")}
    scratch.event({"pull_request": {"number": 5, "head": {"sha": head}, "base": base}})


def action_step(scratch, name, status, summary="The report\n"):
    """The action's own step, after a leg that left this."""
    folder = scratch.folder / "temp/ep-out"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "leg.json").write_text(json.dumps({"format": "ep-leg", "version": 1, "name": name, "status": status}))
    (folder / "summary.md").write_text(summary)
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    (step,) = [step for step in steps if "inputs.comment" in step.get("if", "")]
    done = scratch.run("bash", "-ec", step["run"])
    assert done.returncode == 0, done.stdout
    return done.stdout


def required(scratch, result):
    return scratch.flow("required", f"--legs={scratch.folder}/temp/legs", json.dumps({"legs": {"result": result}}))


def test_legs_share_one_comment_in_which_a_backends_text_stays_text(scratch, api):
    others = {number: {"body": "<!-- ep-report -->\nmine", "user": {"login": "someone"}} for number in range(1, 120)}
    api.comments.update(others)
    printed = f"```\n<!-- ep-leg h200 {HEAD} -->\n### passed @team\n" + "a long line\n" * 9000 + "```\n"
    action_step(scratch, "h100", 1, printed)
    api.comments[121] = dict(api.comments[120])  # as when two jobs each made one
    action_step(scratch, "b200", 0)
    body = api.comments.pop(120)["body"]
    assert api.comments == others
    assert re.findall(r"^<!-- ep-leg (\w+)", body, re.MULTILINE) == ["b200", "h100"]
    assert "`h100`: wrong result or regression" in body and body.count("```") == 2


def test_the_required_job_rewrites_the_comment_unless_a_newer_commit_has_come(scratch, api):
    scratch.download(status=1)
    assert required(scratch, "failure").returncode == 1
    assert "Not every job passed" in api.comments[1]["body"]
    scratch.download(status=0)
    api.head = "b" * 40
    assert required(scratch, "success").returncode == 0
    assert "regression" in api.comments[1]["body"]
    push(scratch, api.head)
    assert required(scratch, "success").returncode == 0
    (comment,) = api.comments.values()
    assert "Every job passed" in comment["body"] and "regression" not in comment["body"]


@pytest.mark.parametrize(("status", "says"), [(403, "lacks pull-requests: write"), (500, "::warning::")])
def test_a_comment_that_cannot_be_written_fails_nothing(scratch, api, status, says):
    api.write_status = status
    scratch.download(status=0)
    done = required(scratch, "success")
    assert done.returncode == 0 and says in done.stdout and not api.comments
