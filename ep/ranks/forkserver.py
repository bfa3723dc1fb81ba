"""The workers' parent. It imports torch once and forks them, and it kills them when the driver is gone.

Orders and answers are JSON lines on a socket that only the driver holds, so the driver's death, however sudden,
reads as the end of the file. It must never start CUDA, which does not survive a fork.
"""

import ctypes
import gc
import json
import os
import shutil
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

MAX_RANKS = 250  # one message carries at most 253 descriptors
_PR_SET_PDEATHSIG = 1


def main(descriptor: int, folder: str) -> None:
    control = socket.socket(fileno=descriptor)
    control.set_inheritable(False)
    workers: list[int] = []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        gc.disable()  # the imports make no garbage, and looking for some is a tenth of their time
        import_module("ep.ranks.worker")
        with suppress(ImportError, AttributeError):
            import_module("triton.language")
            if os.environ.get("TRITON_INTERPRET") == "1":
                import_module("ep.interpreter.stand_ins")
            else:
                import_module("triton.runtime.cache").triton_key()  # hashes the compiler, for every worker at once
        gc.freeze()  # the collector would otherwise copy every page of torch's objects into each worker
        gc.enable()
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 1 << 16, MAX_RANKS)
            if not message:
                return
            order = json.loads(message)
            answer: Any = None
            if order["do"] == "start":
                answer = workers = _start(order, descriptors, control)
            elif order["do"] == "ending":
                answer = _ending(order["pid"])
            else:
                _stop(workers)
            control.sendall(json.dumps(answer).encode() + b"\n")
    except ConnectionError:
        pass
    finally:
        _stop(workers)
        shutil.rmtree(folder, ignore_errors=True)


def _start(order: dict[str, Any], descriptors: list[int], control: socket.socket) -> list[int]:
    """Fork the workers, and return the process id of each rank."""
    connections = {rank: Connection(fd) for rank, fd in zip(order["local_ranks"], descriptors, strict=True)}
    # Stream ranks are all in one process.
    ranks_by_worker = [list(connections)] if order["placement"] == "streams" else [[rank] for rank in connections]
    pids = []
    for ranks in ranks_by_worker:
        own_connections = {rank: connections.pop(rank) for rank in ranks}
        if (pid := os.fork()) == 0:
            try:
                control.close()
                for other in connections.values():
                    other.close()
                _become_worker(order, own_connections)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        with suppress(OSError):
            os.setpgid(pid, pid)  # so that the compilers and helpers which a worker starts die with it
        for connection in own_connections.values():
            connection.close()
        pids += [pid] * len(ranks)
    return pids


def _become_worker(order: dict[str, Any], connections: dict[int, Connection]) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for connection in connections.values():
        os.set_inheritable(connection.fileno(), False)
    sys.path[:0] = [entry for entry in order["path"] if entry not in sys.path]
    import_module("ep.ranks.worker").work(order, connections)


def _ending(pid: int) -> dict[str, Any]:
    """How a worker that has gone ended. It stays unreaped, so that its id cannot go to another process."""
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)  # one that is already exiting keeps its own status
    ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    assert ended
    if ended.si_code == os.CLD_EXITED:
        return {"how": f"exit status {ended.si_status}", "exited": ended.si_status == 0}
    return {"how": f"signal {ended.si_status}, {signal.strsignal(ended.si_status)}", "exited": False}


def _stop(workers: list[int]) -> None:
    for pid in set(workers):
        with suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    for pid in set(workers):
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
    workers.clear()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
    os._exit(0)  # unloading torch takes half a second
