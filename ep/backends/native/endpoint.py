"""One rank's endpoint in a node: its peer memory, and the kernel launches that make up dispatch and combine.

Each method allocates and loads what it needs, and returns launches that do nothing else; `run` issues them.
This is most of an eager call's host time, so it makes few tensors, by torch's cheapest calls, and it builds the larger
named tuples by position, from variables named for their fields.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from ep.backends.native.formats import RowKind
from ep.backends.native.handle import Handle
from ep.backends.native.kernel_set import KernelSet, geometry_and_kernels
from ep.backends.native.spinning import SpinPermit
from ep.backends.native.status import DeviceStatus
from ep.backends.native.tiles import Grid, Machine
from ep.backends.native.transfer import CombineInputs, DispatchInputs
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.group import Group
from ep.interpreter.device import pretend_gpu
from ep.kernels.combine import GatherFlags, Offer
from ep.kernels.direct import BY_PARTS
from ep.kernels.dispatch import ScatterFlags
from ep.kernels.launch import Launch
from ep.kernels.plan import Plan
from ep.kernels.routes import Destination, Sizes
from ep.kernels.rows import Tokens
from ep.kernels.signals import BATCH_ROWS, FAILED, HEAD_BYTES, OFFERS, ROWS, TAKEN, Node, PhaseFlags, flag_shares
from ep.transport.peer_memory import PeerMemory

# With few tokens, marking the padding's ids can be most of a dispatch's work.
_IDS_PER_SCATTER_BLOCK = 8192  # scatter adds blocks to keep to this
_MAX_IDS_PER_DIRECT_BLOCK = 16384  # the direct kernel cannot, so past this it is not used


@dataclass(slots=True)
class Delivery:
    """A dispatch under way."""

    handle: Handle
    plan: Plan
    kind: RowKind
    sizes: Sizes
    landing: Destination  # offsets, which hold in every peer's memory
    landed: Destination  # the addresses of this rank's own landing area
    result: Destination  # the addresses of `dispatched`; the same as `landed` if it is borrowed
    dispatched: Dispatched


def is_aligned(hidden: int, *matrices: torch.Tensor | None) -> bool:
    """Whether every row starts on 16 bytes, so that it can move as whole vectors."""
    if hidden % 16:
        return False
    for rows in matrices:
        if rows is not None and (rows.data_ptr() % 16 or rows.stride()[0] * rows.itemsize % 16):
            return False
    return True


def token_range(rows: torch.Tensor, extra: torch.Tensor | None, grid: Grid, *, first: int, fan_out: int) -> Tokens:
    """`rows` as the tokens from `first` on. `extra` is their scales in dispatch, or their bias in combine."""
    count, hidden = rows.shape
    address, stride_bytes = rows.data_ptr(), rows.stride()[0] * rows.itemsize
    extra_address = extra_stride_bytes = 0
    if extra is not None:
        extra_address, extra_stride_bytes = extra.data_ptr(), extra.stride()[0] * extra.itemsize
    last = first + count
    return Tokens(
        address, stride_bytes, extra_address, extra_stride_bytes,
        first, last, hidden, fan_out, grid.block_tokens, grid.splits, grid.ahead, grid.burst,
    )  # fmt: skip


def describe_machine(group: Group, config: Config) -> Machine:
    if pretend := pretend_gpu():
        return Machine.of(pretend, sharers=pretend.sharers, num_sms=config.num_sms)
    if group.device.type == "cpu":
        return Machine(sms=None, num_sms=config.num_sms)
    gpu = torch.cuda.get_device_properties(group.device)
    return Machine.of(gpu, sharers=group.size if group.streams else 1, num_sms=config.num_sms)


class Endpoint:
    def __init__(self, group: Group, config: Config, node_size: int, kernel_set: type[KernelSet]) -> None:
        """Collective over the whole group."""
        node, local_rank = divmod(group.rank, node_size)
        members = range(node * node_size, (node + 1) * node_size)
        self.group = group
        self.machine = describe_machine(group, config)
        self.geometry, self.kernels = geometry_and_kernels(
            kernel_set,  # type: ignore[arg-type]
            config,
            ranks=group.size,
            node_size=node_size,
            node=node,
            machine=self.machine,
            device_index=group.device.index,
        )
        geometry = self.geometry
        self.config = geometry.config
        self.status = DeviceStatus(config, group.device, group.rank, members, geometry.segment_tokens)
        self.memory = PeerMemory(group, members, geometry.size_bytes, zeroed_bytes=HEAD_BYTES.value)
        if geometry.batch_rows:
            self.memory.own[: HEAD_BYTES.value].view(torch.int64)[BATCH_ROWS.value].fill_(geometry.batch_rows)
        self.spin_permit = SpinPermit(group, self.machine, has_peers=node_size > 1)
        self.id = object()
        self.mask = 0  # counts the changes of the active ranks
        self.dispatches = 0
        self.held_experts = len(config.experts_on(group.size).held_by(group.rank))
        self.local_experts = len(self.config.experts_on(group.size).held_by(group.rank))  # with a map's spare ones
        self._together = group.together
        self._peer_tables: dict[Sequence[int], torch.Tensor] = {}  # kept, since a graph may hold their addresses
        self._has_peers = node_size > 1
        self._flag_shares: int = flag_shares(ROWS.value, geometry.rank_bins)
        self._views: dict[tuple[int, torch.dtype, int], torch.Tensor] = {}
        self._peers = torch.tensor(self.memory.addresses, dtype=torch.int64, device=group.device)
        self._new_int32s = self._peers.view(torch.int32).new_empty

        self._base = base = self.memory.own.data_ptr()
        self._landed = [Destination(*(base + offset for offset in landing)) for landing in geometry.landings]
        self._landing_row_offsets = {landing.rows for landing in geometry.landings}
        self._targets = base + geometry.scratch.targets
        self._factors = base + geometry.scratch.factors
        self._places = base + geometry.scratch.places
        self._counts = base + geometry.scratch.counts
        self._starts = base + geometry.scratch.starts
        experts_per_rank, larger_ranks = divmod(geometry.experts, node_size)
        self._node = Node(
            peers=self._peers.data_ptr(),
            own=base,
            status=self.status.address,
            timeout_ns=min(int(config.timeout_s * 1e9), 2**62),
            rank=local_rank,
            ranks=node_size,
            experts_per_rank=experts_per_rank,
            larger_ranks=larger_ranks,
        )

    def set_members(self, members: tuple[int, ...]) -> None:
        """Make these ranks the whole node, which is the only one. Their blocks of experts close up."""
        if members not in self._peer_tables:
            self._peer_tables[members] = self._peers.new_tensor([self.memory.addresses[rank] for rank in members])
        larger_ranks = self.geometry.experts % self.geometry.node_size
        self._node = self._node._replace(
            peers=self._peer_tables[members].data_ptr(),
            rank=members.index(self.group.rank),
            ranks=len(members),
            larger_ranks=sum(rank < larger_ranks for rank in members),
        )
        self.status.members = members
        self._together = partial(self.group.together, members=members)

    def run(self, phase: str, launches: Iterable[Launch]) -> None:
        if self.group.streams:
            with self._together(phase, self.config.timeout_s):
                for launch in launches:
                    launch()
        else:
            for launch in launches:
                launch()

    def _signals_by_block(self, blocks: int) -> bool:
        return blocks <= self._flag_shares and self.machine.signals_by_block(blocks)

    def view(self, offset: int, dtype: torch.dtype, rows: int, columns: int) -> torch.Tensor:
        """A matrix in this rank's peer memory."""
        key, capacity = (offset, dtype, columns), self.geometry.capacity
        if (whole := self._views.get(key)) is None:
            size_bytes = capacity * columns * dtype.itemsize
            whole = self._views[key] = self.memory.own[offset : offset + size_bytes].view(dtype).view(-1, columns)
        # Without `.data`, later results would share the autograd history of whatever is written into this one.
        return (whole if rows == capacity else whole[:rows]).data

    def _new_matrix(self, offset: int, dtype: torch.dtype, rows: int, columns: int) -> torch.Tensor:
        """What an owned result has in place of the `view` with these arguments."""
        return torch.empty(rows, columns, dtype=dtype, device=self.group.device)

    def begin_dispatch(self, ids: torch.Tensor) -> tuple[Handle, Plan]:
        """Make the handle and the empty plan of a dispatch. Across nodes, `ids` are those of all segments."""
        tokens, top_k = ids.shape
        route_words = 3 * tokens * top_k
        summary_words = 2 * self.local_experts + 2
        records = self._new_int32s(route_words + summary_words)
        handle = Handle(buffer_id=self.id, serial=self.dispatches, tokens=tokens, top_k=top_k, records=records)
        handle.mask = self.mask
        self.dispatches += 1
        routes = records.data_ptr()
        summary = routes + 4 * route_words
        part_tokens, parts = self.kernels.plan_parts(tokens)
        plan = Plan(routes, self._places, self._counts, self._starts, summary, tokens, top_k, part_tokens, parts)
        return handle, plan

    def plan(self, plan: Plan, ids: torch.Tensor, weights: torch.Tensor, *, tell_host: bool) -> Launch:
        """Fill in `plan` from contiguous `ids` and `weights`. With `tell_host`, `status` gets the row count."""
        geometry = self.geometry
        blocks = self.machine.limit(plan.segment_parts * geometry.segments)
        id_words = ids.itemsize // 4
        return self.kernels.plan.bind(
            blocks, self._node, plan, ids.data_ptr(), id_words, weights.data_ptr(),
            geometry.segments, self.config.expert_alignment, geometry.row_limit, tell_host,
        )  # fmt: skip

    def allocate_result(self, handle: Handle, plan: Plan, inputs: DispatchInputs, num_rows: int | None) -> Delivery:
        """Make the result: of `num_rows` rows, or of full capacity if that is None."""
        geometry, kind = self.geometry, inputs.kind
        turn = handle.serial % len(geometry.landings)
        landing, landed = geometry.landings[turn], self._landed[turn]
        size = geometry.capacity if num_rows is None else num_rows
        if geometry.batch_rows:
            size = self.held_experts * geometry.batch_rows
        handle.exact = num_rows is not None
        handle.rows = size
        handle.borrowed = inputs.borrow

        matrix = self.view if inputs.borrow else self._new_matrix
        rows = matrix(landing.rows, kind.row_dtype, size, kind.row_columns)
        scales = matrix(landing.scales, kind.scale_dtype, size, kind.scale_columns) if kind.quantisation else None
        ids = matrix(landing.ids, torch.int64, size, geometry.id_columns)
        weights = matrix(landing.weights, torch.float32, size, geometry.id_columns)
        if inputs.borrow:
            result = landed
        else:
            if self._has_peers:
                handle.links = torch.empty(size, dtype=torch.int64, device=self.group.device)
            result = Destination(
                rows=rows.data_ptr(),
                scales=0 if scales is None else scales.data_ptr(),
                ids=ids.data_ptr(),
                weights=weights.data_ptr(),
                links=0 if handle.links is None else handle.links.data_ptr(),
            )

        # The records end with the row count, the expert counts, and the expert offsets, whose last is the row count
        # again. Kernels read only the first row count, which is not handed out, so the caller may write to the rest.
        records = handle.records
        offsets_start = -1 - self.local_experts
        dispatched = Dispatched(
            rows=rows,
            scales=scales,
            topk_ids=ids,
            topk_weights=weights,
            num_rows=records[-1] if num_rows is None else num_rows,
            expert_counts=records[offsets_start - self.local_experts : offsets_start],
            expert_offsets=records[offsets_start:] if geometry.by_expert else None,
            handle=handle,
        )
        sizes = Sizes(kind.row_bytes, kind.scale_bytes, geometry.row_limit, 0 if geometry.batch_rows else size)
        return Delivery(handle, plan, kind, sizes, landing, landed, result, dispatched)

    def allocate_payload(self, delivery: Delivery, inputs: DispatchInputs) -> Delivery:
        """Add the payloads' bytes to a result. They are a delivery of their own, to the same rows."""
        kind, handle = self.geometry.payload_kind, delivery.handle
        assert kind is not None
        area = self.geometry.payload_areas[handle.serial % len(self._landed)]
        matrix = self.view if inputs.borrow else self._new_matrix
        rows = matrix(area, torch.uint8, handle.rows, kind.hidden)
        delivery.dispatched.payloads = [rows]
        return replace(
            delivery,
            kind=kind,
            sizes=delivery.sizes._replace(row_bytes=kind.row_bytes, scale_bytes=0),
            landing=delivery.landing._replace(rows=area),
            landed=delivery.landed._replace(rows=self._base + area),
            result=delivery.result._replace(rows=rows.data_ptr()),
        )

    def scatter(
        self, delivery: Delivery, x: torch.Tensor, scales: torch.Tensor | None, *, first: int, final: bool, wait: bool
    ) -> list[Launch]:
        """Send `x`, the plan's tokens from `first` on. The `final` range of a dispatch signals, and may `wait`."""
        geometry, kind = self.geometry, delivery.kind
        prequantised = scales is not None
        kernel, grid = self.kernels.scatter(kind, prequantised, x.shape[0], is_aligned(kind.hidden, x))
        blocks, sms = grid.blocks, self.machine.sms or 0
        if final and blocks < sms:
            padding_blocks = min(delivery.sizes.result_rows * geometry.id_columns // _IDS_PER_SCATTER_BLOCK, sms)
            blocks = max(blocks, self.machine.limit(padding_blocks))
        signals = final and self._has_peers
        by_block = signals and self._signals_by_block(blocks)
        flags = ScatterFlags(
            # A chain's sum is rounded, and a token's own rank makes none. So its bits would depend on its rank.
            chained=geometry.chained and not torch.are_deterministic_algorithms_enabled(),
            padded=self.config.expert_alignment > 1,
            final=final,
            announce=by_block,
            then_wait=wait,
        )
        tokens = token_range(x, scales, grid, first=first, fan_out=geometry.fan_out)
        launch = kernel.bind(
            blocks, self._node, delivery.plan, tokens, delivery.landing, delivery.result, delivery.sizes,
            self._targets, self._factors, flags,
        )  # fmt: skip
        if signals and not by_block:
            return [launch, self.kernels.wait.bind(1, self._node, PhaseFlags(announce=True, then_wait=wait))]
        return [launch]

    def direct(self, delivery: Delivery, inputs: DispatchInputs) -> Launch | None:
        """Plan, scatter and wait in one launch, if the dispatch is small enough."""
        handle, kind = delivery.handle, delivery.kind
        prequantised = inputs.scales is not None
        choice = self.kernels.direct(kind, prequantised, handle.tokens, is_aligned(kind.hidden, inputs.x))
        if choice is None:
            return None
        kernel, grid = choice
        if delivery.sizes.result_rows * self.geometry.id_columns > _MAX_IDS_PER_DIRECT_BLOCK * grid.blocks:
            return None
        if not self.spin_permit.allows(grid.blocks):
            return None
        if self.geometry.chained and torch.are_deterministic_algorithms_enabled():
            return None  # it always makes chains
        first_sender = 1 if self.machine.has_spare_sm(grid.blocks) else 0  # a block before it only posts the counts
        if grid.constants["ALL_TOKENS"] == BY_PARTS.value:
            if self._node.ranks == 1:  # under a mask: the parts meet in COUNTS, which a lone rank skips
                return None
            # The interpreter runs one block after another, so there each part is counted by a block of its own.
            first_sender = grid.blocks if self.machine.sms is None else 0
        tokens = token_range(inputs.x, inputs.scales, grid, first=0, fan_out=self.geometry.fan_out)
        id_words = inputs.ids.itemsize // 4
        return kernel.bind(
            first_sender + grid.blocks, self._node, delivery.plan, tokens, delivery.landing, delivery.result,
            delivery.sizes, self._targets, self._factors,
            inputs.ids.data_ptr(), id_words, inputs.weights.data_ptr(), first_sender,
        )  # fmt: skip

    def finish(self, delivery: Delivery, *, wait: bool) -> list[Launch]:
        """What follows the final scatter; `wait` if that did not."""
        geometry, handle, kind = self.geometry, delivery.handle, delivery.kind
        launches = []
        if wait and self._has_peers:
            launches.append(self.kernels.wait.bind(1, self._node, PhaseFlags(announce=False, then_wait=True)))
        if geometry.chained or handle.links is not None:
            kernel, grid = self.kernels.finish(kind, handle.rows)
            scale_words = kind.scale_bytes // kind.scale_word_bytes
            launch = kernel.bind(
                grid.blocks, self._node, delivery.plan.summary, delivery.landed, delivery.result,
                kind.row_columns, scale_words, geometry.id_columns,
            )  # fmt: skip
            launches.append(launch)
        return launches

    def is_overwritten(self, handle: Handle) -> bool:
        """Whether a later dispatch has used this one's landing area."""
        return self.dispatches - handle.serial > len(self._landed)

    def holds(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` lies in this rank's peer memory."""
        return 0 <= tensor.data_ptr() - self._base < self.geometry.size_bytes

    def staging_overwrites(self, y: torch.Tensor, handle: Handle) -> bool:
        """Whether `y` lies in the combine buffer in a way that `stage` cannot read in place, and so must be copied."""
        offset = y.data_ptr() - self._base - self.geometry.combine_area
        if not 0 <= offset < self.geometry.area_bytes:
            return False
        if offset != 0 or not y.is_contiguous():
            return True
        # The chains' sums would go to the handle's landing area, which now holds a later result.
        return self.geometry.chained and self.is_overwritten(handle)

    def stage(self, inputs: CombineInputs) -> tuple[Offer, list[Launch]]:
        """Begin a combine: put `y` where peers can read it."""
        geometry = self.geometry
        y, handle, kind = inputs.y, inputs.handle, inputs.kind
        turn = handle.serial % len(geometry.landings)
        address = y.data_ptr()
        offset = address - self._base
        if offset == geometry.combine_area:
            in_place = True
            staged = geometry.landings[turn].rows
        else:
            in_place = offset in self._landing_row_offsets and y.is_contiguous()
            staged = geometry.combine_area
        singles = offset if in_place else staged
        offer = Offer(address, y.stride()[0] * y.itemsize, singles, staged, inputs.weighted)
        if not self._has_peers or (in_place and not geometry.chained):
            return offer, []
        kernel, grid = self.kernels.stage(kind, handle.rows, is_aligned(kind.hidden, y))
        links = self._landed[turn].links if handle.links is None else handle.links.data_ptr()
        return offer, [kernel.bind(grid.blocks, self._node, offer, handle.summary_address, links, kind.hidden)]

    def meet(self, offer: Offer, *, announce: bool, wait: bool) -> list[Launch]:
        """Either half of the READY phase, or both, in a kernel of one block."""
        if not self._has_peers:
            return []
        return [self.kernels.meet.bind(1, self._node, offer, PhaseFlags(announce=announce, then_wait=wait))]

    def gather(
        self,
        offer: Offer,
        inputs: CombineInputs,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        *,
        first: int,
        announce: bool,
        wait: bool,
        final: bool,
    ) -> list[Launch]:
        """Sum the plan's tokens from `first` on into `out`.

        `announce` and `wait` ask for what is left of the READY phase first. The `final` range does the READ phase.
        """
        handle, kind = inputs.handle, inputs.kind
        aligned = offer.y % 16 == 0 and offer.y_stride_bytes % 16 == 0 and is_aligned(kind.hidden, out, bias)
        waits = wait and self._has_peers
        may_wait = waits and self.spin_permit.max_blocks > 1
        kernel, grid = self.kernels.gather(kind, out.shape[0], aligned, may_wait)
        # A small grid does a phase itself. For a larger one, a kernel of one block does it, before or after.
        waits_itself = waits and self.spin_permit.allows(grid.blocks)
        leaves = final and self._has_peers
        leaves_itself = leaves and self._signals_by_block(grid.blocks)
        flags = GatherFlags(announce=announce and waits_itself, wait_first=waits_itself, then_leave=leaves_itself)
        tokens = token_range(out, bias, grid, first=first, fan_out=self.geometry.fan_out)
        routes, plane = handle.records.data_ptr(), handle.tokens * handle.top_k

        launches = self.meet(offer, announce=announce, wait=True) if wait and not waits_itself else []
        launch = kernel.bind(
            grid.blocks, self._node, offer, tokens, routes, plane, handle.top_k, self._targets, self._factors, flags
        )
        launches.append(launch)
        if leaves and not leaves_itself:
            launches.append(self.kernels.leave.bind(1, self._node))
        return launches

    def failure(self) -> torch.Tensor:
        """The word that is not zero once this rank's kernels have given up on a peer."""
        return self.memory.own[8 * FAILED.value : 8 * FAILED.value + 8].view(torch.int64)

    def set_signal_counts(self, count: int) -> None:
        """Move all flags and taken counts by one amount, so that the first phase's is `count`. No call may be running.

        The kernels only ever compare a flag with a taken count, so they see no difference.
        """
        head = self.memory.own[: HEAD_BYTES.value].view(torch.int64)
        flags, taken = head[: OFFERS.value], head[TAKEN.value : FAILED.value]
        step = count - int(taken[0])
        flags += step
        taken += step

    def restart_counts(self, count: int, *, everywhere: bool) -> None:
        """Go on from this signal count under a new mask. With `everywhere`, the other members do too."""
        launch = self.kernels.restart.bind(1, self._node, count, everywhere)
        launch()

    def take_failures(self, failures: torch.Tensor) -> None:
        """Give up too if a partner has. `failures` has that word from this rank's partner in each node."""
        launch = self.kernels.failures.bind(1, self._node, failures.data_ptr(), len(failures))
        launch()

    def refuse(self) -> None:
        """Tell the node that this rank has skipped a call."""
        if self._has_peers:
            launch = self.kernels.refuse.bind(1, self._node)
            launch()
