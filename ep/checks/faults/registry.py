"""The list of seeded faults."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import TypeVar

T = TypeVar("T", bound=type)


@dataclass(frozen=True, kw_only=True)
class Fault:
    name: str
    backend: str
    kind: str  # a key of edges.KINDS
    check: str  # the one that is there to catch it
    says: str  # a pattern in that check's message: any other failure is an accident
    in_kernel: bool
    needs_gpu: bool


_FAULTS: list[Fault] = []


def fault(kind: str, check: str, says: str, *, needs_gpu: bool = False) -> Callable[[T], T]:
    def register(cls: T) -> T:
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", cls.__name__).lower()
        backend, in_kernel = f"{cls.__module__}:{cls.__name__}", hasattr(cls, "edit")
        _FAULTS.append(
            Fault(
                name=name, backend=backend, kind=kind, check=check, says=says, in_kernel=in_kernel, needs_gpu=needs_gpu
            )
        )
        return cls

    return register


def all_faults() -> list[Fault]:
    for module in ("in_results", "in_state", *["in_kernels"] * bool(find_spec("triton"))):
        import_module(f"ep.checks.faults.{module}")
    return sorted(_FAULTS, key=lambda each: each.in_kernel)
