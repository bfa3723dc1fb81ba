"""The asking end of ep.timing_entry, which describes the messages."""

import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ep.contract.errors import Error, Status, UnavailableError
from ep.perf.sides import old_profiler, release_server
from ep.ranks import prints
from ep.ranks.job import current_job
from ep.ranks.launchers import LaunchEnv, find_launch_env

VERSION = 1  # the oldest that has all we ask for, since the base may be older than we are
_PROBE_TIMEOUT_S = 120.0
_END_TIMEOUT_S = 30.0
_POLL_S = 1.0
_TAIL_BYTES = 2000
# An editable install of a newer ep would supply a module that the side lacks, so look for the file itself.
_HAS_ENTRY = "import ep, os, sys; sys.exit(0 if os.path.exists(ep.__path__[0] + '/timing_entry.py') else 9)"
_NO_ENTRY_STATUS = 9

_servers: dict[str, "_Server"] = {}  # those that this process has started


class SideError(Error):
    """A side's ep has refused a request, with the exit status that it would have ended on."""

    def __init__(self, message: str, status: Status) -> None:
        super().__init__(message)
        self.status = status


class SideClient:
    """A side's own ep, started by the command `python` in every process of the job.

    With `old_traces`, it is an ep that cannot profile, and is made to leave each launch's traces in that folder.
    """

    def __init__(self, python: str, old_traces: Path | None = None) -> None:
        self._name = secrets.token_hex(8)
        job = current_job()
        try:
            everywhere(_start_server, self._name, python, old_traces, bool(job and job.nodes_as_ranks))
        except Error:
            self.close()
            raise

    def ask(self, do: str, *, timeout_s: float, **arguments: Any) -> dict[str, Any]:
        answer = _servers[self._name].ask({"version": VERSION, "do": do, **arguments}, timeout_s)
        if "error" in answer:
            raise SideError(answer["error"], Status(answer["status"]))
        return answer

    def close(self) -> None:
        # The first process's server gives the others their order to end.
        _stop_server(self._name)
        with suppress(Error):
            everywhere(_stop_server, self._name)


class _Server:
    def __init__(self, python: str, old_traces: Path | None, variables: dict[str, str]) -> None:
        self._connection, theirs = socket.socketpair()
        self._connection.settimeout(_POLL_S)
        # Two opens, so that reading does not move the place at which the server writes.
        with theirs, tempfile.NamedTemporaryFile("ab", prefix="ep-side-") as output:
            self._printed = Path(output.name).open("rb")  # noqa: SIM115 (closed by stop)
            self._process = subprocess.Popen(
                [python, *_entry_arguments(python, old_traces), str(theirs.fileno())],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
            )

    def ask(self, request: dict[str, Any], timeout_s: float) -> dict[str, Any]:
        deadline = time.monotonic() + timeout_s
        received = b""
        with suppress(ConnectionError):  # it has ended, which is seen below
            self._connection.sendall(json.dumps(request).encode() + b"\n")
        while not received.endswith(b"\n"):
            piece = None
            with suppress(TimeoutError, ConnectionError):
                piece = self._connection.recv(2**20)
            prints.relay(self._printed)
            received += piece or b""
            if piece == b"" or (piece is None and self._process.poll() is not None):
                raise UnavailableError(f"the process that times it has ended: {self._last_line()}")
            if time.monotonic() > deadline:
                self._process.kill()
                raise UnavailableError(f"the process that times it gave no answer in {timeout_s:g} s")
        return json.loads(received)

    def _last_line(self) -> str:
        size = self._printed.seek(0, os.SEEK_END)
        self._printed.seek(max(0, size - _TAIL_BYTES))
        return self._printed.read().decode(errors="replace").strip().rpartition("\n")[2] or "it printed nothing"

    def stop(self) -> None:
        self._connection.close()
        try:
            self._process.wait(_END_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self._process.kill()  # its ranks end with it
            self._process.wait()
        with self._printed:
            prints.relay(self._printed)


def _entry_arguments(python: str, old_traces: Path | None) -> list[str]:
    if old_traces:
        return ["-P", str(old_profiler.SCRIPT), str(old_traces)]
    probe = subprocess.run([python, "-c", _HAS_ENTRY], capture_output=True, timeout=_PROBE_TIMEOUT_S, check=False)
    if probe.returncode == _NO_ENTRY_STATUS:
        return ["-P", str(release_server.SCRIPT)]
    return ["-m", "ep.timing_entry"]


def everywhere(fn: Callable[..., None], *arguments: Any) -> None:
    """Call `fn` in every process of the job, or just here."""
    if job := current_job():
        job.on_each_process(fn, *arguments)
    else:
        fn(*arguments)


def variables_for_side(attempt: str, nodes_as_ranks: bool) -> dict[str, str]:
    """The environment of a side's ep. Those that this job's processes start with the same `attempt` form a job."""
    variables = dict(os.environ)
    if launch_env := find_launch_env(os.environ, nodes_as_ranks):
        variables |= _torchrun_variables(launch_env, attempt)
    return variables


def _start_server(name: str, python: str, old_traces: Path | None, nodes_as_ranks: bool) -> None:
    try:
        _servers[name] = _Server(python, old_traces, variables_for_side(name, nodes_as_ranks))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"{python} did not start: {error}") from None


def _stop_server(name: str) -> None:
    if server := _servers.pop(name, None):
        server.stop()


def _torchrun_variables(launch_env: LaunchEnv, attempt: str) -> dict[str, str]:
    """The side's processes form a job of their own, in our job's store, as if torchrun had restarted it."""
    return {
        "RANK": str(launch_env.index),
        "WORLD_SIZE": str(launch_env.count),
        "LOCAL_RANK": str(launch_env.local_index),
        "LOCAL_WORLD_SIZE": str(launch_env.local_count),
        "MASTER_ADDR": launch_env.host,
        "MASTER_PORT": str(launch_env.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RESTART_COUNT": attempt,
    }
