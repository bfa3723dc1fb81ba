"""What code running on a rank can tell the driver, and keep between runs."""

import mmap
import struct
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from ep.contract.group import Group

# Thread id, phases marked in this run, and the latest one. It lives in a mapped file, so that the driver
# can still read it when the rank has crashed or never lets go of the interpreter.
_MARK = struct.Struct("QQ240s")
_thread = threading.local()
_states: "WeakKeyDictionary[Group, dict[Any, Any]]" = WeakKeyDictionary()


def phase(name: str) -> None:
    """Say what this rank is doing; a failure is reported with it. Outside a rank it does nothing."""
    if board := getattr(_thread, "board", None):
        _thread.marks += 1
        _MARK.pack_into(board, 0, threading.get_ident(), _thread.marks, name.encode())


def state(group: "Group") -> dict[Any, Any]:
    """This rank's own dict, which lasts until the ranks are restarted."""
    return _states.setdefault(group, {})


def open_board(path: Path) -> None:
    """Make this thread a rank whose phases go to `path`."""
    with path.open("w+b") as file:
        file.truncate(_MARK.size)
        _thread.board = mmap.mmap(file.fileno(), _MARK.size)
    first_phase("start-up")


def first_phase(name: str) -> None:
    _thread.marks = 0
    phase(name)


def read_board(path: Path) -> tuple[int, int, str]:
    """A rank's thread id, how many phases it has marked, and the latest."""
    data = path.read_bytes() if path.exists() else b""
    if len(data) < _MARK.size:
        return 0, 0, "start-up"
    thread, marks, name = _MARK.unpack(data)
    return thread, marks, name.rstrip(b"\0").decode(errors="replace")
