"""A user's own workloads: a table's model and lists, read and validated, and the benchmark cases that they make."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from ep.contract.errors import InputError
from ep.contract.layout import LAYOUTS, RANK
from ep.contract.row_format import FP8_FP32, ROW_FORMATS
from ep.workloads.cases import BOTH, HOST, REHEARSAL, TimedWorkload
from ep.workloads.model_config import read_model
from ep.workloads.models import Model
from ep.workloads.routing import read_routing
from ep.workloads.routing_name import CHOICES, IDS, MODEL_GATE, RoutingName
from ep.workloads.table import WorkloadTable
from ep.workloads.workload import DECODE_TOKENS, PREFILL_TOKENS, Workload

UNQUANTISED = "bf16"

_ON_DEVICE = (*BOTH, "round-trip", "chain")
OPERATIONS = (
    *_ON_DEVICE,
    *(f"eager-{operation}" for operation in _ON_DEVICE),
    *HOST,
    *(f"p99-{operation}" for operation in _ON_DEVICE),
    *(f"overlap-{operation}" for operation in BOTH),
)

RESERVED_NAMES = ("uniform", "routing", REHEARSAL.name)  # the built-in cases that a user's could be taken for
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_MOST_VARIANTS = 256


def row_formats_by_name() -> dict[str, str | None]:
    """The values of `formats`, and the row format of each. "fp32" would read as a dtype, so it is "fp8" here."""
    quantised = {"fp8" if name == FP8_FP32.name else name: name for name in ROW_FORMATS}
    return {UNQUANTISED: None, **quantised}


def check_name(workload: str) -> str:
    return f"workloads/{workload}"


def routing_label(routing: str) -> str:
    """A routing as a case's name has it: its own name, or its file's without the suffix."""
    file = RoutingName.parse(routing).file
    return as_name(Path(file).stem if file else routing)


def as_name(text: str) -> str:
    """`text` in the characters that a name may have."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", text).strip("-_.")[:64] or "unnamed"


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One value from each of a workload's lists."""

    tokens: int
    row_format: str  # as `formats` spells it
    layout: str | None  # None leaves it to the backend
    routing: str


@dataclass(frozen=True, kw_only=True)
class OwnWorkload:
    """The lists are as the user gave them, so an empty one stands for its default."""

    name: str
    model: Model
    tokens: tuple[int, ...] = ()
    layouts: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    routing: tuple[str, ...] = ()
    operations: tuple[str, ...] = ()
    # Every variant has these two.
    combine_format: str | None = None
    payload_bytes: tuple[int, ...] = ()

    @property
    def check_name(self) -> str:
        return check_name(self.name)

    def with_defaults(self) -> "OwnWorkload":
        """`layouts` has no default: without it, the backend's limits choose."""
        return replace(
            self,
            tokens=self.tokens or (DECODE_TOKENS, PREFILL_TOKENS),
            formats=self.formats or (UNQUANTISED,),
            routing=self.routing or (MODEL_GATE,),
            operations=self.operations or BOTH,
        )

    def variants(self) -> list[Variant]:
        full = self.with_defaults()
        layouts: tuple[str | None, ...] = full.layouts or (None,)
        return [
            Variant(tokens=tokens, row_format=row_format, layout=layout, routing=routing)
            for tokens, routing, layout, row_format in product(full.tokens, full.routing, layouts, full.formats)
        ]

    def timed(self, variant: Variant) -> TimedWorkload:
        parts = [self.name, str(variant.tokens), variant.row_format]
        if variant.layout not in (None, RANK.name):
            parts.append(str(variant.layout))
        if variant.routing != MODEL_GATE:
            parts.append(routing_label(variant.routing))
        return TimedWorkload(
            name="/".join(parts),
            owner=self.name,
            model=self.model,
            tokens=variant.tokens,
            routing=variant.routing,
            layout=variant.layout or RANK.name,
            any_layout=variant.layout is None,
            row_format=row_formats_by_name()[variant.row_format],
            combine_format=self.combine_format,
            payload_bytes=self.payload_bytes,
            operations=self._operations_in(variant.row_format),
        )

    def _operations_in(self, row_format: str) -> tuple[str, ...]:
        """A format applies to dispatch alone, so its combine would repeat the BF16 case."""
        full = self.with_defaults()
        if row_format == UNQUANTISED or UNQUANTISED not in full.formats:
            return full.operations
        return tuple(operation for operation in full.operations if not operation.endswith("combine"))


