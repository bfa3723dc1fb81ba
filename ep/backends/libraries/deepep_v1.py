"""DeepEP V1: `deep_ep.Buffer`, and forks with its API. It translates and never repairs.

The normal and the low-latency kernels differ in layout, options and needs, so each has a class.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from ep.backends.adapting import (
    OwnHandle,
    admit,
    has_rdma_nic,
    require_room,
    require_scales,
    still_open,
    take_rows,
)
from ep.backends.libraries.installed import Api, Library
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.errors import UnsupportedError
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.row_format import FP8_UE8M0
from ep.contract.wire import Direction, Wire

LIBRARY = Library(
    name="DeepEP",
    apis=(Api("deep_ep", "Buffer.destroy", versions="1.2 to 2.1"),),
    install="build DeepEP 2.1 from https://github.com/deepseek-ai/DeepEP, or pip install sgl-deep-ep",
    least_capability=8,
)
NODE_RANKS = 8  # the library takes every eight ranks for a node
DEFAULT_QPS = 24  # the default of the library's num_qps_per_rank
LOW_LATENCY_HIDDEN = (2048, 2560, 3072, 4096, 5120, 6144, 7168, 8192)


@dataclass(kw_only=True, eq=False)
class V1Result(OwnHandle):
    """What `Buffer.dispatch` or `Buffer.low_latency_dispatch` returned."""

    rows: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor
    weights: torch.Tensor
    """Received by the normal kernels; for the low-latency ones, this rank's own, which their combine takes."""
    counts: Any  # the rows of each local expert
    route: Any  # the library's handle
    exact: bool  # the rows were sized after a CPU sync, so all of them are used


def _has_other_node_size(config: Config, ranks: int) -> bool:
    ranks_per_node = config.ranks_per_node or NODE_RANKS
    return min(ranks_per_node, ranks) != min(NODE_RANKS, ranks)


class _V1Adapter:
    """What the adapters of the two sets of kernels share."""

    requires: ClassVar[Library] = LIBRARY
    limits: ClassVar[Limits]
    buffer: Any

    def __init__(self, group: Group, config: Config) -> None:
        self.group, self.config = Group.of(group), config
        admit(self, self.limits, self.group, config)
        import deep_ep

        self.library = deep_ep
        self.id_dtype: torch.dtype = getattr(deep_ep, "topk_idx_t", torch.int64)

    @staticmethod
    def unavailable() -> str | None:
        return LIBRARY.unavailable()

    def describe(self) -> dict[str, str]:
        return {"library": LIBRARY.describe(), "module": str(self.library.__file__)}

    def close(self) -> None:
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            buffer.destroy()


