"""The examples, started as their docstrings say."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_layer_learns():
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", python(*TORCHRUN, "examples/train_moe.py"))]
    assert len(losses) == 12 and losses[-1] < losses[0] / 20


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="with a GPU the loop is captured")
def test_the_decode_loop_runs_eagerly_on_a_cpu():
    assert "run eagerly match the dense layer" in python(*TORCHRUN, "examples/decode_graph.py")


@pytest.mark.gpu
def test_the_decode_loop_replays_a_graph_and_its_trace_shows_dispatch(tmp_path):
    assert "from one CUDA graph match" in python(*TORCHRUN, "examples/decode_graph.py", "--trace", tmp_path)
    assert json.loads(python("-m", "ep", "trace", tmp_path, "--json"))
    means = dict(re.findall(r"^  (dispatch|combine) +(\S+)", python("-m", "ep", "trace", tmp_path), re.MULTILINE))
    assert float(means["dispatch"]) > 0 and float(means["combine"]) > 0


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([], id="eager", marks=pytest.mark.slow),
        pytest.param(["--compile", "aot_eager"], id="traced", marks=pytest.mark.slow),
        pytest.param(["--compile"], id="inductor", marks=pytest.mark.gpu),
    ],
)
def test_a_transformers_model_has_the_loss_and_gradients_of_the_unsplit_one(options):
    pytest.importorskip("transformers")
    printed = python(*TORCHRUN, "examples/transformers_moe.py", *options)
    ranks = re.findall(r"loss ([\d.]+), unsplit ([\d.]+), largest gradient error ([\d.]+)", printed)
    assert len(ranks) == 2, printed
    for loss, unsplit_loss, gradient_error in ranks:
        # The two models round to BF16 at different places.
        assert float(loss) == pytest.approx(float(unsplit_loss), rel=2e-3)
        assert float(gradient_error) < 0.04
