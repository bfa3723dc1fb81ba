"""Several nodes, as processes on loopback."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ep.contract.errors import InputError
from ep.runner import NodeReport, diagnose
from ep.runner.meeting import exchange, place_in_job
from tests.runner.scratch import free_port

TWO_HOSTS = """version = 1
[runner.pair]
labels = ["self-hosted"]
key = "cpu"
nodes = 2
gpus_per_node = 0
launcher = "torchrun"
hosts = ["localhost", "second.invalid"]
env = { GREETING = "two words; $HOME" }
"""


def test_a_silent_node_is_named_by_all_the_others(plain_environment, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    with ThreadPoolExecutor(2) as pool:
        first, last = pool.map(lambda node: exchange(NodeReport(host=f"n{node}", key="cpu"), node, 3, 3), (0, 2))
    assert first == last and [node.host for node in first] == ["n0", "unknown", "n2"]
    (sick,) = diagnose(first).sick
    assert sick.startswith("node 1 (unknown): it did not report within 3 s")


def test_a_batch_script_is_one_node_and_a_step_is_many(plain_environment, monkeypatch):
    for name, value in {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}.items():
        monkeypatch.setenv(name, value)
    assert place_in_job() == (0, 1)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    assert place_in_job() == (1, 2)
    monkeypatch.setenv("SLURM_PROCID", "one")
    with pytest.raises(InputError, match="SLURM_PROCID"):
        place_in_job()


def test_torchrun_keeps_the_status_of_a_sick_runner_and_ssh_keeps_words_whole(scratch):
    scratch.commit({"ci/runners.toml": TWO_HOSTS})
    # This ssh connects to nothing. It runs the line here, from another folder.
    scratch.program("bin/ssh", 'echo "${*: -2:1}" >"$SCRATCH/host"; cd /; exec env -u GREETING sh -c "${*: -1}"')
    scratch.stand_in_for_ep('echo "$RANK/$WORLD_SIZE $PWD $GREETING" >>"$SCRATCH/seen"; exit 3')
    assert scratch.action(type="pair").returncode == 3 and scratch.read("host") == "second.invalid\n"
    assert sorted(scratch.read("seen").splitlines()) == [f"{n}/2 {scratch.work} two words; $HOME" for n in (0, 1)]
