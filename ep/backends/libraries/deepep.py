"""DeepEP V2: `ElasticBuffer`, which 2.5 calls `EPBuffer`.

It translates and never repairs, so the library's faults show.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ep.backends.adapting import (
    NCCL_ON_A_SHARED_GPU,
    OwnHandle,
    admit,
    environment,
    has_rdma_nic,
    rdma_rates_gbps,
    require_scales,
    shares_a_gpu,
    still_open,
)
from ep.backends.libraries.installed import Api, Library
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.errors import UnavailableError, UnsupportedError
from ep.contract.group import Group
from ep.contract.limits import Limits
from ep.contract.rounding import round_up
from ep.contract.wire import Direction, Wire
from ep.transport.nodes import find_topology

LIBRARY = Library(
    name="DeepEP",
    apis=(
        Api("deep_ep", "EPBuffer", versions="2.5"),
        Api("deep_ep", "ElasticBuffer", versions="2.0 and 2.1"),
        Api("deep_ep_v25", "EPBuffer", versions="2.5 as SGLang packages it"),
    ),
    install="build DeepEP 2 from https://github.com/deepseek-ai/DeepEP, or pip install sgl-deep-ep",
    least_capability=9,
)


@dataclass(kw_only=True, eq=False)
class ElasticResult(OwnHandle):
    """What the buffer's `dispatch` returned."""

    rows: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor | None
    weights: torch.Tensor
    route: Any  # the library's handle
    exact: bool  # the rows were sized after a CPU sync, so all of them are used


@dataclass(frozen=True)
class StartedCall:
    """A dispatch or combine that has been launched. `wait` orders the current stream after it and gives its result."""

    wait: Callable[[], Any]


def _lacks_network(config: Config, ranks: int) -> bool:
    several_nodes = config.ranks_per_node is not None and config.ranks_per_node < ranks
    return several_nodes and not has_rdma_nic()


