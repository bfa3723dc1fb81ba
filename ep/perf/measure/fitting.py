"""The fastest way in which a backend's limits let it run a workload."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ep.backends.hooks import BuiltBackend, dispatch_limits
from ep.contract.config import DTYPES, MODES, Config
from ep.contract.errors import UnsupportedError
from ep.contract.group import Group
from ep.contract.layout import LAYOUTS
from ep.contract.limits import Limits
from ep.contract.rounding import round_up
from ep.perf.measure.batches import require_room_for_batches
from ep.verify.round_trip import topology_of
from ep.workloads.cases import REHEARSAL, TimedWorkload
from ep.workloads.traffic import Exchange, RankIds, count_routes, traffic
from ep.workloads.workload import DECODE_TOKENS

_ROW_STEP = 1024
# A 400 Gb/s NIC takes a third of a millisecond for this, which is about what a dispatch's two host syncs and eager
# launches take. The rule goes by bytes and not by a trial, so that a case is timed in the same form in every launch.
MOST_PADDING_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class Fit:
    config: Config
    limits: Limits
    exact: bool  # dispatch waits for the counts, and returns results of just that size
    graph: bool  # the calls can be captured in a CUDA graph
    passthrough: bool  # quantised rows are given, because the backend does not quantise
    combines: bool  # False where only the backend's `dispatch_limits` allow the shape

    def settings(self, ranks: int) -> dict[str, Any]:
        """What was timed. A baseline counts only for the same settings."""
        config = {name: value for name, value in self.config.to_json().items() if value is not None}
        del config["timeout_s"]
        return config | {"ranks": ranks, "exact": self.exact, "passthrough": self.passthrough}


def shaped_for(limits: Limits, workload: TimedWorkload, ranks: int) -> TimedWorkload:
    """The rehearsal takes the nearest shape and dtype inside the limits. Any other workload is what its name says."""
    if workload.name != REHEARSAL.name:
        return workload
    limits, model = limits.for_ranks(ranks), workload.model
    top_k = min(model.top_k, limits.max_top_k or model.top_k)
    if limits.top_ks and top_k not in limits.top_ks:
        top_k = min(limits.top_ks)
    experts = min(max(model.num_experts, top_k), limits.max_experts or max(model.num_experts, top_k))
    if not limits.uneven_experts:
        experts = round_up(experts, ranks)
    hidden = limits.nearest_hidden(min(model.hidden, limits.max_hidden or model.hidden))
    dtypes = [name for name in (workload.dtype, *DTYPES) if DTYPES[name] in limits.dtypes]
    return replace(
        workload,
        model=replace(model, num_experts=experts, top_k=top_k, hidden=hidden),
        tokens=min(workload.tokens, limits.max_tokens or workload.tokens),
        dtype=dtypes[0] if dtypes else workload.dtype,
    )


def config_for(
    limits: Limits, workload: TimedWorkload, *, ranks: int, ranks_per_gpu: int, ranks_per_node: int | None
) -> Config:
    """The preferred config or, if the workload leaves the layout or the mode open, the first inside the limits."""
    prefers_latency = workload.tokens <= DECODE_TOKENS or "throughput" not in limits.modes
    num_sms = None
    if workload.total_sms is not None:
        num_sms = max(1, workload.total_sms // ranks_per_gpu)
    preferred = Config(
        **workload.shape_fields(ranks),
        **workload.option_fields,
        mode="latency" if prefers_latency and "latency" in limits.modes else "throughput",
        dtype=DTYPES[workload.dtype],
        borrow=limits.borrow and not workload.owned,
        num_sms=num_sms,
        ranks_per_node=ranks_per_node,
    )
    if workload.recorded and not limits.uneven_experts:
        preferred = replace(preferred, num_experts=round_up(preferred.num_experts, ranks))

    layouts: list[Any] = [preferred.layout]
    if workload.any_layout:
        layouts = [name for name in (preferred.layout, *LAYOUTS) if name in limits.layouts] or layouts
    modes: list[Any] = [preferred.mode]
    if workload.any_mode or workload.any_layout or workload.owner:
        modes += MODES
    candidates = [replace(preferred, layout=layout, mode=mode) for layout in layouts for mode in modes]
    return next((config for config in candidates if not limits.refusal(config, ranks)), candidates[0])


def fit(backend: type[Any], group: Group, workload: TimedWorkload, ids: RankIds, ranks_per_node: int | None) -> Fit:
    """Collective. Raises UnsupportedError if the workload is outside the backend's limits."""
    limits = dispatch_limits(backend).for_ranks(group.size)
    topology = topology_of(group)
    ranks_per_gpu = group.size if group.streams else 1
    config = config_for(limits, workload, ranks=group.size, ranks_per_gpu=ranks_per_gpu, ranks_per_node=ranks_per_node)
    latency = config.mode == "latency"
    if config.recv_layout.row_per_slot and limits.max_recv_rows and not latency:
        # The worst case, every slot for one rank, is far more memory than anyone gives a prefill.
        rows = int(count_routes(ids, Exchange.from_config(config)).rank_slots.sum(axis=0).max())
        config = replace(config, max_recv_rows=round_up(max(1, rows), _ROW_STEP))
    if reason := topology.refusal(limits, config):
        raise UnsupportedError(f"this backend {reason}")
    all_ids = np.concatenate(ids)
    if not limits.unused_slots and (all_ids < 0).any():
        raise UnsupportedError("this backend does not support unused slots")
    if not limits.repeated_ids and _has_repeated_ids(all_ids):
        raise UnsupportedError("this backend does not support repeated ids")
    if config.recv_layout.batch_per_expert:
        require_room_for_batches(group, config, ids)
    exact = not (latency or limits.sync_free)
    return Fit(
        config=config,
        limits=limits,
        exact=exact,
        graph=limits.graphs and not exact and group.device.type == "cuda",
        passthrough=limits.needs_passthrough(config),
        combines=topology.refusal(backend.limits, config) is None,
    )


def without_costly_padding(chosen: Fit, backend: BuiltBackend, ids: RankIds, node_size: int) -> Fit:
    """The exact form in place of a sync-free one that pads its messages between nodes by more than a sync costs."""
    if chosen.exact or chosen.config.mode == "latency" or node_size == len(ids):
        return chosen

    def network_bytes(exact: bool) -> int:
        exchange = replace(Exchange.from_config(chosen.config, exact=exact), ranks_per_node=node_size)
        moved = traffic(ids, exchange, "dispatch", wire=backend.describe_wire("dispatch", exact))
        return int(moved.scale_out_sent.max())

    if network_bytes(exact=False) - network_bytes(exact=True) <= MOST_PADDING_BYTES:
        return chosen
    return replace(chosen, exact=True, graph=False)


def _has_repeated_ids(ids: np.ndarray) -> bool:
    """Whether any token chooses one expert twice. Unused slots do not count."""
    ordered = np.sort(ids)
    earlier, later = ordered[..., :-1], ordered[..., 1:]
    return bool(((earlier == later) & (later >= 0)).any())
