"""Several nodes, as processes on loopback."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

from ep.ranks.launchers import Seat
from ep.runner import NodeReport, diagnose
from ep.runner.meeting import exchange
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


def test_a_silent_node_is_named_by_all_the_others():
    port = free_port() ^ 1

    def meet(index):
        seat = Seat(index=index, count=3, local_index=0, local_count=1, host="127.0.0.1", port=port)
        return exchange(NodeReport(host=f"n{index}", key="cpu"), seat, 2)

    with ThreadPoolExecutor(2) as pool:
        first, last = pool.map(meet, (0, 2))
    assert first == last and [node.host for node in first] == ["n0", "unknown", "n2"]
    (sick,) = diagnose(first).sick
    assert sick.startswith("node 1 (unknown): it did not report within 2 s")


def test_a_node_with_a_process_for_each_rank_is_examined_once(scratch):
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    done = scratch.run(sys.executable, *torchrun, "--nproc-per-node=2", "-m", "ep", "doctor", "--placement=cpu")
    assert done.returncode == 0 and re.findall(r"Node \d", done.stdout) == ["Node 0"]


def test_torchrun_keeps_the_status_of_a_sick_runner_and_ssh_keeps_words_whole(scratch):
    scratch.commit({"ci/runners.toml": TWO_HOSTS})
    # This ssh connects to nothing. It runs the line here, from another folder.
    scratch.program("bin/ssh", 'echo "${*: -2:1}" >"$SCRATCH/host"; cd /; exec env -u GREETING sh -c "${*: -1}"')
    scratch.stand_in_for_ep('echo "$RANK/$WORLD_SIZE $PWD $GREETING" >>"$SCRATCH/seen"; exit 3')
    assert scratch.action(type="pair").returncode == 3 and scratch.read("host") == "second.invalid\n"
    assert sorted(scratch.read("seen").splitlines()) == [f"{n}/2 {scratch.work} two words; $HOME" for n in (0, 1)]
