"""Chains, tails, overlap and sweeps: what their figures are, and how they are stored and shown."""

import json
from dataclasses import asdict, replace
from unittest.mock import patch

import pytest

import ep
from ep.perf.measure import timing
from ep.perf.measure.gemm import Gemm
from ep.perf.measure.launch import time_workload
from ep.perf.measure.stopwatch import Stopwatch
from ep.perf.results import Measurement, Results, merge, read_results, write_results
from ep.perf.sweep import curves_of
from ep.ranks import Ranks
from ep.report.bench_table import fewest_sms_rows, render_bench_table
from ep.report.pages.sweep import sweep_page
from ep.workloads.cases import REHEARSAL


class Clocked(ep.backends.load("reference")):
    """On a clock of its own, a dispatch takes 10 us, or 500 once in fifty, and a combine 7."""

    now_us = dispatches = 0

    def dispatch(self, *arguments, **options):
        Clocked.dispatches += 1
        Clocked.now_us += 10 if Clocked.dispatches % 50 else 500
        return super().dispatch(*arguments, **options)

    def combine(self, *arguments, **options):
        Clocked.now_us += 7
        return super().combine(*arguments, **options)


def on_its_clock(group, operation, samples):
    clocked = ep.backends.load(f"{__file__}:Clocked")
    clocked.dispatches = 0

    def host_sample(watch, work):
        began_us = clocked.now_us
        work()
        return lambda elapsed_us=clocked.now_us - began_us: elapsed_us

    def run_beside(gemm, call):
        clocked.now_us += 100
        call()

    with (
        patch.object(Stopwatch, "host_sample", host_sample),
        patch.object(Gemm, "run_beside", run_beside),
        patch.object(timing, "_CPU_SAMPLES", samples),
    ):
        fields = asdict(replace(REHEARSAL, operations=(operation,)))
        (measurement,) = time_workload(group, f"{__file__}:Clocked", fields, None)["measurements"]
    return measurement["launches_us"], measurement["beside_us"]


def test_each_operation_gives_its_own_figure():
    with Ranks(1) as ranks:
        assert ranks.run(on_its_clock, "chain", 2) == [([17], None)]
        assert ranks.run(on_its_clock, "p99-round-trip", 100) == [([507], {"median": 17})]
        assert ranks.run(on_its_clock, "overlap-combine", 2) == [([107], {"call": 7, "gemm": 100})]


def results(*measurements):
    return Results(runner="a-runner", date="2026-03-01", measurements=list(measurements))


def test_times_beside_a_case_are_pooled_and_shown_and_leave_other_cases_as_they_were(tmp_path):
    plain = Measurement(backend="a", case="dispatch/x", launches_us=[1])
    overlap = Measurement(backend="a", case="overlap-dispatch/x", launches_us=[110])
    launches = [results(plain, replace(overlap, beside_us={"call": call_us, "gemm": 100})) for call_us in (40, 90, 39)]
    write_results(merge(launches, fresh=True), tmp_path / "results.json")
    assert "beside_us" not in json.loads((tmp_path / "results.json").read_text())["measurements"][0]
    table = render_bench_table(read_results(tmp_path / "results.json"))
    assert "the call takes 40.00 us and the GEMM 100.0 us, so 75% of the shorter is hidden" in table


@pytest.mark.parametrize(
    ("times_us", "fewest"),
    [
        ({"": 100, "/8-sms": 300, "/16-sms": 105.1, "/32-sms": 104.9, "/64-sms": 101}, "32"),
        ({"": 100, "/8-sms": 300, "/16-sms": 106}, "no limit"),
        ({"": 100, "/8-sms": 99, "/16-sms": 90}, "16"),
    ],
)
def test_the_fewest_sms_within_five_percent_of_the_best(times_us, fewest):
    timed = [Measurement(backend="a", case=f"chain/m/16/bf16{sms}", launches_us=[us]) for sms, us in times_us.items()]
    (curves,) = curves_of(results(*timed, Measurement(backend="b", case="chain/m/16/bf16", launches_us=[1])))
    assert fewest_sms_rows(curves)[2:] == [["a: fewest SMs within 5%", fewest]]


def test_a_backends_name_stays_text_on_the_page():
    name = "_<script>$x$"
    cases = ("dispatch/m/1/bf16", "dispatch/m/16/bf16", "dispatch/m/16/bf16/8-sms")
    timed = [Measurement(backend=name, case=case, launches_us=[9], floor_us=3) for case in cases]
    page = sweep_page(results(*timed), skipped=[])
    assert "<script>" not in page and page.count("_&lt;script&gt;$x$") == 3 and page.count("<svg") == 2


@pytest.mark.parametrize(("together_us", "share"), [(95, "100%"), (170, "0%")])
def test_the_hidden_share_stays_between_nothing_and_all(together_us, share):
    beside_us = {"call": 40, "gemm": 100}
    overlap = Measurement(backend="a", case="overlap-dispatch/x", launches_us=[together_us], beside_us=beside_us)
    assert f"so {share} of the shorter" in render_bench_table(results(overlap))
