"""The shape and the options of an exchange, the same on every rank."""

import math
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch

from ep.contract.errors import InputError
from ep.contract.experts import local_experts

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
SCALE_GROUP = 128  # FP8 values that share one scale

_CHOICES: dict[str, tuple[Any, ...]] = {
    "layout": ("rank", "expert"),
    "mode": ("throughput", "latency"),
    "dtype": tuple(DTYPES.values()),
    "fp8": (False, True),
    "borrow": (False, True),
    "scale_format": ("fp32", "ue8m0"),
    "scale_layout": ("row", "column"),
}
_LEAST = {"num_experts": 1, "top_k": 1, "hidden": 1, "max_tokens": 1, "expert_alignment": 1}
_LEAST_OR_NONE = {"max_recv_rows": 1, "num_sms": 1, "num_qps": 0, "ranks_per_node": 1}


@dataclass(frozen=True, kw_only=True)
class Config:
    """What a backend is built for. docs/api.md describes each field."""

    num_experts: int
    top_k: int
    hidden: int
    max_tokens: int
    layout: Literal["rank", "expert"] = "rank"
    mode: Literal["throughput", "latency"] = "throughput"
    dtype: torch.dtype = torch.bfloat16
    fp8: bool = False
    scale_format: Literal["fp32", "ue8m0"] = "fp32"
    scale_layout: Literal["row", "column"] = "row"
    expert_alignment: int = 1
    borrow: bool = False
    max_recv_rows: int | None = None
    num_sms: int | None = None
    num_qps: int | None = None
    ranks_per_node: int | None = None
    timeout_s: float = 60.0

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        for name, least in (_LEAST | _LEAST_OR_NONE).items():
            value = getattr(self, name)
            if value is None and name in _LEAST_OR_NONE:
                continue
            if type(value) is not int or not least <= value < 2**31:
                raise InputError(f"{name} must be an integer from {least} to 2**31 - 1, not {value!r}")
        if not isinstance(self.timeout_s, int | float) or not 0 < self.timeout_s < math.inf:
            raise InputError(f"timeout_s must be a positive, finite number of seconds, not {self.timeout_s!r}")

    def recv_capacity(self, ranks: int) -> int:
        """Rows that one of `ranks` ranks can receive, padding included: the size of sync-free results."""
        if self.max_recv_rows is not None:
            return self.max_recv_rows
        if self.layout == "rank":
            return ranks * self.max_tokens
        step = self.expert_alignment
        padding = len(local_experts(0, self.num_experts, ranks)) * (step - 1)
        return (ranks * self.max_tokens * self.top_k + padding) // step * step

    @property
    def scale_columns(self) -> int:
        """Columns of an FP8 row's scales: one float32 a group, or four UE8M0 bytes to an int32."""
        groups = -(-self.hidden // SCALE_GROUP)
        return groups if self.scale_format == "fp32" else -(-groups // 4)

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float32 if self.scale_format == "fp32" else torch.int32

    def to_json(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return values | {"dtype": str(self.dtype).removeprefix("torch.")}

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Config":
        name = values.get("dtype", "bfloat16")
        try:
            values = values | {"dtype": DTYPES.get(name, name)}
            return cls(**values)
        except TypeError as error:
            raise InputError(f"not a config: {error}") from error