def timed_workloads(workloads: Iterable[OwnWorkload]) -> list[TimedWorkload]:
    timed = [workload.timed(variant) for workload in workloads for variant in workload.variants()]
    return [workload for workload in timed if workload.operations]


def read_workloads(tables: Mapping[str, WorkloadTable]) -> list[OwnWorkload]:
    return [read_workload(name, table) for name, table in tables.items()]


def read_workload(name: str, table: WorkloadTable) -> OwnWorkload:
    """Opens the table's config.json and routing files. An InputError names the workload."""
    try:
        _check_name(name)
        workload = OwnWorkload(
            name=name,
            model=_model_of(table),
            tokens=tuple(dict.fromkeys(table.tokens)),
            layouts=_among(table.layouts, LAYOUTS, key="layouts"),
            formats=_among(table.formats, row_formats_by_name(), key="formats"),
            routing=tuple(dict.fromkeys(table.routing)),
            operations=_among(table.operations, OPERATIONS, key="operations"),
            combine_format=table.combine_format,
            payload_bytes=table.payload_bytes,
        )
        for routing in workload.with_defaults().routing:
            _check_routing(routing, workload.model)
        _check_cases(workload)
    except InputError as error:
        raise InputError(f"workload {name!r}: {error}") from None
    return workload


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InputError("a name has up to 64 letters, digits, hyphens, dots and underscores, and starts with no sign")
    if name in RESERVED_NAMES:
        raise InputError("built-in cases have that name, so choose another")


def _model_of(table: WorkloadTable) -> Model:
    """The named model with the numbers that are given beside it, or those numbers alone."""
    if table.model and table.config:
        raise InputError("give model or config, not both")
    sizes = {"num_experts": table.experts, "top_k": table.top_k, "hidden": table.hidden}
    gate = {"groups": table.groups, "top_groups": table.top_groups, "scoring": table.scoring}
    given: dict[str, Any] = {name: value for name, value in (sizes | gate).items() if value is not None}
    if source := table.model or table.config:
        start = read_model(str(source))
    else:
        keys = {"experts": table.experts, "top-k": table.top_k, "hidden": table.hidden}
        if missing := [key for key, value in keys.items() if value is None]:
            raise InputError(f"it lacks {', '.join(missing)}: give experts, top-k and hidden, or a model, or a config")
        start = Model(**given)
    was_grouped = bool(source) and start.groups > 1
    if any(gate.values()) and not was_grouped and not (table.groups and table.top_groups):
        raise InputError("a group-limited gate needs both groups and top-groups")
    model = replace(start, **given)
    if model.top_k > model.num_experts:
        raise InputError(f"top-k is {model.top_k}, but there are only {model.num_experts} experts")
    return model


def _among(values: tuple[str, ...], known: Collection[str], *, key: str) -> tuple[str, ...]:
    for value in values:
        if value not in known:
            raise InputError(f"{key} takes {', '.join(known)}, not {value!r}")
    return tuple(dict.fromkeys(values))


def _check_routing(routing: str, model: Model) -> None:
    if RoutingName.parse(routing).kind != IDS:
        if routing == "group-limited" and model.groups == 1:
            raise InputError("group-limited routing needs groups and top-groups")
        # Drawing one token shows whether the model's gate and this pattern make sense together.
        Workload(model=model, tokens=1, routing=routing).expert_ids(ranks=2, ranks_per_node=2)
        return
    if not os.path.isfile(routing):
        raise InputError(f"routing takes {CHOICES} or a file, and there is no {routing}")
    ids = read_routing(routing)
    if ids.shape[1] != model.top_k:
        raise InputError(f"{routing} has {ids.shape[1]} ids for each token, but top-k is {model.top_k}")
    if ids.max() >= model.num_experts:
        raise InputError(f"{routing} has expert id {ids.max()}, but there are only {model.num_experts} experts")
    if ids.max() < 0:
        raise InputError(f"{routing}: every slot is unused (-1), so nothing moves")


def _check_cases(workload: OwnWorkload) -> None:
    variants = workload.variants()
    if len(variants) > _MOST_VARIANTS:
        raise InputError(f"its lists make {len(variants)} combinations, and the limit is {_MOST_VARIANTS}")
    names = [workload.timed(variant).name for variant in variants]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"two of its cases would be named {twice[0]}: rename a routing file")
