"""`ep bisect`: its search and statistics on made-up launches, and the command in a scratch repository."""

import json
import random
from types import SimpleNamespace

import pytest

from ep.contract.errors import InputError
from ep.perf.bisect.ancestry import Ancestry
from ep.perf.bisect.answer import find_first_bad
from ep.perf.bisect.evidence import BudgetSpentError, UntestableError
from ep.perf.bisect.search import Search
from ep.perf.bisect.slow import SlowTester
from ep.perf.bisect.state import State, open_state, save_state
from ep.perf.bisect.wrong import Failure, WrongTester
from ep.perf.gate.tolerances import Tolerance
from ep.report.cause.bisect import answer_lines

LINE = [f"c{number}" for number in range(31)]
STRAIGHT = SimpleNamespace(branches=lambda parent, merge: [], subject=lambda commit: "A change")


def quiet(line):
    pass


def timed(time_us, *, noise=0.001, seed=0, broken=(), most_launches=10_000):
    """A tester whose launches take `time_us(commit, launches so far)`."""
    generator, launched = random.Random(seed), []

    class MadeUp(SlowTester):
        def _launch(self, commit):
            if len(launched) == most_launches:
                raise BudgetSpentError("the time budget is spent")
            if commit in broken:
                raise UntestableError(commit, "the build ended with status 1")
            launched.append(commit)
            return time_us(commit, len(launched)) * generator.lognormvariate(0, noise)

    unused = dict.fromkeys(("key", "setup", "workloads", "runner"))
    tester = MadeUp(commits=SimpleNamespace(), tolerance=Tolerance(), launches=5, progress=quiet, **unused)
    tester.launched = launched
    return tester


def steps(**percents):
    """Each named commit adds this much, for itself and those after it."""
    return lambda commit, _: 1000 + sum(10 * add for at, add in percents.items() if int(commit[1:]) >= int(at[1:]))


def search(tester, state=None, line=LINE, ancestry=STRAIGHT):
    state = state or State(question={})
    return find_first_bad(
        Search(ancestry=ancestry, tester=tester, state=state, save=lambda: None, progress=quiet), line
    )


@pytest.mark.parametrize("noise", [0.0003, 0.01])
def test_three_percent_is_found_wherever_it_lies(noise):
    for seed, commit in enumerate(LINE[1:]):
        assert search(timed(steps(**{commit: 3}), noise=noise, seed=seed)).commit == commit


def test_noise_that_hides_the_step_never_blames_another_commit():
    named = {search(timed(steps(c19=3), noise=0.025, seed=seed)).commit for seed in range(60)}
    assert named == {"c19", None}


@pytest.mark.parametrize("factor", [1.05, 0.95])
def test_a_machine_that_changes_its_speed_during_the_search_blames_no_other_commit(factor):
    for launch in range(0, 60, 3):

        def time_us(commit, launched, launch=launch):
            return steps(c19=3)(commit, 0) * (factor if launched > launch else 1)

        assert search(timed(time_us)).commit == "c19"


@pytest.mark.parametrize("percent", [0, 0.5, -3])
def test_ends_that_do_not_differ_are_refused_before_any_other_commit_is_built(percent):
    tester = timed(steps(c9=percent))
    answer = search(tester)
    assert (answer.outcome, answer.status, set(tester.launched)) == ("ends agree", 3, {"c0", "c30"})


def test_a_creep_has_no_culprit_and_does_not_hide_a_step():
    creep = dict.fromkeys(LINE[1:], 0.2)
    assert search(timed(steps(**creep))).outcome == "spread"
    assert search(timed(steps(**creep | {"c27": 3}))).commit == "c27"


def test_the_first_of_two_slowdowns_is_named_as_a_part():
    answer = search(timed(steps(c4=3, c20=20)))
    assert answer.commit == "c4" and "only a part" in "".join(answer_lines(answer, "slow"))


def test_a_slowdown_that_was_reverted_is_not_the_answer():
    answer = search(timed(steps(c13=3, c18=-3, c22=3)))
    assert (answer.commit, answer.undone) == ("c22", ["c13"])


def test_commits_that_do_not_build_are_skipped_and_may_leave_a_range():
    assert search(timed(steps(c19=3), broken={"c15", "c22", "c20"})).commit == "c19"
    for broken, suspects in [({"c17", "c18"}, ["c17", "c18", "c19"]), ({"c19"}, ["c19", "c20"])]:
        answer = search(timed(steps(c19=3), broken=broken))
        assert (answer.commit, answer.outcome, answer.suspects, answer.status) == (None, "range", suspects, 3)
    assert search(timed(steps(c19=3), broken={"c0"})).outcome == "end untestable"


