"""A tree and a Python environment for each side of a comparison, so that neither can load the other's kernel.

Each environment finds, in this order: what the build command installed, the side's tree, and the user's own packages.
The user's environment is never written to, and nothing is built in the user's repository.
"""

import os
import shlex
import signal
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ep.contract.errors import Error, InputError
from ep.git import commit_of, git, succeeds, top_folder
from ep.location import IMPORT_ROOT
from ep.perf.sides.checkouts import EmptySubmodule, copy_working_tree, fill_submodules
from ep.perf.sides.janitor import tended_folder

BUILD_TIMEOUT_S = 3600.0
_MESSAGE_LINES = 40


class BuildError(Error):
    """The user's build command failed; the message ends with its output."""


@dataclass(frozen=True, kw_only=True)
class Trees:
    """The user's checkout, and where each side has its copy on this node."""

    checkout: Path
    candidate: Path
    base: Path

    @classmethod
    def from_environment(cls) -> "Trees":
        """In a process that was started with `variables()`."""
        return cls(
            checkout=Path(os.environ["EP_CHECKOUT"]),
            candidate=Path(os.environ["EP_CANDIDATE_TREE"]),
            base=Path(os.environ["EP_BASE_TREE"]),
        )

    def variables(self) -> dict[str, str]:
        return {
            "EP_CHECKOUT": str(self.checkout),
            "EP_CANDIDATE_TREE": str(self.candidate),
            "EP_BASE_TREE": str(self.base),
        }

    def in_candidate(self, path: Path) -> Path:
        return self.candidate / path.relative_to(self.checkout)

    def in_base(self, path: Path) -> Path:
        return self.base / path.relative_to(self.checkout)


@dataclass(frozen=True)
class Side:
    tree: Path
    environment: Path
    empty_submodules: list[EmptySubmodule] = field(default_factory=list)

    @property
    def python(self) -> Path:
        return self.environment / "bin/python"

    def variables(self) -> dict[str, str]:
        # PYTHONPATH would come before the side's own folders; its entries are among the user's packages instead.
        kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        path = os.pathsep.join([str(self.python.parent), os.environ.get("PATH", os.defpath)])
        return kept | {"PATH": path, "VIRTUAL_ENV": str(self.environment), "PYTHONSAFEPATH": "1"}

    def build(self, command: str, timeout_s: float = BUILD_TIMEOUT_S) -> None:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            process = subprocess.Popen(
                command,
                shell=True,
                cwd=self.tree,
                env=self.variables(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            try:
                ending = f"ended with status {process.wait(timeout_s)}"
            except subprocess.TimeoutExpired:
                ending = f"did not end in {timeout_s:g} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            if process.wait():
                log.seek(0)
                raise BuildError(f"the build {ending}:\n{''.join(deque(log, _MESSAGE_LINES)).rstrip()}")


@dataclass(frozen=True, kw_only=True)
class Sides:
    trees: Trees
    candidate: Side
    base: Side | None


def rank_python(name: str) -> str:
    """The command that starts side `name`'s Python in its tree. It is found on PATH, since each node has its own."""
    return f"ep-{name}-python"


def resolve(ref: str) -> str:
    try:
        return commit_of(Path.cwd(), ref)
    except InputError as error:
        raise InputError(f"--base-ref {ref} is no commit here (a shallow clone must fetch it): {error}") from None


@contextmanager
def prepared_sides(base_commit: str | None, will_build: bool) -> Iterator[Sides]:
    """The candidate, with its uncommitted changes, and the base if there is one.

    A candidate that is not to be built is the checkout itself, with whatever the user has built there.
    So is one that is in no repository.
    """
    here = Path.cwd()
    in_repository = base_commit is not None or succeeds(here, "rev-parse", "--verify", "HEAD")
    checkout = top_folder(here) if in_repository else here
    with tended_folder(checkout) as folder:
        has_worktree = will_build and in_repository
        trees = Trees(
            checkout=checkout, candidate=folder / "candidate" if has_worktree else checkout, base=folder / "base"
        )

        candidate = Side(trees.candidate, folder / "candidate-env")
        if has_worktree:
            git(checkout, "worktree", "add", "--quiet", "--detach", candidate.tree, "HEAD")
            candidate.empty_submodules.extend(copy_working_tree(checkout, candidate.tree, fetch_empty=will_build))
        _make_environment(candidate, checkout)
        _write_python_command("candidate", candidate, checkout, candidate.python.parent)

        base = None
        if base_commit:
            base = Side(trees.base, folder / "base-env")
            check_out("base", base, checkout, base_commit, will_build=will_build, commands=candidate.python.parent)
        yield Sides(trees=trees, candidate=candidate, base=base)


def check_out(name: str, side: Side, checkout: Path, commit: str, *, will_build: bool, commands: Path) -> None:
    """Make the side's tree and environment for a commit, and put `rank_python(name)` in the folder `commands`."""
    git(checkout, "worktree", "add", "--quiet", "--detach", side.tree, commit)
    side.empty_submodules.extend(fill_submodules(checkout, side.tree, fetch_empty=will_build))
    _make_environment(side, checkout)
    _write_python_command(name, side, checkout, commands)


def build_side(
    name: str, side: Side, build: str | None, say: Callable[[str], None], timeout_s: float = BUILD_TIMEOUT_S
) -> None:
    """Raises BuildError if the side lacks a submodule that the checkout has, or if `build` fails."""
    for submodule in side.empty_submodules:
        problem = f"the {name}'s submodule {submodule.path.relative_to(side.tree)} is empty: {submodule.reason}"
        if not submodule.is_empty_in_checkout:
            raise BuildError(problem)
        say(f"Warning: {problem}")
    if build:
        say(f"building the {name}")
        side.build(build, timeout_s)


def _make_environment(side: Side, checkout: Path) -> None:
    venv.create(side.environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(side.environment)}))
    users = [os.path.abspath(entry) for entry in sys.path if entry]
    # A folder of the checkout that the user has on the path, as by an editable install, is the side's own copy first.
    inside = [path for path in (Path(entry).resolve() for entry in users) if path.is_relative_to(checkout)]
    copies = [side.tree / path.relative_to(checkout) for path in inside if side.tree != checkout]
    lines = [side.tree, side.tree / "src", *copies, IMPORT_ROOT, f"import site; list(map(site.addsitedir, {users!r}))"]
    # The name sorts after those of the files that an editable install adds.
    (packages / "zz-ep.pth").write_text("".join(f"{line}\n" for line in lines))
    for name in ("pip", "pip3"):
        _write_script(side.python.with_name(name), f'exec {shlex.quote(str(side.python))} -m pip "$@"')


def _write_python_command(name: str, side: Side, checkout: Path, commands: Path) -> None:
    here = side.tree / Path.cwd().relative_to(checkout)
    here.mkdir(parents=True, exist_ok=True)
    lines = [
        f"cd {shlex.quote(str(here))} || exit",
        f"export VIRTUAL_ENV={shlex.quote(str(side.environment))}",
        'export PATH="$VIRTUAL_ENV/bin:$PATH"',
        "unset PYTHONPATH",  # as in Side.variables
        "export PYTHONSAFEPATH=1",
        "unset EP_CANDIDATE_TREE",  # it would lead a side's ep to the candidate's files
        f'exec {shlex.quote(str(side.python))} "$@"',
    ]
    _write_script(commands / rank_python(name), "\n".join(lines))


def _write_script(path: Path, body: str) -> None:
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
