"""torchtitan's `AllToAllTokenDispatcher`. It translates and never repairs.

It sends a row for each slot. The weights stay with the sender, which applies them in combine.
"""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ep.backends.adapting import OwnHandle, admit, still_open
from ep.backends.libraries.frameworks import (
    FRAMEWORK_LIMITS,
    SLOTS_SENT_DIRECTLY,
    count_slots,
    mesh_of,
    transport_of,
    with_counts,
)
from ep.backends.libraries.installed import Api, Library
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.wire import Direction, Wire

_V04 = Api("torchtitan.models.common.moe.token_dispatcher", "AllToAllTokenDispatcher.ep_mesh", "0.4")
_V03 = Api("torchtitan.models.common.token_dispatcher", "AllToAllTokenDispatcher.wire_meshes", "0.3")
LIBRARY = Library(name="torchtitan", apis=(_V04, _V03), install="pip install torchtitan")


@dataclass(kw_only=True, eq=False)
class TorchTitanResult(OwnHandle):
    rows: torch.Tensor
    tokens_per_expert: torch.Tensor
    metadata: Any
    x: torch.Tensor
    """Combine takes its result's shape from it."""


class _WithUnevenGloo:
    """`torch.distributed`, for CPU ranks. Gloo's all-to-all of lists takes only equal parts, unlike NCCL's."""

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    @staticmethod
    def all_to_all(outputs: list[torch.Tensor], inputs: list[torch.Tensor], group: dist.ProcessGroup) -> None:
        sizes = [output.numel() for output in outputs]
        sent = torch.cat([part.reshape(-1) for part in inputs])
        received = sent.new_empty(sum(sizes))
        dist.all_to_all_single(received, sent, sizes, [part.numel() for part in inputs], group=group)
        for output, part in zip(outputs, received.split(sizes), strict=True):
            output.copy_(part.view_as(output))


class TorchTitan:
    limits: ClassVar[Limits] = replace(
        FRAMEWORK_LIMITS,
        strided_inputs=False,  # it views the ids and the weights as flat
        row_order="source",
        rounding_steps=1,  # each weighted row, before the sum
        deterministic=True,
    )

    @staticmethod
    def unavailable() -> str | None:
        return LIBRARY.unavailable()

    @staticmethod
    def preload() -> None:
        LIBRARY.api()

    def __init__(self, group: Group, config: Config) -> None:
        self.group, self.config = Group.of(group), config
        admit(self, self.limits, self.group, config)
        api = LIBRARY.api()
        assert api is not None
        self.library = import_module(api.module)
        self.set_meshes = import_module("torchtitan.distributed.spmd_types").set_spmd_meshes
        if self.group.device.type == "cpu":
            import_module("spmd_types").set_dist(_WithUnevenGloo())  # its own hook for another transport
        mesh = mesh_of(self.group)
        self.meshes: dict[str, Any] = {"dense_mesh": mesh, "sparse_mesh": mesh}
        options = self.library.AllToAllTokenDispatcher.Config(num_experts=config.num_experts, top_k=config.top_k)
        self.dispatcher = options.build()
        if api is _V03:
            self.dispatcher.wire_meshes(ep_mesh=mesh)
        else:
            self.meshes["dense_sp_enabled"] = False

    def describe(self) -> dict[str, str]:
        module = str(self.library.__file__)
        return {"library": LIBRARY.describe(), "module": module, "transport": transport_of(self.group)}

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        return SLOTS_SENT_DIRECTLY

    def dispatch(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> TorchTitanResult:
        ids = topk_ids.long()
        counts = count_slots(ids, self.config.num_experts)
        rows, tokens_per_expert, metadata = self._on_own_mesh().dispatch(x, topk_weights, ids, counts)
        return TorchTitanResult(rows=rows, tokens_per_expert=tokens_per_expert, metadata=metadata, x=x)

    def to_contract(self, result: TorchTitanResult) -> Dispatched:
        return with_counts(result.rows, result.tokens_per_expert, handle=result)

    def combine(self, y: torch.Tensor, handle: TorchTitanResult) -> torch.Tensor:
        out: torch.Tensor = self._on_own_mesh().combine(y, handle.metadata, handle.x)
        return out

    def close(self) -> None:
        self.dispatcher = None

    def _on_own_mesh(self) -> Any:
        """The dispatcher. It finds its group through a mesh that is registered for the calling thread."""
        self.set_meshes(**self.meshes)
        return still_open(self.dispatcher)
