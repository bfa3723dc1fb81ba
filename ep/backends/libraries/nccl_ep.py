"""NCCL EP, through its Python binding `nccl.ep`. It translates and never repairs.

| Mode, layout        | Algorithm       | The library's layout                                                   |
|---------------------|-----------------|------------------------------------------------------------------------|
| throughput, rank    | high-throughput | FLAT                                                                   |
| throughput, expert  | high-throughput | EXPERT_MAJOR, as [rows, hidden]; the caller applies the weights        |
| latency, batched    | low-latency     | EXPERT_MAJOR, as [local experts, ranks * max_tokens, hidden]           |
| latency, rank       | low-latency     | RANK_MAJOR, as [ranks, max_tokens, hidden]; `to_contract` closes gaps  |
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar, Generic, TypeVar

import torch

from ep.backends.adapting import (
    NCCL_ON_A_SHARED_GPU,
    OwnHandle,
    admit,
    environment,
    has_rdma_nic,
    require_room,
    require_scales,
    shares_a_gpu,
    still_open,
    take_rows,
)
from ep.backends.libraries.installed import Api, Library
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.errors import StateError, UnsupportedError
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.rounding import ceil_div
from ep.contract.wire import Direction, Wire
from ep.transport.nodes import find_topology

NCCL_EP = Library(
    name="NCCL EP",
    apis=(Api("nccl.ep", "DispatchQuantizationRecipe.DS_FP8E3M4", versions="0.1.0 (the package nccl-extensions)"),),
    install="pip install 'nccl-extensions[cu13]'",
    distribution="nccl-extensions",
    least_capability=9,
)
_SPARE_HANDLES = 8  # kept for graphs, because none can be made while one is captured
_MOST_PERMUTED_EXPERTS = 256  # on a rank
_MOST_WARP_GROUPS = 14

Result = TypeVar("Result")


def _is_low_latency(config: Config) -> bool:
    return config.mode == "latency"


def _has_unaligned_scales(config: Config, ranks: int) -> bool:
    return config.quantisation is not None and config.quantisation.scale_bytes(config.hidden) % 16 != 0


def _has_unaligned_token_map(config: Config, ranks: int) -> bool:
    """The high-throughput dispatch asserts this, since it fetches the map in pieces of 16 bytes."""
    return not _is_low_latency(config) and config.max_tokens * (config.ranks_per_node or ranks) % 4 != 0


def _has_too_many_to_permute(config: Config, ranks: int) -> bool:
    return config.layout == "expert" and config.num_experts > _MOST_PERMUTED_EXPERTS * ranks


def _lacks_network(config: Config, ranks: int) -> bool:
    return (config.ranks_per_node or ranks) < ranks and not has_rdma_nic()


def _has_too_few_sms(config: Config, ranks: int) -> bool:
    """A low-latency block has a group of warps for each of its experts, and one warp more than top-k."""
    if not _is_low_latency(config):
        return False
    sms = config.num_sms or (
        torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 132
    )
    groups = ceil_div(config.num_experts, sms)
    return sms < 2 or groups > _MOST_WARP_GROUPS or config.top_k >= 32 // groups * groups


_LIMITS = Limits(
    placements=("processes", "gpus"),
    layouts=("rank", "expert", "batched"),
    modes=("throughput", "latency"),
    hidden_multiple=512,  # for the low-latency combine; the high-throughput kernels ask only for 16 bytes
    max_top_k=32,
    max_tokens=8192,
    uneven_experts=False,
    compiles_each_shape=True,
    repeated_ids=False,  # the high-throughput routing is a bitmap
    refuses_other_ids=False,
    strided_inputs=False,
    slots_in_place=False,  # the high-throughput kernels rebuild a row's slots from that bitmap, packed to the left
    weights_applied_by="caller",
    delivers_ids=False,
    live_results=2,
    fp8_passthrough=("fp32", "ue8m0", "mxfp8", "nvfp4"),
    sync_free=True,
    graphs=True,
    split=True,
    multi_node=True,
    multi_node_nvlink=True,
    rules=(
        ("the expert layout in latency mode", lambda config, _: _is_low_latency(config) and config.layout == "expert"),
        (
            "the batched layout in throughput mode",
            lambda config, _: not _is_low_latency(config) and config.layout == "batched",
        ),
        (
            "throughput mode with a node's experts no multiple of 4",
            lambda config, ranks: (
                not _is_low_latency(config) and config.num_experts * (config.ranks_per_node or ranks) // ranks % 4
            ),
        ),
        ("throughput mode with max_tokens times a node's ranks no multiple of 4", _has_unaligned_token_map),
        (f"the expert layout with over {_MOST_PERMUTED_EXPERTS} experts a rank", _has_too_many_to_permute),
        ("a top-k over the number of experts", lambda config, _: config.top_k > config.num_experts),
        ("a token's scales in no multiple of 16 bytes", _has_unaligned_scales),
        ("too few SMs for its experts in latency mode", _has_too_few_sms),
        ("several nodes without an RDMA NIC", _lacks_network),
    ),
)


@cache
def _communicator(process_group: torch.distributed.ProcessGroup) -> Any:
    """One for each group, kept for the life of the process, as torch keeps its own."""
    from nccl.ep.interop.torch import get_nccl_comm_from_group

    return get_nccl_comm_from_group(process_group)


@dataclass(kw_only=True, eq=False)
class NcclResult(OwnHandle):
    """What one dispatch wrote, in the library's shapes. A field that its layout lacks is None."""

    route: Any
    """The library's handle. It serves a later dispatch once this result is dropped."""
    topk_ids: torch.Tensor
    """The sender's. The handle points at them."""
    topk_weights: torch.Tensor
    rows: torch.Tensor
    scales: torch.Tensor | None
    recv_ids: torch.Tensor | None
    recv_weights: torch.Tensor | None
    counters: dict[str, torch.Tensor]
    """By their names in `LayoutInfo`."""
    num_rows: int | None = None
    """Read from the device, for an exact result."""
    order: torch.Tensor | None = None
    """RANK_MAJOR, once translated: the library's row behind each of the contract's."""


