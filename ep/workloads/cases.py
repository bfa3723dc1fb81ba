"""The benchmark cases. A case is an operation on a workload, and is named `operation/workload`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ep.contract.errors import InputError
from ep.contract.layout import EXPERT
from ep.contract.row_format import FP8_FP32
from ep.workloads import routing
from ep.workloads.models import MODELS, Model
from ep.workloads.routing_name import MODEL_GATE
from ep.workloads.workload import DECODE_TOKENS, PREFILL_TOKENS, Workload

LAUNCHES = 5

BOTH = ("dispatch", "combine")
HOST = ("host-dispatch", "host-combine")


@dataclass(frozen=True, kw_only=True)
class TimedWorkload(Workload):
    """A workload with a name, and how to time it. Up to DECODE_TOKENS tokens ask for latency mode."""

    name: str
    operations: tuple[str, ...] = BOTH  # of own.OPERATIONS, which docs/performance.md describes
    owned: bool = False  # do not borrow the results, even if the backend can lend them
    total_sms: int | None = None  # on each GPU, shared by its ranks
    gated: bool = True
    any_layout: bool = False  # `layout` is only preferred: the first one that the backend's limits accept will do
    any_mode: bool = False  # the other mode will do, if the backend's limits refuse the one that suits the token count
    dtype: str = "bfloat16"  # of the rows, as torch names it
    owner: str | None = None  # the name of the user's workload that this is part of

    @classmethod
    def from_fields(cls, values: dict[str, Any]) -> "TimedWorkload":
        """The inverse of `to_fields`, and of dataclasses.asdict."""
        values = values | {"model": Model(**values["model"])}
        return cls(**values)

    def to_fields(self) -> dict[str, Any]:
        """Without those at their defaults, so that an older ep meets no field that it does not need."""
        return _non_defaults(self) | {"model": _non_defaults(self.model)}

    def case(self, operation: str) -> str:
        return f"{operation}/{self.name}"

    @property
    def cases(self) -> list[str]:
        return [self.case(operation) for operation in self.operations]


def _non_defaults(instance: Any) -> dict[str, Any]:
    values = ((field, getattr(instance, field.name)) for field in fields(instance))
    return {field.name: value for field, value in values if value != field.default}


def _of_model(name: str, model: Model, source: str = MODEL_GATE) -> list[TimedWorkload]:
    workloads = []
    for phase, tokens in (("prefill", PREFILL_TOKENS), ("decode", DECODE_TOKENS)):
        plain = TimedWorkload(name=f"{name}/{phase}/bf16", model=model, tokens=tokens, routing=source)
        # Combine never carries FP8, so it would repeat the BF16 case.
        fp8 = replace(plain, name=f"{name}/{phase}/fp8", row_format=FP8_FP32.name, operations=("dispatch",))
        workloads += [plain, fp8]
        if name == "deepseek-v3":
            for workload in (plain, fp8):
                workloads.append(replace(workload, name=f"{workload.name}/expert", layout=EXPERT.name))
        if source == MODEL_GATE:
            workloads.append(replace(plain, name=f"{plain.name}/skewed", routing="skewed"))
    return workloads


def _uniform(tokens: int, variant: str, operations: tuple[str, ...] = BOTH, **options: Any) -> TimedWorkload:
    """DeepSeek-V3's shape with uniform routing, to compare libraries on. What runs on the GPU is timed eagerly too."""
    eager = tuple(f"eager-{operation}" for operation in operations if operation not in HOST)
    return TimedWorkload(
        name=f"uniform/{tokens}/{variant}",
        model=MODELS["deepseek-v3"],
        tokens=tokens,
        operations=operations + eager,
        routing="uniform",
        gated=False,
        **options,
    )


REHEARSAL = TimedWorkload(
    name="rehearsal", model=Model(num_experts=16, top_k=2, hidden=256), tokens=8, gated=False, any_layout=True
)
"""Small enough for any placement, to try a pipeline out. Its times say nothing about a kernel."""

WORKLOADS = [
    *_of_model("deepseek-v3", MODELS["deepseek-v3"]),
    *_of_model("qwen3-235b", MODELS["qwen3-235b"]),
    *_of_model("mixtral-8x7b", MODELS["mixtral-8x7b"]),
    _uniform(4096, "bf16", (*BOTH, *HOST)),
    _uniform(4096, "fp8", ("dispatch",), row_format=FP8_FP32.name),
    _uniform(4096, "expert", layout=EXPERT.name),
    _uniform(4096, "24-sms", total_sms=24),
    _uniform(410, "bf16"),
    _uniform(128, "bf16", (*BOTH, *HOST)),
    _uniform(16, "bf16", (*BOTH, "round-trip")),
    _uniform(1, "bf16", (*BOTH, "round-trip")),
    _uniform(4096, "owned", owned=True),
    _uniform(128, "owned", owned=True),
    _uniform(4096, "owned-expert", owned=True, layout=EXPERT.name),
    _uniform(128, "owned-expert", owned=True, layout=EXPERT.name),
    REHEARSAL,
]


def select(
    patterns: Sequence[str] | None = None, routing_file: Path | None = None, *, own: Sequence[TimedWorkload] = ()
) -> list[TimedWorkload]:
    """The workloads with the operations whose cases match a pattern; by default the gated ones, or the file's."""
    return matching([*WORKLOADS, *own] if routing_file is None else _of_file(routing_file), patterns)


def matching(workloads: Sequence[TimedWorkload], patterns: Sequence[str] | None) -> list[TimedWorkload]:
    if not patterns:
        return [workload for workload in workloads if workload.gated]
    names = [case for workload in workloads for case in workload.cases]
    chosen: set[str] = set()
    for pattern in patterns:
        matches = [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise InputError(f"no case matches {pattern!r}; names are like {names[0]}, and ep bench --list has all")
        chosen.update(matches)
    return narrow(workloads, chosen)


def narrow(workloads: Sequence[TimedWorkload], cases: set[str]) -> list[TimedWorkload]:
    """`workloads` with only these cases."""
    narrowed = []
    for workload in workloads:
        operations = tuple(operation for operation in workload.operations if workload.case(operation) in cases)
        if operations:
            narrowed.append(replace(workload, operations=operations))
    return narrowed


def _of_file(path: Path) -> list[TimedWorkload]:
    """A file has ids alone, so the experts are one more than its largest, and the rows are DeepSeek-V3's."""
    ids = routing.read_routing(path)
    model = Model(num_experts=routing.experts_in(ids), top_k=ids.shape[1], hidden=MODELS["deepseek-v3"].hidden)
    return [replace(workload, any_layout=True) for workload in _of_model("routing", model, str(path.resolve()))]
