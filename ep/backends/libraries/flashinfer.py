"""FlashInfer's one-sided MoE all-to-all, in either of its forms. It translates and never repairs.

The library keeps `max_tokens` rows for each source rank, so its rows have gaps. `to_contract` closes them,
and `from_contract` opens them again.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import torch

from ep.backends.adapting import OwnHandle, admit, require_room, require_scales, still_open, take_rows
from ep.backends.libraries.flashinfer_calls import Calls, Functions, OneSided, Tensors
from ep.backends.libraries.installed import Api, Library
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.errors import StateError, UnsupportedError
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.wire import Direction, Wire

FUNCTIONS = Api("flashinfer.comm", "moe_a2a_active_rank_mask", versions="0.6.17 to 0.7.2")
ONE_SIDED = Api("flashinfer.moe_ep", "NVLinkOneSidedAlltoAll.active_rank_mask", versions="0.7.4 to 0.7.8")
FLASHINFER = Library(
    name="FlashInfer",
    apis=(FUNCTIONS, ONE_SIDED),
    install="pip install 'flashinfer-python>=0.6.17'",
    least_capability=9,
)
TOP_KS = (1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 22)
_CROWDED = "more tokens on all ranks than SMs on the GPU they share, because every block of its combine spins"


def _crowded(config: Config, ranks: int) -> bool:
    """Whether the first ranks' spinning blocks, one a token, could leave the last rank no SM to start on."""
    return ranks > 1 and ranks * config.max_tokens > torch.cuda.get_device_properties().multi_processor_count


def _crowds_a_shared_gpu(config: Config, ranks: int) -> bool:
    return 0 < torch.cuda.device_count() < ranks and _crowded(config, ranks)


FUNCTIONS_LIMITS = Limits(
    placements=("streams", "processes", "gpus"),
    modes=("throughput", "latency"),
    rank_counts=range(1, 65),
    top_ks=TOP_KS,
    max_top_k=max(TOP_KS),
    unused_slots=False,  # the library has no such id: it would send -1 to rank 0
    strided_inputs=False,
    rounding_steps=1,
    fp8_passthrough=("fp32", "ue8m0", "mxfp8", "nvfp4"),
    payloads=True,
    max_payloads=2,  # it moves six tensors, of which rows, scales, ids and weights are four
    borrow=True,
    sync_free=True,
    graphs=True,
    rank_masks=True,  # no rank can rejoin, since its count of calls has fallen behind
    multi_node_nvlink=True,  # MnnvlMemory shares fabric handles when every rank's GPU is part of a fabric
    rules=(
        ("fewer experts than ranks", lambda config, ranks: config.num_experts < ranks),
        ("num_sms: it launches a block for each token", lambda config, _: config.num_sms is not None),
    ),
)
ONE_SIDED_LIMITS = replace(
    FUNCTIONS_LIMITS,
    dtypes=(torch.bfloat16, torch.float16),  # its combine raises on any other
    rank_counts=range(1, 257),
    top_ks=tuple(sorted({*TOP_KS, 3})),
    uneven_experts=False,
    unused_slots=True,
    two_buffers=False,  # instances of one shape share a workspace, and refuse to interleave their rounds
    payloads=False,
    max_payloads=None,
)


def _has_only_one_sided() -> bool:
    """Told from the files: limits are needed when this module loads, and importing FlashInfer takes seconds."""
    spec = find_spec("flashinfer")
    return bool(
        spec and spec.origin and not Path(spec.origin).with_name("comm").joinpath("trtllm_moe_alltoall.py").exists()
    )


@dataclass(kw_only=True, eq=False)
class AllToAllResult(OwnHandle):
    """What dispatch returned, each tensor as [ranks * max_tokens, columns]."""

    received: Tensors
    tokens: int
    exact: bool
    order: torch.Tensor | None = None
    """Once translated: the library's row behind each of the contract's."""


