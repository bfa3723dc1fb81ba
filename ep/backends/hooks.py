"""A backend's optional hooks, and what stands in for each one that it lacks. Nothing else probes a backend."""

from typing import TYPE_CHECKING, Any

from ep.contract.errors import InputError
from ep.contract.wire import Direction, Wire

if TYPE_CHECKING:  # these load torch, which the registry's list of names must not need
    import torch

    from ep.contract.dispatched import Dispatched
    from ep.contract.limits import Limits


class BuiltBackend:
    """A backend that has been built on one rank, with every optional hook present.

    Dispatch, combine and the calls that its limits declare are made on `instance`, so that nothing of ours is timed.
    """

    def __init__(self, instance: Any) -> None:
        self.instance = instance

    def close(self) -> None:
        self.instance.close()

    def to_contract(self, result: Any) -> "Dispatched":
        """What dispatch returned, in the contract's form."""
        if hasattr(self.instance, "to_contract"):
            result = self.instance.to_contract(result)
        dispatched: Dispatched = result
        return dispatched

    @property
    def translates_output(self) -> bool:
        """Whether combine takes the experts' output in a form of the backend's own."""
        return hasattr(self.instance, "from_contract")

    def from_contract(self, y: "torch.Tensor", result: Any) -> Any:
        """The experts' output in the form that combine takes. `result` is what dispatch returned."""
        return self.instance.from_contract(y, result) if self.translates_output else y

    def check(self) -> None:
        """Raise what the device has flagged."""
        if hasattr(self.instance, "check"):
            self.instance.check()

    def describe(self) -> dict[str, str]:
        """Facts for reports."""
        return self.instance.describe() if hasattr(self.instance, "describe") else {}

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        """How rows travel in calls with this `exact`."""
        if not hasattr(self.instance, "describe_wire"):
            return Wire()
        wire = self.instance.describe_wire(direction, exact)
        if not isinstance(wire, Wire):
            raise InputError(f"{type(self.instance).__name__}.describe_wire must return an ep.Wire, not {wire!r}")
        return wire

    @property
    def id_dtype(self) -> "torch.dtype":
        """The dtype in which dispatch takes expert ids without a cast."""
        import torch

        return getattr(self.instance, "id_dtype", torch.int64)


def dispatch_limits(backend: type[Any]) -> "Limits":
    """The limits inside which dispatch can be timed without combine."""
    limits: Limits = getattr(backend, "dispatch_limits", backend.limits)
    return limits


def caches_compiles(backend: type[Any]) -> bool:
    """Whether what one process compiles for a config is kept on disk, for any other to load."""
    return bool(getattr(backend, "caches_compiles", False))


def has_preload(backend: type[Any]) -> bool:
    """Whether it has a static `preload()`, which imports a library that is slow to import."""
    return hasattr(backend, "preload")


def has_native_kernels(backend: type[Any]) -> bool:
    """Whether it is `native` or a subclass. Asking that of the class itself would import Triton for every backend."""
    return hasattr(backend, "_kernel_set")


def installed_library(backend: type[Any]) -> str:
    """The name and version of the library that a built-in adapter would drive, or "" if there is none."""
    if not hasattr(backend, "requires") or unavailable(backend):
        return ""
    return str(backend.requires.describe())


def unavailable(backend: type[Any]) -> str | None:
    """Why `backend` cannot run on this machine, or None if it can."""
    try:
        reason = backend.unavailable() if hasattr(backend, "unavailable") else None
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # sys.exit() and pytest.skip() too, which would end the run as a pass
        return f"its unavailable() raised {type(error).__name__}: {error}"
    return str(reason) if reason else None