class DeepEP:
    """Latency mode is the library's dispatch without CPU sync: V2 has one set of kernels for both."""

    requires: ClassVar[Library] = LIBRARY
    caches_compiles: ClassVar[bool] = True  # in ~/.deep_ep, or EP_JIT_CACHE_DIR
    limits: ClassVar[Limits] = Limits(
        placements=("processes", "gpus"),
        layouts=("rank", "expert"),
        modes=("throughput", "latency"),
        dtypes=(torch.bfloat16,),
        hidden_multiple=256,  # combine does not compile otherwise
        max_top_k=32,
        max_experts=2048,
        uneven_experts=False,
        compiles_each_shape=True,
        strided_inputs=False,
        weights_applied_by="caller",
        delivers_ids=False,
        live_results=None,
        fp8_passthrough=("fp32", "ue8m0"),
        column_scales=True,
        expert_alignment=True,
        sync_free=True,
        graphs=True,
        cached_handle=True,
        bias=True,
        running_counts=True,
        split=True,
        multi_node=True,
        multi_node_nvlink=True,  # its NVLink domain is NCCL's LSA team, and it allocates with fabric handles
        rules=(
            ("over 256 experts a rank", lambda config, ranks: config.num_experts > 256 * ranks),
            ("a top-k over the number of experts", lambda config, ranks: config.top_k > config.num_experts),
            ("several nodes without an RDMA NIC", _lacks_network),
        ),
    )

    @classmethod
    def unavailable(cls) -> str | None:
        return cls.requires.unavailable()

    def __init__(self, group: Group, config: Config) -> None:
        self.group, self.config = Group.of(group), config
        admit(self, self.limits, self.group, config)
        api = self.requires.api()
        assert api is not None  # or it would not have been admitted
        self.library = import_module(api.module)
        self.id_dtype: torch.dtype = self.library.topk_idx_t
        self.expand = config.recv_layout.grouped_by_expert
        self.alignment = config.expert_alignment if self.expand else 1

        self.shares_gpu = shares_a_gpu(self.group)
        topology = find_topology(self.group)
        if config.num_qps == 0 and topology.domains(config.ranks_per_node) > 1:
            raise UnsupportedError("num_qps=0 means no network, but the ranks are on several nodes")
        wanted = dict(NCCL_ON_A_SHARED_GPU) if self.shares_gpu else {}
        # Its network layer, NCCL GIN, fails without a NIC even when no row would cross one.
        if config.num_qps == 0 or (topology.nvlink_domains == 1 and not _nccl_has_rdma()):
            wanted["EP_DISABLE_GIN"] = "1"
        timeout_s = math.ceil(config.timeout_s)
        with environment(wanted):
            self.network = int(os.environ.get("EP_DISABLE_GIN", "0")) == 0 and self.group.size > 1
            self.buffer = getattr(self.library, api.attribute)(
                _host_group(self.group.process_group),
                num_max_tokens_per_rank=config.max_tokens,
                hidden=config.hidden,
                num_topk=config.top_k,
                use_fp8_dispatch=config.fp8,
                num_allocated_qps=config.num_qps or 0,
                num_cpu_timeout_secs=timeout_s,
                num_gpu_timeout_secs=timeout_s,
                explicitly_destroy=True,
            )
        if config.num_qps == 0:
            # Every argument reads 0 as "choose for me". The choice is capped by this, so the kernels really get 0.
            self.buffer.num_allocated_qps = 0
        self.tuning = {"num_sms": config.num_sms or self._default_num_sms(), "num_qps": config.num_qps or 0}

    def describe(self) -> dict[str, str]:
        buffer, config = still_open(self.buffer), self.config
        num_sms = self.tuning["num_sms"] or buffer.get_theoretical_num_sms(config.num_experts, config.top_k)
        memory = "one GPU's memory" if self.shares_gpu or self.group.size == 1 else "NVLink"
        return {
            "library": self.requires.describe(),
            "module": str(self.library.__file__),
            "transport": f"{memory}, NCCL GIN {'on' if self.network else 'off'}",
            "num_qps": str(config.num_qps or buffer.get_theoretical_num_qps(num_sms)),
            "num_sms": str(num_sms),
        }

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        # The library's defaults, hybrid mode and multiple reduction. Rows are expanded and summed beside the experts.
        return Wire(scale_up="token", scale_out="token", forwards=True)

    def dispatch(
        self, x: torch.Tensor, topk_ids: Any = None, topk_weights: Any = None, **options: Any
    ) -> ElasticResult:
        return self._dispatch(x, topk_ids, topk_weights, split=False, **options).wait()

    def start_dispatch(
        self, x: torch.Tensor, topk_ids: Any = None, topk_weights: Any = None, **options: Any
    ) -> StartedCall:
        return self._dispatch(x, topk_ids, topk_weights, split=True, **options)

    def combine(self, y: torch.Tensor, handle: ElasticResult, **options: Any) -> torch.Tensor:
        return self._combine(y, handle, split=False, **options).wait()

    def start_combine(self, y: torch.Tensor, handle: ElasticResult, **options: Any) -> StartedCall:
        return self._combine(y, handle, split=True, **options)

    def to_contract(self, result: ElasticResult) -> Dispatched:
        route, capacity = result.route, len(result.rows)
        ends = route.psum_num_recv_tokens_per_expert
        if self.expand:
            counts = getattr(route, "num_unaligned_recv_tokens_per_expert", None)
            if counts is None:  # before 2.1
                counts = ends - round_up(torch.cat([ends.new_zeros(1), ends[:-1]]), self.alignment)
            starts = ends - counts
            total = round_up(ends[-1], self.alignment)
            ids, weights = None, result.weights[:, None]
            offsets = torch.cat([starts, total[None]])
        else:
            assert result.ids is not None
            counts = ends.diff(prepend=ends.new_zeros(1))
            total = route.psum_num_recv_tokens_per_scaleup_rank[-1]
            ids, weights, offsets = result.ids, result.weights, None  # the tail of the ids is as the library left it
        return Dispatched(
            rows=result.rows,
            scales=result.scales,
            topk_ids=ids,
            topk_weights=weights,
            num_rows=capacity if result.exact else total,
            expert_counts=counts,
            expert_offsets=offsets,
            handle=result,
        )

    def close(self) -> None:
        buffer, self.buffer = self.buffer, None
        if buffer is not None:
            buffer.destroy()

    def _default_num_sms(self) -> int:
        """Collective. 0, which lets the library choose, unless it lacks the link rates that it chooses from.

        The library reads the rates from `ibstat` for mlx5_0 and from `nvidia-smi`. If either fails it takes 0, and on
        several nodes it then divides by that. It accepts rates from its caller, so it is given the NIC's from sysfs.
        """
        estimate = partial(self.buffer.get_theoretical_num_sms, self.config.num_experts, self.config.top_k)
        try:
            estimate()
            knows_rates = True
        except ZeroDivisionError:
            knows_rates = False
        # Every rank must launch the same number of SMs.
        if all(self.group.all_gather_object(knows_rates)):
            return 0
        rdma_gbs = min(self.group.all_gather_object(_rdma_gb_per_s_of_a_gpu()))
        if not rdma_gbs:
            self.close()
            raise UnavailableError(
                "DeepEP chooses num_sms from the NICs' rate, and a node shows no RDMA port that is up"
            )
        try:
            num_sms = estimate(rdma_gbs=rdma_gbs)
        except ZeroDivisionError:  # it has no NVLink rate either, so take the NIC for the slower link
            num_sms = estimate(rdma_gbs=rdma_gbs, nvlink_gbs=math.inf)
        return min(self.group.all_gather_object(num_sms))

    def _dispatch(
        self,
        x: torch.Tensor,
        topk_ids: Any,
        topk_weights: Any,
        *,
        split: bool,
        exact: bool = True,
        scales: torch.Tensor | None = None,
        handle: ElasticResult | None = None,
        running_counts: torch.Tensor | None = None,
        stream: None = None,
    ) -> StartedCall:
        buffer, config = still_open(self.buffer), self.config
        _refuse_stream(stream)
        require_scales(config, scales)
        stats = running_counts  # the library adds to an int32 tensor, so any other is updated through a copy
        if running_counts is not None and running_counts.dtype != torch.int32:
            stats = torch.zeros_like(running_counts, dtype=torch.int32)
        if handle is None:
            exact = exact and config.mode == "throughput"
            routing = {
                "topk_idx": topk_ids.to(self.id_dtype),
                "topk_weights": topk_weights,
                "num_experts": config.num_experts,
                "expert_alignment": self.alignment,
                "do_cpu_sync": exact,
            }
        else:
            exact = handle.exact
            routing = {"handle": handle.route}  # DeepEP documents all the rest as inferred from the handle
        rows, ids, weights, route, event = buffer.dispatch(
            x if scales is None else (x, scales),
            cumulative_local_expert_recv_stats=stats,
            do_expand=self.expand,
            use_tma_aligned_col_major_sf=config.fp8 and config.scale_layout == "column",
            async_with_compute_stream=split,
            **routing,
            **self.tuning,
        )
        if scales is not None:
            rows, scales = rows  # quantised rows come back as the pair that was sent
        if handle is not None:
            weights = handle.weights  # a cached dispatch sends none
        result = ElasticResult(rows=rows, scales=scales, ids=ids, weights=weights, route=route, exact=exact)

        def wait() -> ElasticResult:
            if split:
                event.current_stream_wait()
            if running_counts is not None and stats is not None and stats is not running_counts:
                running_counts.add_(stats)
            return result

        return StartedCall(wait)

    def _combine(
        self,
        y: torch.Tensor,
        handle: ElasticResult,
        *,
        split: bool,
        bias: torch.Tensor | None = None,
        stream: None = None,
    ) -> StartedCall:
        _refuse_stream(stream)
        out, _, event = still_open(self.buffer).combine(
            y, handle.route, bias=bias, async_with_compute_stream=split, **self.tuning
        )

        def wait() -> torch.Tensor:
            if split:
                event.current_stream_wait()
            return out

        return StartedCall(wait)


def _nccl_has_rdma() -> bool:
    turned_off = os.environ.get("NCCL_IB_DISABLE") == "1" or os.environ.get("NCCL_NET", "").lower() == "socket"
    return has_rdma_nic() and not turned_off


def _rdma_gb_per_s_of_a_gpu() -> float:
    """One of the fastest ports, or several where there are more of them than GPUs, as with EFA. 0 without a port."""
    rates_gbps = rdma_rates_gbps()
    top_gbps = max(rates_gbps, default=0.0)
    ports = max(1, rates_gbps.count(top_gbps) // torch.cuda.device_count())
    return ports * top_gbps / 8


def _refuse_stream(stream: object) -> None:
    if stream is not None:
        raise UnsupportedError("DeepEP runs on a stream of its own, and takes no stream=")


@cache
def _host_group(process_group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The same ranks over Gloo. DeepEP then makes one NCCL communicator of its own and keeps it for this group.

    Given an NCCL group it borrows torch's, which is null until that group's first GPU collective.
    """
    ranks = dist.get_process_group_ranks(process_group)
    return dist.new_group(ranks, backend="gloo", use_local_synchronization=True)
