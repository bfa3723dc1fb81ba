"""The mutation command finds the steps of synchronisation, judges each mutant, and catches a sample of them."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

SIGNALS = """
def signal(flags):
    tl.debug_barrier()
    tl.inline_asm_elementwise("st.release.sys.b32 [$1], 1;", "=r,l", [flags])

def wait(node, PHASE):
    while tl.atomic_add(node.flags, 0, sem="acquire", scope="sys") == 0:
        pass

def count(node):
    return node.ranks

def kernel(node):
    count(node)
    signal(node, ROWS)
    if wait(node, ROWS):
        signal(node, ROWS)
"""


@pytest.fixture
def ci_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "ci")
    return import_module


def test_steps_are_found_in_the_source_and_keep_their_names_when_lines_move(ci_module, tmp_path):
    kernels = tmp_path / "ep" / "kernels"
    kernels.mkdir(parents=True)
    for name in ("flags.py", "overlap.py"):
        (kernels / name).touch()
    for header in ("", "# é\n\n"):
        (kernels / "signals.py").write_text(header + SIGNALS)
        mutants = {mutant.name: mutant.source for mutant in ci_module("sync_steps").find_mutants(tmp_path)}
        assert list(mutants) == [
            "signals.signal/no-debug_barrier",
            "signals.signal/no-release",
            "signals.signal/gpu-scope",
            "signals.wait/atomic_add-relaxed",
            "signals.wait/atomic_add-gpu",
            "signals.kernel/no-signal-ROWS-1",
            "signals.kernel/no-wait-ROWS",
            "signals.kernel/no-signal-ROWS-2",
        ]
        assert "'st.relaxed.sys.b32 [$1], 1;'" in mutants["signals.signal/no-release"]
        assert mutants["signals.kernel/no-signal-ROWS-2"].endswith("if wait(node, ROWS):\n        pass\n")


def test_every_mutant_is_a_change_and_every_explanation_has_a_mutant(ci_module):
    mutants = ci_module("sync_steps").find_mutants(ROOT)
    assert len({mutant.name for mutant in mutants}) == len(mutants)
    unchanged = {path: ast.dump(ast.parse((ROOT / path).read_text())) for path in {each.path for each in mutants}}
    assert [mutant.name for mutant in mutants if ast.dump(ast.parse(mutant.source)) == unchanged[mutant.path]] == []
    explained = tomllib.loads((ROOT / "ci" / "survivors.toml").read_text())
    assert explained.keys() - {mutant.name for mutant in mutants} == set()


@pytest.mark.parametrize(
    ("caught_by", "explanation", "is_right", "says"),
    [
        (["races/a", "races/b"], None, True, "caught by races/a, races/b"),
        (["races/a", ""], None, False, "ONLY 1 of 2"),
        (["", ""], None, False, "not explained"),
        (["", ""], "it only saves time", True, "it only saves time"),
        (["", "races/a"], "it only saves time", False, "stale"),
    ],
)
def test_only_a_sure_catch_or_an_explained_survivor_passes(ci_module, caught_by, explanation, is_right, says):
    mutate = ci_module("mutate")
    verdict = mutate.judge([mutate.Trial(caught_by=check) for check in caught_by], explanation)
    assert verdict[0] == is_right
    assert says in verdict[1]


@pytest.mark.parametrize(
    ("mutant", "reason"),
    [
        ("flags.store_release/no-release", "release"),
        pytest.param("flags.load_acquire/gpu-scope", "scope", marks=pytest.mark.slow),
        pytest.param("signals.signal/no-debug_barrier", "barrier", marks=pytest.mark.slow),
    ],
)
def test_a_sample_is_caught_for_the_right_reasons(mutant, reason):
    command = [sys.executable, "ci/mutate.py", "--no-control", "--jobs=1", mutant]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    verdict, _ = re.split(r"\n(?! )", done.stdout.strip())
    assert verdict.startswith(mutant)
    assert "caught by races/" in verdict
    assert reason in verdict.partition("Missing:")[2]


@pytest.mark.gpu
def test_pressure_on_a_gpu_passes_the_kernels_and_catches_a_missing_wait():
    options = ["--placement=streams", "--jobs=1", "--only=pressure", "combine._end_reads/no-wait-READ"]
    command = [sys.executable, "ci/mutate.py", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "caught by pressure/inner-delays" in done.stdout


def test_a_single_rank_is_searched_for_races_too():
    options = ["--no-control", "--jobs=1", "--only=races/ranks/1", "dispatch.ep_dispatch_scatter/no-await_earlier"]
    command = [sys.executable, "ci/mutate.py", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert "caught by races/ranks/1" in done.stdout, done.stdout + done.stderr
