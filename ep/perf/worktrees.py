"""A worktree and a Python environment for each side of a comparison, so that neither can load the other's kernel.

Each environment finds, in this order: what the build command installed, the worktree, and the user's own packages.
The user's environment is never written to.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from ep.contract.errors import Error, InputError

BUILD_TIMEOUT_S = 3600.0
_GIT_TIMEOUT_S = 600.0
_MESSAGE_LINES = 40
_HOME = Path(__file__).resolve().parents[2]  # the folder that holds this package


class BuildError(Error):
    """The user's build command failed; the message ends with its output."""


@dataclass(frozen=True)
class Side:
    tree: Path
    environment: Path

    @property
    def python(self) -> Path:
        return self.environment / "bin/python"

    def variables(self) -> dict[str, str]:
        # PYTHONPATH would come before the side's own folders; its entries are among the user's packages instead.
        kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        path = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])
        return kept | {"PATH": path, "VIRTUAL_ENV": str(self.environment), "PYTHONSAFEPATH": "1"}

    def build(self, command: str) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                command, shell=True, cwd=self.tree, env=self.variables(),
                stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True,
            )  # fmt: skip
            try:
                ending = f"ended with status {process.wait(BUILD_TIMEOUT_S)}"
            except subprocess.TimeoutExpired:
                ending = f"did not end in {BUILD_TIMEOUT_S:g} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            if process.wait():
                log.seek(0)
                raise BuildError(f"the build {ending}:\n{''.join(log.readlines()[-_MESSAGE_LINES:]).rstrip()}")


def rank_python(name: str) -> str:
    """The command that starts side `name`'s ranks. It is found on PATH, since each node has its own worktrees."""
    return f"ep-{name}-python"


def resolve(ref: str) -> str:
    try:
        return _git("rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except InputError as error:
        raise InputError(f"--base-ref {ref} is no commit here (a shallow clone must fetch it): {error}") from None


@contextmanager
def two_sides(base_commit: str) -> Iterator[tuple[Side, Side]]:
    """The candidate, which is the working tree with its uncommitted changes; and the base."""
    root = Path(_git("rev-parse", "--show-toplevel").rstrip("\n"))
    with tempfile.TemporaryDirectory(prefix="ep-sides-") as folder:
        sides = {name: Side(Path(folder, name), Path(folder, f"{name}-env")) for name in ("candidate", "base")}
        try:
            for (name, side), commit in zip(sides.items(), ("HEAD", base_commit), strict=True):
                _git("worktree", "add", "--quiet", "--detach", str(side.tree), commit)
                _make_environment(side)
                here = side.tree / Path.cwd().resolve().relative_to(root)
                here.mkdir(parents=True, exist_ok=True)
                line = f'cd {shlex.quote(str(here))} && exec {shlex.quote(str(side.python))} "$@"'
                _write_script(sides["candidate"].python.with_name(rank_python(name)), line)
            _copy_changes(root, sides["candidate"].tree)
            yield sides["candidate"], sides["base"]
        finally:
            for side in sides.values():
                with suppress(InputError):
                    _git("worktree", "remove", "--force", "--force", str(side.tree))


def _make_environment(side: Side) -> None:
    venv.create(side.environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(side.environment)}))
    users = [os.path.abspath(entry) for entry in sys.path if entry]
    lines = [str(side.tree), str(side.tree / "src"), str(_HOME), f"import site; list(map(site.addsitedir, {users!r}))"]
    # The name sorts after those of the files that an editable install adds.
    (packages / "zz-ep.pth").write_text("\n".join(lines) + "\n")
    for name in ("pip", "pip3"):
        _write_script(side.python.with_name(name), f'exec {shlex.quote(str(side.python))} -m pip "$@"')


def _write_script(path: Path, line: str) -> None:
    path.write_text(f"#!/bin/sh\n{line}\n")
    path.chmod(0o755)


def _copy_changes(root: Path, tree: Path) -> None:
    names = _git("-C", str(root), "diff", "--name-only", "--no-renames", "-z", "HEAD")
    names += _git("-C", str(root), "ls-files", "--others", "--exclude-standard", "-z")
    for name in filter(None, names.split("\0")):
        source, target = root / name, tree / name
        if target.is_symlink() or target.is_file():
            target.unlink()
        if source.is_symlink() or source.is_file():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(source, target, follow_symlinks=False)


def _git(*arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], capture_output=True, timeout=_GIT_TIMEOUT_S, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise InputError(f"git could not run: {error}") from None
    if done.returncode:
        raise InputError(f"git: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)