def test_a_search_goes_on_from_its_file_on_a_slower_card(tmp_path):
    path, question = tmp_path / "state.json", {"case": "a"}
    state = open_state(path, question, restart=False)
    assert search(timed(steps(c19=3), most_launches=15), state).outcome == "unfinished"
    save_state(state, path)
    with pytest.raises(InputError, match="another case"):
        open_state(path, {"case": "b"}, restart=False)

    tester = timed(lambda commit, _: 1.2 * steps(c19=3)(commit, 0))
    state = open_state(path, question, restart=False)
    assert search(tester, state).commit == "c19" and "c15" not in tester.launched
    save_state(state, path)
    assert open_state(path, question, restart=False) == State(question=question)
    path.write_text('{"format": "ep-results", "version": 1}')
    with pytest.raises(InputError, match="not an ep-bisect-state file"):
        open_state(path, question, restart=True)


@pytest.mark.parametrize("share", [1, 0.4])
def test_a_check_that_fails_only_sometimes_blames_no_other_commit(share):
    class MadeUp(WrongTester):
        def _run(self, commit):
            return Failure("wrong", raised=False) if int(commit[1:]) >= 11 and generator.random() < share else None

    generator = random.Random(0)
    named = [search(MadeUp(commits=None, options=[], launches=5, progress=quiet)).commit for _ in range(40)]
    assert set(named) <= {"c11", None} and named.count("c11") >= (40 if share == 1 else 25)


def test_merges(project):
    """The branch leaves before a speed-up, so that all its commits are slower than the good end."""
    names = {}
    project.git("init -q -b main")
    for line in ("root", "switch -qc branch", "b1", "b2", "b3", "switch -q main", "good", "m1", "merge", "bad"):
        if " " in line:
            project.git(line)
            continue
        project.git(f"merge -q --no-ff branch -m {line}" if line == "merge" else f"commit -q --allow-empty -m {line}")
        names[project.git("rev-parse HEAD").strip()] = line
    commits = {name: commit for commit, name in names.items()}
    ancestry = Ancestry(project.folder)
    line = ancestry.line(commits["good"], commits["bad"])

    def found(**times_us):
        times_us = {"root": 1200, "b1": 1200, "good": 1000, "m1": 1000, "merge": 1100, "bad": 1100} | times_us
        answer = search(timed(lambda commit, _: times_us[names[commit]]), line=line, ancestry=ancestry)
        return [names[commit] for commit in (answer.commit, *answer.merges)]

    assert found(b2=1320, b3=1320) == ["b2", "merge"]
    assert found(b2=1200, b3=1200) == found(b2=1220, b3=1220) == ["merge"]
    assert [names[commit] for commit in ancestry.line(commits["b2"], commits["bad"])] == ["b2", "b3", "merge", "bad"]
    for good, bad, says in [("bad", "good", "older"), ("b1", "m1", commits["root"][:12]), ("bad", "bad", "same")]:
        with pytest.raises(InputError, match=says):
            ancestry.line(commits[good], commits[bad])


@pytest.mark.slow
def test_the_command_finds_a_slow_commit_past_one_that_does_not_build(project):
    project.git("init -q")
    for name, pause_s in [("good", 0), ("broken", 0), ("mended", 0), ("slow", 0.3)]:
        project.write_kernel(pause_s=pause_s)
        project.write("state", name)
        project.git("add .")
        project.git(f"commit -qm {name}")
    project.write("mine.py", "unfinished work")
    before = project.git("status --porcelain --ignored")

    line = "bisect --good HEAD~3 --case dispatch/rehearsal --backend mine.py:Mine --launches 3 --json --build"
    done = project.ep(line, "! grep broken state", "--out", ".git/out")
    assert done.returncode == 0, done.stdout + done.stderr
    answer = json.loads(done.stdout)
    assert answer["commit"] == project.git("rev-parse HEAD").strip()
    assert list(answer["skipped"]) == [project.git("rev-parse HEAD~2").strip()]
    assert "The time between kernels grew" in answer["summary"]
    assert project.git("status --porcelain --ignored") == before and len(project.git("worktree list").splitlines()) == 1
