import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ep.perf.history.store import add_run, read_runs
from ep.perf.results import read_results
from tests.gate.support import DATA, ep, run, save, timed

STORE = Path("perf_history")


def stored_times(store=STORE):
    return sorted(entry.measurements[0].launches_us[0] for entry in read_runs(store, pytest.fail))


def test_a_run_added_twice_is_there_once():
    save("a.json", timed("a", [10.0]))
    save("same.json", timed("a", [10.0]), date="2026-03-01T04:00:00+01:00")
    save("rerun.json", timed("a", [11.0]))
    added = [
        entry["added"]
        for entry in ep("history", "add", "a.json", "a.json", "same.json", "rerun.json", "--json").json()["runs"]
    ]
    assert added == [True, False, False, True]
    assert stored_times() == [10, 11]


def test_writers_at_once_lose_and_double_nothing():
    runs = [run(timed("a", [float(time_us)])) for time_us in range(1, 21) for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda entry: add_run(STORE, entry), runs))
    assert stored_times() == list(range(1, 21))
    assert len(list(STORE.glob("runs/*/*"))) == 20


def test_a_kill_in_mid_write_costs_nothing():
    ep("history", "add", save("first.json", timed("a", [10.0])))
    program = """
import os, signal
from ep.cli.main import main

def die(descriptor):
    os.ftruncate(descriptor, 50)
    os.kill(os.getpid(), signal.SIGKILL)

os.fsync = die
main()
"""
    command = [sys.executable, "-c", program, "history", "add", save("second.json", timed("a", [11.0]))]
    assert subprocess.run(command, timeout=60).returncode == -signal.SIGKILL
    assert stored_times() == [10]
    ep("history", "add", "second.json")
    assert stored_times() == [10, 11]


def test_one_bad_file_adds_none():
    Path("bad.json").write_text("{")
    assert ep("history", "add", save("good.json", timed("a", 10)), "bad.json").status == 2
    assert not STORE.exists()


def test_a_damaged_run_is_named_and_the_rest_reported():
    add_run(STORE, run(timed("a", 10)))
    damaged = add_run(STORE, run(timed("a", 11))).path
    os.truncate(damaged, 50)
    finished = ep("history", "report", "--json")
    assert (finished.status, finished.json()["runners"][0]["runs"]) == (3, 1)
    assert damaged.name in finished.err


def test_a_version_1_store_opens_and_knows_its_run():
    (stored,) = (DATA / "v1/history").glob("runs/*/*.json")
    assert stored_times(DATA / "v1/history") == [10]
    assert add_run(STORE, read_results(stored)).path.name == stored.name
