"""`ep suite --base-ref` and `ep accept`, from end to end."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.junit_rules import assert_valid_junit

RELEASE = "8b18765"
PLAIN, STRIDES = "edges/plain/rank-throughput", "edges/strides/rank-throughput"
DENSE_ONLY = """
    def dispatch(self, x, *arguments, **options):
        if not x.is_contiguous():
            raise ep.Error("rows are not contiguous")
        return super().dispatch(x, *arguments, **options)
"""
KNOWN = f'[[fault]]\ncheck = "{STRIDES}"\nreason = "open"\nmessage = "not contiguous"\n'
SUITE = "suite", "--base-ref", "HEAD"
TIMED = *SUITE, "--case", "dispatch/rehearsal", "--launches", "3"


@pytest.mark.slow
def test_a_new_bug_behind_narrower_limits_passes_only_once_accepted(change):
    change.table(only=[PLAIN, STRIDES])
    change.commit()
    change.adapter("strided_inputs=False", DENSE_ONLY)
    done = change.ep(*SUITE, "--provisional")
    assert done.returncode == 3 and "Limits.strided_inputs goes from true to false" in done.stdout, done.stderr
    assert_valid_junit(change.root / "ep-out/junit.xml")
    assert "<error" in (change.root / "ep-out/junit.xml").read_text()

    change.accept_as_printed(done.stdout, "callers never stride")
    assert change.ep(*SUITE).returncode == 0
    summary = (change.root / "ep-out/summary.md").read_text().split("\n\n")
    assert "PASSED" in summary[0] and summary[1] == "**Accepted:** callers never stride"


@pytest.mark.slow
def test_a_known_fault_is_free_only_if_the_base_really_fails(change):
    change.table(only=[PLAIN, STRIDES])
    change.commit()
    change.adapter(more=DENSE_ONLY)
    change.write("ep-known-faults.toml", KNOWN)
    done = change.ep(*SUITE)
    assert done.returncode == 3 and "excuses what the base is not shown to fail" in done.stdout, (
        done.stdout + done.stderr
    )
    change.git("commit", "--message=The bug", "mine.py")
    done = change.ep(*SUITE)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_base_that_holds_the_release_is_compared(change):
    archive = subprocess.run(["git", "archive", RELEASE, "ep"], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("this clone lacks the release's commit")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=change.root, check=True)
    change.table(only=[PLAIN, STRIDES])
    change.adapter(more=DENSE_ONLY)
    change.commit()
    change.git("rm", "--quiet", "-r", "ep")
    change.adapter("rounding_steps=9", DENSE_ONLY)
    change.write("ep-known-faults.toml", KNOWN)
    done = change.ep(*SUITE, "--json")
    found = [narrowing["text"] for narrowing in json.loads(done.stdout)["coverage"]["narrowings"]]
    assert found == ["backend mine.py:Mine: Limits.rounding_steps goes from 2 to 9"], done.stderr


@pytest.mark.slow
def test_a_base_that_cannot_be_timed_is_no_pass_until_accepted(change):
    change.table(only=[PLAIN])
    change.adapter(more="    def close(self):\n        assert self.config.hidden != 256, 'broken main'\n")
    change.commit()
    change.adapter()
    done = change.ep(*TIMED)
    assert done.returncode == 3 and "broken main" in done.stdout, done.stdout + done.stderr
    change.accept_as_printed(done.stdout, "this mends it")
    done = change.ep(*TIMED)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_base_that_runs_the_candidates_library_cannot_confirm_a_known_fault(change):
    change.table(only=[PLAIN, STRIDES])
    change.write("python/library.py", "STRIDES = True\n")
    more = DENSE_ONLY.replace("if not", "if not library.STRIDES and not")
    leads_to_checkout = f"import sys; sys.path.append({str(change.root / 'python')!r})"  # as an editable install does
    change.adapter(more=f"{more}\n{leads_to_checkout}\nimport library\n")
    change.commit()
    change.write("python/library.py", "STRIDES = False\n")
    change.write("ep-known-faults.toml", KNOWN)
    done = change.ep(*SUITE)
    assert done.returncode == 3 and "the candidate's python/library.py" in done.stdout, done.stdout + done.stderr
