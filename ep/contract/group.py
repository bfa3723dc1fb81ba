"""The ranks that take part in an exchange."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ep.contract.errors import InputError, PeerError


class Group:
    """A torch.distributed group and this rank's device. A subclass stands for ranks that are streams."""

    rank: int
    size: int
    device: torch.device
    process_group: dist.ProcessGroup | None
    streams = False
    """Whether the ranks are threads of one process, each with a CUDA stream on the same GPU."""

    def __init__(
        self, process_group: dist.ProcessGroup | DeviceMesh | None = None, device: torch.device | str | None = None
    ) -> None:
        """Wrap `process_group` (default: the world), or a mesh of one dimension.

        `device` defaults to the mesh's kind of device, or else to the current GPU, or else to the CPU.
        """
        if not dist.is_initialized():
            raise InputError("torch.distributed is not initialised: call init_process_group first")
        if isinstance(process_group, DeviceMesh):
            device = device or process_group.device_type
            process_group = _group_of_mesh(process_group)
        self.process_group = dist.group.WORLD if process_group is None else process_group
        if not isinstance(self.process_group, dist.ProcessGroup):
            raise InputError(f"expected a torch.distributed group that holds this rank, got {process_group!r}")
        self.rank = dist.get_rank(self.process_group)
        self.size = dist.get_world_size(self.process_group)
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())

    @staticmethod
    def of(group: "GroupLike") -> "Group":
        """`group` itself, or the torch group wrapped."""
        return group if isinstance(group, Group) else Group(group)

    def barrier(self) -> None:
        """Wait on the host until every rank has called this."""
        self.all_gather_object(None)

    def all_gather_object(self, value: Any) -> list[Any]:
        """Every rank's `value`, in rank order."""
        values: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(values, value, group=self.process_group)
        except RuntimeError as error:
            raise PeerError(f"rank {self.rank} lost a peer in a host collective: {error}") from error
        return values

    @contextmanager
    def together(self, phase: str, timeout_s: float, members: Sequence[int] | None = None) -> Iterator[None]:
        """Bracket the launch of kernels that wait for peers. It does nothing between processes.

        Stream ranks pass a host barrier at both ends. Do not load a kernel or allocate inside it: either can sync
        the device, and would then deadlock against a kernel that is waiting for this rank. Under a rank mask,
        `members` is the ranks that take part.
        """
        yield


GroupLike = Group | dist.ProcessGroup | DeviceMesh | None


def _group_of_mesh(mesh: DeviceMesh) -> dist.ProcessGroup:
    if mesh.ndim != 1:
        names = mesh.mesh_dim_names
        raise InputError(
            f"the mesh has {mesh.ndim} dimensions{f' {names}' if names else ''}: give the one that the experts are"
            f" split over, as in {'mesh[NAME]' if names else 'mesh.get_group(1)'}"
        )
    if mesh.get_coordinate() is None:
        raise InputError(f"rank {dist.get_rank()} is not in the mesh")
    return mesh.get_group()
