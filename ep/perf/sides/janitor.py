"""A temporary folder for worktrees that goes, with every process that was started for it, however its owner ends.

A second process waits on a pipe that only the owner holds, so the owner's death reads as the end of the file.
If both are killed at once, the next run in that repository removes what they left.
"""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ep.contract.errors import InputError
from ep.git import git, succeeds
from ep.location import IMPORT_ROOT

_MARK = "EP_SIDES_FOLDER"  # in the environment of all that is started for a folder, in whichever session it runs
_PREFIX = "ep-sides-"
_GRACE_S = 3.0  # for fork servers to remove their own files
_KILL_ROUNDS = 10  # a build may start processes while others are being killed


@contextmanager
def tended_folder(checkout: Path) -> Iterator[Path]:
    """Processes that are started in the block end with it. So do the worktrees that lie directly in the folder."""
    _sweep(checkout)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
    with _lock_path(folder).open("w") as lock:
        with suppress(OSError):  # on a file system without locks, nothing is swept either
            fcntl.flock(lock, fcntl.LOCK_EX)
        janitor = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, checkout, folder],
            env=os.environ | {"PYTHONPATH": os.pathsep.join([str(IMPORT_ROOT), *filter(None, sys.path)])},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        before = os.environ.get(_MARK)
        os.environ[_MARK] = str(folder)
        try:
            yield folder
        finally:
            del os.environ[_MARK]
            if before:
                os.environ[_MARK] = before
            _clean_up(checkout, folder)
            janitor.kill()
            janitor.communicate()


def _lock_path(folder: Path) -> Path:
    """Named for the host, because a lock in a shared folder may not hold on the other hosts."""
    return folder / f"{socket.gethostname()}.lock"


def _sweep(checkout: Path) -> None:
    for folder in {tree.parent for tree in _worktrees(checkout)}:
        if folder.name.startswith(_PREFIX):
            with suppress(OSError), _lock_path(folder).open("r+") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while its owner lives
                _clean_up(checkout, folder)


def _worktrees(checkout: Path) -> list[Path]:
    """None outside a repository."""
    try:
        lines = git(checkout, "worktree", "list", "--porcelain").splitlines()
    except InputError:
        return []
    return [Path(line.removeprefix("worktree ")) for line in lines if line.startswith("worktree ")]


def _clean_up(checkout: Path, folder: Path) -> None:
    _end_processes(folder)
    shutil.rmtree(folder, ignore_errors=True)
    for tree in _worktrees(checkout):
        if tree.parent == folder:
            succeeds(checkout, "worktree", "remove", "--force", "--force", tree)


def _end_processes(folder: Path) -> None:
    processes = _started_for(folder)
    for process in processes:
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + _GRACE_S
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    for _ in range(_KILL_ROUNDS):
        processes = set(filter(_is_alive, processes)) | _started_for(folder)
        if not processes:
            return
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.1)


def _started_for(folder: Path) -> set[psutil.Process]:
    """With their children, since a build tool may clear the environment."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get(_MARK) == str(folder):
                found |= {process, *process.children(recursive=True)}
    return found


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    sys.stdin.buffer.read()
    _clean_up(Path(sys.argv[1]), Path(sys.argv[2]))
