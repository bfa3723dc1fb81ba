"""FlashInfer's MoE all-to-all, `flashinfer.comm.moe_a2a_*`. It translates and never repairs.

The library keeps `max_tokens` rows for each source rank, so its rows have gaps. `to_contract` closes them,
and `from_contract` opens them again.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from ep.backends.adapting import OwnHandle, admit, require_room, require_scales, still_open, take_rows, why_missing
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.errors import StateError, UnsupportedError
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.wire import Direction, Wire

TOP_KS = (1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 22)
_CROWDED = "more tokens on all ranks than SMs on the GPU they share, because every block of its combine spins"

# A mapped tensor's attributes own the DLPack record that torch reads when its last view goes, maybe after close().
_dlpack_records: list[dict[str, Any]] = []


def _crowded(config: Config, ranks: int) -> bool:
    """Whether the first ranks' spinning blocks, one a token, could leave the last rank no SM to start on."""
    return ranks > 1 and ranks * config.max_tokens > torch.cuda.get_device_properties().multi_processor_count


def _crowds_a_shared_gpu(config: Config, ranks: int) -> bool:
    return 0 < torch.cuda.device_count() < ranks and _crowded(config, ranks)


def _vector_bytes(payload: torch.Tensor) -> int:
    """The library moves a payload in the widest vectors, up to 16 bytes, that divide its row."""
    return math.gcd(payload.shape[1] * payload.element_size(), 16)


_DISPATCH_LIMITS = Limits(
    placements=("streams", "processes", "gpus"),
    modes=("throughput", "latency"),
    rank_counts=range(1, 65),
    top_ks=TOP_KS,
    max_top_k=max(TOP_KS),
    unused_slots=False,  # the library has no such id: it would send -1 to rank 0
    strided_inputs=False,
    rounding_steps=1,
    fp8_passthrough=("fp32", "ue8m0"),
    borrow=True,
    sync_free=True,
    graphs=True,
    multi_node_nvlink=True,  # MnnvlMemory shares fabric handles when every rank's GPU is part of a fabric
    rules=(
        ("fewer experts than ranks", lambda config, ranks: config.num_experts < ranks),
        ("num_sms: it launches a block for each token", lambda config, _: config.num_sms is not None),
    ),
)


@dataclass(kw_only=True, eq=False)
class AllToAllResult(OwnHandle):
    """What `moe_a2a_dispatch` returned, each payload as [ranks, max_tokens, columns]."""

    payloads: dict[str, torch.Tensor]
    tokens: int
    combine_offset: int
    exact: bool
    order: torch.Tensor | None = None
    """Once translated: the library's row behind each of the contract's."""


