"""What the adapters of other libraries share."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch

from ep.contract.config import Config
from ep.contract.errors import InputError, StateError, UnavailableError, UnsupportedError
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.validation import agree_on_config
from ep.transport.nodes import find_topology

RuledLimits = Limits  # the name under which adapters written against 0.1.0 may import it

# ep's launcher poses ranks that share a GPU as hosts of their own, but NCCL's device API must map their memory.
NCCL_ON_A_SHARED_GPU: Mapping[str, str | None] = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_HOSTID": None}


class OwnHandle:
    """A base for an adapter's dispatch result, which holds all that its combine needs and so is its own handle."""

    @property
    def handle(self) -> Self:
        return self


def why_missing(module: str, attribute: str, install: str, least_capability: int) -> str | None:
    """Why `module.attribute` cannot be used on this machine's GPU, or None."""
    package = module.partition(".")[0]
    if find_spec(package) is None:
        return f"{package} is not installed: {install}"
    if not torch.cuda.is_available():
        return "it needs a CUDA GPU, and torch sees none"
    major, _ = torch.cuda.get_device_capability()
    if major < least_capability:
        return f"it needs a GPU of compute capability {least_capability}.0 or later, and this one has {major}.x"
    try:
        library = import_module(module)
    except Exception as error:  # a compiled extension fails in many ways, DeepEP's NCCL check by an assertion
        return f"{module} is installed but fails to import: {type(error).__name__}: {error}"
    if not hasattr(library, attribute):
        return f"the installed {module} has no {attribute}: {install}"
    return None


def rdma_rates_gbps(root: Path = Path("/")) -> list[float]:
    """The rate of each RDMA port that is up and that this process can open.

    A container shows its host's ports in sysfs even when it was given none of their devices.
    """
    if not any(root.glob("dev/infiniband/uverbs*")):
        return []
    rates = []
    for port in root.glob("sys/class/infiniband/*/ports/*"):
        with suppress(OSError):  # a driver may refuse to answer
            if (port / "state").read_text().strip() == "4: ACTIVE":
                rates.append(float((port / "rate").read_text().split()[0]))  # "400 Gb/sec (4X NDR)"
    return rates


def has_rdma_nic() -> bool:
    return bool(rdma_rates_gbps())


def count_gpus(group: Group) -> int:
    """Collective. The number of different GPUs that the ranks have."""
    card = str(torch.cuda.get_device_properties(group.device).uuid)
    return len(set(group.all_gather_object((socket.gethostname(), card))))


def shares_a_gpu(group: Group) -> bool:
    """Collective. Whether any two ranks have the same GPU."""
    return count_gpus(group) < group.size


@contextmanager
def environment(wanted: Mapping[str, str | None]) -> Iterator[None]:
    """Set or unset variables for one construction: the next buffer may need others."""

    def put(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in wanted}
    put(wanted)
    try:
        yield
    finally:
        put(before)


def admit(backend: Any, limits: Limits, group: Group, config: Config) -> None:
    """Collective. Refuse on every rank what the library cannot be built for."""
    agree_on_config(group, config)
    if reason := find_topology(group).refusal(limits, config):
        raise UnsupportedError(f"this backend {reason}")
    if reason := backend.unavailable():
        raise UnavailableError(f"{type(backend).__name__} cannot run here: {reason}")
    if group.device.type != "cuda" and "cpu" not in limits.placements:
        raise UnsupportedError(f"{type(backend).__name__} needs its ranks on a GPU, not on {group.device}")
    if group.streams and "streams" not in limits.placements:
        raise UnsupportedError(f"{type(backend).__name__} needs a process for each rank, not a stream")


def still_open(resource: Any) -> Any:
    if resource is None:
        raise StateError("this backend is closed")
    return resource


def require_room(config: Config, x: torch.Tensor) -> None:
    """For libraries whose caller sizes the results, and so is the one who must keep to that size."""
    if len(x) > config.max_tokens:
        raise InputError(f"x has {len(x)} tokens, but max_tokens is {config.max_tokens}")


def require_scales(config: Config, scales: torch.Tensor | None) -> None:
    """For libraries that carry FP8 but do not make it, and would send an unquantised `x` without complaint."""
    if config.fp8 and scales is None:
        raise UnsupportedError("this backend does not quantise: give x as FP8, with scales=")
    if scales is not None and not config.fp8:
        raise InputError("scales were given, but the config has fp8=False")


def expert_of_rows(starts: torch.Tensor, counts: torch.Tensor, rows: int) -> torch.Tensor:
    """[rows, 1] ids of an expert layout that a library describes by each expert's first row and count."""
    row = torch.arange(rows, device=starts.device)
    # Empty experts share a start with the next one, and the last of equal starts owns the rows.
    expert = (torch.searchsorted(starts.long(), row, right=True) - 1).clamp(min=0)
    return torch.where(row < (starts + counts)[expert], expert, -1)[:, None]


def take_rows(values: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
    """`values[order]`, bit for bit, for FP8 too."""
    if values.element_size() == 1:
        return values.view(torch.uint8)[order].view(values.dtype)
    return values[order]
