"""Seeded faults that need what a real job has: large numbers, a sub-group, a training framework or a long life."""

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from ep.checks.faults.hooked import DispatchInputs, Hooked
from ep.checks.faults.registry import fault
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.errors import StateError
from ep.contract.group import Group
from ep.verify.compare import bits


class _BetweenNodes(Hooked):
    def is_remote(self, ids: Tensor) -> Tensor:
        """Whether each slot's expert is in another node."""
        node_size = self.config.ranks_per_node or self.group.size
        return (ids >= 0) & (self._replicas.rank_of[ids] // node_size != self.group.rank // node_size)


@fault(kind="narrow-fields", check="narrow-fields/between-nodes/expert-latency", says="^dispatch")
class CountOfEightBits(_BetweenNodes):
    """In latency mode, the count of tokens for an expert of another node is sent in one byte."""

    def before_dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> DispatchInputs:
        counts = torch.bincount(ids.flatten() + 1)[ids + 1]
        lost = self.is_remote(ids) & (counts > 255) & (self.config.mode == "latency")
        return x, ids.masked_fill(lost, -1), weights


@fault(kind="narrow-fields", check="narrow-fields/between-nodes/rank-latency", says="^dispatch")
class IdOfNineBits(_BetweenNodes):
    def before_dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> DispatchInputs:
        return x, torch.where(self.is_remote(ids), ids % 512, ids), weights


@fault(kind="narrow-fields", check="narrow-fields/one-node/rank-throughput", says="^combine.*token 65536")
class TokenIndexOfSixteenBits(Hooked):
    def after_combine(self, out: Tensor) -> None:
        out.copy_(out[torch.arange(len(out), device=out.device) % 2**16])


@fault(kind="many-experts", check="many-experts/expert-latency", says="^dispatch")
class SixteenExpertFlags(Hooked):
    """A rank has sixteen flags, so nothing waits for the rows of its later experts."""

    def after_dispatch(self, got: Dispatched) -> None:
        if got.expert_offsets is not None and len(got.expert_offsets) > 17:
            got.rows[int(got.expert_offsets[16]) :] = 0


@fault(kind="many-experts", check="many-experts/rank-throughput", says="^dispatch")
class LocalIdIsSignedByte(Hooked):
    def after_dispatch(self, got: Dispatched) -> None:
        if got.topk_ids is not None:
            got.topk_ids.masked_fill_(got.topk_ids > 127, -1)


@fault(kind="shapes", check="edges/one-expert-each/rank-throughput", says="^combine")
class OneExpertSkipsTheSort(Hooked):
    """With one expert on a rank, dispatch skips a sort that combine still undoes."""

    def after_combine(self, out: Tensor) -> None:
        if self.config.num_experts == self.group.size:
            out.copy_(out.flip(0))


@fault(kind="streams", check="edges/plain/rank-throughput", says="^dispatch.*rows: .*null pointer")
class RowsStillPending(Hooked):
    """The rows are a collective's pending result, which is right for torch's operators and null for a kernel."""

    limits = replace(Hooked.limits, plain_results=True)

    def after_dispatch(self, got: Dispatched) -> None:
        got.rows = AsyncCollectiveTensor(got.rows)


@fault(kind="sub-groups", check="sub-groups", says="^dispatch")
class WorldRankFindsExperts(Hooked):
    """It takes the rank in the world, modulo the group's size, for the rank in the group."""

    def __init__(self, group: Group, config: Config) -> None:
        super().__init__(group, config)
        if not group.streams:
            held = list(config.experts_on(group.size).held_by(dist.get_rank() % group.size))
            self._replicas.local_id_of.fill_(-1)
            self._replicas.local_id_of[held] = torch.arange(len(held), device=group.device)


@fault(kind="sub-groups", check="sub-groups", says="hung in construction", hangs=True)
class BarrierOfTheWorld(Hooked):
    def __init__(self, group: Group, config: Config) -> None:
        super().__init__(group, config)
        if not group.streams:
            dist.all_reduce(torch.zeros(1))


def _read_as_contiguous(gradient: Tensor) -> Tensor:
    """What a kernel reads that is given only the address. Past the end of the memory it finds zeros."""
    length = gradient.untyped_storage().nbytes() // gradient.itemsize - gradient.storage_offset()
    memory = torch.cat([gradient.as_strided((length,), (1,)), gradient.new_zeros(gradient.numel())])
    return memory[: gradient.numel()].view(gradient.shape)


@fault(kind="backward", check="backward/strides/rank-throughput", says="^the gradient of x")
class CombineIgnoresGradientStrides(Hooked):
    def after_combine(self, out: Tensor) -> None:
        if out.requires_grad:
            out.register_hook(_read_as_contiguous)


@fault(kind="backward", check="backward/strides/expert-latency", says="^the gradient of x")
class DispatchMissesExpandedGradient(Hooked):
    """It takes any strides but zero."""

    def after_dispatch(self, got: Dispatched) -> None:
        if got.rows.requires_grad:
            got.rows.register_hook(lambda grad: _read_as_contiguous(grad) if 0 in grad.stride() else grad)


@fault(kind="backward", check="backward/frozen/rank-throughput", says="does not require a gradient, though the weights")
class FrozenInputSkipsAutograd(Hooked):
    """It takes its path for inference if x needs no gradient, and so the router gets none."""

    def before_dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> DispatchInputs:
        return x, ids, weights if x.requires_grad else weights.detach()


@fault(kind="backward", check="crossed/nodes/rank-throughput", says="^the gradient of topk_weights")
class WeightGradientStaysInItsNode(_BetweenNodes):
    def before_dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> DispatchInputs:
        return x, ids, torch.where(self.is_remote(ids), weights.detach(), weights)


@fault(kind="fp8-scales", check="crossed/large/rank-throughput", says="^dispatch.*scales")
class ScalesOfFirstChunkOnly(Hooked):
    def after_dispatch(self, got: Dispatched) -> None:
        if got.scales is not None and self.config.max_tokens > 256:
            bits(got.scales)[256:] = 0


@fault(
    kind="backward", check="backward/recomputation/rank-throughput", says="^recomputation.*times in the forward pass"
)
class SetUpInFirstCall(Hooked):
    def before_dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> DispatchInputs:
        if not self.dispatches:
            self.experts_held = (self._replicas.local_id_of[:, None] >= 0).sum(dim=0)
        return x, ids, weights


@fault(kind="backward", check="backward/recomputation/expert-latency", says="in a backward pass")
class NoDispatchInBackwardPass(Hooked):
    def before_dispatch(self, x: Tensor, ids: Tensor, weights: Tensor) -> DispatchInputs:
        if torch._C._current_graph_task_id() != -1:
            raise StateError("the buffer is busy in a backward pass")
        return x, ids, weights


class _SumsRanksInTurn(Hooked):
    """It adds up the ranks' partial sums in FP32 like the reference, beginning at `first_rank`."""

    def first_rank(self, tokens: int) -> int:
        raise NotImplementedError

    def combine(self, y: Tensor, handle: Any, **options: Any) -> Tensor:  # type: ignore[override]
        route, exchange = handle.route, self._peers.all_to_all
        shift = -sum(route.send_counts[: self.first_rank(route.tokens)])
        self._peers.all_to_all = lambda *arguments: exchange(*arguments).roll(shift, 0)  # type: ignore[method-assign, assignment]
        try:
            return super().combine(y, replace(handle, route=replace(route, sent=route.sent.roll(shift))), **options)
        finally:
            del self._peers.all_to_all


@fault(kind="same-bits", check="same-bits/batch-invariance", says="^combine.*the same token")
class OwnRankIsSummedFirst(_SumsRanksInTurn):
    def first_rank(self, tokens: int) -> int:
        return self.group.rank


@fault(kind="same-bits", check="same-bits/batch-invariance", says="^combine.*the same token")
class LargeBatchHasOtherOrder(_SumsRanksInTurn):
    def first_rank(self, tokens: int) -> int:
        return 1 if tokens > 256 else 0


@fault(kind="same-bits", check="same-bits/determinism", says="^combine.*same inputs")
class SumsInOrderOfArrival(_SumsRanksInTurn):
    def first_rank(self, tokens: int) -> int:
        return self.dispatches // 5 % self.group.size


@fault(kind="old-counters", check="old-counters/rank-throughput", says="^combine")
class FlagWrapsAfterMillionsOfCalls(Hooked):
    """A call number of 21 bits comes round to a flag's first value, so one combine does not wait for its rows."""

    limits = replace(Hooked.limits, age_counters=True)

    def age_counters(self, round_trips: int) -> None:
        self.dispatches = 2**21 - round_trips

    def after_combine(self, out: Tensor) -> None:
        if self.dispatches % 2**21 == 0:
            out[0] = 0
