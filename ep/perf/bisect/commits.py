"""Worktrees for the commits under test, each built as `ep suite --base-ref` builds its base."""

import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ep.git import GitError, succeeds
from ep.perf.bisect.evidence import BudgetSpentError, UntestableError
from ep.perf.sides.client import everywhere
from ep.perf.sides.janitor import tended_folder
from ep.perf.sides.worktrees import BUILD_TIMEOUT_S, BuildError, Side, build_side, check_out

_MOST_TREES = 6
_FOLDER = "EP_BISECT_FOLDER"  # each process of a job has its own


@contextmanager
def folder_for_commits(checkout: Path) -> Iterator[None]:
    """Every process of a job enters this. The commands that start each commit's Python are on PATH meanwhile."""
    with tended_folder(checkout) as folder:
        (folder / "bin").mkdir()
        path = os.environ.get("PATH", os.defpath)
        os.environ.update({_FOLDER: str(folder), "PATH": os.pathsep.join([path, str(folder / "bin")])})
        try:
            yield
        finally:
            os.environ["PATH"] = path
            del os.environ[_FOLDER]


def tree_of(commit: str) -> Path:
    return Path(os.environ[_FOLDER], commit)


@dataclass(kw_only=True)
class Commits:
    checkout: Path
    build: str | None
    deadline: float | None  # by time.monotonic()
    progress: Callable[[str], None]
    before_removal: Callable[[str], None] = lambda commit: None
    _built: list[str] = field(default_factory=list)  # the one that was last used comes last

    def left_s(self, most_s: float) -> float:
        """The time that the next step may take. Raises if there is none."""
        left_s = most_s if self.deadline is None else min(most_s, self.deadline - time.monotonic())
        if left_s <= 0:
            raise BudgetSpentError("the time budget is spent")
        return left_s

    def prepare(self, commit: str) -> None:
        """Have the commit built on every node, and `rank_python(commit)` start its Python."""
        timeout_s = self.left_s(BUILD_TIMEOUT_S)
        if commit in self._built:
            self._built.append(self._built.pop(self._built.index(commit)))
            return
        if len(self._built) == _MOST_TREES:
            oldest = self._built.pop(0)
            self.before_removal(oldest)
            everywhere(_remove, self.checkout, oldest)
        if self.build:
            self.progress(f"building {commit[:12]}")
        try:
            everywhere(_add, self.checkout, commit, self.build, timeout_s)
        except (BuildError, GitError) as error:
            everywhere(_remove, self.checkout, commit)
            self.left_s(BUILD_TIMEOUT_S)  # a build that the budget cut short says nothing about the commit
            raise UntestableError(commit, str(error)) from None
        self._built.append(commit)


def _side(commit: str) -> Side:
    return Side(tree_of(commit), tree_of(commit).with_name(f"{commit}-env"))


def _add(checkout: Path, commit: str, build: str | None, timeout_s: float) -> None:
    side = _side(commit)
    check_out(commit, side, checkout, commit, will_build=bool(build), commands=side.tree.with_name("bin"))
    build_side("commit", side, build, say=lambda line: None, timeout_s=timeout_s)


def _remove(checkout: Path, commit: str) -> None:
    side = _side(commit)
    for folder in (side.tree, side.environment):
        shutil.rmtree(folder, ignore_errors=True)
    succeeds(checkout, "worktree", "remove", "--force", "--force", side.tree)
