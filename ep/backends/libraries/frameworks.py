"""What the adapters of training frameworks share. Each of those is torch's collectives between two permutations."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from ep.contract.dispatched import Dispatched
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.wire import Wire

FRAMEWORK_LIMITS = Limits(
    layouts=("expert",),
    uneven_experts=False,
    unused_slots=False,
    refuses_other_ids=False,  # ids come from the framework's own router, and nothing looks at them again
    fp32_sums=False,
    delivers_ids=False,
    delivers_weights=False,
    live_results=None,
    autograd=True,
    multi_node=True,
    rules=(
        ("num_qps: torch's process group has no such setting", lambda config, _: config.num_qps is not None),
        ("num_sms: torch's operators have no such setting", lambda config, _: config.num_sms is not None),
    ),
)
SLOTS_SENT_DIRECTLY = Wire(scale_up="slot", scale_out="slot", forwards=False)


def with_counts(rows: torch.Tensor, expert_counts: torch.Tensor, handle: Any) -> Dispatched:
    """A result in the expert layout, from rows that are grouped by expert with no gaps."""
    offsets = pad(expert_counts.cumsum(0), (1, 0))
    return Dispatched(rows=rows, expert_counts=expert_counts, expert_offsets=offsets, num_rows=len(rows), handle=handle)


def transport_of(group: Group) -> str:
    return f"torch.distributed ({dist.get_backend(group.process_group)})"


def mesh_of(group: Group) -> DeviceMesh:
    """The group as a mesh whose one dimension is named "ep"."""
    assert group.process_group is not None
    return DeviceMesh.from_group(group.process_group, group.device.type, mesh_dim_names=("ep",))


def count_slots(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """[experts] how many of the ids name each expert. Unlike `bincount`, it does not wait for the device."""
    ids = ids.reshape(-1)
    return ids.new_zeros(experts).scatter_add_(0, ids, torch.ones_like(ids))
