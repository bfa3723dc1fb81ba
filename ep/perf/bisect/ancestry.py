"""The line of commits between two ends, and the branches that are merged into it."""

from dataclasses import dataclass
from pathlib import Path

from ep.contract.errors import InputError
from ep.git import GitError, git


@dataclass(frozen=True)
class Ancestry:
    checkout: Path

    def line(self, good: str, bad: str) -> list[str]:
        """From `good` to `bad`, each commit a parent of the next: the first parent, wherever that leads to `good`.

        A merged branch may have left the line before `good`, and lack a speed-up or a fix that `good` has. Its commits
        are therefore compared with where it left, and never with `good`.
        """
        listed = git(self.checkout, "rev-list", "--parents", "--ancestry-path", f"{good}..{bad}").splitlines()
        parents = {commit: others for commit, *others in map(str.split, listed)}
        if bad not in parents:
            raise InputError(self._why_no_line(good, bad))
        line = [bad]
        while line[-1] != good:
            line.append(next(parent for parent in parents[line[-1]] if parent in parents or parent == good))
        return line[::-1]

    def _why_no_line(self, good: str, bad: str) -> str:
        if good == bad:
            return "--good and --bad are the same commit"
        fork = self._fork(good, bad)
        if fork == bad:
            return "--bad is older than --good: the good commit must come first"
        if fork:
            return f"--good is no ancestor of --bad; the last commit that they share is {fork[:12]}"
        return "--good is no ancestor of --bad (a shallow clone must fetch the commits between them)"

    def branches(self, parent: str, merge: str) -> list[tuple[str, str]]:
        """Where each other parent of `merge` left `parent`'s history, and that other parent."""
        tips = [tip for tip in git(self.checkout, "rev-parse", f"{merge}^@").split() if tip != parent]
        forks = [self._fork(parent, tip) for tip in tips]
        return [(fork, tip) for fork, tip in zip(forks, tips, strict=True) if fork and fork != tip]

    def _fork(self, first: str, second: str) -> str | None:
        try:
            return git(self.checkout, "merge-base", first, second).strip()
        except GitError:
            return None

    def subject(self, commit: str) -> str:
        text = git(self.checkout, "log", "--max-count=1", "--no-show-signature", "--format=%s", commit, "--")
        return text.strip()[:200]
