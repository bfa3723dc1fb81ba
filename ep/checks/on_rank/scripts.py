"""What runs on each rank: a case's script, and the report that goes back to the driver."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ep.backends import load
from ep.checks.case import Case
from ep.checks.on_rank import crossed_streams, gradients, lifetime, misuse, same_bits, sub_groups
from ep.checks.on_rank.against_reference import compare_with_reference
from ep.checks.on_rank.execute import Executor
from ep.checks.on_rank.membership import Killed
from ep.checks.on_rank.verifier import WrongResult
from ep.contract.errors import Error, PeerError
from ep.contract.group import Group
from ep.interpreter import Unmodelled
from ep.ranks.local import die_after_reply
from ep.ranks.streams import share_one_core
from ep.verify.compare import Mismatch


@dataclass(kw_only=True)
class RankResult:
    """How a case ended on one rank."""

    wrong_result: WrongResult | None = None
    refusal: str | None = None  # the exception's type and message
    refused_with_ep_error: bool = False
    built: bool = True  # whether construction succeeded
    out_of_step: bool = False  # the ranks may no longer agree on what comes next, and must be replaced
    idle: bool = False  # the rank is outside the group that ran the case
    facts: dict[str, str] = field(default_factory=dict)


def _rounds(executor: Executor) -> None:
    executor.execute()
    executor.verify()
    executor.membership.leave()
    if executor.case.reference:
        compare_with_reference(executor)


_SCRIPTS: dict[str, Callable[[Executor], None]] = {
    "rounds": _rounds,
    "killed-rank": _rounds,
    "gradients": gradients.compare_with_dense_layer,
    "unequal-configs": misuse.unequal_configs,
    "stale-handle": misuse.stale_handle,
    "absent-rank": misuse.absent_rank,
    "lone-refusal": misuse.lone_refusal,
    "closed": lifetime.closed,
    "lone-close": lifetime.lone_close,
    "cycles": lifetime.cycles,
    "live-graph": lifetime.live_graph,
    "crossed-streams": crossed_streams.execute,
    "determinism": same_bits.determinism,
    "batch-invariance": same_bits.batch_invariance,
    "old-counters": lifetime.old_counters,
}
_SAME_BITS_SCRIPTS = ("determinism", "batch-invariance")


def preload(group: Group, backend: str) -> None:
    load(backend).preload()


def run_case(group: Group, backend: str, case: Case, may_refuse: bool) -> RankResult:
    part = sub_groups.own_part(group, case)
    if part is None:
        return RankResult(idle=True)
    group, case = part
    executor = Executor(group, load(backend), case)
    result = RankResult(out_of_step=case.script in ("absent-rank", "lone-refusal", "killed-rank"))
    try:
        with _deterministic(group, case.deterministic or case.script in _SAME_BITS_SCRIPTS):
            _SCRIPTS[case.script](executor)
    except Killed:
        die_after_reply(keep=executor)  # with its buffers open
        result.wrong_result = min(executor.verifier.wrong_results, default=None)
        return result
    except Mismatch as mismatch:
        if case.script in ("rounds", "killed-rank", "crossed-streams", "old-counters", *_SAME_BITS_SCRIPTS):
            raise  # this rank cannot go on, and the others wait for it
        executor.verifier.wrong_results.append(WrongResult(message=str(mismatch)))
        result.out_of_step = True
    except Exception as error:
        if not may_refuse or isinstance(error, Unmodelled):
            raise
        if group.device.type == "cuda":
            torch.cuda.current_stream().synchronize()  # raises if the refusal has cost the CUDA context
        result.refusal = f"{type(error).__name__}: {error}"
        result.refused_with_ep_error = isinstance(error, Error)
        result.built = bool(executor.buffers)
        result.out_of_step = isinstance(error, PeerError)
    else:
        if case.script == "rounds":
            result.facts = next(iter(executor.buffers.values())).describe()
    executor.close()
    if group.streams:
        share_one_core()  # not before the first case, in which a library may build itself on all cores
    result.wrong_result = min(executor.verifier.wrong_results, default=None)
    return result


@contextmanager
def _deterministic(group: Group, on: bool) -> Iterator[None]:
    if not on:
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
        group.barrier()  # the switch is the process's, and stream ranks share that
    finally:
        torch.use_deterministic_algorithms(False)


@dataclass(frozen=True, kw_only=True)
class RankGpus:
    """What the driver needs to know of a rank's machine."""

    visible: int
    memory_bytes: int  # of the rank's own GPU; 0 on a CPU


def find_gpus(group: Group) -> RankGpus:
    on_gpu = group.device.type == "cuda"
    memory_bytes = torch.cuda.get_device_properties(group.device).total_memory if on_gpu else 0
    return RankGpus(visible=torch.cuda.device_count(), memory_bytes=memory_bytes)