class FlashInfer:
    """Stream ranks share a plain tensor as their workspace; processes map it with the library's `MnnvlMemory`."""

    dispatch_limits: ClassVar[Limits] = _DISPATCH_LIMITS
    """Wider than `limits`: where dispatch can be timed without combine."""
    limits: ClassVar[Limits] = replace(
        _DISPATCH_LIMITS,
        rules=(*_DISPATCH_LIMITS.rules, (_CROWDED, _crowds_a_shared_gpu)),
    )
    id_dtype = torch.int32

    @staticmethod
    def unavailable() -> str | None:
        install = "pip install 'flashinfer-python>=0.6.17'"
        return why_missing("flashinfer.comm", "moe_a2a_dispatch", install, least_capability=9)

    def __init__(self, group: Group, config: Config) -> None:
        self.group, self.config = Group.of(group), config
        group = self.group
        admit(self, self.dispatch_limits, group, config)
        import flashinfer.comm

        self.library = flashinfer
        self.latest: AllToAllResult | None = None
        self.memory: Any = None
        self.crowded = group.streams and _crowded(config, group.size)

        dispatch_bytes = config.row_bytes + 8 * config.top_k  # each slot has an int32 id and a float32 weight
        combine_bytes = config.hidden * config.dtype.itemsize
        # The first call builds the library's module, under its own file lock.
        size = flashinfer.comm.moe_a2a_get_workspace_size_per_rank(
            group.size, config.max_tokens, dispatch_bytes, combine_bytes
        )
        self.workspace: torch.Tensor | None = self._shared(size) if group.streams else self._mapped(size)
        self.metainfo = flashinfer.comm.moe_a2a_initialize(self.workspace, group.rank, group.size, config.max_tokens)
        group.barrier()  # each rank has now zeroed its part, and synced

    def describe(self) -> dict[str, str]:
        return {
            "library": f"FlashInfer {self.library.__version__}",
            "module": str(self.library.__file__),
            "transport": "one GPU's memory" if self.group.streams else "MNNVL memory",
            "num_qps": "0",
        }

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        return Wire(forwards=False)  # a token's block writes it once to each rank that it chose, and reads it back

    def dispatch(
        self,
        x: torch.Tensor,
        topk_ids: Any,
        topk_weights: Any,
        *,
        exact: bool = True,
        scales: torch.Tensor | None = None,
    ) -> AllToAllResult:
        workspace, group, config = still_open(self.workspace), self.group, self.config
        require_scales(config, scales)
        require_room(config, x)
        ids = topk_ids.to(self.id_dtype)
        sent = {"rows": x, "ids": ids, "weights": topk_weights}
        if scales is not None:
            sent |= {"rows": x.view(torch.uint8), "scales": scales}
        # Payloads are packed with no padding, so each is aligned only if those with wider vectors come first.
        names = sorted(sent, key=lambda name: _vector_bytes(sent[name]), reverse=True)
        # Loading lazily is safe here: all ranks launch the same kernels, and only the last of them spins.
        with group.together("dispatch", config.timeout_s):
            views, combine_offset = self.library.comm.moe_a2a_dispatch(
                ids,
                [sent[name] for name in names],
                workspace,
                self.metainfo,
                config.max_tokens,
                group.rank,
                group.size,
                config.top_k,
                config.num_experts,
            )[:2]
        self.latest = AllToAllResult(
            payloads={name: view if config.borrow else view.clone() for name, view in zip(names, views, strict=True)},
            tokens=len(x),
            combine_offset=combine_offset,
            exact=exact and config.mode == "throughput",
        )
        return self.latest

    def to_contract(self, result: AllToAllResult) -> Dispatched:
        group, workspace = self.group, still_open(self.workspace)
        self.library.comm.moe_a2a_sanitize_expert_ids(  # the library's own way to mark the gaps
            result.payloads["ids"], workspace, self.metainfo, group.rank, -1, enable_pdl=False
        )
        flat = {name: payload.flatten(0, 1) for name, payload in result.payloads.items()}
        gaps = (flat["ids"] == -1).all(dim=1)
        result.order = gaps.to(torch.uint8).argsort(stable=True)
        used = (~gaps).sum()
        order = result.order[: int(used)] if result.exact else result.order
        experts = self.config.experts_on(group.size)
        first, end = experts.block_start(group.rank), experts.block_start(group.rank + 1)
        ids, rows = flat["ids"][order].long(), take_rows(flat["rows"], order)
        return Dispatched(
            rows=rows.view(self.config.row_dtype) if "scales" in flat else rows,
            scales=flat["scales"][order] if "scales" in flat else None,
            topk_ids=torch.where((ids >= first) & (ids < end), ids - first, -1),
            topk_weights=flat["weights"][order],
            num_rows=len(order) if result.exact else used,
            handle=result,
        )

    def from_contract(self, y: torch.Tensor, result: AllToAllResult) -> torch.Tensor:
        """With `borrow`, the result lies where combine reads it in place."""
        if result.order is None:
            raise StateError("from_contract needs the result that was given to to_contract")
        spread = self._combine_region(result)
        if not self.config.borrow:
            spread = torch.empty_like(spread)
        spread.flatten(0, 1).index_copy_(0, result.order[: len(y)], y)
        return spread

    def combine(self, y: torch.Tensor, handle: AllToAllResult) -> torch.Tensor:
        workspace, group, config = still_open(self.workspace), self.group, self.config
        if self.crowded:
            raise UnsupportedError(f"this backend does not support {_CROWDED}")
        if handle is not self.latest and not torch.cuda.is_current_stream_capturing():
            raise StateError("stale handle: FlashInfer keeps the routes of its last dispatch only")
        in_place = y.data_ptr() == self._combine_region(handle).data_ptr()
        out = y.new_empty(handle.tokens, config.hidden)
        with group.together("combine", config.timeout_s):
            return self.library.comm.moe_a2a_combine(
                y,
                handle.tokens,
                workspace,
                self.metainfo,
                config.max_tokens,
                group.rank,
                group.size,
                config.top_k,
                handle.combine_offset,
                payload_in_workspace=in_place,
                output=out,
            )

    def close(self) -> None:
        if self.workspace is not None:
            # The allocator knows only of the stream that made the workspace; the last rank to get here frees it.
            torch.cuda.current_stream(self.group.device).synchronize()
        self.workspace = self.latest = self.memory = None

    def _shared(self, size: int) -> torch.Tensor:
        """The workspace of ranks that are streams: rank 0 allocates it, and the others get the same tensor."""
        workspace = None
        if self.group.rank == 0:
            workspace = torch.empty(self.group.size, size, dtype=torch.uint8, device=self.group.device)
            torch.cuda.current_stream().synchronize()  # the memory's last use on this stream may still be running
        return self.group.all_gather_object(workspace)[0]

    def _mapped(self, size: int) -> torch.Tensor:
        """The workspace of ranks that are processes: each allocates its own part and maps its peers'."""
        from flashinfer.comm.mapping import Mapping
        from flashinfer.comm.mnnvl import MnnvlMemory, TorchDistBackend

        MnnvlMemory.initialize()
        # Set directly: set_comm_from_config would make a new process group, with every process of the job.
        MnnvlMemory.comm = TorchDistBackend(self.group.process_group)
        ranks = self.group.size
        self.memory = MnnvlMemory(Mapping(ranks, self.group.rank, tp_size=ranks, moe_ep_size=ranks), size)
        workspace = self.memory.as_torch_strided_tensor(torch.uint8)
        _dlpack_records.append(dict(vars(workspace)))
        return workspace

    def _combine_region(self, result: AllToAllResult) -> torch.Tensor:
        config = self.config
        shape = (self.group.size, config.max_tokens, config.hidden)
        end = result.combine_offset + math.prod(shape) * config.dtype.itemsize
        return still_open(self.workspace)[self.group.rank, result.combine_offset : end].view(config.dtype).view(shape)
