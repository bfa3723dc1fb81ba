"""What the profiles of a slower case say."""

import gzip
import json
from pathlib import Path
from types import SimpleNamespace

from ep.perf.cause.changes import summarise
from ep.perf.cause.collect import profile_cases, worst_cases
from ep.perf.cause.steps import read_profile
from ep.perf.gate.compare import Outcome
from ep.report.cause.profiles import profiles_markdown, render_profiles

# Four calls of native's dispatch on an H100, as eight streams. Rank 3 was made to idle for 400,000 cycles first.
RECORDED = Path(__file__).with_name("data") / "late_rank_h100"


def kernel(name, start_us, end_us, *, grid=64, registers=32, spilled=0):
    return name, start_us, end_us, grid, registers, spilled


def side(*by_rank):
    """A bench whose ranks, each on a GPU with a clock of its own, run these kernels in every call."""

    def profile(key, folder):
        folder.mkdir(parents=True)
        for rank, kernels in enumerate(by_rank):
            events = []
            for call in range(5):
                began_us = 1e6 * rank + 1e4 * call
                spans = [("user_annotation", "execute_call", 0, 9, {}), ("cuda_runtime", "cudaGraphLaunch", 1, 2, {})]
                for name, start_us, end_us, grid, registers, _ in kernels:
                    setup = {"grid": [grid, 1, 1], "registers per thread": registers}
                    spans.append(("kernel", name, 50 + start_us, 50 + end_us, setup))
                for category, name, start_us, end_us, args in spans:
                    event = {"ph": "X", "cat": category, "name": name, "args": {"correlation": call, **args}}
                    events.append(event | {"ts": began_us + start_us, "dur": end_us - start_us})
            loaded = [{"name": name, "registers": used, "local_bytes": size} for name, *_, used, size in kernels]
            header = {"rank": rank, "ranks": len(by_rank), "streams": False, "on_gpu": True, "kernels": loaded}
            trace = json.dumps({"traceEvents": events, "epProfile": header})
            (folder / f"rank-{rank}.json.gz").write_bytes(gzip.compress(trace.encode()))

    return SimpleNamespace(profile=profile, progress=lambda line: None)


def profiled(candidate, base, folder):
    return profile_cases([("mine", "combine/x")], candidate, base, folder)


def test_a_changed_tile_is_named_and_a_dependent_launch_behind_it_is_not(tmp_path):
    base = side([kernel("fill", 0, 5), kernel("gather", 5, 105), kernel("leave", 6, 107)])
    candidate = side([kernel("gather", 0, 150, grid=16, registers=40, spilled=664), kernel("leave", 1, 152)])
    lines = render_profiles(profiled(candidate, base, tmp_path)).splitlines()
    assert lines[1:4] == [
        "Profile of mine combine/x: 107.0 us -> 152.0 us under the profiler",
        "  gather is 50.00 us slower (100.0 -> 150.0 us, +50.0%): grid 64 -> 16, registers 32 -> 40,"
        " spilled bytes 0 -> 664.",
        "  fill vanished: 5.000 us.",
    ]
    assert lines[4].split()[0] == "kernel" and lines[-1].startswith("  Traces: ep trace ")


def test_a_rank_is_waited_for_only_if_the_others_leave_with_it(tmp_path):
    usual = [kernel("send", 0, 100), kernel("wait", 100, 102)]
    waiting, late = (
        [kernel("send", 0, 100), kernel("wait", 100, 132)],
        [kernel("send", 0, 130), kernel("wait", 130, 132)],
    )
    text = render_profiles(profiled(side(waiting, late, waiting), side(usual, usual, usual), tmp_path / "a"))
    assert "waited 30.00 us for rank 1 in wait, in 5 of 5 calls. In the base they waited for no one rank." in text
    assert "No one rank" in render_profiles(profiled(side(usual, late, usual), None, tmp_path / "b"))


def test_ranks_that_share_a_gpu_are_told_apart_in_a_recorded_trace():
    found = summarise(read_profile(RECORDED))
    assert (found.wait.rank, found.wait.kernel) == (3, "ep_dispatch_plan")
    idle = found.kernels["at::cuda::(anonymous namespace)::spin_kernel(long)"]
    assert (idle.only_ranks, round(idle.time_us), idle.setup["spilled bytes"]) == ([3], 203, "0")
    assert [name for name in found.kernels if "ep_dispatch" not in name] == [
        "at::cuda::(anonymous namespace)::spin_kernel(long)"
    ]
    assert found.idle_us < 0.05 * found.call_us


def test_a_side_that_cannot_be_profiled_is_said_so_as_text(tmp_path):
    def profile(key, folder):
        raise RuntimeError("<b>@team</b>")

    broken = SimpleNamespace(profile=profile, progress=lambda line: None)
    markdown = profiles_markdown(profiled(side([kernel("a```b", 0, 1)]), broken, tmp_path))
    assert "The base could not be profiled: RuntimeError" in markdown and "@team" not in markdown
    assert "<b>" not in markdown and markdown.count("````") == 2


def test_each_operations_worst_regression_is_profiled_first():
    names = ["dispatch/a", "dispatch/b", "dispatch/c", "combine/a"]
    cases = [SimpleNamespace(key=("mine", name), outcome=Outcome.REGRESSION) for name in names]
    cases.append(SimpleNamespace(key=("mine", "chain/a"), outcome=Outcome.INCONCLUSIVE))
    assert [case for _, case in worst_cases(SimpleNamespace(cases=cases))] == ["dispatch/a", "combine/a", "dispatch/b"]
