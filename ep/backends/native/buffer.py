"""ep.Buffer: the public face of the native kernels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
import triton

from ep.backends.native.calls import CombineCall, DispatchCall
from ep.backends.native.endpoint import Endpoint
from ep.backends.native.formats import KERNEL_CODES
from ep.backends.native.geometry import Geometry, physical_config
from ep.backends.native.handle import Handle
from ep.backends.native.interop.compiling import breaks_graph, register_session
from ep.backends.native.interop.ranges import profiler_range
from ep.backends.native.kernel_set import KernelSet
from ep.backends.native.many_nodes import ManyNodes
from ep.backends.native.one_node import OneNode
from ep.backends.native.optional.fp8_combine import Fp8CombineEndpoint
from ep.backends.native.session import Pending, Session
from ep.backends.native.tiles import Machine
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.errors import InputError, StateError, UnavailableError, UnsupportedError
from ep.contract.group import Group, GroupLike
from ep.contract.limits import PLACEMENTS, Limits
from ep.contract.validation import agree_on_config
from ep.contract.wire import Direction, Wire, native_wire
from ep.kernels.launch import INTERPRETED
from ep.kernels.signals import MAX_RANKS
from ep.transport.nodes import find_node_size

MAX_ROWS = 2**28  # a link holds a row number beside two flags, and slots are counted in 32 bits
MAX_LANES = 64
MAX_EXPERTS = 8192

_FORMAT_NAMES = tuple(row_format.name for row_format in KERNEL_CODES)

Tensor = torch.Tensor


class Buffer:
    """Dispatch and combine through peer memory inside a node, and NCCL between nodes. See docs/api.md."""

    limits: ClassVar[Limits] = Limits(
        placements=PLACEMENTS,
        layouts=("rank", "expert", "batched"),
        modes=("throughput", "latency"),
        max_top_k=128,
        max_experts=MAX_EXPERTS,
        row_order="source",
        rounding_steps=2,
        live_results=None,
        live_borrowed=2,
        fp8=_FORMAT_NAMES,
        fp8_passthrough=_FORMAT_NAMES,
        column_scales=True,
        combine_formats=("fp8",),
        payloads=True,
        expert_alignment=True,
        borrow=True,
        combine_buffer=True,
        max_recv_rows=True,
        sync_free=True,
        graphs=True,
        cached_handle=True,
        bias=True,
        unweighted=True,
        running_counts=True,
        split=True,
        side_stream=True,
        autograd=True,
        expert_maps=True,
        replicas=True,
        rank_masks=True,
        masked_ranks_rejoin=True,
        multi_node=True,
        checks_input=True,
        bounded_waits=True,
        age_counters=True,
        deterministic=True,
        batch_invariant=True,
    )
    _kernel_set: ClassVar[type[KernelSet]] = KernelSet

    @breaks_graph
    def __init__(self, group: GroupLike, config: Config) -> None:
        """Collective: every rank of `group` builds its buffer at the same point, with the same config."""
        # Models are often built with another default device, such as "meta". The buffer's memory is always real.
        with torch.device("cpu"):
            self._build(group, config)

    def _build(self, group: GroupLike, config: Config) -> None:
        self.group = group = Group.of(group)
        self.config = config
        agree_on_config(group, config)
        self.limits.require(config, group.size)
        if (group.device.type == "cpu") != INTERPRETED:
            wanted = "unset TRITON_INTERPRET for a GPU" if INTERPRETED else "set TRITON_INTERPRET=1 for a CPU"
            raise UnavailableError(f"this rank's device is {group.device}: {wanted}, before Triton is imported")
        if INTERPRETED and isinstance(triton.language.sum, triton.JITFunction):
            raise UnavailableError("Triton was imported before TRITON_INTERPRET was set: set it before other imports")
        node_size = find_node_size(group, config.ranks_per_node)
        _check_size(group, config, node_size)
        endpoint_type = Fp8CombineEndpoint if config.combine_format else Endpoint
        endpoint = endpoint_type(group, config, node_size, self._kernel_set)
        self._session = Session(OneNode(endpoint) if node_size == group.size else ManyNodes(endpoint), config)
        self._key = register_session(self._session)

    @staticmethod
    def memory_bytes(config: Config, ranks: int) -> int:
        """The device memory that each of `ranks` ranks needs, owned results aside. Set `ranks_per_node` for nodes."""
        node_size = min(config.ranks_per_node or ranks, ranks)
        geometry = Geometry(config, ranks, node_size, node=0, machine=Machine(sms=1))
        return geometry.size_bytes + (geometry.staging().size_bytes if geometry.segments > 1 else 0)

    def dispatch(
        self, x: Tensor, topk_ids: Tensor | None = None, topk_weights: Tensor | None = None, **options: Any
    ) -> Dispatched:
        """Send tokens to their experts. Options: exact, scales, payloads, handle, running_counts, grad_sink."""
        if torch.compiler.is_dynamo_compiling():
            from ep.backends.native.interop import traced

            return traced.dispatch(self._key, self._session, x, topk_ids, topk_weights, options)
        with profiler_range("ep.dispatch"):
            call = DispatchCall(self._session, x, topk_ids, topk_weights, None, **options)
            call.send(split=False)
            return call.receive()

    @breaks_graph
    def start_dispatch(
        self,
        x: Tensor,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        stream: torch.cuda.Stream | None = None,
        **options: Any,
    ) -> Pending[Dispatched]:
        """Send now and receive at `wait()`; or, with `stream`, do both on that stream."""
        with profiler_range("ep.start_dispatch"):
            call = DispatchCall(self._session, x, topk_ids, topk_weights, stream, **options)
            return self._session.start(call, stream)

    def combine(self, y: Tensor, handle: Handle, **options: Any) -> Tensor:
        """Bring the experts' rows back, and sum them for each token. Options: weighted, bias."""
        if torch.compiler.is_dynamo_compiling():
            from ep.backends.native.interop import traced

            return traced.combine(self._key, self._session, y, handle, options)
        with profiler_range("ep.combine"):
            call = CombineCall(self._session, y, handle, None, **options)
            call.send(split=False)
            return call.receive()

    @breaks_graph
    def start_combine(
        self, y: Tensor, handle: Handle, *, stream: torch.cuda.Stream | None = None, **options: Any
    ) -> Pending[Tensor]:
        """Offer `y` now and sum at `wait()`; or, with `stream`, do both on that stream."""
        with profiler_range("ep.start_combine"):
            call = CombineCall(self._session, y, handle, stream, **options)
            return self._session.start(call, stream)

    @breaks_graph
    def combine_buffer(self, handle: Handle) -> Tensor:
        """A tensor shaped like `y` that combine reads in place. All handles share it, until the next combine ends."""
        endpoint = self._session.exchange.endpoint
        self._session.check_handle(handle, rows_needed=True)
        if self._session.pending is not None:
            raise StateError("peers may be reading the combine buffer: wait() for the pending call first")
        rows = endpoint.view(endpoint.geometry.combine_area, self.config.dtype, handle.rows, self.config.hidden)
        return rows.view(self._session.output_shape(handle)).data if self._session.batch_rows else rows

    @breaks_graph
    def set_active_ranks(self, mask: Tensor | Sequence[bool]) -> None:
        """Leave out of later calls the ranks whose entry is False. It waits for this rank's calls so far."""
        self._session.set_active_ranks(mask)

    @breaks_graph
    def check(self) -> None:
        """Wait for this rank's calls so far, and raise anything that their kernels have flagged."""
        self._session.check()

    @breaks_graph
    def age_counters(self, round_trips: int) -> None:
        """For tests. Collective: go on as if so old that the signal counts pass 2**32 after `round_trips` more."""
        if type(round_trips) is not int or not 0 < round_trips < 2**31:
            raise InputError(f"round_trips must be an integer from 1 to 2**31 - 1, not {round_trips!r}")
        self._session.admit()
        self.check()
        self.group.barrier()  # every peer's signals have landed
        self._session.exchange.endpoint.set_signal_counts(2**32 - round_trips)
        self.check()
        self.group.barrier()  # no peer signals before this rank's counts are set

    def describe(self) -> dict[str, str]:
        exchange, on_gpu = self._session.exchange, self.group.device.type == "cuda"
        inside = "peer memory" if on_gpu else "shared memory"
        if isinstance(exchange, OneNode):
            return {"transport": inside, "num_qps": "0"}
        return {"transport": f"{inside} and {'NCCL' if on_gpu else 'Gloo'}", "num_qps": str(len(exchange.lanes))}

    def describe_wire(self, direction: Direction, exact: bool) -> Wire:
        wire = native_wire(self.config.mode, exact)
        if self.config.recv_layout.row_per_slot and torch.are_deterministic_algorithms_enabled():
            return replace(wire, scale_up="slot")
        return wire

    @breaks_graph
    def close(self) -> None:
        """Free everything, without waiting for peers. Borrowed results keep their memory until they are dropped."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _check_size(group: Group, config: Config, node_size: int) -> None:
    nodes = group.size // node_size
    if node_size > MAX_RANKS.value:
        raise UnsupportedError(f"a node holds at most {MAX_RANKS.value} ranks, not {node_size}: set ranks_per_node")
    physical_experts = physical_config(config, group.size).num_experts
    if physical_experts > MAX_EXPERTS:
        raise UnsupportedError(
            f"the longest list of expert_map, times the {group.size} ranks, is {physical_experts} experts; "
            f"it may be at most {MAX_EXPERTS}"
        )
    padding = config.num_experts * config.expert_alignment
    slots = group.size * config.max_tokens * config.top_k
    if max(config.recv_capacity(group.size), slots + padding) > MAX_ROWS:
        raise UnsupportedError(f"all ranks together may have at most {MAX_ROWS} slots or rows, padding included")
    if nodes > 1 and config.num_qps == 0:
        raise InputError(f"num_qps=0 means no lanes between nodes, but the {group.size} ranks are on {nodes} nodes")
    if nodes > 1 and (config.num_qps or 1) > MAX_LANES:
        raise UnsupportedError(f"num_qps is at most {MAX_LANES}, not {config.num_qps}")
    if nodes > 1 and group.process_group is None:
        raise UnsupportedError("ranks that are streams are one node: several nodes need processes")
