"""What a failed night asks of `ep bisect`, and how its answer reaches the issue."""

import json
import shutil
import sys

from tests.runner.scratch import KEY, ONE_GPU

CASE = {"backend": "native", "case": "dispatch/example"}
SLOWER = {"cases": [CASE | {"verdict": "regression", "stored": {"reference_us": 100, "measured_us": 110}}]}
WRONG = {"tier": "nightly", "seed": 7, "checks": [{"name": "edges/plain", "state": "failed"}]}


def night(scratch, report_name, report, found, status=0):
    """A leg whose suite fails with this report, and whose search gives this answer. Returns the search's arguments."""
    (scratch.folder / report_name).write_text(json.dumps(report))
    (scratch.folder / "bisect.json").write_text(json.dumps(found))
    (scratch.folder / "arguments").write_text("")
    scratch.program(
        "ep/ci/python",
        f"""out=${{4#--out=}}
        case $3 in
          suite) echo "The report" >"$out/summary.md"; cp "$SCRATCH/{report_name}" "$out"; exit 1 ;;
          bisect) printf "%s\\0" "${{@:3}}" >"$SCRATCH/arguments"; mkdir "$out"; cp "$SCRATCH/bisect.json" "$out"
            exit {status} ;;
          *) exec "{sys.executable}" "$@" ;;
        esac""",
    )
    assert scratch.action(type="h100", mode="nightly", build="make", cases="dispatch/*").returncode == 1
    return scratch.arguments


def store_nights(scratch, times_us):
    scratch.git("checkout", "--orphan", "history")
    for day, (commit, time_us) in enumerate(times_us.items()):
        run = {"runner": KEY, "commit": commit, "sick": [], "measurements": [CASE | {"launches_us": [time_us]}]}
        scratch.commit({f"runs/{KEY.replace('_', '-')}/2026030{day}.json": json.dumps(run)})
    scratch.git("update-ref", "refs/remotes/origin/perf-history", "HEAD")
    scratch.git("checkout", "main")


def test_a_slower_night_searches_from_the_last_fast_one_and_the_issue_names_the_commit(scratch):
    recorded = scratch.git("rev-parse", "HEAD")
    baseline = {"cases": [CASE | {"commit": f"{recorded}-dirty"}]}
    fast = scratch.commit({f"perf_baselines/{KEY}/native.json": json.dumps(baseline)})
    slow = scratch.commit({})
    found = {"commit": slow, "summary": "The first slow commit: thanks @team"}
    assert f"--good={recorded}" in night(scratch, "gate.json", SLOWER, found)

    store_nights(scratch, {recorded: 100, fast: 101, slow: 110})
    arguments = night(scratch, "gate.json", SLOWER, found)
    assert {f"--good={fast}", "--case=dispatch/example", "--build=make", "--budget=1800"} <= set(arguments)
    assert "--case=dispatch/*" not in arguments
    shutil.copytree(scratch.folder / "temp/ep-out", scratch.folder / "temp/legs/ep-h100")
    scratch.git("update-ref", "-d", "refs/remotes/origin/perf-history")
    assert scratch.step("nightly", "record").returncode == 1
    body = scratch.github["issue"][0]["body"]
    assert f"The first bad commit is {slow}." in body and "```\nThe first slow commit: thanks @team\n```" in body


def test_a_wrong_night_searches_for_its_check_and_stays_red_without_an_answer(scratch):
    first = scratch.git("rev-parse", "HEAD")
    scratch.commit({})
    arguments = night(scratch, "checks.json", WRONG, {"commit": None, "summary": "The time budget is spent."}, status=3)
    assert {f"--good={first}", "--only=edges/plain", "--seed=7", "--tier=nightly"} <= set(arguments)
    assert "No one commit was found" in scratch.read("summary") and scratch.outputs["status"] == 1

    scratch.commit({"ci/runners.toml": ONE_GPU + "bisect_minutes = 0\n"})
    assert night(scratch, "checks.json", WRONG, {}) == []
