"""What a rank runs in a launch."""

import gc
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import IO, Any

import torch

from ep import backends
from ep.backends.hooks import BuiltBackend
from ep.contract.errors import UnsupportedError
from ep.contract.group import Group
from ep.contract.wire import Direction
from ep.perf.measure.fitting import fit, shaped_for, without_costly_padding
from ep.perf.measure.floor import CopyRates, measure_rates
from ep.perf.measure.links import domain_size, traffic_on_links
from ep.perf.measure.loaded_code import identify
from ep.perf.measure.nccl_log import nccl_transports, start_nccl_log
from ep.perf.measure.operations import Timed, time_operations
from ep.perf.measure.profiling.recording import record_case
from ep.perf.measure.stopwatch import Stopwatch
from ep.perf.measure.timing import TimedCalls
from ep.perf.results import Measurement
from ep.ranks import phase, state
from ep.transport.nodes import find_domains
from ep.verify.round_trip import topology_of
from ep.workloads.cases import HOST, REHEARSAL, TimedWorkload
from ep.workloads.traffic import Exchange, RankIds, Traffic
from ep.workloads.workload import Workload

_DIRECTIONS: tuple[Direction, ...] = ("dispatch", "combine")
_NO_ROUND_TRIP = "a round trip is timed without to_contract, so it needs a `handle` on what dispatch returns"


@dataclass
class _Kept:
    """What a rank keeps from one workload of a launch to the next."""

    stopwatch: Stopwatch | None = None
    nccl_log: IO[bytes] | None = None
    rates: CopyRates | None = None
    ids: RankIds | None = None
    ids_drawn_for: tuple[object, ...] = ()


def time_workload(
    group: Group, name: str, fields: dict[str, Any], ranks_per_node: int | None, traces: str | None = None
) -> dict[str, Any]:
    """Time backend `name` on the TimedWorkload with these fields. Only rank 0 has an answer.

    With the folder `traces`, its one operation is profiled instead, and there are no times.
    """
    backend_class = backends.require_available(name)
    workload = shaped_for(backend_class.limits, TimedWorkload.from_fields(fields), group.size)
    kept: _Kept = state(group).setdefault("timing", _Kept())
    on_gpu = group.device.type == "cuda"
    topology = topology_of(group)
    domains = find_domains(group, ranks_per_node)
    node_size = group.size // topology.nodes(ranks_per_node)
    ids = _expert_ids(group, kept, workload, node_size)
    try:
        chosen = fit(backend_class, group, workload, ids, ranks_per_node)
    except UnsupportedError as error:
        return {"skipped": str(error)}

    if kept.stopwatch is None:
        kept.stopwatch = Stopwatch(group)
        if on_gpu and not group.streams:
            kept.nccl_log = start_nccl_log()
    watch = kept.stopwatch
    only_on_host = all(operation in HOST for operation in workload.operations)
    has_floor = workload.name != REHEARSAL.name and not only_on_host and traces is None
    if kept.rates is None and on_gpu and has_floor:
        phase("measuring the floor")
        kept.rates = measure_rates(watch, domain_size(domains))

    own_node_size = domain_size(domains) if chosen.limits.multi_node_nvlink else node_size
    phase("building the backend")
    with closing(BuiltBackend(backend_class(group, chosen.config))) as backend:
        chosen = without_costly_padding(chosen, backend, ids, own_node_size)
        times = _time_or_profile(TimedCalls(watch, backend, chosen, ids), list(workload.operations), traces)
        facts = backend.describe()
        wires = {direction: backend.describe_wire(direction, chosen.exact) for direction in _DIRECTIONS}
        watch.settle()
        phase("close")
    del backend
    _release_memory(group)
    if group.rank != 0:
        return {}

    exchange = replace(Exchange.from_config(chosen.config, exact=chosen.exact), ranks_per_node=own_node_size)
    traffic = traffic_on_links(ids, exchange, wires, domains, passthrough=chosen.passthrough)
    transports = [facts.get("transport"), nccl_transports(kept.nccl_log)]
    measurements = []
    for operation, timed in times.items():
        in_graph = chosen.graph and not operation.startswith(("eager-", "host-"))
        measurement = Measurement(
            backend=name,
            case=workload.case(operation),
            launches_us=[timed.time_us],
            beside_us=timed.beside_us,
            transport="; ".join(filter(None, transports)) or None,
            settings=chosen.settings(group.size) | {"graph": in_graph},
        )
        if not operation.startswith("host-"):
            measurement = _with_bytes_and_floor(measurement, _moved_by(operation, traffic), kept.rates)
        measurements.append(asdict(measurement))
    answer = {"measurements": measurements, "module": identify(backend_class, facts.get("module"))}
    if chosen.combines:
        answer["skipped"] = _NO_ROUND_TRIP  # the only reason left for a case to have no measurement
    return answer


def _time_or_profile(calls: TimedCalls, operations: list[str], traces: str | None) -> dict[str, Timed]:
    if traces is None:
        return time_operations(calls, operations)
    record_case(calls, operations[0], time_operations, traces)
    return {}


def _expert_ids(group: Group, kept: _Kept, workload: Workload, node_size: int) -> RankIds:
    """Collective. Drawing takes longer than timing, and neighbouring workloads often share their ids."""
    wanted = workload.model, workload.tokens, workload.routing, workload.skew, workload.seed
    if kept.ids is None or kept.ids_drawn_for != wanted:
        drawn = workload.expert_ids(group.size, node_size) if group.rank == 0 else None
        kept.ids = group.all_gather_object(drawn)[0]
        kept.ids_drawn_for = wanted
    assert kept.ids is not None
    return kept.ids


def _moved_by(operation: str, traffic: dict[Direction, Traffic]) -> list[Traffic]:
    if operation.endswith(("round-trip", "chain")):
        return list(traffic.values())
    return [moved for direction, moved in traffic.items() if operation.endswith(direction)]


def _with_bytes_and_floor(measurement: Measurement, moved: list[Traffic], rates: CopyRates | None) -> Measurement:
    busiest = [direction.busiest() for direction in moved]
    totals: dict[str, Any] = {field: sum(sizes[field] for sizes in busiest) for field in busiest[0]}
    floor_us = sum(rates.floor_us(direction) for direction in moved) if rates else None
    return replace(measurement, floor_us=floor_us, **totals)


def _release_memory(group: Group) -> None:
    """Torch keeps freed memory for the stream that used it, so the next workload could not fit."""
    group.barrier()
    if group.device.type == "cuda" and (group.rank == 0 or not group.streams):
        gc.collect()
        torch.cuda.empty_cache()
    group.barrier()
