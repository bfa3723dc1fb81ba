"""ep explain RESULTS --case CASE: the scenario that a measurement timed, and its time beside the model's."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

from ep.analysis.model.explanation import Explanation
from ep.analysis.model.scenario import Scenario
from ep.contract.errors import InputError
from ep.contract.layout import RANK
from ep.perf.results import Measurement, Results, read_results
from ep.perf.selection import chosen_cases, require_matches
from ep.schema import decode
from ep.settings import Count, project_workloads
from ep.workloads.cases import WORKLOADS, TimedWorkload
from ep.workloads.extra_cases import every_extra
from ep.workloads.models import MODELS, Model
from ep.workloads.own import read_workloads, timed_workloads
from ep.workloads.routing import gate_routing, read_routing
from ep.workloads.routing_name import IDS, MODEL_GATE, RoutingName
from ep.workloads.workload import Workload, usual_skew


@dataclass(frozen=True, kw_only=True)
class _Shape:
    """Those of a measurement's settings that the model needs."""

    ranks: Count
    max_tokens: Count
    num_experts: Count
    top_k: Count
    hidden: Count
    ranks_per_node: Count | None = None
    layout: str = RANK.name
    mode: str = "throughput"
    dtype: str = "bfloat16"
    fp8: bool = False
    scale_format: str = "fp32"
    row_format: str | None = None
    combine_format: str | None = None
    payload_bytes: tuple[Count, ...] = ()
    exact: bool = True


def find_measurement(path: Path, case: str | None, backend: str | None) -> tuple[Results, Measurement]:
    results = read_results(path)
    timed = [measurement for measurement in results.measurements if backend in (None, measurement.backend)]
    if not timed:
        backends = ", ".join(sorted({measurement.backend for measurement in results.measurements}))
        raise InputError(f"{path} has no times of {backend}; it has {backends}" if backends else f"{path} has no times")
    if case is not None:
        names = {measurement.case for measurement in timed}
        if case not in names and any(failure.case == case for failure in results.failures):
            raise InputError(f"{case} failed, so {path} has no time for it")
        require_matches([case], names)
        wanted = chosen_cases([case], names)
        timed = [measurement for measurement in timed if measurement.case in wanted]
    if len({measurement.case for measurement in timed}) > 1:
        raise InputError(f"choose one of {len(timed)} cases with --case, such as {timed[0].case}")
    if len(timed) > 1:
        raise InputError(f"choose with --backend: {', '.join(measurement.backend for measurement in timed)}")
    return results, timed[0]


def measured_scenario(measurement: Measurement, *, gpus_per_node: int | None, routing: str | None) -> Scenario:
    """The shape is the recorded one. Results do not hold the routing, so that is looked up by the case's name."""
    shape = decode(_Shape, measurement.settings, f"the recorded settings of {measurement.case}")
    ranks_per_node = min(shape.ranks_per_node or gpus_per_node or shape.ranks, shape.ranks)
    recorded_model = Model(num_experts=shape.num_experts, top_k=shape.top_k, hidden=shape.hidden)
    notes = []
    known = _workload_named(measurement.case, recorded_model, shape.ranks)
    if known is None and routing is None:
        notes.append("this case's routing is not known here, so a uniform one stands in for it; give --routing")
    known = known or Workload(model=recorded_model, tokens=shape.max_tokens, routing="uniform")
    routing = routing or known.routing
    row_format = shape.row_format or (shape.scale_format if shape.fp8 else None)
    workload = Workload(
        model=known.model,
        tokens=shape.max_tokens,
        routing=gate_routing(known.model) if routing == MODEL_GATE else routing,
        skew=usual_skew(known.model, shape.ranks, ranks_per_node) if routing == "skewed" else 1.0,
        seed=known.seed,
        layout=shape.layout,
        row_format=row_format,
        combine_format=shape.combine_format,
        payload_bytes=shape.payload_bytes,
    )
    options = {"mode": shape.mode, "dtype": shape.dtype, "exact": shape.exact, "ranks_per_node": ranks_per_node}
    return Scenario(
        workload=workload,
        ranks=shape.ranks,
        exchange=workload.exchange(shape.ranks, scale_format=row_format or shape.scale_format, **options),
        recorded=read_routing(routing) if RoutingName.parse(routing).kind == IDS else None,
        notes=notes,
    )


def _workload_named(case: str, recorded: Model, ranks: int) -> Workload | None:
    """A built-in workload or the project's, if it still has the recorded shape."""
    name = case.partition("/")[2]
    workloads: list[TimedWorkload] = [*WORKLOADS, *every_extra()]
    with suppress(InputError):  # the results may be another project's
        workloads += timed_workloads(read_workloads(project_workloads(Path.cwd())))
    candidates: list[Workload] = [workload for workload in workloads if workload.name == name]
    # As `ep bench --model` and `ep sweep` name theirs. A further part may be a routing.
    model, *parts = name.split("/")
    if model in MODELS and all(part.endswith("-sms") for part in parts[2:]):
        candidates.append(Workload(model=MODELS[model], tokens=1))
    for workload in candidates:
        sizes = workload.layer(ranks)
        if replace(recorded, num_experts=sizes.num_experts, top_k=sizes.top_k, hidden=sizes.hidden) == recorded:
            return workload
    return None


def measured_facts(results: Results, measurement: Measurement, explanation: Explanation) -> dict[str, Any]:
    operation, prediction = measurement.case.partition("/")[0], explanation.prediction
    model_us = None
    if operation.endswith(("round-trip", "chain")):
        model_us = prediction.round_trip_us
    elif operation.endswith(("dispatch", "combine")) and not operation.startswith("host-"):
        model_us = (prediction.dispatch if operation.endswith("dispatch") else prediction.combine)[0].time_us
    return {
        "backend": measurement.backend,
        "case": measurement.case,
        "runner": results.runner,
        "time_us": median(measurement.launches_us),
        "launches": len(measurement.launches_us),
        "model_us": model_us,
        "floor_us": measurement.floor_us,
        "logical_bytes": measurement.logical_bytes,
        "wire_bytes": measurement.wire_bytes,
    }