class FlashInfer:
    """Stream ranks share a plain tensor as their workspace; processes map it with the library's `MnnvlMemory`."""

    requires = FLASHINFER
    dispatch_limits: ClassVar[Limits] = ONE_SIDED_LIMITS if _has_only_one_sided() else FUNCTIONS_LIMITS
    """Wider than `limits`: where dispatch can be timed without combine."""
    limits: ClassVar[Limits] = replace(
        dispatch_limits, rules=(*dispatch_limits.rules, (_CROWDED, _crowds_a_shared_gpu))
    )
    id_dtype = torch.int32

    @staticmethod
    def unavailable() -> str | None:
        return FLASHINFER.unavailable()

    def __init__(self, group: Group, config: Config) -> None:
        self.group, self.config = Group.of(group), config
        group = self.group
        admit(self, self.dispatch_limits, group, config)
        self.latest: AllToAllResult | None = None
        self.alive: list[int] | None = None
        self.crowded = group.streams and _crowded(config, group.size)
        form = Functions if FLASHINFER.api() is FUNCTIONS else OneSided
        self.calls: Calls | None = form(group, config)

    def describe(self) -> dict[str, str]:
        import flashinfer

        return {
            "library": FLASHINFER.describe(),
            "module": str(flashinfer.__file__),
            "transport": "one GPU's memory" if self.group.streams else "MNNVL memory",
            "num_qps": "0",
        }

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        return Wire(forwards=False)  # a token's block writes it once to each rank that it chose, and reads it back

    def set_active_ranks(self, mask: torch.Tensor) -> None:
        self.alive = [rank for rank, is_alive in enumerate(mask.tolist()) if is_alive]

    def dispatch(
        self,
        x: torch.Tensor,
        topk_ids: Any,
        topk_weights: Any,
        *,
        exact: bool = True,
        scales: torch.Tensor | None = None,
        payloads: Sequence[torch.Tensor] = (),
    ) -> AllToAllResult:
        calls, config = still_open(self.calls), self.config
        require_scales(config, scales)
        require_room(config, x)
        sent = {"rows": x, "ids": topk_ids.to(self.id_dtype), "weights": topk_weights}
        if scales is not None:
            sent |= {"rows": x.view(torch.uint8), "scales": scales}
        sent |= {f"payload {index}": payload for index, payload in enumerate(payloads)}
        # Loading lazily is safe here: all ranks launch the same kernels, and no new one follows one that spins.
        with self._together("dispatch"):
            views = calls.dispatch(sent, self.alive)
        self.latest = AllToAllResult(
            received=views if config.borrow else {name: view.clone() for name, view in views.items()},
            tokens=len(x),
            exact=exact and config.mode == "throughput",
        )
        return self.latest

    def to_contract(self, result: AllToAllResult) -> Dispatched:
        still_open(self.calls).mark_gaps(result.received["ids"])
        gaps = (result.received["ids"] == -1).all(dim=1)
        result.order = gaps.to(torch.uint8).argsort(stable=True)
        used = (~gaps).sum()
        order = result.order[: int(used)] if result.exact else result.order
        packed = {name: take_rows(values, order) for name, values in result.received.items()}
        experts = self.config.experts_on(self.group.size)
        first, end = experts.block_start(self.group.rank), experts.block_start(self.group.rank + 1)
        ids = packed["ids"].long()
        return Dispatched(
            rows=packed["rows"].view(self.config.row_dtype),
            scales=packed.get("scales"),
            payloads=[packed[f"payload {index}"] for index in range(len(self.config.payload_bytes))],
            topk_ids=torch.where((ids >= first) & (ids < end), ids - first, -1),
            topk_weights=packed["weights"],
            num_rows=len(order) if result.exact else used,
            handle=result,
        )

    def from_contract(self, y: torch.Tensor, result: AllToAllResult) -> torch.Tensor:
        """With `borrow`, the result lies where combine reads it in place."""
        calls, config = still_open(self.calls), self.config
        if result.order is None:
            raise StateError("from_contract needs the result that was given to to_contract")
        spread = calls.combine_region() if config.borrow else y.new_empty(len(result.order), config.hidden)
        return spread.index_copy_(0, result.order[: len(y)], y)

    def combine(self, y: torch.Tensor, handle: AllToAllResult) -> torch.Tensor:
        calls = still_open(self.calls)
        if self.crowded:
            raise UnsupportedError(f"this backend does not support {_CROWDED}")
        if handle is not self.latest and not torch.cuda.is_current_stream_capturing():
            raise StateError("stale handle: FlashInfer keeps the routes of its last dispatch only")
        out = y.new_empty(handle.tokens, self.config.hidden)
        with self._together("combine"):
            calls.combine(y, out, self.alive)
        return out

    def close(self) -> None:
        calls, self.calls, self.latest = self.calls, None, None
        if calls is not None:
            # The allocator knows only of the stream that made the workspace; the last rank to get here frees it.
            torch.cuda.current_stream(self.group.device).synchronize()
            calls.close()

    def _together(self, phase: str) -> AbstractContextManager[None]:
        return self.group.together(phase, self.config.timeout_s, self.alive)
