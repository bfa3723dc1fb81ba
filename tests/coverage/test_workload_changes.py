"""A pull request that adds, edits or removes one of the project's own workloads."""

import json

import pytest

from ep.perf.measure.bench import RankSetup
from ep.perf.sides.side_bench import SideBench, _Counterpart
from ep.perf.sides.worktrees import Trees
from ep.perf.untimed import unexcused_workloads
from ep.settings import load_settings
from ep.workloads.own import read_workloads, timed_workloads

WORKLOAD = '[tool.ep.workloads.tiny]\nconfig = "model/config.json"\ntokens = 4\n'
CONFIG = {"num_experts": 6, "num_experts_per_tok": 2, "hidden_size": 96}
CASES = {"dispatch/tiny/4/bf16", "combine/tiny/4/bf16"}
WRONG_AT_THIS_SHAPE = """
    def combine(self, y, *arguments, **options):
        return super().combine(2 * y if y.shape[-1] == 96 else y, *arguments, **options)
"""


def add_workload(change, **keys):
    change.table(**keys)
    change.write("pyproject.toml", (change.root / "pyproject.toml").read_text() + WORKLOAD)
    change.write("model/config.json", json.dumps(CONFIG))


def test_adding_is_free_and_editing_or_removing_is_not(change):
    change.commit()
    add_workload(change)
    review = change.review()
    assert not review.coverage.narrowings and review.new_cases == CASES
    change.commit()
    change.write("model/config.json", json.dumps(CONFIG | {"num_experts": 4}))
    assert change.narrowings() == ["workload tiny: experts goes from 6 to 4"]
    change.table()
    assert change.narrowings() == ["checks no longer run: workloads/tiny"]


def bench_of(change, side, **fields):
    workloads = timed_workloads(read_workloads(load_settings().workloads))
    trees = Trees(checkout=change.root, candidate=change.root, base=change.base_tree)
    setups = {"mine": RankSetup(placement="cpu", ranks=2)}
    bench = SideBench(side=side, trees=trees, setups=setups, workloads=workloads, runner="cpu", commit=None, **fields)
    bench._counterparts["mine"] = _Counterpart("mine", CASES, profiles=False)
    return bench


@pytest.mark.parametrize(
    ("side", "new_cases", "failures"), [("base", CASES, 0), ("base", (), 2), ("candidate", CASES, 2)]
)
def test_only_the_base_may_fail_a_case_and_only_a_new_one(change, side, new_cases, failures):
    add_workload(change)
    bench = bench_of(change, side, new_cases=new_cases)
    failed = [{"case": case, "message": "wrong"} for case in CASES]
    bench._ask = lambda *_, **__: {
        "measurements": [],
        "failures": failed,
        "skipped": {},
        "software": {},
        "module": None,
    }
    assert len(bench.launch(None, "").failures) == failures


def test_a_known_fault_excuses_a_workload_that_was_not_timed(change):
    add_workload(change)
    bench = bench_of(change, "candidate", skipped={("mine", case): "too wide" for case in CASES})
    assert list(unexcused_workloads(bench, load_settings())) == ["tiny"]
    change.write("ep-known-faults.toml", '[[fault]]\ncheck = "workloads/tiny"\nreason = "too wide"\n')
    assert not unexcused_workloads(bench, load_settings())


@pytest.mark.slow
def test_a_fix_can_bring_the_workload_that_shows_the_bug(change):
    change.adapter(more=WRONG_AT_THIS_SHAPE)
    change.table(only=["edges/plain/rank-throughput"])
    change.commit()
    add_workload(change, only=["edges/plain/rank-throughput", "workloads"])
    done = change.ep("check", "--only", "workloads/tiny")
    assert done.returncode == 1 and "hidden=96" in done.stdout, done.stdout + done.stderr
    change.adapter()
    done = change.ep("suite", "--base-ref", "HEAD", "--case", "*/tiny/*", "--launches", "2")
    assert done.returncode == 0 and "no baseline (new)" in done.stdout, done.stdout + done.stderr
    assert "2 new cases fail on this commit" in done.stderr
