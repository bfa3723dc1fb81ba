"""Choose a run's placement and rank count, so that it uses what it was given or says that it does not."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ep.backends import absolute, load, require_available
from ep.contract.errors import InputError, UnavailableError
from ep.contract.runner_key import parse_partial_key
from ep.contract.topology import RANKS_PER_DOMAIN, Topology
from ep.ranks import prints
from ep.ranks.allocation import Allocation, own_view
from ep.ranks.exit_guard import exits_unjudged
from ep.ranks.job import current_job
from ep.settings import Settings

if TYPE_CHECKING:
    from ep.contract.limits import Limits

_USUAL_RANKS = {"cpu": 2, "processes": 2, "streams": 8}


@dataclass(frozen=True, kw_only=True)
class Placed:
    placement: str
    ranks: int
    warnings: tuple[str, ...]


@contextmanager
def _loading(backend: str) -> Iterator[None]:
    ended = f"backend {backend} ended the process while it was being loaded, so nothing was checked"
    with exits_unjudged(ended), prints.relayed():
        yield


def declared_limits(settings: Settings) -> "Limits | None":
    """The backend's limits, for listing its checks and cases. None if it does not load: a run then says why."""
    try:
        with _loading(settings.backend):
            return load(settings.backend).limits
    except (Exception, SystemExit):
        return None


def resolve_settings(settings: Settings) -> Settings:
    """Load the backend, and fill in the placement and the rank count for this machine or job."""
    with _loading(settings.backend):
        limits = require_available(settings.backend).limits
    return resolve_with(settings, limits)


def resolve_with(settings: Settings, limits: "Limits") -> Settings:
    """As `resolve_settings`, for a backend that is not loaded here."""
    job = current_job()
    allocation = Allocation(job.on_each_process(own_view) if job else [own_view()])
    placed = place(settings, limits, allocation, nodes_as_ranks=bool(job and job.nodes_as_ranks))
    if job and settings.ranks_per_domain:
        job.export(RANKS_PER_DOMAIN, str(settings.ranks_per_domain))
    new_warnings = [warning for warning in placed.warnings if warning not in settings.warnings]
    for warning in new_warnings:
        print(f"Warning: {warning}.", file=sys.stderr, flush=True)
    return replace(
        settings,
        backend=absolute(settings.backend),
        placement=placed.placement,
        ranks=placed.ranks,
        warnings=(*settings.warnings, *new_warnings),
    )


def place(settings: Settings, limits: "Limits", allocation: Allocation, *, nodes_as_ranks: bool = False) -> Placed:
    in_job = allocation.processes > 1
    if in_job and not settings.ranks_per_node:
        allocation.require_equal_blocks()
        _require_several_nodes_declared(settings, limits, allocation)
    # Nodes of one rank map no peer's memory, so a GPU for each process is enough.
    needs_no_peers = allocation.binds_gpus and settings.ranks_per_node == 1
    if not settings.placement and "gpus" in limits.placements and not needs_no_peers:
        allocation.require_gpus_in_sight()

    ranks = settings.ranks
    if in_job:
        ranks = ranks or allocation.processes * _ranks_per_process(settings, limits, allocation, nodes_as_ranks)
        if ranks % allocation.processes:
            raise InputError(f"{ranks} ranks cannot be shared out over the job's {allocation.processes} processes")
    placement = _choose_placement(settings, limits, allocation, ranks)
    ranks = ranks or _ranks_alone(settings, limits, placement, allocation.visible_gpus)
    if settings.ranks_per_node and ranks % settings.ranks_per_node:
        raise InputError(f"{ranks} ranks do not make whole nodes of {settings.ranks_per_node}")
    warnings = [*allocation.left_out(), *_idle_gpus(settings, allocation, placement, ranks)]
    return Placed(placement=placement, ranks=ranks, warnings=tuple(warnings))


def _require_several_nodes_declared(settings: Settings, limits: "Limits", allocation: Allocation) -> None:
    # Only the ranks can tell whether the hosts share an NVLink domain, so hope that they do.
    topology = Topology(ranks=allocation.processes, hosts=allocation.hosts, nvlink_domains=1)
    if not limits.multi_node and topology.node_size_for(limits, None) < topology.ranks:
        raise UnavailableError(
            f"backend {settings.backend} does not support several nodes (its limits have multi_node=False),"
            f" and this job has {allocation.hosts} hosts"
        )


