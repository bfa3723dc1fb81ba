"""What did not run is no pass, and nothing that happens after a failure hides it."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ep
from ep.backends import require_available
from ep.checks.case import Case, Round, SavedCase, write_case
from ep.checks.outcome import CheckResult, Report
from ep.cli.suite_run import Suite, clear_reports
from ep.contract.errors import Error, Status
from ep.perf.gate.verdict import Verdict
from ep.perf.gated_run import GatedRun
from ep.perf.results import Results
from ep.settings import Settings
from tests.junit_rules import assert_valid_junit

BACKENDS = r"""
import sys
from dataclasses import replace
import ep
from ep.contract.errors import UnavailableError

Reference = ep.backends.load("reference")

class FailsThenLeaves(Reference):
    limits = replace(Reference.limits, unused_slots=False)

    def dispatch(self, x, ids, weights, **options):
        if (ids < 0).any():
            raise ep.Error("no unused slots")
        if x.shape[1] == 8192:
            raise UnavailableError("the device is gone")
        if not x.is_contiguous():
            raise RuntimeError(b"bad \xff stride".decode(errors="surrogateescape"))
        return super().dispatch(x, ids, weights, **options)

class Exits(Reference):
    @staticmethod
    def unavailable():
        sys.exit()

class ExitingLimits(ep.Limits):
    def refusal(self, config, ranks):
        sys.exit(0)

class ExitsLater(Reference):
    limits = ExitingLimits()
"""


def test_a_failure_outlasts_bad_bytes_an_unsaved_case_and_a_lost_device(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/cases").touch()
    only = " ".join(f"--only edges/{name}/rank-throughput" for name in ("unused-slots", "strides", "wide-hidden"))
    done = run(f"ep check --backend mine.py:FailsThenLeaves --out out {only}")
    assert done.returncode == 1 and r"bad \udcff stride" in done.stdout, done.stdout + done.stderr
    assert "could not be saved" in done.stdout and "the device is gone" in done.stdout
    assert_valid_junit(tmp_path / "out/junit.xml")
    report = json.loads((tmp_path / "out/checks.json").read_text())
    assert [check["state"] for check in report["checks"]] == ["skipped", "failed"]
    assert report["edges"]["unused-slots"]["unused-slot"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("line", ["check --backend mine.py:ExitsLater", "suite --backend mine.py:Exits"])
def test_sys_exit_in_a_backend_is_not_judged_and_leaves_a_report(run, tmp_path, line):
    done = run(f"ep {line}")
    assert done.returncode == 3, done.stdout + done.stderr
    assert "<error" in (tmp_path / "ep-out/junit.xml").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("configured", "typed", "status"),
    [
        ("", "-k bad-tensors", 0),
        ("", "-k live-graph", 1),  # skipped, since it needs a GPU
        ('only = "refusals/bad-tensors"', "", 1),
        ('only = "refusals/bad-tensors"', "-k test_backend", 1),  # which picks nothing among the checks
        ('[tool.pytest.ini_options]\naddopts = "-k bad-tensors"', "", 1),
    ],
)
def test_pytest_passes_refusals_alone_only_if_they_were_picked_on_the_command_line(
    run, tmp_path, configured, typed, status
):
    with (tmp_path / "pyproject.toml").open("a") as project:
        project.write(configured)
    done = run(f"pytest -p ep.plugin --ep-backend reference {typed}")
    assert done.returncode == status, done.stdout
    assert ("no check passed with a round trip" in done.stdout) == bool(status)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("check --backend reference --only refusals/bad-tensors", 0),
        ("check --backend mine.py:FailsThenLeaves --only edges/unused-slots/rank-throughput", 3),  # declined
        ("check --backend reference", 3),
        ("suite --backend reference", 3),
    ],
)
def test_ep_passes_refusals_alone_only_if_they_were_picked_on_the_command_line(run, tmp_path, line, status):
    with (tmp_path / "pyproject.toml").open("a") as project:
        project.write('only = "refusals/bad-tensors"')
    done = run(f"ep {line}")
    assert done.returncode == status, done.stdout + done.stderr
    assert ("Nothing was checked" in done.stdout) == bool(status)


@pytest.mark.slow
def test_replay_passes_a_demanded_refusal(run, tmp_path):
    config = ep.Config(num_experts=4, top_k=2, hidden=128, max_tokens=8)
    case = Case(config=config, rounds=(Round(tokens=(8, 8), spoil="x-shape"),))
    write_case(tmp_path / "case.json", SavedCase(case=case, backend="reference", placement="cpu"))
    done = run("ep replay case.json")
    assert done.returncode == 0, done.stdout + done.stderr


GUARDED = """
import ctypes, os
from ep.ranks import prints
from ep.ranks.exit_guard import exits_unjudged

