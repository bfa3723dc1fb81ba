"""Seeded faults inside the real Triton kernels, their signalling and their launches."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ep.backends.native import Buffer
from ep.backends.native.many_nodes import ManyNodes
from ep.checks.faults.mutation import Edit, Mutant
from ep.checks.faults.registry import fault
from ep.contract.config import Config
from ep.contract.group import Group


@fault("shapes", "edges/plain/rank-throughput", "^combine.*column 63")
class KernelDropsLastColumn(Mutant):
    edit = Edit("sum_rows", r"column < hidden\b", "column < hidden - 1")


@fault("shapes", "edges/odd-hidden/rank-throughput", "^dispatch")
class KernelDropsRowTail(Mutant):
    edit = Edit("row_length", r"return hidden", "return tl.where(hidden > 256, hidden // 256 * 256, hidden)")


@fault("shapes", "edges/uneven-experts/rank-throughput", "^dispatch")
class KernelAssumesEvenSplit(Mutant):
    edit = Edit("first_expert", r" \+ tl\.minimum\(rank, node\.larger_ranks\)", "")


@fault("other", "edges/plain/rank-throughput", "^combine")
class KernelTruncates(Mutant):
    edit = Edit("narrow", r"(?s)ON_GPU(.*)wide \+ 0x7FFF \+ \(\(wide >> 16\) & 1\)", r"False\1wide")


@fault("other", "ranks/3", "^combine")
class KernelSumsInLowPrecision(Mutant):
    edit = Edit("sum_rows", r"total \+= part\b", "total = widen(narrow(total + part, DTYPE), DTYPE)")


@fault("unused-slots", "edges/unused-slots/rank-throughput", "^dispatch")
class KernelSendsUnusedToRankZero(Mutant):
    edit = Edit("read_ids", r"tl\.where\(good, low, -1\)", "tl.where(good & live, tl.maximum(low, 0), -1)")


@fault("other", "refusals/bad-ids/rank-throughput", "accepted bad input")
class KernelHidesBadId(Mutant):
    edit = Edit("read_ids", r"~good\)", "good & ~good)")


@fault("stale-padding", "edges/stale-padding/rank-throughput", "padding row")
class KernelLeavesTail(Mutant):
    edit = Edit("mark_tail", r"received\.to\(tl\.int64\)", "sizes.result_rows.to(tl.int64)")


@fault("stale-padding", "edges/alignment/expert-throughput", "padding row")
class KernelLeavesGaps(Mutant):
    edit = Edit("mark_padding", r"_mark_unused\(result, gap, end,", "_mark_unused(result, end, end,")


@fault("empty-expert", "edges/empty-experts/expert-throughput", "^dispatch")
class KernelGivesEmptyExpertARow(Mutant):
    edit = Edit("summarise_experts", r"padded = \(counts \+", "padded = (tl.maximum(counts, 1) +")


@fault("capacity", "edges/full-capacity/rank-throughput", "^dispatch")
class KernelDropsLastRow(Mutant):
    edit = Edit("route_slots", r"row < sizes\.capacity", "row < sizes.capacity - 1")


@fault("capacity", "refusals/too-many-rows/rank-throughput", "accepted bad input")
class KernelHidesOverflow(Mutant):
    edit = Edit("_record_rows", r"rows > capacity", "rows > capacity + 1")


@fault("32-bit-offsets", "large-offsets/rank-throughput", "^dispatch|CUDA error", needs_gpu=True)
class KernelOffsetsAre32Bit(Mutant):
    edit = Edit("list_targets", r"wide_row \* sizes\.row_bytes", "(wide_row * sizes.row_bytes & 0xFFFFFFFF)")


@fault("fp8-scales", "edges/fp8/rank-throughput", "scales")
class KernelLacksScaleFloor(Mutant):
    edit = Edit("quantise", r"MIN_AMAX", "1e-12")


@fault("fp8-scales", "edges/fp8/rank-throughput", "scales")
class KernelRoundsScaleDown(Mutant):
    edit = Edit("quantise", r"\(scale_bits \+ 0x7FFFFF\)", "scale_bits")


@fault("repeated-expert", "edges/repeated-expert/expert-throughput", "^dispatch")
class KernelOverwritesRepeatedSlot(Mutant):
    edit = Edit("_count_part", r"rank = owner\(", r"expert = tl.where(first_for_rank(expert), expert, -1); \g<0>")


@fault("strides", "edges/strides/rank-throughput", "^dispatch")
class KernelIgnoresStride(Mutant):
    edit = Edit("send_rows", r"\* tokens\.stride_bytes", "* hidden * IN_BYTES")


@fault("nothing-to-send", "edges/nothing-to-send/rank-throughput", "timed out|hung", hangs=True)
class IdleRankSkipsSignal(Mutant):
    edit = Edit("ep_dispatch_scatter", r"_end_rows\(node, flags\.announce", r"\g<0> * plan.tokens")


@fault("buffer-reuse", "edges/slow-rank/rank-throughput", "^dispatch|^combine|^rank")
class FlagsAreNeverCleared(Mutant):
    edit = Edit("rearm", r"PHASE, 1,", "PHASE, 0,")


@fault("buffer-reuse", "edges/split-calls/rank-throughput", "^combine|^rank")
class CombineSkipsReadyWait(Mutant):
    edit = Edit("wait", r"awaited = peer < node\.ranks", r"\g<0> * (1 if PHASE != READY else 0)")


@fault("old-counters", "old-counters/rank-throughput", "hung|timed out", hangs=True)
class KernelSignalsLowHalfOfCount(Mutant):
    edit = Edit("signal", r"(tl\.load\(node\.own \+ TAKEN \+ PHASE\) \+ 1)", r"(\1) & 0xFFFFFFFF")


@fault("narrow-fields", "narrow-fields/one-node/expert-latency", "^dispatch")
class KernelReadsNineBitsOfId(Mutant):
    edit = Edit("read_ids", r"tl\.where\(good, low, -1\)", "tl.where(good, tl.where(low < 0, low, low & 511), -1)")


@fault("many-experts", "many-experts/expert-latency", "^dispatch")
class KernelStoresLocalIdInByte(Mutant):
    edit = Edit("describe_rows", r"ids \+ row, local,", "ids + row, local & 255,")


@fault("shapes", "models/kimi-k2", "^combine.*column 7167")
class KernelDropsLastColumnOfWideRows(Mutant):
    edit = Edit("sum_rows", r"inside = column < hidden\b", "inside = column < tl.minimum(hidden, 7167)")


@fault("other", "edges/plain/rank-throughput", "^dispatch")
class KernelKeepsOtherRanksIds(Mutant):
    edit = Edit("describe_rows", r"tl\.where\(theirs, local\[:, None, :\], -1\)", "local[:, None, :]")


@fault("other", "edges/plain/expert-latency", "^dispatch")
class KernelSendsHalfOfWeight(Mutant):
    edit = Edit("describe_rows", r"weights \+ row, weight,", "weights + row, weight >> 16 << 16,")


@fault("other", "edges/plain/expert-latency", "^combine")
class KernelWeighsByFirstSlot(Mutant):
    edit = Edit("sum_rows", r"factors \+ token \* SLOTS \+ slot \+ step", "factors + token * SLOTS")


@fault("other", "edges/options/rank-throughput", "^combine")
class KernelAddsFirstTokensBias(Mutant):
    edit = Edit("sum_rows", r"\* tokens\.extra_stride_bytes", "* 0")


@fault("unused-slots", "edges/unused-slots/rank-throughput", "^combine")
class KernelSkipsTokenWithoutRows(Mutant):
    edit = Edit("sum_rows", r"DTYPE\), live & inside\)", "DTYPE), live & inside & (total != 0))")


@fault("dead-rank", "peers/absent-rank", "does not name")
class TimeoutNamesWrongRank(Mutant):
    edit = Edit("wait", r"cause \* MAX_RANKS \+ peer", "cause * MAX_RANKS + node.rank")


@fault("graph-replay", "edges/graph-replay/rank-throughput", "^dispatch", needs_gpu=True)
class CaptureFreezesRouting(Buffer):
    """The kernels are launched on a copy of the ids that only eager calls refresh."""

    def dispatch(self, x: torch.Tensor, topk_ids: Any = None, topk_weights: Any = None, **options: Any) -> Any:
        if topk_ids is not None and not torch.cuda.is_current_stream_capturing():
            self.ids = topk_ids.clone()
        return super().dispatch(x, None if topk_ids is None else self.ids, topk_weights, **options)


@fault("streams", "edges/side-stream/rank-throughput", "^combine", needs_gpu=True)
class EventFiresEarly(Buffer):
    """A combine on a side stream hands over its result before the copy that fills it has run."""

    def start_combine(self, y: torch.Tensor, handle: Any, *, stream: Any = None, **options: Any) -> Any:
        pending = super().start_combine(y, handle, stream=stream, **options)
        if stream is not None:
            finish: Callable[[], torch.Tensor] = pending.wait

            def wait() -> torch.Tensor:
                self.right = finish()
                self.late = torch.zeros_like(self.right)
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(100_000_000)
                    return self.late.copy_(self.right)

            pending.wait = wait  # type: ignore[method-assign]
        return pending


@fault("streams", "streams/crossed-buffers/rank-throughput", r"combine \(ready\)", needs_gpu=True)
class EveryBlockSpins(Buffer):
    """All of a large combine's blocks wait for the peers, and so fill the GPU."""

    def __init__(self, group: Group, config: Config) -> None:
        super().__init__(group, replace(config, timeout_s=min(config.timeout_s, 10)))
        self._session.exchange.endpoint.spin_permit.max_blocks = sys.maxsize


@fault("teardown", "teardown/live-graph", "hung in close", needs_gpu=True, hangs=True)
class CloseWaitsForGraphs(Buffer):
    """It aborts its NCCL communicators on the caller's thread, whatever has captured them."""

    def close(self) -> None:
        if isinstance(exchange := self._session._exchange, ManyNodes):
            for lane in exchange.lanes._lanes:
                lane.abort()
        super().close()
