"""The tests of the tests. `ep selftest --full --seeds N` is the long form."""

from contextlib import ExitStack

import pytest

from ep.checks.catalog.selection import checks_of_backend, every_check
from ep.checks.faults.mutation import Edit
from ep.checks.faults.registry import all_faults
from ep.checks.run import run_checks
from ep.checks.selftest import SOUND, TrialRanks
from ep.contract.errors import UnavailableError
from ep.settings import Settings

FAULTS = all_faults()


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with ExitStack() as stack:
        yield TrialRanks(Settings(out=tmp_path_factory.mktemp("out"), budget=30), stack)


def as_param(fault):
    marks = [pytest.mark.gpu] if fault.needs_gpu else []
    if fault.in_kernel:
        marks.append(pytest.mark.slow)
    return pytest.param(fault, id=fault.name, marks=marks)


@pytest.mark.parametrize("fault", [as_param(fault) for fault in FAULTS])
def test_a_seeded_fault_is_caught_by_its_check(bench, fault):
    trial = bench.try_fault(fault, seed=0, whole_tier=False)
    if trial.state == "skipped":
        pytest.skip(trial.message)
    assert trial.state == "caught", trial.message


@pytest.mark.slow
@pytest.mark.parametrize("backend", [*SOUND, "native"])
def test_a_right_backend_passes(bench, backend):
    theirs = {fault.check for fault in FAULTS if fault.in_kernel}
    checks = [check for check in every_check(Settings()) if check.name in theirs]
    smoke = checks_of_backend(Settings(backend=backend, tier="smoke"))
    trial = bench.try_sound(backend, 0, checks if backend == "native" else smoke)
    assert trial.state == "passed", f"{trial.check}: {trial.message}"
    assert trial.cases >= len(checks)


@pytest.mark.slow
def test_the_native_backend_takes_frozen_inputs(tmp_path):
    only = ("backward/frozen/rank-throughput", "backward/frozen/expert-latency")
    report = run_checks(Settings(backend="native", tier="nightly", only=only, out=tmp_path))
    assert [(outcome.state, outcome.message) for outcome in report.outcomes] == [("passed", "")] * 2


@pytest.mark.slow
def test_the_check_of_determinism_leaves_its_ranks_fit_for_later_checks(tmp_path):
    only = ("same-bits/determinism", "crossed/ranks/rank-throughput")
    report = run_checks(Settings(backend="reference", placement="cpu", ranks=2, only=only, out=tmp_path), shrink_s=0)
    assert [(outcome.state, outcome.message) for outcome in report.outcomes] == [("passed", "")] * 2


def test_an_edit_that_no_longer_matches_says_so():
    with pytest.raises(UnavailableError, match="no longer applies"):
        Edit("sum_rows", "no such text", "").apply()
