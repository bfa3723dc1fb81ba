"""Run a function on every rank, within a time limit."""

import os
import pickle
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from ep.contract.errors import InputError, StateError
from ep.ranks.blame import blame
from ep.ranks.calls import Reply, pack_call
from ep.ranks.crew import START_TIMEOUT_S, Crew
from ep.ranks.forkserver import MAX_RANKS

T = TypeVar("T")

_MOST_RANKS = {"cpu": MAX_RANKS, "processes": MAX_RANKS, "streams": 32, "gpus": MAX_RANKS}
_GRACE_S = 0.25  # after one rank fails, for the others to say whether they saw the cause or only its effect


class Ranks:
    """`size` ranks in one placement: "cpu", "processes" or "streams" on one GPU, or "gpus".

    `env` adds to the workers' environment. `python` and `cwd` start them from another installation or checkout.
    `cpu_threads` gives "streams" its threads without a GPU, which exercises host logic alone.
    """

    def __init__(
        self,
        size: int,
        placement: str = "cpu",
        *,
        env: Mapping[str, str] | None = None,
        python: str | os.PathLike[str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        cpu_threads: bool = False,
    ) -> None:
        if placement not in _MOST_RANKS:
            raise InputError(f"the placement must be one of {', '.join(_MOST_RANKS)}, not {placement!r}")
        if type(size) is not int or not 1 <= size <= _MOST_RANKS[placement]:
            raise InputError(f"the {placement} placement takes 1 to {_MOST_RANKS[placement]} ranks, not {size!r}")
        self.size, self.placement = size, placement
        self.starts = 0
        """How often workers have been started. When it changes, whatever they kept is gone."""
        self._cpu = placement == "cpu" or cpu_threads
        self._own_code = python is None and cwd is None
        self._running = False
        environment = worker_environment(placement, self._cpu, one_host=True) | dict(env or {})
        self._crew: Crew | None = Crew(environment, python and os.fspath(python), cwd and os.fspath(cwd))

    def run(self, fn: Callable[..., T], *args: Any, timeout_s: float = 120.0) -> list[T]:
        """Call `fn(group, *args)` on every rank, and return the results in rank order.

        `fn` must be defined at the top of a module. If a rank raises, crashes or takes over `timeout_s`,
        all are stopped and RankError names it; the next call gets fresh ranks.
        """
        call = pack_call(fn, args, with_file=self._own_code)
        self.start()
        return self._call(call, timeout_s)

    def start(self) -> None:
        """Have workers running. `run` does this itself, outside its time limit."""
        if self._crew is None:
            raise StateError("these ranks are closed")
        if not self._running:
            order = {"size": self.size, "placement": self.placement, "cpu": self._cpu}
            self._crew.start(order | {"local_ranks": list(range(self.size)), "first_gpu": 0, "store": None})
            self._running = True
            self.starts += 1
            self._call(pack_call(_ready, (), with_file=False), START_TIMEOUT_S)

    def stop(self) -> None:
        """End the workers; the next call gets fresh ones."""
        self._running = False
        if self._crew:
            self._crew.stop()

    def close(self) -> None:
        crew, self._crew = self._crew, None
        if crew:
            crew.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, call: bytes, timeout_s: float) -> list[Any]:
        assert self._crew
        began = time.monotonic()
        deadline = began + timeout_s
        replies: dict[int, Reply] = {}
        try:
            self._crew.send(call)
            while len(replies) < self.size and (left_s := deadline - time.monotonic()) > 0:
                for reply in self._crew.poll(left_s):
                    replies[reply.rank] = reply
                    if reply.value is None:
                        deadline = min(deadline, time.monotonic() + _GRACE_S)
            self._crew.show_output()
            values = [replies[rank].value for rank in sorted(replies)]
            if len(values) < self.size or None in values:
                waited_s = time.monotonic() - began
                raise blame(replies, self._crew.inspect(), waited_s)
        except BaseException:
            self.stop()
            raise
        return [pickle.loads(value) for value in values if value is not None]


def worker_environment(placement: str, cpu: bool, one_host: bool) -> dict[str, str]:
    """The user's environment, over our defaults and under what the placement cannot do without."""
    defaults = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    if one_host and sys.platform == "linux":
        defaults |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    if cpu:
        return (
            defaults | dict(os.environ) | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        )
    defaults["NCCL_LAUNCH_ORDER_IMPLICIT"] = "1"
    if placement == "processes":
        defaults["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    needed = {"TRITON_INTERPRET": "0"} | ({"CUDA_DEVICE_MAX_CONNECTIONS": "32"} if placement == "streams" else {})
    return defaults | dict(os.environ) | needed


def _ready(group: Any) -> None:
    group.barrier()
