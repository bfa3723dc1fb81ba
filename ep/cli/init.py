"""ep init: write an adapter, the settings and a workflow into a repository."""

import json
import re
import tomllib
from importlib import metadata, resources
from pathlib import Path
from typing import Annotated

import jinja2
import typer

from ep.contract.errors import InputError
from ep.contract.stored import read_bytes, write_atomic

ADAPTER = "ep_backend.py"
WORKFLOW = ".github/workflows/ep.yml"
UNKNOWN_ACTION = "OWNER/ep@main"
_SETTINGS = f'[tool.ep]\nbackend = "{ADAPTER}:MyBackend"\nranks = 2\n'
_ACTION = re.compile(r"\w[\w-]*/[\w./-]+@[\w./-]+|\./[\w./-]*", re.ASCII)
_GITHUB = re.compile(r"(?:https|ssh)://(?:[^@/]+@)?github\.com/([\w-]+/[\w.-]+?)(?:\.git)?/?")


def command(
    directory: Annotated[Path, typer.Argument(file_okay=False, help="The repository's root.")] = Path("."),
    runner: Annotated[str, typer.Option(metavar="KEY", help="The CI machine's key, as `ep doctor` prints it.")] = "cpu",
    action: Annotated[
        str | None,
        typer.Option(metavar="OWNER/REPO@REF", help="Where the workflow finds ep. Default: where pip found it."),
    ] = None,
) -> None:
    """Write a working adapter, the settings and a GitHub workflow. Nothing that exists is replaced."""
    if runner != "cpu":
        from ep.runner.key import parse_key

        parse_key(runner)
    if action is not None and not _ACTION.fullmatch(action):
        raise InputError(f"--action is OWNER/REPO@REF or ./folder, not {action!r}")
    action = action or _installed_action()
    project = directory / "pyproject.toml"
    had_project = project.exists()
    settings = _with_settings(project)  # first, so that a refusal leaves nothing half written

    package = resources.files("ep")
    workflow = jinja2.Template((package / "cli/init_workflow.yml.j2").read_text(), trim_blocks=True)
    _create(directory / ADAPTER, (package / "backends/starter.py").read_text())
    if settings is None:
        print(f"Kept   {project}: it has [tool.ep] already")
    else:
        write_atomic(project, settings)
        print(f"Added  [tool.ep] to {project}" if had_project else f"Wrote  {project}")
    if _create(directory / WORKFLOW, workflow.render(runner=runner, action=action) + "\n") and action == UNKNOWN_ACTION:
        print(f"       Replace {action} in it with your copy of ep on GitHub: this one was not installed from there.")
    if not had_project and (directory / "setup.py").exists():
        print("With a pyproject.toml, pip builds in isolation: pass --no-build-isolation if setup.py imports torch.")
    print(f"Next: run `ep check` in {directory.resolve()}, then make {ADAPTER} call your kernels.")


def _create(path: Path, text: str) -> bool:
    if path.exists() or path.is_symlink():
        print(f"Kept   {path}: it exists already")
        return False
    write_atomic(path, text)
    print(f"Wrote  {path}")
    return True


def _with_settings(project: Path) -> bytes | None:
    """The file's own bytes and then our table, or None if it has one."""
    old = read_bytes(project) if project.exists() else b""
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    gap = b"" if not old else newline if old.endswith(b"\n") else 2 * newline
    new = old + gap + _SETTINGS.encode().replace(b"\n", newline)
    try:
        tools = tomllib.loads(old.decode("utf-8-sig")).get("tool")
        if isinstance(tools, dict) and "ep" in tools:
            return None
        tomllib.loads(new.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"cannot add [tool.ep] to {project}, so nothing was written: {error}") from error
    return new


def _installed_action() -> str:
    """The GitHub repository and commit that pip installed ep from, which it records as direct_url.json."""
    records = (found.read_text("direct_url.json") for found in metadata.distributions(name="ep"))
    origin = json.loads(next(filter(None, records), "{}"))
    if "vcs_info" in origin and (repository := _GITHUB.fullmatch(origin["url"])):
        return f"{repository[1]}@{origin['vcs_info']['commit_id']}"
    return UNKNOWN_ACTION
