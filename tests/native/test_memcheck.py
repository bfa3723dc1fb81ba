"""The kernels under compute-sanitizer. It runs one kernel of a process at a time, so the ranks are processes."""

import os
import shutil
import subprocess
import sys

import pytest

import ep
from ep.checks.case import Case, Round, SavedCase, write_case

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")]

OVERRUN = """
from ep.checks.faults.mutation import Edit, Mutant

class ReadsPastTheRow(Mutant):
    edit = Edit("send_rows", r"live & inside, 0", "live, 0")
"""
EDGES = ["plain", "nothing-to-send", "full-capacity", "tight-capacity", "stale-padding", "alignment"]
FEATURES = {
    "payloads": {"payload_bytes": (6, 3, 20)},
    "fp8-combine": {"combine_format": "fp8", "hidden": 424},
    "replicas": {"expert_map": [[0, 1, 2, 3, 4], [0, 5, 6, 7]]},
}


def memcheck(folder, *options):
    sanitizer = ["compute-sanitizer", "--tool=memcheck", "--target-processes=all", "--report-api-errors=no"]
    check = [sys.executable, "-m", "ep", "check", "-x", "--placement=processes", "--ranks=2", *options]
    # Torch's cache would put small tensors side by side in one allocation, and hide an overrun.
    env = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    done = subprocess.run([*sanitizer, *check], cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    "checks",
    [
        [f"edges/{name}" for name in EDGES],
        ["edges/odd-hidden", "edges/fp8", "refusals/bad-ids", "refusals/too-many-*"],
    ],
    ids=["routing", "formats-and-bad-input"],
)
def test_no_kernel_strays(tmp_path, checks):
    output = memcheck(tmp_path, "--tier=smoke", *(f"--only={name}" for name in checks))
    assert "Checks passed" in output and "ERROR SUMMARY: 0 errors" in output, output


def test_no_kernel_of_an_optional_feature_strays(tmp_path):
    """Plain calls on one node. The features' own checks take many minutes under the sanitizer."""
    shape = {"num_experts": 8, "top_k": 3, "hidden": 64, "max_tokens": 16, "layout": "batched", "mode": "latency"}
    rounds = (Round(tokens=(16, 16), routing="one-rank"), Round(tokens=(0, 7), unused="some"))
    (tmp_path / "cases").mkdir()
    for name, fields in FEATURES.items():
        case = Case(config=ep.Config(**shape | fields), rounds=rounds)
        write_case(tmp_path / "cases" / f"{name}.json", SavedCase(case=case))
    output = memcheck(tmp_path, "--regressions=cases", "--only=saved")
    assert f"Checks passed: {len(FEATURES)} passed" in output and "ERROR SUMMARY: 0 errors" in output, output


def test_a_stray_read_would_show(tmp_path):
    (tmp_path / "overrun.py").write_text(OVERRUN)
    assert "Invalid __global__ read" in memcheck(tmp_path, "--backend=overrun.py:ReadsPastTheRow", "--only=edges/plain")
