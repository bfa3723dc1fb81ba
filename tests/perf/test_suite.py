"""`ep suite` from end to end."""

import json
from xml.etree import ElementTree

import pytest

from tests.junit_rules import assert_valid_junit

REHEARSE = "--case dispatch/rehearsal --launches 4"


def failures(project):
    path = project.folder / "ep-out/junit.xml"
    assert_valid_junit(path)
    return [case.get("name") for case in ElementTree.parse(path).iter("testcase") if case.find("failure") is not None]


def test_a_cpu_checks_and_says_that_it_did_not_judge_performance(project):
    done = project.ep("suite")
    assert done.returncode == 0, done.stderr
    assert "performance was not judged" in done.stdout and "not judged" in project.read("ep-out/summary.md")
    assert json.loads(project.read("ep-out/results.json"))["measurements"] == [] and not failures(project)


def test_another_type_of_runner_is_not_judged(project):
    done = project.ep("suite --runner h200_1x8_nvlink_gpus")
    assert done.returncode == 3 and "NOT JUDGED" in done.stdout


@pytest.mark.slow
def test_a_slowdown_fails_against_the_stored_baseline(project):
    project.write_kernel()
    line = f"suite --backend mine.py:Mine {REHEARSE}"
    assert project.ep(f"{line} --runner cpu").returncode == 3  # there is no baseline yet
    assert project.ep("baseline update ep-out/results.json --baselines perf_baselines").returncode == 0
    project.write_kernel(pause_s=0.2)
    done = project.ep(line)
    assert done.returncode == 1 and "a case is slower" in done.stdout, done.stdout
    assert failures(project) == ["dispatch/rehearsal"]


@pytest.mark.slow
def test_each_side_of_a_base_ref_loads_its_own_installed_backend(project):
    # No side can import this from its worktree: only what the build installs has the name `kernels`.
    package = '[project]\nname = "kernels"\nversion = "1"\n[tool.setuptools]\npackage-dir = {kernels = "source"}\n'
    project.write("pyproject.toml", project.read("pyproject.toml") + package)
    project.write_kernel("source/__init__.py")
    for line in ("init -q", "add .", "commit -qm base"):
        project.git(line)
    project.write_kernel("source/__init__.py", pause_s=0.2)
    line = f"suite --backend kernels:Mine --base-ref HEAD {REHEARSE} --build"

    done = project.ep(line, "pip install --quiet --no-index --no-deps --no-build-isolation .")
    assert done.returncode == 1 and failures(project) == ["dispatch/rehearsal"], done.stdout + done.stderr
    (profile,) = json.loads(project.read("ep-out/profiles.json"))["cases"]
    assert profile["sides"].keys() == {"candidate", "base"}, profile["trouble"]
    assert "The time between kernels grew" in project.read("ep-out/summary.md")
    ours, base = (json.loads(project.read(f"ep-out/{name}.json"))["modules"] for name in ("results", "base"))
    assert "candidate-env" in ours["kernels:Mine"]["path"] and "base-env" in base["kernels:Mine"]["path"]
    assert ours["kernels:Mine"]["sha256"] != base["kernels:Mine"]["sha256"]

    done = project.ep(line, "echo 'kernel.cu(3): error: no such name'; false")
    assert done.returncode == 1 and "kernel.cu(3): error" in done.stderr
    assert len(project.git("worktree list").splitlines()) == 1
