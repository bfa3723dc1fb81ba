"""A worker process: join the group, then run the driver's calls until it hangs up."""

import faulthandler
import os
import pickle
import signal
import sys
import threading
import traceback
from bdb import BdbQuit
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ep.contract.errors import Error, PeerError, Status, UnavailableError
from ep.contract.group import Group
from ep.ranks import debugger, local
from ep.ranks.calls import Reply, class_name, unpack_call
from ep.ranks.streams import StreamGroup, ThreadBarrier

_importing = threading.Lock()


def work(order: dict[str, Any], connections: dict[int, Connection]) -> None:
    """Serve one rank, or all of them if they are streams."""
    folder, first = Path(order["folder"]), min(connections)
    output = os.open(folder / f"{first}.output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    stacks = os.open(folder / f"{first}.stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)

    if order.get("debug_rank") in connections:
        debugger.take_terminal(*order["terminal"])

    if order["placement"] != "streams":
        if order["cpu"] and find_spec("triton"):
            import_module("ep.interpreter.stand_ins").install()
        _serve(first, connections[first], order, partial(_join_processes, order, first))
        return
    barrier = ThreadBarrier(order["size"])
    if order.get("debug_rank") is not None:
        barrier.host_timeout_s = debugger.WAIT_S
    threads = [
        threading.Thread(target=_serve, args=(rank, connection, order, partial(_join_streams, order, rank, barrier)))
        for rank, connection in connections.items()
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def _serve(rank: int, connection: Connection, order: dict[str, Any], join: Callable[[], Group]) -> None:
    local.open_phase_file(Path(order["folder"]) / f"{rank}.phase")
    debugger.handle_breakpoints(rank, order.get("debug_rank"))
    group = None
    while True:
        try:
            call = connection.recv_bytes()
        except (EOFError, OSError):
            return
        try:
            group = group or join()
            with _importing:
                fn, args = unpack_call(call)
            local.first_phase(fn.__name__)
            reply = Reply(rank, value=pickle.dumps(fn(group, *args)))
        except BaseException as error:  # pytest's own outcomes and SystemExit are not Exceptions
            reply = _reply_for_error(rank, error)
        sys.stdout.flush()
        connection.send(reply)
        local.die_if_doomed()


def _reply_for_error(rank: int, error: BaseException) -> Reply:
    lost_connection = "by peer" in str(error)  # Gloo and NCCL have no error type for that
    raised = f"{type(error).__name__}: {error}"
    status = error.status if isinstance(error, Error) else Status.FAILED
    if isinstance(error, debugger.DebuggerQuit):
        status = Status.UNJUDGED
    elif isinstance(error, BdbQuit):
        raised += f"pdb has no terminal here. Call breakpoint() instead; {debugger.HOW_TO_DEBUG.format(rank=rank)}"
    return Reply(
        rank,
        raised=raised,
        error_message=str(error),
        error_classes=tuple(class_name(cls) for cls in type(error).__mro__),
        trace="".join(traceback.format_exception(error)),
        status=status,
        secondary=isinstance(error, PeerError) or lost_connection,
    )


def _device(order: dict[str, Any], rank: int) -> torch.device:
    if order["cpu"]:
        return torch.device("cpu")
    index = 0
    if order["placement"] == "gpus":
        index = order["first_gpu"] + order["local_ranks"].index(rank)
    found = torch.cuda.device_count()
    if found == 1 and order["store"] and len(order["local_ranks"]) == 1:
        index = 0  # Slurm can show each task only its own GPU
    if index >= found:
        raise UnavailableError(f"the {order['placement']} placement needs GPU {index}, but torch sees {found} GPUs")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _join_streams(order: dict[str, Any], rank: int, barrier: ThreadBarrier) -> Group:
    device = _device(order, rank)
    if device.type == "cuda":
        # torch deals streams out of one small pool for each priority. This keeps a backend's own side stream
        # from being another rank's main stream.
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))
    # Otherwise one shared thread runs every rank's backward pass, and the first to wait for a peer blocks it.
    torch.autograd.set_multithreading_enabled(False)
    return StreamGroup(rank, barrier, device)


def _join_processes(order: dict[str, Any], rank: int) -> Group:
    size = order["size"]
    if order["placement"] == "processes" and os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"ep-rank-{rank}"
        os.environ.setdefault("NCCL_NET", "Socket")
    device = _device(order, rank)
    store: dist.Store
    if order["store"]:
        host, port, prefix = order["store"]
        store = dist.PrefixStore(prefix, dist.TCPStore(host, port))
    else:
        store = dist.FileStore(str(Path(order["folder"]) / "store"), size)
    timeout = None if order.get("debug_rank") is None else timedelta(seconds=debugger.WAIT_S)
    # Without device_id, NCCL starts only when a CUDA tensor first needs it.
    dist.init_process_group(
        "gloo" if order["cpu"] else "cpu:gloo,cuda:nccl", store=store, rank=rank, world_size=size, timeout=timeout
    )
    return Group(device=device)
