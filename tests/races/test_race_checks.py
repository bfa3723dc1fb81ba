"""The `races/*` checks on whole backends."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from ep.checks.case import read_case
from ep.checks.catalog.selection import checks_of_backend
from ep.checks.run import Checker, run_checks
from ep.contract.errors import Status
from ep.ranks.placing import resolve_settings
from ep.settings import Settings

MAILBOX = Path(__file__).with_name("mailbox_backend.py")
CALLS = "races/calls/rank-throughput"
LARGE = "races/large/rank-throughput"
SHAPES = "races/shapes/rank-throughput"
SLOW = pytest.mark.slow


def settings_for(backend, folder, *only, **more):
    backend = backend if backend.islower() else f"{MAILBOX}:{backend}"
    return resolve_settings(Settings(backend=backend, placement="cpu", ranks=2, only=only, out=folder, **more))


def run_one(ranks, settings):
    (check,) = checks_of_backend(settings)
    checker = Checker(settings, ranks)
    outcome = checker.run(check)
    ranks.resize(2)
    return checker, outcome


@pytest.mark.parametrize(
    ("backend", "check", "says"),
    [
        (
            "RelaxedFlag",
            CALLS,
            r"race on shared memory.*without release order: \S*mailbox_backend.py:\d+ in raise_flags",
        ),
        ("ClearsFlagsLate", CALLS, "race on shared memory.*in construction: torch's zero_"),
        pytest.param("RelaxedPoll", CALLS, "without acquire order.* in await_flags", marks=SLOW),
        pytest.param("GpuScope", CALLS, "lacks system scope.* in raise_flags", marks=SLOW),
        pytest.param("OneAreaForBothDirections", CALLS, "race on shared memory.*in combine", marks=SLOW),
        pytest.param("SkipsIdleCombine", CALLS, "race on shared memory", marks=SLOW),
        pytest.param("AwaitsTwoRanks", "races/ranks/3", "race on shared memory.*rank 2", marks=SLOW),
        pytest.param("RelaxedWhenLarge", LARGE, "without release order", marks=SLOW),
        pytest.param("RelaxedForTopOne", SHAPES, "without release order", marks=SLOW),
        pytest.param("AllBlocksMeet", LARGE, "only some blocks are resident.*528 blocks of kernel push", marks=SLOW),
    ],
)
def test_a_fault_is_reported(two_ranks, tmp_path, backend, check, says):
    _, outcome = run_one(two_ranks, settings_for(backend, tmp_path, check))
    assert outcome.state == "failed"
    assert re.search(says, outcome.message, re.DOTALL), outcome.message


def test_a_saved_case_gives_the_same_report(two_ranks, tmp_path):
    checker, outcome = run_one(two_ranks, settings_for("RelaxedPoll", tmp_path, CALLS, seed=3))
    again = checker.case_runner.judge(read_case(outcome.case_file).case)
    assert again.failure.message.splitlines()[1:] == outcome.cause.splitlines()[1:]  # the first has a temporary path


def test_a_backend_without_triton_kernels_is_skipped(two_ranks, tmp_path):
    _, outcome = run_one(two_ranks, settings_for("reference", tmp_path, CALLS))
    assert (outcome.state, outcome.message) == ("skipped", "no Triton kernel ran, so there was nothing to check")


def test_a_right_backend_passes_beside_a_wide_known_fault_and_learns_what_never_ran(tmp_path):
    known = tmp_path / "known.toml"
    known.write_text('version = 1\n[[fault]]\ncheck = "*/rank-throughput"\nreason = "older than these checks"\n')
    report = run_checks(replace(settings_for("Mailbox", tmp_path, CALLS), known_faults=known))
    assert report.status == Status.PASSED, report.outcomes[0].message
    assert report.outcomes[0].notes == ["no race check ran these kernels: never_launched"]


@SLOW
def test_blocks_that_wait_only_in_small_grids_pass(tmp_path):
    report = run_checks(settings_for("FewBlocksMeet", tmp_path, LARGE, "races/ranks/3"))
    assert [outcome.message for outcome in report.having("failed")] == []
    assert {LARGE, "races/ranks/3"} <= {outcome.name for outcome in report.having("passed")}
