"""A private repository whose real workflow files run under act, on this machine, with no Docker and no network."""

import json
import re
import shutil
import site
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import yaml

from tests.runner import stand_in_actions
from tests.runner.git_server import TOKEN
from tests.runner.scratch import KEY, ROOT

ACTION = "team/ep@v1"
RUN_TIMEOUT_S = 900

# ci/python starts this. It turns a GPU type's suite to the case that a CPU can time, and leaves out the night's
# long jobs, which have tests of their own.
PYTHON = f"""
case " $* " in
*" ep suite "*"--runner={KEY} "*) set -- "$@" --runner=cpu --placement=cpu --case=combine/rehearsal --launches=4 ;;
*" ep selftest "* | *compile_kernels.py* | *ci/libraries.py* | *ci/mutate.py*) exit 0 ;;
esac
exec "{sys.executable}" "$@"
"""


@dataclass
class Run:
    artifacts: Path
    passed: bool = True
    jobs: dict[str, str] = field(default_factory=dict)  # the result of each job that started, by its name
    log: str = ""
    a_leg_failed: bool = False  # or another job of the called workflow

    def read(self, name):
        return (self.artifacts / name).read_text()


class Repository:
    def __init__(self, scratch, server):
        self.scratch, self.server, self.run_id = scratch, server, 0
        scratch.program("bin/ep-python", PYTHON)
        self.action = scratch.folder / "action"
        self.copy_ep(self.action, "ep", "ci", "action.yml")
        (scratch.folder / "home").mkdir()

    def copy_ep(self, target, *names):
        target.mkdir(exist_ok=True)
        for name in names:
            if (ROOT / name).is_dir():
                ignore = shutil.ignore_patterns("__pycache__")
                shutil.copytree(ROOT / name, target / name, ignore=ignore, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / name, target / name)

    def set_submodule(self, files):
        """Commit these files to the repository at vendor/, which is as private as this one."""
        scratch, vendor = self.scratch, self.scratch.work / "vendor"
        if not vendor.exists():
            scratch.git("init", "--bare", "--initial-branch=main", scratch.folder / "vendor.git")
            scratch.git("init", "--initial-branch=main", vendor)
            (scratch.work / ".gitmodules").write_text('[submodule "vendor"]\npath = vendor\nurl = ../vendor.git\n')
        for name, text in files.items():
            (vendor / name).write_text(text)
        scratch.git("-C", vendor, "add", "--all")
        scratch.git("-C", vendor, "commit", "--message=A change")
        scratch.git("-C", vendor, "push", scratch.folder / "vendor.git", "main")

    def pull_request(self, workflow, files, *, meanwhile=None, fork=False):
        self.base = self.scratch.pull_request(files, meanwhile)
        request = json.loads(self.scratch.read("event.json"))["pull_request"]
        request["head"]["repo"]["id"] = 2 if fork else 1
        self.scratch.git("push", "--force", "origin", "main", "HEAD:refs/pull/1/merge")
        return self._start(workflow, "pull_request", "refs/pull/1/merge", {"number": 1, "pull_request": request})

    def on_main(self, workflow, event, **inputs):
        self.scratch.git("push", "origin", "main")
        return self._start(workflow, event, "refs/heads/main", {"inputs": inputs})

    def run_again(self):
        self.attempt += 1
        return self._act()

    def _start(self, workflow, event, ref, details):
        self.workflow, self.event, self.ref = workflow, event, ref
        self.run_id, self.attempt = self.run_id + 1, 1
        self.scratch.event({"repository": {"id": 1, "private": True, "default_branch": "main"}, **details})
        return self._act()

    def _act(self):
        run = Run(artifacts=self.scratch.folder / f"artifacts/{self.run_id}")
        path = self.scratch.work / f".github/workflows/{self.workflow}.yml"
        self._add_to(run, path)
        if run.a_leg_failed:
            self._add_to(run, self._rest_of(path, run))
        print(run.log)
        return run

    def _rest_of(self, path, run):
        """act stops when a called workflow fails, where GitHub goes on to the jobs that run whatever happens.

        So those get a second start, unchanged, with each job that has run reduced to its result.
        """
        workflow = yaml.safe_load(path.read_text())
        workflow["on"] = workflow.pop(True)  # YAML reads `on` as true
        for key, job in workflow["jobs"].items():
            result = "failure" if "uses" in job else run.jobs.get(job["name"])
            if result:
                steps = [{"run": f"test {result} = success"}]
                workflow["jobs"][key] = {"name": job["name"], "runs-on": "ubuntu-24.04", "steps": steps}
        rest = self.scratch.folder / "rest.yml"
        rest.write_text(yaml.safe_dump(workflow))
        return rest

    def _add_to(self, run, workflow):
        folder = self.scratch.folder
        context = {
            "GITHUB_SERVER_URL": self.server,
            "GITHUB_REPOSITORY": "team/kernels",
            "GITHUB_RUN_ID": self.run_id,
            "GITHUB_RUN_ATTEMPT": self.attempt,
            "GITHUB_REF": self.ref,
            "SHA_REF": self.scratch.git("rev-parse", "HEAD"),
        }
        command = [
            "act",
            self.event,
            f"--workflows={workflow}",
            f"--eventpath={folder}/event.json",
            f"--secret=GITHUB_TOKEN={TOKEN}",
            "--var=EP_PUBLISH_HISTORY=true",
            "--platform=ubuntu-24.04=-self-hosted",
            "--platform=self-hosted=-self-hosted",
            "--container-daemon-socket=-",
            "--no-cache-server",
            "--cache-server-addr=127.0.0.1",
            "--artifact-server-addr=127.0.0.1",
            "--action-offline-mode",
            f"--action-cache-path={folder}/act",
            "--no-skip-checkout",
            "--json",
            *(f"--env={name}={value}" for name, value in context.items()),
            *(f"--local-repository={uses}={path}" for uses, path in self._actions().items()),
        ]
        # The workflows must find ep by themselves, and act must not read the user's settings.
        outside = re.compile(r"(GITHUB|RUNNER|ACTIONS|XDG|DOCKER)_.*|PYTHONPATH|EP_VENV")
        env = {name: value for name, value in self.scratch.env.items() if not outside.fullmatch(name)}
        env |= {"HOME": f"{folder}/home", "EP_PYTHON": f"{folder}/bin/ep-python", "ACT_DISABLE_VERSION_CHECK": "1"}
        env["PYTHONUSERBASE"] = site.getuserbase()
        with (folder / "act.log").open("w") as log:
            process = psutil.Popen(
                command, cwd=self.scratch.work, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
            try:
                status = process.wait(RUN_TIMEOUT_S)
            finally:
                _kill_tree(process)
        run.passed &= status == 0
        for line in self.scratch.read("act.log").splitlines():
            entry = json.loads(line) if line.startswith("{") else {"msg": line}
            *callers, job = re.sub(r"-\d+$", "", entry.get("job", "").strip()).split("/")
            if not re.search(r"LocalRepositoryCache|Success - |Run (Pre|Post) ", entry["msg"]):
                run.log += f"[{job}] {entry['msg'].rstrip()}\n"
            if "jobResult" in entry:
                run.jobs[job] = entry["jobResult"]
                run.a_leg_failed |= len(callers) > 1 and entry["jobResult"] == "failure"

    def _actions(self):
        """A local folder for every action that is used. One with no stand-in is an error here, and is not fetched."""
        files = [*self.scratch.work.glob(".github/workflows/*.yml"), *self.action.rglob("action.yml")]
        folders = {}
        for uses in {uses for path in files for uses in re.findall(r"uses: (\S+@\S+)", path.read_text())}:
            if uses.replace("/ci@", "@") == ACTION:
                folders[ACTION] = self.action
            else:
                folders[uses] = self._stand_in(uses.partition("@")[0].removeprefix("actions/"))
        return folders

    def _stand_in(self, name):
        step = {
            "shell": "bash",
            "env": {"INPUTS": "${{ toJSON(inputs) }}"},
            "run": f'"{sys.executable}" -IS "{stand_in_actions.__file__}" {name}',
        }
        inputs = {key: {"description": key, "default": text} for key, text in stand_in_actions.INPUTS[name].items()}
        action = {"name": name, "description": name, "inputs": inputs, "runs": {"using": "composite", "steps": [step]}}
        folder = self.scratch.folder / "stand-ins" / name
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "action.yml").write_text(yaml.safe_dump(action))
        return folder


def _kill_tree(process):
    """act starts each step in a session of its own."""
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait(10)
