"""The gate on launches that were really measured."""

import json
from pathlib import Path

import pytest

from tests.gate.support import DATA, ep, field_file, save, steady, timed

CARDS = sorted(DATA.glob("h100_card_?.csv"))


@pytest.fixture(scope="module")
def methods():
    report = ep("calibrate", *CARDS, "--case", "dispatch*", "--case", "combine*", "--trials", 600, "--json").json()
    return {method["method"]: method for method in report["methods"]}


@pytest.mark.parametrize(
    ("method", "prefill", "decode"), [("same runner", 2, 4), ("stored baseline", 6, 8), ("both", 2, 4)]
)
def test_three_h100_cards(methods, method, prefill, decode):
    rates = methods[method]
    assert rates["false_regression_share"] < 0.005
    assert rates["pass_share"] >= 0.95
    caught_from = {case["case"]: case["caught_from_percent"] for case in rates["cases"]}
    assert max(caught_from["dispatch_4096"], caught_from["combine_4096"]) <= prefill
    assert max(caught_from["dispatch_128"], caught_from["combine_128"]) <= decode


def test_the_resampling_shows_a_fixed_thresholds_false_alarms(methods):
    assert 0.04 < methods["fixed 5%"]["false_regression_share"] < 0.12


def test_calibration_shows_a_tolerance_that_is_too_tight_for_the_cards():
    Path("tolerances.toml").write_text('format = "ep-tolerances"\nversion = 1\n[default]\nstored_percent = 1')
    report = ep("calibrate", *CARDS, "--case", "combine_4096", "--baselines", ".", "--trials", 60, "--json").json()
    assert report["methods"][1]["false_regression_share"] == pytest.approx(2 / 6)  # the slow card against the others


def test_results_files_of_one_card_are_pooled_and_measured_again():
    files = [save(f"{n}.json", timed("a", steady(1000 + n, spread=0.012))) for n in range(4)]
    refused = ep("calibrate", *files)
    assert refused.status == 2
    assert "--pool" in refused.err
    once, again = (
        json.loads(ep("calibrate", *files, "--pool", "--trials", 100, "--json", *options).out)["methods"][0]
        for options in ([], ["--remeasure"])
    )
    assert again["pass_share"] > once["pass_share"]
    assert again["cases"][0]["caught_from_percent"] < once["cases"][0]["caught_from_percent"]


def test_the_table_of_unchanged_runs_alone():
    lines = ep("calibrate", *CARDS, "--case", "*4096", "--unchanged-only", "--trials", 20).out.splitlines()
    assert lines[-1].split() == ["Unchanged", "runs", "that", "exit", "0", *["100.00%"] * 4]


def test_runner_types_are_not_mixed():
    files = [save(f"{runner}.json", timed("a", steady(10, 10)), runner=runner) for runner in ("h100", "h200")]
    assert "h100, h200" in ep("calibrate", *files).err


def multi_node(base, candidate, cases):
    for build in (base, candidate):
        where = "--where", "campaign=p5en_3arm_20260831", "--where", f"build={build}"
        ep("import", field_file("noise/h200_efa_multinode.csv"), "--runner", "p5en", *where, "--out", f"{build}.json")
    return ep("gate", f"{candidate}.json", "--base", f"{base}.json", "--case", cases, "--json").json()


def test_the_multi_node_slowdown_is_caught_with_three_launches():
    verdict = multi_node("pr1+2", "pr1+2-subparts1", "*")
    slower = {case["case"]: case["change_percent"] for case in verdict["cases"] if case["verdict"] == "regression"}
    assert slower["dispatch_n2_t8192_sm12"] == pytest.approx(4.4, abs=0.05)
    assert all(case.endswith("dispatch_n2_t8192_sm12") for case in slower)


@pytest.mark.parametrize("builds", [("pr8+9", "pr8+9-subparts1"), ("pr8+9-subparts1", "pr8+9")])
def test_the_fourfold_launch_is_no_regression(builds):
    assert multi_node(*builds, "*n2_t128*")["counts"] == {"pass": 5}


def unchanged_runs(pattern, *options):
    options = "--remeasure", "--unchanged-only", "--trials", 300, "--json", *options
    return ep("calibrate", *sorted(DATA.glob(pattern)), *options).json()["methods"]


@pytest.mark.parametrize("cards", ["h100_?", "h200"])
def test_the_real_gated_set_passes_unchanged_under_the_projects_tolerances(cards):
    *gates, _ = unchanged_runs(f"gated_{cards}.json", "--baselines", Path(__file__).parents[2] / "perf_baselines")
    assert min(gate["pass_share"] for gate in gates) >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize("cards", ["h100_?", "h200"])
def test_kernels_whose_launches_land_on_two_levels_raise_no_alarm(cards):
    """In these launches decode dispatch had 136 blocks on 132 SMs, and its times differ by up to 10%."""
    *gates, fixed = unchanged_runs(f"two_levels_{cards}.json")
    assert max(gate["false_regression_share"] for gate in gates) < 0.005
    assert fixed["false_regression_share"] > 0.2


def test_a_known_card_shows_two_percent_and_intermittent_slowness_is_stopped():
    cases = "--case", "dispatch_4096", "--case", "combine_4096"
    options = "--same-card", "--intermittent", "--remeasure", "--slowdown", 2, "--trials", 150, "--json"
    *gates, _ = ep("calibrate", *CARDS, *cases, *options).json()["methods"]
    for gate in gates:
        assert min(case["caught_share"] for case in gate["cases"]) >= 0.95
        assert gate["intermittent_stopped_share"] >= 0.9
        assert gate["lone_launch_regression_share"] == 0


@pytest.mark.parametrize("cards", ["gated_h100_?.json", "h100_card_?.csv"])
def test_unchanged_runs_pass_on_a_known_card(cards):
    *gates, _ = unchanged_runs(cards, "--same-card", "--case", "dispatch*", "--case", "combine*")
    assert max(gate["false_regression_share"] for gate in gates) < 0.001
    assert min(gate["pass_share"] for gate in gates) >= 0.99
