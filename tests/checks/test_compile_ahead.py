"""Several sets of ranks fill a library's compile cache before the checks start."""

import psutil
import pytest

import ep
from ep.checks import compile_ahead
from ep.checks.case import Case, Round
from ep.checks.run import run_checks
from ep.settings import Settings

BACKEND = """
import dataclasses, os, pathlib
from ep.backends.reference import Reference

class Compiling(Reference):
    limits = dataclasses.replace(Reference.limits, compiles_each_shape=True)
    caches_compiles = True

    def __init__(self, group, config):
        name = f"{config.layout}-{config.top_k}-{config.timeout_s}"
        with pathlib.Path(__file__).with_name(f"{name}.builds").open("a") as builds:
            print(os.getpid(), file=builds)
        if config.layout == "expert" and config.top_k == 1:
            raise RuntimeError("this shape does not compile")
        super().__init__(group, config)
"""


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(compile_ahead, "_cores", lambda: 2)


@pytest.mark.slow
def test_other_ranks_meet_each_config_first_and_a_failure_is_left_to_its_check(tmp_path):
    (tmp_path / "compiling.py").write_text(BACKEND)
    only = ("edges/top-k/rank-throughput", "edges/top-k/expert-latency")
    backend = f"{tmp_path}/compiling.py:Compiling"
    before = set(psutil.Process().children(recursive=True))
    report = run_checks(Settings(backend=backend, ranks=1, placement="cpu", only=only, out=tmp_path), shrink_s=0)
    assert [outcome.state for outcome in report.outcomes] == ["passed", "failed"]
    assert "does not compile" in report.outcomes[1].message
    builders = [path.read_text().split() for path in tmp_path.glob("rank-*.builds")]
    assert len(builders) == 2
    assert all(len(pids) == 2 and pids[0] != pids[1] for pids in builders)
    assert len(list(tmp_path.glob("expert-*.builds"))) == 2  # though the check stopped at the first
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_backend_that_does_not_declare_a_cache_is_left_alone():
    def cases():
        raise AssertionError("its cases were listed")
        yield

    assert compile_ahead.compile_ahead(Settings(backend="reference", ranks=1, placement="cpu"), cases(), 20) == 0


def test_cases_that_differ_only_in_their_data_are_compiled_once():
    config = ep.Config(num_experts=8, top_k=2, hidden=64, max_tokens=16)
    large = Case(config=config, rounds=(Round(tokens=(16, 0), repeats=50), Round(tokens=(3, 3), seed=1, delay=0)))
    small = Case(config=config, rounds=(Round(tokens=(1, 2)),))
    smallest = [compile_ahead._smallest_like(case, 9) for case in (large, small, small.with_rounds(exact=False))]
    assert smallest[0] == smallest[1] != smallest[2]
    assert smallest[0].trips == 1
