"""The real workflow files under act, with the real suite: this repository's, and those that `ep init` writes."""

import json
import shutil
import sys

import pytest

from tests.runner.act import ACTION
from tests.runner.scratch import KEY, ONE_GPU, ROOT

pytestmark = pytest.mark.slow

# The backend imports a module that the build makes from a file of the submodule.
BUILD = "cp vendor/tuning.txt built.py"
PROJECT = {
    ".gitignore": "/built.py\n__pycache__/\n",
    "pyproject.toml": '[tool.ep]\nbackend = "kernel.py:Mine"\nonly = ["edges/plain/rank-throughput"]\n',
    "kernel.py": """
import time
import ep
from built import PAUSE_S, WRONG_RANK

class Mine(ep.backends.load("reference")):
    def combine(self, y, handle, **options):
        time.sleep(PAUSE_S)
        return super().combine(y, handle, **options) + (self.group.rank == WRONG_RANK)
""",
}
LOOPBACK = "[runner.loopback]" + (ROOT / "ci/runners.toml").read_text().split("[runner.loopback]")[1].split("\n\n")[0]
PROVISIONAL = ONE_GPU + "provisional = true\n"


def tuning(pause_s=0, wrong_rank=None):
    return f"PAUSE_S = {pause_s}\nWRONG_RANK = {wrong_rank}\n"


def has_a_runner(scratch, *labels):
    scratch.tell_github(runs={"1000": [{"labels": labels, "runner_name": "a machine"}]})


def ours(repository, runners):
    """A copy of this repository. .ci/run would start these tests again, so it only reads the runners file."""
    scratch = repository.scratch
    repository.copy_ep(scratch.work, "ep", "ci", ".github", "action.yml")
    scratch.program("work dir/.ci/run", "ci/flow check")
    scratch.program("work dir/ci/lowest", "true")  # it downloads packages
    scratch.commit(PROJECT | {".gitignore": "__pycache__/\n", "built.py": tuning(), "ci/runners.toml": runners})
    has_a_runner(scratch, "self-hosted")


def adopt(repository, *options):
    scratch = repository.scratch
    repository.set_submodule({"tuning.txt": tuning()})
    shutil.rmtree(scratch.work / "ci")
    scratch.commit(PROJECT)
    done = scratch.run(sys.executable, "-m", "ep", "init", f"--action={ACTION}", f"--build={BUILD}", *options)
    assert done.returncode == 0, done.stdout
    scratch.commit({})
    has_a_runner(scratch, "self-hosted", "gpu")


def stored_runs(scratch):
    return len(scratch.git("-C", scratch.remote, "ls-tree", "-r", "--name-only", "perf-history").splitlines())


def test_our_pull_requests(repository):
    ours(repository, PROVISIONAL + LOOPBACK)
    green = repository.pull_request("pull-request", {"notes.md": "nothing that runs"})
    assert green.passed and green.jobs["ep required"] == "success"
    assert "4 ranks in nodes of 2" in green.read("ep-loopback/summary.md")

    # Slower on every rank, and wrong on one that only the two-node leg has.
    change = {"built.py": tuning(pause_s=0.2, wrong_rank=3), "ci/runners.toml": ONE_GPU + LOOPBACK}
    red = repository.pull_request("pull-request", change, meanwhile={"other.py": ""})
    assert [red.jobs[job] for job in ("CPU checks", "h100", "loopback", "ep required")] == ["success", *["failure"] * 3]
    assert "combine, rank 3" in red.read("ep-loopback/summary.md") and list(red.artifacts.glob("ep-loopback/cases/*"))
    assert json.loads(red.read("ep-h100/leg.json"))["status"] == 1 and "against the base commit" in red.log
    assert json.loads(red.read("ep-h100/base.json"))["commit"] == repository.base

    keys = [key for key in repository.scratch.read("cache-keys").splitlines() if key.startswith("ep-kernels-")]
    assert len(set(keys)) == len(keys) == 6


def test_our_nights(repository):
    scratch = repository.scratch
    ours(repository, PROVISIONAL + "bisect_minutes = 0\n")  # test_culprit.py has the search
    assert repository.on_main("nightly", "schedule").passed
    assert stored_runs(scratch) == 1 and "combine/rehearsal" in scratch.read("pages/index.html")

    scratch.commit({"built.py": tuning(wrong_rank=1)})
    assert not repository.on_main("nightly", "schedule").passed
    again = repository.run_again()
    assert (again.jobs["History and issue"], again.jobs["Publish the page"]) == ("failure", "success")
    assert len(list(again.artifacts.glob("github-pages*"))) == 2
    (issue,) = scratch.github["issue"]
    assert "combine, rank 1" in issue["body"]


def test_an_adopters_pull_requests_on_a_hosted_runner(repository):
    adopt(repository)
    green = repository.pull_request("ep", {"notes.md": "nothing that runs"}, fork=True)
    assert green.passed and green.jobs["cpu"] == green.jobs["ep required"] == "success"

    repository.set_submodule({"tuning.txt": tuning(wrong_rank=1)})
    red = repository.pull_request("ep", {})
    assert red.jobs["ep required"] == "failure" and "combine, rank 1" in red.read("ep-cpu/summary.md")


def test_an_adopters_gpu_runs_a_fork_only_once_it_is_approved(repository):
    adopt(repository, f"--runner={KEY}")
    repository.set_submodule({"tuning.txt": tuning() + "# no change\n"})
    waiting = repository.pull_request("ep", {}, fork=True)
    assert waiting.jobs["ep required"] == "failure" and not waiting.artifacts.exists()
    approved = repository.run_again()
    assert approved.passed and json.loads(approved.read("ep-h100-80gb-hbm3/base.json"))["measurements"]


def test_an_adopters_nights_and_baseline(repository):
    scratch = repository.scratch
    adopt(repository, f"--runner={KEY}")
    for night in (1, 2):
        assert repository.on_main("ep-nightly", "schedule").passed
        assert stored_runs(scratch) == night
    assert "combine/rehearsal" in scratch.read("pages/index.html") and "issue" not in scratch.github

    assert repository.on_main("ep-baseline", "workflow_dispatch", type="h100-80gb-hbm3", accept="").passed
    (request,) = scratch.github["pr"]
    proposed = scratch.git("-C", scratch.remote, "show", request["head"])
    assert "+provisional = false" in proposed and "+++ b/perf_baselines/cpu/" in proposed


def test_an_adopter_with_no_gpu_runner_is_told_so(repository):
    scratch = repository.scratch
    adopt(repository, f"--runner={KEY}")
    scratch.tell_github(runs={})
    runners = ".github/ep-runners.toml"
    run = repository.pull_request("ep", {runners: (scratch.work / runners).read_text() + "pickup_minutes = 0\n"})
    assert "No runner with the labels self-hosted, gpu" in run.log
    assert run.jobs["ep required"] == "failure" and not run.artifacts.exists()


def test_the_workflow_that_the_release_wrote(repository):
    workflow = (ROOT / "tests/runner/released_workflow.yml").read_text()
    repository.scratch.commit(PROJECT | {".github/workflows/ep.yml": workflow, "vendor/tuning.txt": tuning()})
    assert repository.pull_request("ep", {"notes.md": "nothing that runs"}).jobs == {"ep": "success"}
