"""The kernels under compute-sanitizer. It runs one kernel of a process at a time, so the ranks are processes."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")]

OVERRUN = """
from ep.checks.faults.mutation import Edit, Mutant

class ReadsPastTheRow(Mutant):
    edit = Edit("send_rows", r"live & inside, 0", "live, 0")
"""
EDGES = ["plain", "nothing-to-send", "full-capacity", "tight-capacity", "stale-padding", "alignment"]
FEATURES = [f"{name}/batched-latency" for name in ("edges/payloads", "edges/fp8-combine", "maps/replicas")]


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
        FEATURES,
    ],
    ids=["routing", "formats-and-bad-input", "features"],
)
def test_no_kernel_strays(tmp_path, checks):
    output = memcheck(tmp_path, "--tier=smoke", *(f"--only={name}" for name in checks))
    assert "Checks passed" in output and "ERROR SUMMARY: 0 errors" in output, output


def test_a_stray_read_would_show(tmp_path):
    (tmp_path / "overrun.py").write_text(OVERRUN)
    assert "Invalid __global__ read" in memcheck(tmp_path, "--backend=overrun.py:ReadsPastTheRow", "--only=edges/plain")