class DeepEPV1(_V1Adapter):
    """The normal kernels. Latency mode is their dispatch with `num_worst_tokens`."""

    limits: ClassVar[Limits] = Limits(
        placements=("processes", "gpus"),
        modes=("throughput", "latency"),
        dtypes=(torch.bfloat16,),
        rank_counts=(2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160),
        hidden_multiple=8,
        max_top_k=32,
        uneven_experts=False,
        strided_inputs=False,
        row_order="source",
        live_results=None,
        fp8_passthrough=("fp32", "ue8m0"),
        sync_free=True,
        graphs=True,
        cached_handle=True,
        bias=True,
        multi_node=True,
        above_ranks={
            NODE_RANKS: {
                "hidden_multiple": 256,  # the forwarders of the internode combine load 512 bytes at a time
                # The internode dispatch refuses num_worst_tokens.
                "modes": ("throughput",),
                "sync_free": False,
                "graphs": False,
            }
        },
        rules=(
            ("over 128 experts a rank", lambda config, ranks: config.num_experts > 128 * ranks),
            ("an odd num_sms", lambda config, ranks: (config.num_sms or 0) % 2),
            ("FP8 with a hidden size that is no multiple of 128", lambda config, _: config.fp8 and config.hidden % 128),
            (f"nodes of other than {NODE_RANKS} ranks", _has_other_node_size),
            ("num_qps=0 on several nodes", lambda config, ranks: config.num_qps == 0 and ranks > NODE_RANKS),
        ),
    )

    def __init__(self, group: Group, config: Config) -> None:
        super().__init__(group, config)
        buffer_class, ranks = self.library.Buffer, self.group.size
        default_sms = buffer_class.num_sms  # the library keeps it on the class, for every buffer
        self.num_sms = config.num_sms or default_sms
        buffer_class.set_num_sms(self.num_sms)
        try:
            self.dispatch_tuning = buffer_class.get_dispatch_config(ranks)
            self.combine_tuning = buffer_class.get_combine_config(ranks)
        finally:
            buffer_class.set_num_sms(default_sms)
        self.internode = ranks > NODE_RANKS
        if self.internode:
            self.num_qps = config.num_qps or max(DEFAULT_QPS, self.num_sms)
            requested_qps = self.num_qps
        else:  # one node uses no QP, but the library is still given the config's value, 0 included
            self.num_qps = 0
            requested_qps = DEFAULT_QPS if config.num_qps is None else config.num_qps
        row_bytes = 2 * config.hidden  # combine's BF16 rows, which are the larger ones
        tunings = (self.dispatch_tuning, self.combine_tuning)
        nvlink_bytes = max(tuning.get_nvl_buffer_size_hint(row_bytes, ranks) for tuning in tunings)
        rdma_bytes = max(tuning.get_rdma_buffer_size_hint(row_bytes, ranks) for tuning in tunings)
        self.buffer = buffer_class(
            self.group.process_group,
            nvlink_bytes,
            rdma_bytes,
            num_qps_per_rank=requested_qps,
            explicitly_destroy=True,
        )

    def describe(self) -> dict[str, str]:
        transport = "CUDA IPC and NVSHMEM" if self.internode else "CUDA IPC"
        return super().describe() | {"transport": transport, "num_qps": str(self.num_qps), "num_sms": str(self.num_sms)}

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        return Wire(scale_up="token", scale_out="token", forwards=True)

    def dispatch(
        self,
        x: torch.Tensor,
        topk_ids: Any = None,
        topk_weights: Any = None,
        *,
        exact: bool = True,
        scales: torch.Tensor | None = None,
        handle: V1Result | None = None,
    ) -> V1Result:
        buffer, config = still_open(self.buffer), self.config
        require_scales(config, scales)
        require_room(config, x)
        payload = x if scales is None else (x, scales)
        if handle is not None:  # only the rows travel again
            rows = buffer.dispatch(payload, handle=handle.route, config=self.dispatch_tuning)[0]
            ids, weights, counts = handle.ids, handle.weights, handle.counts
            route, exact = handle.route, handle.exact
        else:
            exact = exact and config.mode == "throughput"
            if self.internode and not exact:
                raise UnsupportedError("DeepEP V1 has no sync-free dispatch between nodes")
            topk_ids = topk_ids.to(self.id_dtype)
            per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(topk_ids, config.num_experts)
            rows, ids, weights, counts, route, _ = buffer.dispatch(
                payload,
                num_tokens_per_rank=per_rank,
                num_tokens_per_rdma_rank=per_node,
                is_token_in_rank=in_rank,
                num_tokens_per_expert=per_expert,
                topk_idx=topk_ids,
                topk_weights=topk_weights,
                num_worst_tokens=0 if exact else self.group.size * config.max_tokens,
                config=self.dispatch_tuning,
            )
        if scales is not None:
            rows, scales = rows  # quantised rows come back as the pair that was sent
        return V1Result(rows=rows, scales=scales, ids=ids, weights=weights, counts=counts, route=route, exact=exact)

    def to_contract(self, result: V1Result) -> Dispatched:
        # route[0][i, j] is the rows that rank j gets from ranks 0 to i. Without a sync the library gives no counts.
        return Dispatched(
            rows=result.rows,
            scales=result.scales,
            topk_ids=result.ids,
            topk_weights=result.weights,
            num_rows=len(result.rows) if result.exact else result.route[0][-1, self.group.rank],
            expert_counts=torch.tensor(result.counts, device=result.rows.device) if result.exact else None,
            handle=result,
        )

    def combine(self, y: torch.Tensor, handle: V1Result, *, bias: torch.Tensor | None = None) -> torch.Tensor:
        return still_open(self.buffer).combine(y, handle.route, bias=bias, config=self.combine_tuning)[0]


