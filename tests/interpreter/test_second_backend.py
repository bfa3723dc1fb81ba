"""A Triton backend that is not ours passes the checks, and each step of synchronisation taken out of it is reported."""

import re
from pathlib import Path

import pytest

from ep.checks.catalog.selection import checks_of_backend
from ep.checks.run import Checker
from ep.ranks import Ranks
from ep.ranks.placing import resolve_settings
from ep.settings import Settings

SOURCE = Path(__file__).with_name("symmetric_backend.py")
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def cpu_ranks():
    with Ranks(2, "cpu") as ranks:
        yield ranks


def outcomes(ranks, folder, *only, edit=None):
    """Up to the first failure."""
    path = SOURCE
    if edit:
        old, new = edit
        assert SOURCE.read_text().count(old) == 1
        path = folder / f"edited_{folder.name}.py"
        path.write_text(SOURCE.read_text().replace(old, new))
    asked = Settings(backend=f"{path}:Symmetric", placement=ranks.placement, ranks=2, only=only, out=folder)
    checker = Checker(resolve_settings(asked), ranks, shrink_s=0)
    found = []
    for check in checks_of_backend(checker.settings):
        found.append(checker.run(check))
        if found[-1].state == "failed":
            break
    return found


def assert_passes(found):
    assert [(outcome.name, outcome.message) for outcome in found if outcome.state == "failed"] == []
    assert any(outcome.state == "passed" for outcome in found)


def test_its_results_are_right(cpu_ranks, tmp_path):
    edges = ("plain", "nothing-to-send", "extreme-values", "interleaved-handles")
    found = outcomes(cpu_ranks, tmp_path, *(f"edges/{edge}/rank-throughput" for edge in edges))
    assert [outcome.state for outcome in found] == ["passed"] * len(edges)


@SLOW
def test_it_passes_every_edge(cpu_ranks, tmp_path):
    assert_passes(outcomes(cpu_ranks, tmp_path, "edges/*/rank-throughput", "teardown"))


@pytest.mark.gpu
def test_it_passes_on_a_gpu_too(tmp_path):
    with Ranks(2, "processes") as ranks:
        assert_passes(outcomes(ranks, tmp_path, "edges/*/rank-throughput"))


@pytest.mark.slow
def test_it_has_no_race(cpu_ranks, tmp_path):
    assert_passes(outcomes(cpu_ranks, tmp_path, "races"))


def without(line):
    return line, "pass"


@pytest.mark.parametrize(
    ("edit", "says"),
    [
        pytest.param(("ld.global.acquire.sys", "ld.global.relaxed.sys"), "acquire", id="relaxed-poll"),
        pytest.param(("fence.acq_rel.sys", "fence.acq_rel.gpu"), "scope", id="narrow-fence"),
        pytest.param(without("sync_threads()  # after the meeting"), "barrier", id="no-barrier-after-meeting"),
        pytest.param(without("self.rows_handle.barrier()  # the outboxes are full"), "pull", id="no-host-barrier"),
        pytest.param(("            fence_system()\n", ""), "release", id="no-fence", marks=SLOW),
        pytest.param(('0, 1, "release"', '0, 1, "relaxed"'), "release", id="relaxed-put", marks=SLOW),
        pytest.param(('1, 0, "acquire"', '1, 0, "relaxed"'), "acquire", id="relaxed-take", marks=SLOW),
        pytest.param(('sem="acq_rel"', 'sem="relaxed"'), "push", id="relaxed-count", marks=SLOW),
        pytest.param(("{order}.sys.cas", "{order}.gpu.cas"), "scope", id="narrow-meeting", marks=SLOW),
        pytest.param(without("sync_threads()  # before the meeting"), "barrier", id="no-barrier-1", marks=SLOW),
        pytest.param(without("sync_threads()  # before the count"), "barrier", id="no-barrier-2", marks=SLOW),
        pytest.param(without("sync_threads()  # before the flags"), "barrier", id="no-barrier-3", marks=SLOW),
        pytest.param(without("meet_peers(pads, rank, RANKS)  # the inboxes are free"), "push", id="inbox", marks=SLOW),
        pytest.param(
            without("meet_peers(pads, rank, RANKS)  # the outboxes are free"), "pull", id="outbox", marks=SLOW
        ),
    ],
)
def test_a_racy_edit_is_reported(cpu_ranks, tmp_path, edit, says):
    last = outcomes(cpu_ranks, tmp_path, "races", edit=edit)[-1]
    assert last.state == "failed"
    assert says in last.message
    assert re.search(rf"edited_{tmp_path.name}\.py(:|, line )\d+", last.message)


def test_ptx_without_a_model_skips_the_check_and_is_named(cpu_ranks, tmp_path):
    edit = ("st.global.relaxed.sys.b32", "multimem.st.relaxed.sys.global.b32")
    found = outcomes(cpu_ranks, tmp_path, "edges/plain/rank-throughput", edit=edit)
    assert [outcome.state for outcome in found] == ["skipped"]
    assert "multimem.st.relaxed.sys.global.b32" in found[0].message