@dataclass(eq=False)
class Pending(Generic[Result]):
    """A call whose sending half has been launched. The high-throughput algorithm has no other half."""

    result: Result
    complete: Callable[[], None] | None
    inputs: object
    """Kept alive for the second half."""

    def wait(self) -> Result:
        complete, self.complete = self.complete, None
        if complete is not None:
            complete()
        return self.result


class NcclEP:
    """Both algorithms. It carries rows that the caller has quantised."""

    requires = NCCL_EP
    limits: ClassVar[Limits] = _LIMITS
    caches_compiles = True

    @staticmethod
    def unavailable() -> str | None:
        return NCCL_EP.unavailable()

    def __init__(self, group: Group, config: Config) -> None:
        self.group, self.config = Group.of(group), config
        group = self.group
        admit(self, self.limits, group, config)
        if config.num_qps == 0 and find_topology(group).domains(config.ranks_per_node) > 1:
            raise UnsupportedError("num_qps=0 means no network, but the ranks are on several nodes")
        import nccl.ep

        self.library = library = nccl.ep
        self.low_latency = _is_low_latency(config)
        self.rank_major = self.low_latency and config.layout == "rank"
        self.local_experts = config.num_experts // group.size
        if config.layout != "rank":
            self.layout = library.Layout.EXPERT_MAJOR
        else:
            self.layout = library.Layout.RANK_MAJOR if self.low_latency else library.Layout.FLAT

        self.recv_shape = self._recv_shape()
        group_config = library.GroupConfig(
            algorithm=library.Algorithm.LOW_LATENCY if self.low_latency else library.Algorithm.HIGH_THROUGHPUT,
            num_experts=config.num_experts,
            num_topk=config.top_k,
            max_dispatch_tokens_per_rank=config.max_tokens,
            max_recv_tokens_per_rank=0 if self.low_latency else self.recv_shape[0],
            max_token_bytes=config.hidden * config.dtype.itemsize,
            max_num_sms=config.num_sms or 0,  # here and below, 0 lets the library choose
            num_qp_per_rank=config.num_qps or 0,
            timeout_ns=int(config.timeout_s * 1e9),
        )
        with environment(NCCL_ON_A_SHARED_GPU if shares_a_gpu(group) else {}):
            communicator = _communicator(group.process_group)
        self.ep_group: Any = library.Group.create(communicator, group_config)
        self.routes: list[Any] = []
        any_ids = torch.arange(config.top_k, device=group.device)[None]
        layout_info = self._layout_info(self._new_counters())  # as in dispatch, or one more kernel would be compiled
        self.free_routes = [self._new_route(any_ids, layout_info) for _ in range(_SPARE_HANDLES)]
        torch.cuda.current_stream().synchronize()

    def describe(self) -> dict[str, str]:
        return {
            "library": NCCL_EP.describe(),
            "module": str(self.library.__file__),
            "transport": "NCCL's device API",
            "num_qps": str(self.config.num_qps or "chosen by the library"),
        }

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        if not self.low_latency:
            return Wire()
        if direction == "combine" and not self.rank_major:
            return Wire(scale_up="slot", scale_out="slot", forwards=False)
        return Wire(forwards=False)

    def dispatch(self, x: torch.Tensor, topk_ids: Any, topk_weights: Any, **options: Any) -> NcclResult:
        return self._dispatch(x, topk_ids, topk_weights, send_only=False, **options).wait()

    def start_dispatch(self, x: torch.Tensor, topk_ids: Any, topk_weights: Any, **options: Any) -> Pending[NcclResult]:
        return self._dispatch(x, topk_ids, topk_weights, send_only=self.low_latency, **options)

    def combine(self, y: torch.Tensor, handle: NcclResult) -> torch.Tensor:
        return self._combine(y, handle, send_only=False).wait()

    def start_combine(self, y: torch.Tensor, handle: NcclResult) -> Pending[torch.Tensor]:
        return self._combine(y, handle, send_only=self.low_latency)

    def to_contract(self, result: NcclResult) -> Dispatched:
        config, counters = self.config, result.counters
        rows = result.rows.view(config.row_dtype)
        scales = None if result.scales is None else result.scales.view(config.scale_dtype)
        if config.layout == "batched":
            return Dispatched(rows=rows, scales=scales, expert_counts=counters["expert_counters"], handle=result)

        fields: dict[str, Any] = {
            "rows": rows,
            "scales": scales,
            "topk_ids": result.recv_ids,
            "topk_weights": result.recv_weights,
        }
        fields = {name: values for name, values in fields.items() if values is not None}
        if self.rank_major:
            counts = counters["src_rank_counters"]
            gaps = torch.arange(config.max_tokens, device=counts.device) >= counts[:, None]
            result.order = gaps.flatten().to(torch.uint8).argsort(stable=True)
            fields = {name: take_rows(values.flatten(0, 1), result.order) for name, values in fields.items()}
            return Dispatched(**fields, num_rows=counts.sum(), handle=result)

        total = counters["recv_total_counter"]
        fields = {name: values[: result.num_rows] for name, values in fields.items()}
        if config.layout == "expert":
            fields["topk_weights"] = fields["topk_weights"][:, None]
            fields["expert_offsets"] = torch.cat([counters["expert_offsets"], total])
        else:
            # The library tells padding by the count, and promises nothing of its ids. The contract tells it by them.
            ids = fields["topk_ids"]
            fields["topk_ids"] = torch.where(torch.arange(len(ids), device=ids.device)[:, None] < total, ids, -1)
        return Dispatched(
            **fields,
            num_rows=total[0] if result.num_rows is None else result.num_rows,
            expert_counts=counters["expert_counters"],
            handle=result,
        )

    def from_contract(self, y: torch.Tensor, result: NcclResult) -> torch.Tensor:
        if not self.rank_major:
            return y
        if result.order is None:
            raise StateError("from_contract needs the result that was given to to_contract")
        return torch.empty_like(y).index_copy_(0, result.order, y).unflatten(0, self.recv_shape)

    def close(self) -> None:
        ep_group, self.ep_group = self.ep_group, None
        if ep_group is not None:
            for route in self.routes:
                route.destroy()
            ep_group.destroy()

    def _dispatch(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        *,
        send_only: bool,
        exact: bool = True,
        scales: torch.Tensor | None = None,
    ) -> Pending[NcclResult]:
        library, config, tensor = self.library, self.config, self._tensor
        still_open(self.ep_group)
        require_room(config, x)  # the library has only an assertion, which ends the process
        recipe = self._recipe(scales)
        if scales is not None:
            # It forwards their bytes, but takes only some dtypes.
            x, scales = (
                x.view(torch.float8_e4m3fn),
                scales if scales.dtype == torch.float32 else scales.view(torch.uint8),
            )

        counters = self._new_counters()
        layout_info = self._layout_info(counters)
        route = self._bind(topk_ids, layout_info)
        result = self._new_result(route, topk_ids, topk_weights, counters)
        weakref.finalize(result, self.free_routes.append, route)
        if exact and not self.low_latency:
            result.num_rows = int(counters["recv_total_counter"])

        sent_weights = None if config.layout == "batched" else topk_weights
        inputs = library.DispatchInputs(tokens=tensor(x), topk_weights=tensor(sent_weights), scales=tensor(scales))
        outputs = library.DispatchOutputs(
            tokens=tensor(result.rows),
            scales=tensor(result.scales),
            topk_idx=tensor(result.recv_ids),
            topk_weights=tensor(result.recv_weights),
        )
        route.dispatch(
            inputs,
            outputs,
            layout_info=layout_info if self.low_latency else None,
            config=library.DispatchConfig(send_only=int(send_only), quantization_recipe=recipe),
            stream=self._stream(),
        )
        return Pending(result, partial(self._complete, route) if send_only else None, (inputs, outputs, layout_info))

    def _combine(self, y: torch.Tensor, result: NcclResult, *, send_only: bool) -> Pending[torch.Tensor]:
        library, tensor = self.library, self._tensor
        still_open(self.ep_group)
        out = y.new_empty(len(result.topk_ids), self.config.hidden)
        weights = result.topk_weights if self.config.layout == "batched" else None
        inputs = library.CombineInputs(tokens=tensor(y))
        outputs = library.CombineOutputs(tokens=tensor(out), topk_weights=tensor(weights))
        result.route.combine(
            inputs, outputs, config=library.CombineConfig(send_only=int(send_only)), stream=self._stream()
        )
        return Pending(out, partial(self._complete, result.route) if send_only else None, (inputs, outputs, result))

    def _complete(self, route: Any) -> None:
        still_open(self.ep_group)
        route.complete(stream=self._stream())

    def _recipe(self, scales: torch.Tensor | None) -> Any:
        config, recipes = self.config, self.library.DispatchQuantizationRecipe
        if config.fp8 and scales is None and not self.limits.needs_passthrough(config):
            return recipes.DS_FP8E3M4
        require_scales(config, scales)
        return recipes.NONE if scales is None else recipes.FWD

    def _bind(self, topk_ids: torch.Tensor, layout_info: Any) -> Any:
        """A handle for this routing. Ranks need not agree on which, since both ways make the same collectives."""
        if not torch.cuda.is_current_stream_capturing():
            if len(self.free_routes) <= _SPARE_HANDLES:
                return self._new_route(topk_ids, layout_info)
        elif not self.free_routes:
            raise StateError(f"at most {_SPARE_HANDLES} captured dispatches can have live results")
        route = self.free_routes.pop()
        route.update(
            self._tensor(topk_ids), layout_info=None if self.low_latency else layout_info, stream=self._stream()
        )
        return route

    def _new_route(self, topk_ids: torch.Tensor, layout_info: Any) -> Any:
        route = self.ep_group.create_handle(
            self.layout,
            self._tensor(topk_ids),
            layout_info=None if self.low_latency else layout_info,
            stream=self._stream(),
        )
        self.routes.append(route)
        return route

    def _recv_shape(self) -> tuple[int, ...]:
        """The leading dimensions of what dispatch writes."""
        config, ranks = self.config, self.group.size
        if self.rank_major:
            return ranks, config.max_tokens
        if self.low_latency:
            return self.local_experts, ranks * config.max_tokens
        rows_a_token = 1 if config.layout == "rank" else min(config.top_k, self.local_experts)
        return (ranks * config.max_tokens * rows_a_token,)

    def _new_counters(self) -> dict[str, torch.Tensor]:
        sizes = {"src_rank_counters": self.group.size} if self.rank_major else {"expert_counters": self.local_experts}
        if not self.low_latency:
            sizes["recv_total_counter"] = 1
        if self.config.layout == "expert":
            sizes["expert_offsets"] = self.local_experts
        return {name: torch.empty(size, dtype=torch.int32, device=self.group.device) for name, size in sizes.items()}

    def _layout_info(self, counters: dict[str, torch.Tensor]) -> Any:
        """High-throughput takes it when it binds the routing, and low-latency in dispatch."""
        tensors = {name: self._tensor(counter) for name, counter in counters.items()}
        return self.library.LayoutInfo(**tensors, recv_topk_idx_kind=self.library.ExpertIdKind.LOCAL)

    def _new_result(
        self, route: Any, topk_ids: torch.Tensor, topk_weights: torch.Tensor, counters: dict[str, torch.Tensor]
    ) -> NcclResult:
        config, row_format = self.config, self.config.quantisation

        def empty(dtype: torch.dtype, *columns: int) -> torch.Tensor:
            return torch.empty(*self.recv_shape, *columns, dtype=dtype, device=self.group.device)

        scales = recv_ids = recv_weights = None
        if row_format and config.scale_dtype == torch.float32:
            scales = empty(torch.float32, config.scale_columns)
        elif row_format:
            scales = empty(torch.uint8, row_format.scale_bytes(config.hidden))
        if config.layout == "rank":
            recv_ids = empty(torch.int32 if self.low_latency else torch.int64, config.top_k)
            recv_weights = empty(torch.float32, config.top_k)
        elif config.layout == "expert":
            recv_weights = empty(torch.float32)
        return NcclResult(
            route=route,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
            rows=empty(torch.float8_e4m3fn if row_format else config.dtype, config.row_columns),
            scales=scales,
            recv_ids=recv_ids,
            recv_weights=recv_weights,
            counters=counters,
        )

    def _tensor(self, values: torch.Tensor | None) -> Any:
        return None if values is None else self.library.Tensor(values)

    def _stream(self) -> int:
        return torch.cuda.current_stream(self.group.device).cuda_stream


class NcclEPLatency(NcclEP):
    """The low-latency algorithm alone, which can also quantise BF16 rows."""

    limits: ClassVar[Limits] = replace(
        _LIMITS,
        layouts=("batched", "rank"),
        modes=("latency",),
        dtypes=(torch.bfloat16,),
        slots_in_place=True,
        fp8=("fp32",),
    )
