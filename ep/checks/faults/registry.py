"""The list of seeded faults."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import TypeVar

Backend = TypeVar("Backend", bound=type)


@dataclass(frozen=True, kw_only=True)
class Fault:
    name: str
    backend: str  # as `--backend` takes it
    kind: str  # a key of edges.KINDS
    check: str  # the check that is there to catch it
    says: str  # a regular expression for that check's message; any other failure is an accident
    in_kernel: bool  # it is an edit of the native kernels' source
    needs_gpu: bool
    hangs: bool  # it may show as a hang, so the self-test gives it a short timeout


_FAULTS: list[Fault] = []


def fault(
    kind: str, check: str, says: str, *, needs_gpu: bool = False, hangs: bool = False
) -> Callable[[Backend], Backend]:
    """Register a backend class as a seeded fault. The class RareLastBit becomes the fault rare-last-bit."""

    def register(backend: Backend) -> Backend:
        seeded = Fault(
            name=re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", backend.__name__).lower(),
            backend=f"{backend.__module__}:{backend.__name__}",
            kind=kind,
            check=check,
            says=says,
            in_kernel=hasattr(backend, "edit"),
            needs_gpu=needs_gpu,
            hangs=hangs,
        )
        _FAULTS.append(seeded)
        return backend

    return register


def all_faults() -> list[Fault]:
    """Every seeded fault that can be loaded here, those in the kernels last."""
    import_module("ep.checks.faults.in_narrow_backends")
    import_module("ep.checks.faults.in_results")
    import_module("ep.checks.faults.in_formats")
    import_module("ep.checks.faults.in_routing")
    import_module("ep.checks.faults.in_state")
    import_module("ep.checks.faults.in_batches")
    import_module("ep.checks.faults.in_real_jobs")
    import_module("ep.checks.faults.in_workloads")
    if find_spec("triton"):
        import_module("ep.checks.faults.in_kernels")
        import_module("ep.checks.faults.in_feature_kernels")
    return sorted(_FAULTS, key=lambda seeded: seeded.in_kernel)
