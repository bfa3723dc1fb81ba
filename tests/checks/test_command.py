"""`ep check`, `ep replay` and the plugin, as a user meets them."""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.junit_rules import assert_valid_junit

BACKENDS = """
import itertools, time
from dataclasses import replace
import ep

Reference = ep.backends.load("reference")

class Wrong(Reference):
    def combine(self, y, handle, **options):
        out = super().combine(y, handle, **options)
        if self.group.rank == 1 and len(out) > 1 and self.config.hidden > 4:
            out[1, 4] += 1
        return out

class Flaky(Reference):
    built = itertools.count()
    def combine(self, y, handle, **options):
        return super().combine(y, handle, **options) + (next(self.built) % 4 == 0)

class NoRepeats(Reference):
    def dispatch(self, x, ids, weights, **options):
        assert ids is None or not ((ids[:, :1] == ids[:, 1:]) & (ids[:, :1] >= 0)).any(), "an expert is repeated"
        return super().dispatch(x, ids, weights, **options)

class Hangs(Reference):
    def combine(self, y, handle, **options):
        time.sleep(600 * self.group.rank)
        return super().combine(y, handle, **options)

class Nothing(Reference):
    limits = replace(Reference.limits, rank_counts=(7,))
"""


def test_a_failure_is_shrunk_saved_replayed_and_run_first(run, tmp_path):
    done = run("ep check --backend mine.py:Wrong --tier smoke -x --only edges --out out")
    assert done.returncode == 1, done.stderr
    assert re.search(r"combine, rank 1, token 1, column 4: got \S+, wanted \S+ \(bound", done.stdout)
    file = re.search(r"Replay: ep replay (\S+)", done.stdout)[1]
    case = json.loads((tmp_path / file).read_text())["case"]
    assert [each["tokens"] for each in case["rounds"]] == [[0, 2]] and case["config"]["hidden"] <= 8
    assert "column 4" in ElementTree.parse(tmp_path / "out/junit.xml").find(".//failure").get("message")
    assert_valid_junit(tmp_path / "out/junit.xml")

    again = run(f"ep replay {file}")
    assert again.returncode == 1 and "token 1, column 4" in again.stdout
    (tmp_path / "out/cases").rename(tmp_path / "ep-regressions")
    fixed = json.loads(run("ep check --backend reference --only saved --only edges/plain --json").stdout)
    assert fixed["status"] == 0 and fixed["checks"][0]["name"] == "saved/edges-plain-rank-throughput"
    assert fixed["edges"]["nothing-to-send"]["idle-rank"] == 1
    assert not (tmp_path / ".hypothesis").exists()


def test_a_failure_that_does_not_repeat_still_fails_and_says_how_often(run):
    done = run("ep check --backend mine.py:Flaky --only edges/zero-qps/rank-throughput")
    assert done.returncode == 1 and "it showed in 3 of 10 runs" in done.stdout


@pytest.mark.slow
def test_a_hang_names_its_rank_and_ends_the_run_early(run):
    report = json.loads(run("ep check --backend mine.py:Hangs --only edges/plain --timeout 1 --json").stdout)
    states = [check["state"] for check in report["checks"]]
    assert states[:3] == ["failed"] * 3 and set(states[3:]) == {"skipped"}
    assert report["checks"][0]["message"].startswith("rank 1 hung in combine")


def test_a_run_in_which_nothing_ran_is_not_judged(run):
    done = run("ep check --backend mine.py:Nothing --tier smoke")
    assert done.returncode == 3 and "does not support 2 ranks" in done.stdout


@pytest.mark.slow
def test_the_plugin_runs_the_suite_beside_a_users_tests_with_known_faults(run, tmp_path):
    (tmp_path / "test_mine.py").write_text(
        "def rank_of(group):\n    return group.rank\n"
        "def test_own(ep_ranks):\n    assert ep_ranks.run(rank_of) == [0, 1]\n"
    )
    (tmp_path / "ep-known-faults.toml").write_text(
        '[[fault]]\ncheck = "edges/repeated-expert/rank-*"\nreason = "open bug"\nmessage = "is repeated"\n'
        'avoid = ["repeated-expert"]\n'
        '[[fault]]\ncheck = "edges/repeated-expert/expert-*"\nreason = "other bug"\nmessage = "segfault"\n'
        '[[fault]]\ncheck = "edges/lanes/rank-throughput"\nreason = "fixed since"\n'
        '[[fault]]\ncheck = "edges/lanes/expert-latency"\nreason = "not ours"\nbackend = "deepep"\n'
    )
    done = run("pytest -p ep.plugin --ep-backend mine:NoRepeats --ep-tier smoke -q --co")
    assert "test_mine.py::test_own" in done.stdout and "[edges/zero-qps/rank-throughput]" in done.stdout
    with (tmp_path / "pyproject.toml").open("a") as file:
        file.write('backend = "mine:NoRepeats"\ntier = "smoke"\nonly = ["*/repeated-*", "*/lanes", "*/routings"]\n')
    done = run("pytest -p ep.plugin -v")
    states = dict(re.findall(r"::test_(?:backend\[)?([\w/-]+)\]? .*?([A-Z]{4,})", done.stdout))
    assert states == {
        "own": "PASSED",
        "edges/lanes/rank-throughput": "FAILED",
        "edges/lanes/expert-latency": "PASSED",
        "edges/lanes/batched-latency": "PASSED",
        "edges/repeated-expert/rank-throughput": "XFAIL",
        "edges/repeated-expert/expert-latency": "FAILED",
        "edges/repeated-expert/batched-latency": "SKIPPED",  # its one case is left out for the known fault
        "properties/routings": "PASSED",
    }
    assert "lists it as a known fault (fixed since)" in done.stdout


def test_the_plugin_costs_other_runs_nothing(run, tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.other]\n")
    (tmp_path / "test_other.py").write_text(
        "import sys, pytest\n@pytest.mark.gpu\ndef test_light():\n"
        "    assert not {'torch', 'numpy', 'ep.checks'} & set(sys.modules)\n"
    )
    assert "1 passed" in run("pytest -p ep.plugin -q").stdout


def test_timing_in_an_xdist_worker_is_refused(run, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "def pytest_collection_finish(session):\n    session.config.workerinput = {}\n"
    )
    (tmp_path / "test_time.py").write_text("import pytest\n@pytest.mark.perf\ndef test_time():\n    pass\n")
    done = run("pytest -p ep.plugin -q")
    assert done.returncode == 1 and "timing cannot run under xdist" in done.stdout
