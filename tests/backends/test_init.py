import json
import tomllib
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
SETTINGS = {"backend": "ep_backend.py:MyBackend", "ranks": 2}


def job(folder):
    return yaml.safe_load((folder / ".github/workflows/ep.yml").read_text())["jobs"]["ep"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_writes_a_short_adapter_settings_and_a_workflow(project, ep_cli):
    status, out, _ = ep_cli("init", "new/repo")
    folder = project / "new/repo"
    assert status == 0 and "ep check" in out
    assert len((folder / "ep_backend.py").read_text().splitlines()) < 60
    assert tomllib.loads((folder / "pyproject.toml").read_text()) == {"tool": {"ep": SETTINGS}}
    given = job(folder)["steps"][-1]["with"]
    assert given["runner"] == "cpu"
    assert set(given) <= set(yaml.safe_load((ROOT / "action.yml").read_text())["inputs"])


def test_a_gpu_runner_is_self_hosted_and_closed_to_forks(project, ep_cli):
    assert ep_cli("init", "--runner", "h100-80gb-hbm3_1x8_nvlink_gpus", "--action", "acme/ep@v0.1.0")[0] == 0
    written = job(project)
    assert "self-hosted" in written["runs-on"] and "head.repo.full_name == github.repository" in written["if"]
    assert written["steps"][-1]["uses"] == "acme/ep@v0.1.0"


@pytest.mark.parametrize(
    ("url", "uses"),
    [
        ("https://github.com/acme/ep.git", "acme/ep@0123abc"),
        ("ssh://git@github.com/acme/ep", "acme/ep@0123abc"),
        ("file:///src/ep", "OWNER/ep@main"),
    ],
)
def test_the_workflow_uses_the_commit_that_is_installed(project, install, ep_cli, url, uses):
    install("ep", {"direct_url.json": json.dumps({"url": url, "vcs_info": {"vcs": "git", "commit_id": "0123abc"}})})
    _, out, _ = ep_cli("init")
    assert job(project)["steps"][-1]["uses"] == uses
    assert ("Replace OWNER/ep@main" in out) == uses.startswith("OWNER")


@pytest.mark.parametrize(
    "old",
    [b"", b"[tool.ruff]\nline-length = 99  # no newline", b'\xef\xbb\xbf[project]\r\nname = "caf\xc3\xa9"\r\n'],
)
def test_an_existing_pyproject_keeps_every_byte(project, ep_cli, old):
    (project / "pyproject.toml").write_bytes(old)
    assert ep_cli("init")[0] == 0
    new = (project / "pyproject.toml").read_bytes()
    assert new.startswith(old) and tomllib.loads(new.decode("utf-8-sig"))["tool"]["ep"] == SETTINGS
    assert new.count(b"\r\n") in (0, new.count(b"\n"))


def test_a_second_run_replaces_nothing(project, ep_cli):
    ep_cli("init")
    for path in contents(project):
        path.write_text(path.read_text() + "# mine\n")
    before = contents(project)
    status, out, _ = ep_cli("init", "--action", "acme/ep@main")
    assert status == 0 and out.count("Kept") == 3 and contents(project) == before


@pytest.mark.parametrize(
    ("pyproject", "options", "message"),
    [
        (b"[project", [], "cannot add [tool.ep]"),
        (b"tool = { ruff = {} }", [], "cannot add [tool.ep]"),
        ("[project]".encode("utf-16"), [], "cannot add [tool.ep]"),
        (b"", ["--runner", "h100"], "not a runner key"),
        (b"", ["--action", "a/b@c\n      - run: id"], "OWNER/REPO@REF"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(project, ep_cli, pyproject, options, message):
    (project / "pyproject.toml").write_bytes(pyproject)
    status, _, error = ep_cli("init", *options)
    assert status == 2 and message in error
    assert contents(project) == {project / "pyproject.toml": pyproject}
