"""`ep explain` on a case of a results file."""

import json

import pytest
from typer.testing import CliRunner

from ep.cli.main import build_app
from ep.contract.errors import InputError
from ep.perf.results import Measurement, Results, write_results

CASE = "dispatch/deepseek-v3/decode/fp8"
SETTINGS = {"ranks": 16, "max_tokens": 128, "num_experts": 256, "top_k": 8, "hidden": 7168, "fp8": True}
SETTINGS |= {"mode": "latency", "exact": False}
RUNNER = "h100-80gb-hbm3_2x8_nvlink_ib400_gpus"


def explain(line):
    done = CliRunner().invoke(build_app(("explain",)), ["explain", *line.split()], catch_exceptions=False)
    return json.loads(done.stdout) if "--json" in line else done.stdout


@pytest.fixture(autouse=True)
def results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    timed = [
        Measurement(backend="mine", case=CASE, launches_us=[90, 100, 120], settings=SETTINGS, floor_us=50),
        Measurement(backend="mine", case="combine/theirs/128/bf16", launches_us=[1], settings=SETTINGS),
        Measurement(backend="imported", case="combine/theirs/128/bf16", launches_us=[1]),
    ]
    write_results(Results(runner=RUNNER, date="2026-03-01", measurements=timed), "results.json")


def test_a_case_is_modelled_as_if_its_shape_and_runner_had_been_typed():
    facts = explain(f"results.json --case {CASE} --json")
    measured = facts.pop("measured")
    assert facts == explain(f"--model deepseek-v3 --tokens 128 --fp8 --mode latency --runner {RUNNER} --json")
    assert measured["time_us"] == 100 and 0 < measured["model_us"] < 200
    assert explain(f"results.json --case {CASE}").startswith("mine took 100.0 us")


def test_an_unknown_routing_is_owned_up_to():
    assert "uniform one stands in" in explain("results.json --case combine/* --backend mine --json")["warnings"][0]


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("results.json", "choose one of 3 cases"),
        ("results.json --case combine/*", "choose with --backend: mine, imported"),
        ("results.json --backend imported", "recorded settings.*ranks"),
        ("results.json --case nothing", "no measured case"),
        (f"results.json --case {CASE} --tokens 4", "--tokens cannot be given"),
        (f"--case {CASE}", "choose from a results file"),
    ],
)
def test_what_is_unclear_is_refused(line, says):
    with pytest.raises(InputError, match=says):
        explain(line)
