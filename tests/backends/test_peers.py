"""The adapters on the real libraries: right where those are right, and wrong where docs/peers.md says they are."""

import tomllib
from pathlib import Path

import pytest

from ep.backends import load, unavailable
from ep.checks.case import read_case
from ep.checks.run import run_checks
from ep.settings import Settings

FAULTS = Path(__file__).with_name("peer-faults.toml")
PAGE = (Path(__file__).parents[2] / "docs/peers.md").read_text()
RIGHT = [f"edges/{name}/rank-throughput" for name in ("plain", "nothing-to-send", "slow-rank")]
WRONG = {
    "deepep": [f"edges/{name}/rank-throughput" for name in ("stale-padding", "cached-handle", "repeated-expert")]
    + ["edges/strides/expert-latency", "teardown/lone-close"],
    "deepep-v1": [f"edges/{name}/rank-throughput" for name in ("wide-hidden", "odd-hidden", "strides")]
    + ["teardown/lone-close"],
    "flashinfer": [f"{name}/rank-throughput" for name in ("edges/unused-slots", "edges/strides", "masks/silent")],
    "nccl-ep": ["edges/strides/rank-throughput", "teardown/cycles"],
}
VERSIONS = ("DeepEP 2.1.0", "FlashInfer 0.6.17", "NCCL EP 0.1.0")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", WRONG)
def test_a_library_passes_but_for_its_known_faults(tmp_path, backend):
    if reason := unavailable(load(backend)):
        pytest.skip(reason)
    only = (*RIGHT, *WRONG[backend])
    report = run_checks(Settings(backend=backend, ranks=2, out=tmp_path, known_faults=FAULTS, only=only), shrink_s=0)
    states = {outcome.name: outcome.state for outcome in report.outcomes}
    messages = "\n".join(f"{outcome.name}: {outcome.message}" for outcome in report.having("failed"))
    assert [states[name] for name in RIGHT] == ["passed"] * len(RIGHT), messages
    if report.facts["library"] not in VERSIONS:
        pytest.skip(f"the faults are those of other versions than {report.facts['library']}")
    assert [states[name] for name in WRONG[backend]] == ["known"] * len(WRONG[backend]), messages


def test_the_page_lists_every_known_fault():
    checks = [fault["check"] for fault in tomllib.loads(FAULTS.read_text())["fault"]]
    assert checks and [check for check in checks if f"`{check}`" not in PAGE] == []


def test_each_fault_on_the_page_has_a_program_and_a_saved_case():
    table = PAGE.split("## Faults found")[1].split("\n## ")[0]
    backends = [line.split("`")[1] for line in table.splitlines() if line.startswith("| `")]
    cases = sorted((Path(__file__).parents[2] / "examples/faults").glob("*/*.json"))
    assert sorted(read_case(path).backend for path in cases) == sorted(backends)
    assert all(path.with_suffix(".py").is_file() for path in cases)
