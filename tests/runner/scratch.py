"""A scratch repository with a local remote, in which workflow steps run as GitHub would run them."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import yaml

from tests.runner.git_server import TOKEN

ROOT = Path(__file__).parents[2]
KEY = "h100-80gb-hbm3_1x1_streams"
ONE_GPU = f'version = 1\n[runner.h100]\nlabels = ["self-hosted"]\nkey = "{KEY}"\n'


class Scratch:
    """`ci/python` is this Python. `gh` keeps its issues and pull requests in a file."""

    def __init__(self, folder):
        self.folder, self.work, self.remote = folder, folder / "work dir", folder / "remote.git"
        self.ci = folder / "ep/ci"
        shutil.copytree(ROOT / "ci", self.ci, ignore=shutil.ignore_patterns("__pycache__"))
        self.env = {
            **os.environ,
            "PATH": f"{folder}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}",
            "GIT_CONFIG_GLOBAL": os.devnull,
            "EP_CI_LOCK": str(folder / "lock"),
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(self.ci.parent),
            "GITHUB_OUTPUT": str(folder / "output"),
            "GITHUB_STEP_SUMMARY": str(folder / "summary"),
            "GITHUB_REPOSITORY": "team/kernels",
            "GITHUB_RUN_ID": "7",
            "RUNNER_TEMP": str(folder / "temp"),
            "RUNNER_TOOL_CACHE": str(folder / "tools"),
            "SCRATCH": str(folder),
            "no_proxy": "127.0.0.1",
        }
        self.env.pop("GH_TOKEN", None)
        self.program("ep/ci/python", f'exec "{sys.executable}" "$@"')
        self.program("bin/gh", f'exec "{sys.executable}" -S "{Path(__file__).with_name("stand_in_gh.py")}" "$@"')
        self.work.mkdir()
        self.git("init", "--bare", "--initial-branch=main", self.remote)
        self.git("init", "--initial-branch=main")
        self.git("remote", "add", "origin", self.remote)
        self.commit({"ci/runners.toml": ONE_GPU})

    def program(self, path, script):
        path = self.folder / path
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/usr/bin/env bash\n{script}\n")
        path.chmod(0o755)

    def stand_in_for_ep(self, script):
        """Run this shell script in place of `ep suite`, with the report's folder in $out and arguments in a file."""
        self.program(
            "ep/ci/python",
            f'[[ $2 == ep && $3 == suite ]] || exec "{sys.executable}" "$@"\n'
            f'printf "%s\\0" "${{@:3}}" >"$SCRATCH/arguments"\nout=${{4#--out=}}\n{script}',
        )

    def git(self, *words):
        line = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words]
        return subprocess.run(
            line, cwd=self.work, env=self.env, check=True, capture_output=True, text=True, timeout=60
        ).stdout.strip()

    def commit(self, files):
        for name, text in files.items():
            (self.work / name).parent.mkdir(parents=True, exist_ok=True)
            (self.work / name).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=A change")
        return self.git("rev-parse", "HEAD")

    def pull_request(self, files, meanwhile=None):
        """Check out GitHub's merge of a change, and return the commit that it was merged into."""
        old = self.git("rev-parse", "main")
        self.git("checkout", "--detach", "main")
        head = self.commit(files)
        self.git("checkout", "main")
        base = self.commit(meanwhile) if meanwhile else old
        self.git("checkout", "--detach")
        self.git("merge", "--no-ff", "--message=Merge", head)
        request = {"base": {"sha": old}, "head": {"sha": head, "repo": {"id": 1}}}
        self.event({"repository": {"id": 1}, "pull_request": request})
        return base

    def event(self, details):
        (self.folder / "event.json").write_text(json.dumps(details))
        self.env["GITHUB_EVENT_PATH"] = str(self.folder / "event.json")

    def run(self, *words, timeout=300, **env):
        for name in ("output", "summary"):
            (self.folder / name).write_text("")
        return subprocess.run(
            words,
            cwd=self.work,
            env=self.env | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )

    def flow(self, *words, **env):
        return self.run(self.ci / "flow", *words, **env)

    def step(self, workflow, job, **env):
        """The job's own line that calls ci/flow."""
        steps = yaml.safe_load((ROOT / f".github/workflows/{workflow}.yml").read_text())["jobs"][job]["steps"]
        (step,) = [step for step in steps if "ci/flow" in step.get("run", "")]
        assert step.get("env", {}).keys() - {"GH_TOKEN"} == env.keys()
        if "GH_TOKEN" in step.get("env", {}):
            env["GH_TOKEN"] = TOKEN
        return self.run("bash", "-ec", step["run"].replace("ci/flow", str(self.ci / "flow")), **env)

    def action(self, **given):
        """The action's own scripts, with these inputs. The result is that of the last one that ran."""
        action = yaml.safe_load((ROOT / "action.yml").read_text())
        assert given.keys() <= action["inputs"].keys()
        values = {f"${{{{ inputs.{name} }}}}": given.get(name, it["default"]) for name, it in action["inputs"].items()}
        values |= {"${{ github.token }}": TOKEN, "${{ runner.temp }}/ep-kernels": str(self.folder / "kernels")}
        for step in action["runs"]["steps"]:
            if "run" in step and "inputs.comment" not in step.get("if", ""):  # test_comment.py runs that one
                done = self.run("bash", "-ec", step["run"], **{key: values[text] for key, text in step["env"].items()})
                if done.returncode:
                    break
        return done

    def download(self, name="h100", status=0, **fields):
        """A leg's artifact, where the workflows put it."""
        folder = self.folder / f"temp/legs/ep-{name}"
        folder.mkdir(parents=True, exist_ok=True)
        record = {"format": "ep-leg", "version": 1, "name": name, "status": status, **fields}
        (folder / "leg.json").write_text(json.dumps(record))
        (folder / "summary.md").write_text("The report\n")
        return folder

    def tell_github(self, **state):
        (self.folder / "github.json").write_text(json.dumps(self.github | state))

    def read(self, name):
        return (self.folder / name).read_text()

    @property
    def outputs(self):
        lines = (line.partition("=") for line in self.read("output").splitlines())
        return {name: yaml.safe_load(value) for name, _, value in lines}  # JSON, or plain text

    @property
    def arguments(self):
        return self.read("arguments").split("\0")[:-1]

    @property
    def github(self):
        return json.loads(self.read("github.json")) if (self.folder / "github.json").exists() else {}


def wait_for(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
