"""The search for the first bad commit.

Cheap probes halve the range. They are never trusted: a commit is named only once fresh runs of it and of its parent
have differed. If they do not, a probe was wrong or the change is gradual, and the rest of the line is searched again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ep.perf.bisect.ancestry import Ancestry
from ep.perf.bisect.evidence import Difference, Tester, UntestableError
from ep.perf.bisect.state import State

_LEAST_SHARE_OF_MERGE = 0.5  # of a merge's slowdown, for a commit of its branch to be named in its place


@dataclass(frozen=True, kw_only=True)
class Suspects:
    """The last of `commits` is worse than `good`, which is the parent of the first."""

    good: str
    commits: list[str]
    difference: Difference
    is_narrowest: bool = False  # no commit between the two can be tested
    merges: list[str] = field(default_factory=list)  # through which the commits reached the line


@dataclass(kw_only=True)
class Search:
    ancestry: Ancestry
    tester: Tester
    state: State
    save: Callable[[], None]
    progress: Callable[[str], None]
    so_far: Suspects | None = None
    """The narrowest range that has been confirmed, for a search that is cut short."""
    undone: list[str] = field(default_factory=list)
    """Commits that were bad, but were followed by a good one."""

    def compare(self, earlier: str, later: str) -> Difference:
        key = f"{earlier}..{later}"
        if key not in self.state.comparisons:
            self.progress(f"comparing {later[:12]} with {earlier[:12]}")
            self.state.comparisons[key] = self.tester.compare(earlier, later)
            self.save()
            self.progress(f"{later[:12]}: {self.state.comparisons[key].text}")
        return self.state.comparisons[key]

    def run(self, line: list[str]) -> Suspects:
        """The ends of `line` must have been found to differ."""
        self.so_far = self._whole(line)
        found = self.so_far = self._in_line(line)
        while found.is_narrowest and len(found.commits) == 1 and (inner := self._in_merge(found)):
            found = self.so_far = inner
        return found

    def _whole(self, line: list[str]) -> Suspects:
        return Suspects(good=line[0], commits=line[1:], difference=self.compare(line[0], line[-1]))

    def _is_worse(self, line: list[str]) -> bool:
        """Whether the last commit is worse than the first."""
        if len(line) < 2 or line[0] in self.state.skipped or line[-1] in self.state.skipped:
            return False
        try:
            return self.compare(line[0], line[-1]).outcome == "worse"
        except UntestableError as error:
            self._skip(error)
            return False

    def _in_line(self, line: list[str]) -> Suspects:
        """The ends of `line` differ."""
        low, high = self._halve(line)
        before, between, after = line[: low + 1], line[low : high + 1], line[high:]
        if self._is_worse(between):
            found = Suspects(
                good=line[low], commits=between[1:], difference=self.compare(line[low], line[high]), is_narrowest=True
            )
            recovered = self._first_recovery(line, high)
            if recovered is None or not self._is_worse(line[recovered:]):
                return found
            self.progress(f"{line[recovered][:12]} is good again, so the search goes on from there")
            self.undone += found.commits
            return self._in_line(line[recovered:])
        if any(commit in self.state.skipped for commit in (line[low], line[high]) if commit in line[1:-1]):
            return self._in_line(line)  # it passed its probe and has failed since, so halving now ends elsewhere
        self.progress(f"{line[high][:12]} is not shown to be worse than {line[low][:12]}, so the search starts again")
        for part in (before, after):
            if self._is_worse(part) and (found := self._in_line(part)).is_narrowest:
                return found
        return self._whole(line)

    def _halve(self, line: list[str]) -> tuple[int, int]:
        """The places of the last good and the first bad commit. Those between them cannot be tested."""
        low, high = 0, len(line) - 1
        while testable := [place for place in range(low + 1, high) if line[place] not in self.state.skipped]:
            middle = testable[(len(testable) - 1) // 2]
            is_bad = self._probe(line, middle)
            if is_bad is not None:
                low, high = (low, middle) if is_bad else (middle, high)
        return low, high

    def _first_recovery(self, line: list[str], first_bad: int) -> int | None:
        """A later commit that is good again, as after a revert. One is tried at each doubling of the distance."""
        distance = 1
        while places := range(first_bad + distance, min(first_bad + 2 * distance, len(line) - 1)):
            probed = [place for place in places if self._probe_key(line, place) in self.state.probes]
            for place in probed or places[:2]:
                is_bad = self._probe(line, place)
                if is_bad is False:
                    return place
                if is_bad:
                    break
            distance *= 2
        return None

    def _probe(self, line: list[str], place: int) -> bool | None:
        """None if the commit cannot be tested."""
        commit, key = line[place], self._probe_key(line, place)
        if commit in self.state.skipped:
            return None
        if key not in self.state.probes:
            self.progress(f"testing {commit[:12]} ({place} of {len(line) - 1}): {self.ancestry.subject(commit)}")
            try:
                self.state.probes[key] = self.tester.is_bad(commit, line[0], line[-1])
            except UntestableError as error:
                if error.commit != commit:
                    raise
                self._skip(error)
                return None
            self.save()
            self.progress(f"{commit[:12]} looks {'bad' if self.state.probes[key] else 'good'}")
        return self.state.probes[key]

    @staticmethod
    def _probe_key(line: list[str], place: int) -> str:
        return f"{line[place]} in {line[0]}..{line[-1]}"

    def _skip(self, error: UntestableError) -> None:
        self.progress(f"skipping {error.commit[:12]}: {error.reason.splitlines()[0]}")
        self.state.skipped[error.commit] = error.reason
        self.save()

    def _in_merge(self, found: Suspects) -> Suspects | None:
        """What is to blame in a branch that this commit merges. None if it is no merge, or the merge itself is."""
        (merge,) = found.commits
        for fork, tip in self.ancestry.branches(found.good, merge):
            line = self.ancestry.line(fork, tip)
            if not self._is_worse(line):
                continue
            in_branch, in_merge = self.compare(fork, tip).change_percent, found.difference.change_percent
            if in_branch is None or in_merge is None or in_branch >= _LEAST_SHARE_OF_MERGE * in_merge:
                return replace(self._in_line(line), merges=[*found.merges, merge])
        return None
