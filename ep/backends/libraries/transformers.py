"""The all-to-all expert parallelism of Hugging Face Transformers. It translates and never repairs.

The library has one call, which dispatches, runs the experts and combines. The adapter makes that call with experts that
return their rows unchanged, and holds back its last step, `_combine_tokens`, until the suite's combine.

There is a row for each slot, ordered by source rank and then by expert. `to_contract` groups the rows by expert, as the
library's own experts do, and `from_contract` puts them back.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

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
from ep.contract.errors import StateError
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.wire import Direction, Wire

_NEWEST = Api("transformers.distributed.expert_parallel", "AllToAllEP._combine_tokens", "5.23 to 5.27")
LIBRARY = Library(
    name="transformers",
    apis=(
        _NEWEST,
        Api("transformers.distributed.expert_parallel", "EpDispatchExpertsParallel._combine_tokens", "5.22"),
        Api("transformers.distributed.tensor_parallel", "EpDispatchExpertsParallel._combine_tokens", "5.19 to 5.21"),
    ),
    install="pip install transformers",
)


@dataclass(kw_only=True, eq=False)
class TransformersResult(OwnHandle):
    rows: torch.Tensor
    expert_ids: torch.Tensor
    combine_arguments: tuple[Any, ...]
    """What the library would have passed to `_combine_tokens` after the experts' output."""
    order: torch.Tensor | None = None
    """Once translated: the library's row behind each of the contract's."""


class _Pause(torch.nn.Module):
    """Stands in for the experts and for `_combine_tokens`, and keeps what each is given."""

    def __init__(self, local_experts: int) -> None:
        super().__init__()
        self.num_experts = local_experts
        self.given: dict[str, Any] = {}

    def forward(self, rows: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        self.given["expert_ids"] = expert_ids
        return rows

    def combine_tokens(self, rows: torch.Tensor, *arguments: Any) -> torch.Tensor:
        self.given |= {"rows": rows, "combine_arguments": arguments}
        return rows

    def take(self) -> TransformersResult:
        given, self.given = self.given, {}
        # A rank that receives nothing runs its experts on one dummy row, and then drops it.
        given["expert_ids"] = given["expert_ids"][: len(given["rows"]), 0]
        return TransformersResult(**given)


class Transformers:
    limits: ClassVar[Limits] = replace(
        FRAMEWORK_LIMITS,
        rounding_steps=1,
        plain_results=True,  # its experts may be kernels from the Hub
        fp32_sums=False,  # combine's are in FP32, but the gradient of x is summed in the dtype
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
        self.pause = _Pause(config.num_experts // self.group.size)
        mesh = mesh_of(self.group)
        self.layer: Callable[..., torch.Tensor] | None
        if api is _NEWEST:
            # Every rank has a batch of its own. Of a mesh of one rank, the library uses nothing but its size.
            no_tensor_parallelism = SimpleNamespace(size=lambda: 1, get_group=mesh.get_group)
            exchange = self.layer = self.library.AllToAllEP(self.pause, mesh, no_tensor_parallelism)
        else:
            exchange = self.library.EpDispatchExpertsParallel()
            self.layer = exchange.install_forward(self.pause, mesh)
        self.combine_tokens = exchange._combine_tokens
        exchange._combine_tokens = self.pause.combine_tokens

    def describe(self) -> dict[str, str]:
        module = str(self.library.__file__)
        return {"library": LIBRARY.describe(), "module": module, "transport": transport_of(self.group)}

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        return SLOTS_SENT_DIRECTLY

    def dispatch(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> TransformersResult:
        still_open(self.layer)(x, topk_ids.long(), topk_weights)
        return self.pause.take()

    def to_contract(self, result: TransformersResult) -> Dispatched:
        result.order = result.expert_ids.argsort(stable=True)
        counts = count_slots(result.expert_ids, self.pause.num_experts)
        return with_counts(result.rows[result.order], counts, handle=result)

    def from_contract(self, y: torch.Tensor, result: TransformersResult) -> torch.Tensor:
        if result.order is None:
            raise StateError("from_contract needs the result that was given to to_contract")
        return y[result.order.argsort()]

    def combine(self, y: torch.Tensor, handle: TransformersResult) -> torch.Tensor:
        still_open(self.layer)
        out: torch.Tensor = self.combine_tokens(y, *handle.combine_arguments)
        return out.to(self.config.dtype)  # as the library's layer does: FP32 weights make an FP32 sum

    def close(self) -> None:
        self.layer = None
