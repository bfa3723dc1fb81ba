"""Exit statuses, and short commands with a time limit."""

import shlex
import subprocess
from collections.abc import Container
from pathlib import Path

CI = Path(__file__).resolve().parents[1]
EP = (str(CI / "python"), "-m", "ep")
PASSED, FAILED, USAGE, UNJUDGED = range(4)
WORDS = {PASSED: "passed", FAILED: "wrong result or regression", USAGE: "bad usage", UNJUDGED: "could not judge"}
TIMEOUT_S = 900


class FlowError(Exception):
    def __init__(self, message: str, status: int = USAGE) -> None:
        super().__init__(message)
        self.status = status


def run(*words: str | Path, stdin: str = "", allow: Container[int] = (0,)) -> subprocess.CompletedProcess[str]:
    line = shlex.join(map(str, words))[:300]
    try:
        done = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise FlowError(f"cannot run {line}: {error}", UNJUDGED) from error
    if done.returncode not in allow:
        raise FlowError(f"{line} ended with status {done.returncode}:\n{done.stdout}{done.stderr}".strip(), UNJUDGED)
    return done


def git(*words: str | Path, allow: Container[int] = (0,)) -> subprocess.CompletedProcess[str]:
    # gh hands over the step's token, so that none is ever written to the checkout.
    settings = ("credential.helper=!gh auth git-credential", "user.name=ep", "user.email=ep@users.noreply.invalid")
    return run("git", *(word for setting in settings for word in ("-c", setting)), *words, allow=allow)