class DeepEPV1Latency(_V1Adapter):
    """The low-latency kernels. The batched layout is their own, and the weights stay with the sender.

    For the expert layout, the gaps between the batches are closed outside the timed calls.
    """

    limits: ClassVar[Limits] = Limits(
        placements=("gpus",),
        layouts=("expert", "batched"),
        modes=("latency",),
        dtypes=(torch.bfloat16,),
        hidden_multiple=512,
        hidden_sizes=LOW_LATENCY_HIDDEN,
        max_hidden=max(LOW_LATENCY_HIDDEN),
        max_top_k=11,
        max_tokens=511,  # at the default NVSHMEM_QP_DEPTH
        uneven_experts=False,
        strided_inputs=False,
        rounding_steps=1,
        delivers_ids=False,
        delivers_weights=False,
        live_results=2,
        fp8=("fp32", "ue8m0"),
        sync_free=True,
        graphs=True,
        multi_node=True,
        # The library then makes an NVSHMEM team, keeps it in a global, and asserts that there is none yet.
        above_ranks={NODE_RANKS: {"two_buffers": False}},
        rules=(
            ("over 8 ranks that are no multiple of 8", lambda _, ranks: ranks > NODE_RANKS and ranks % NODE_RANKS),
            ("ranks * max_tokens that is no multiple of 4", lambda config, ranks: ranks * config.max_tokens % 4),
            (
                "fewer QPs than experts on a rank",
                lambda config, ranks: config.num_qps is not None and config.num_qps * ranks < config.num_experts,
            ),
            ("num_sms", lambda config, _: config.num_sms is not None),
        ),
    )

    @staticmethod
    def unavailable() -> str | None:
        if reason := _V1Adapter.unavailable():
            return reason
        if not has_rdma_nic():
            return "the low-latency kernels need an RDMA NIC with IBGDA, even on one node"
        return None

    def __init__(self, group: Group, config: Config) -> None:
        super().__init__(group, config)
        buffer_class, ranks = self.library.Buffer, self.group.size
        self.num_qps = config.num_qps or config.num_experts // ranks
        self.buffer = buffer_class(
            self.group.process_group,
            num_rdma_bytes=buffer_class.get_low_latency_rdma_size_hint(
                config.max_tokens, config.hidden, ranks, config.num_experts
            ),
            low_latency_mode=True,
            num_qps_per_rank=self.num_qps,
            explicitly_destroy=True,
        )

    def describe(self) -> dict[str, str]:
        return super().describe() | {"transport": "NVSHMEM IBGDA", "num_qps": str(self.num_qps)}

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        return Wire(scale_up="slot", scale_out="slot", forwards=False)

    def dispatch(self, x: torch.Tensor, topk_ids: Any, topk_weights: Any, *, exact: bool = False) -> V1Result:
        config = self.config
        packed = config.quantisation == FP8_UE8M0
        ids = topk_ids.to(self.id_dtype)
        rows, counts, route, _, _ = still_open(self.buffer).low_latency_dispatch(
            x, ids, config.max_tokens, config.num_experts, use_fp8=config.fp8, round_scale=packed, use_ue8m0=packed
        )
        scales = None
        if config.fp8:
            rows, scales = rows
        return V1Result(
            rows=rows, scales=scales, ids=ids, weights=topk_weights, counts=counts, route=route, exact=False
        )

    def to_contract(self, result: V1Result) -> Dispatched:
        if self.config.recv_layout.batch_per_expert:
            return Dispatched(rows=result.rows, scales=result.scales, expert_counts=result.counts, handle=result)
        order = self._used_first(result)
        offsets = torch.cat([result.counts.new_zeros(1), result.counts]).cumsum(0)
        return Dispatched(
            rows=take_rows(result.rows.flatten(0, 1), order),
            scales=None if result.scales is None else result.scales.flatten(0, 1)[order],
            num_rows=offsets[-1],
            expert_counts=result.counts,
            expert_offsets=offsets,
            handle=result,
        )

    def from_contract(self, y: torch.Tensor, result: V1Result) -> torch.Tensor:
        if self.config.recv_layout.batch_per_expert:
            return y
        return torch.empty_like(y).index_copy_(0, self._used_first(result), y).view(result.rows.shape)

    def combine(self, y: torch.Tensor, handle: V1Result) -> torch.Tensor:
        return still_open(self.buffer).low_latency_combine(y, handle.ids, handle.weights, handle.route)[0]

    @staticmethod
    def _used_first(result: V1Result) -> torch.Tensor:
        """The order of the library's rows that closes the gap after each expert's block."""
        unused = torch.arange(result.rows.shape[1], device=result.rows.device) >= result.counts[:, None]
        return unused.flatten().to(torch.uint8).argsort(stable=True)