with exits_unjudged("it left"), prints.relayed():
    {inside}
{after}
"""


@pytest.mark.parametrize(
    ("inside", "after", "status"),
    [
        ("os._exit(0)", "", 3),
        ("ctypes.CDLL(None).exit(0)", "", 3),
        ("pass", "", 0),
        ("from os import _exit", "_exit(7)", 7),
        ("pass", "ctypes.CDLL(None).exit(7)", 7),
        ("child = os.fork() or os._exit(0)", "assert os.waitpid(child, 0)[1] == 0", 0),
    ],
)
def test_ending_the_process_while_a_backend_loads_is_not_judged(inside, after, status):
    if "CDLL" in inside and sys.platform != "linux":
        pytest.skip("C's exit is caught only with glibc")
    script = GUARDED.format(inside=inside, after=after)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (status, "ep: it left\n" if status == 3 else "")


@pytest.mark.slow
def test_a_backend_that_ends_the_process_at_import_is_no_pass(run, tmp_path):
    (tmp_path / "mine.py").write_text("import os\nos._exit(0)\n")
    done = run("ep check --backend mine.py:Mine")
    assert done.returncode == 3 and "ended the process while it was being loaded" in done.stderr


@pytest.mark.parametrize("leave", ["sys.exit()", "pytest.skip('no')", "raise GeneratorExit"])
@pytest.mark.parametrize("place", ["{}", "class Mine(Exits):\n    unavailable = staticmethod(lambda: exec({!r}))"])
def test_no_way_of_leaving_escapes_the_loader(tmp_path, monkeypatch, leave, place):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "leaves-early.py").write_text(f"{BACKENDS}\nimport pytest\n{place.format(leave)}\n")
    with pytest.raises(Error, match=r"SystemExit|Skipped|GeneratorExit"):
        require_available(f"{tmp_path}/leaves-early.py:Mine")


def test_a_pass_needs_a_round_trip_of_a_check_that_passed():
    refusals = CheckResult(name="refusals/bad-ids", cases=2, refused=2)
    excused = CheckResult(name="edges/lanes", state="known", cases=2, trips=1)
    settings = Settings(only=("refusals", "edges"))
    assert Report(settings=settings, outcomes=[refusals, excused]).status == Status.UNJUDGED
    assert (
        Report(settings=settings, outcomes=[refusals, CheckResult(name="a", cases=1, trips=1)]).status == Status.PASSED
    )


def test_picked_checks_need_no_round_trip_but_one_must_pass():
    def status(*states):
        outcomes = [CheckResult(name="refusals/bad-ids", state=state) for state in states]
        return Report(settings=Settings(), outcomes=outcomes, needs_round_trip=False).status

    assert status("passed", "skipped") == Status.PASSED
    assert status("known", "skipped") == Status.UNJUDGED
    assert status("passed", "failed") == Status.FAILED


@pytest.fixture
def suite(tmp_path, monkeypatch):
    """Runs the suite's steps on a given outcome of the checks. No case is ever timed."""
    monkeypatch.chdir(tmp_path)
    nothing = GatedRun(
        Verdict(runner="cpu", commit=None, cases=[], warnings=[], sick=[]),
        Results(runner="cpu", date="2026-01-01T00:00:00+00:00", commit=None),
        None,
    )
    monkeypatch.setattr("ep.perf.gated_run.run_gated", lambda *_, **__: nothing)

    def run(state="passed", timed=False, provisional=False, out="out"):
        outcome = CheckResult(name="edges/plain", state=state, message="token 3 is wrong", cases=1, trips=1)
        monkeypatch.setattr("ep.checks.run.run_checks", lambda used, _: Report(settings=used, outcomes=[outcome]))
        monkeypatch.setattr("ep.perf.measure.bench.can_time", lambda *_: timed)
        settings = Settings(backend="reference", placement="cpu", out=Path(out))
        return Suite(
            settings=settings, workloads=[], selection=None, launches=1, provisional=provisional, base_commit=None,
            base_trouble=None, as_json=False,
        ).run()  # fmt: skip

    return run


def test_timing_that_could_run_and_did_not_is_no_pass_unless_provisional(suite):
    assert [suite(), suite(timed=True), suite(timed=True, provisional=True)] == [0, 3, 0]


def test_a_full_or_unwritable_folder_keeps_a_failure_and_is_no_pass(suite, monkeypatch, capsys):
    Path("file").touch()
    assert [suite("failed", out="file/out"), suite(out="file/out")] == [1, 2]

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert suite() == 0
    monkeypatch.setattr(os, "fsync", full)
    capsys.readouterr()
    assert suite("failed") == 1 and "token 3 is wrong" in capsys.readouterr().out
    assert suite() == 2 and not Path("out/summary.md").exists()


def test_earlier_reports_are_removed_even_if_the_settings_are_wrong(suite):
    assert suite() == 0
    Path("pyproject.toml").write_text('[tool.ep]\nout = "out"\nranks = "two"\n')
    clear_reports(None)
    assert not list(Path("out").iterdir())