def _ranks_per_process(settings: Settings, limits: "Limits", allocation: Allocation, nodes_as_ranks: bool) -> int:
    """A process that has a node to itself keeps a rank for each GPU."""
    gpus = max(allocation.visible_gpus, 1)
    if nodes_as_ranks:
        return settings.ranks_per_node or gpus
    if settings.placement not in ("", "gpus") or "gpus" not in limits.placements or allocation.processes_per_node > 1:
        return 1
    return 1 if _gpus_in_key(settings) == allocation.nodes else gpus


def _gpus_in_key(settings: Settings) -> int:
    key = parse_partial_key(settings.runner or "cpu")
    return key.nodes * key.gpus_per_node


def _choose_placement(settings: Settings, limits: "Limits", allocation: Allocation, ranks: int) -> str:
    """`ranks` is 0 if it is still to be chosen."""
    gpus, in_job = allocation.visible_gpus, allocation.processes > 1
    ranks_here = max(1, ranks // allocation.processes * allocation.processes_per_node)
    own_gpu_each = allocation.binds_gpus and gpus == 1 and ranks == allocation.processes
    possible = {
        "gpus": gpus >= ranks_here or own_gpu_each,
        "streams": gpus > 0 and not in_job and not settings.ranks_per_node,
        "processes": gpus > 0,
        "cpu": True,
    }
    # One rank on its own GPU exchanges nothing, so that comes last unless it is asked for.
    order = list(possible) if gpus > 1 or ranks else ["streams", "processes", "gpus", "cpu"]
    usable = [name for name in order if possible[name] and name in limits.placements]
    placement = settings.placement or (usable[0] if usable else "")
    if placement not in limits.placements:
        declared = f"backend {settings.backend} runs in the placements {', '.join(limits.placements)},"
        if settings.placement:
            raise InputError(f"{declared} not in {placement}")
        raise UnavailableError(f"{declared} and this machine has {gpus} GPUs")
    if placement == "streams" and (in_job or settings.ranks_per_node):
        raise InputError("ranks that are streams are one process and one node: use the placement processes")
    if not possible[placement]:
        needed = f"{ranks_here} GPUs" if placement == "gpus" and ranks_here > 1 else "a GPU"
        raise UnavailableError(f"the placement {placement} needs {needed}, and torch sees {gpus}")
    if in_job and gpus > 1 and not settings.placement and "gpus" in limits.placements and placement != "gpus":
        raise UnavailableError(
            f"the job has {ranks_here} ranks on a node with {gpus} GPUs: start one for each GPU, or have them all"
            " take turns on one with --placement processes"
        )
    return placement


def _ranks_alone(settings: Settings, limits: "Limits", placement: str, gpus: int) -> int:
    ranks = _USUAL_RANKS.get(placement, gpus)
    if settings.ranks_per_node and placement != "gpus":
        ranks = 2 * settings.ranks_per_node
    allowed = limits.rank_counts or [ranks]
    return max((count for count in allowed if count <= ranks), default=min(allowed))


def _idle_gpus(settings: Settings, allocation: Allocation, placement: str, ranks: int) -> list[str]:
    in_job = allocation.processes > 1
    used = {"cpu": 0, "gpus": ranks}.get(placement, allocation.nodes)
    if used < _gpus_in_key(settings):
        return [f"the runner key {settings.runner} has {_gpus_in_key(settings)} GPUs, and this run uses {used}"]
    # On a machine of one's own, asking for less is no surprise. In a job it may be a setting that was meant for that.
    asked_for = settings.ranks if placement == "gpus" else settings.placement
    if used < allocation.gpus and (in_job or allocation.from_slurm or not asked_for):
        return [f"this run has {allocation.gpus} GPUs and uses {used}, for {ranks} ranks in the placement {placement}"]
    if in_job and placement == "processes" and not settings.placement:
        return [f"torch sees one GPU on a node, so the {ranks} ranks take turns, and only one rank can be timed"]
    return []
