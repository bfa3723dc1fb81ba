"""Seeded faults in the native kernels' code for the contract's optional features."""

from ep.checks.faults.mutation import Edit, Mutant, UnchainedMutant
from ep.checks.faults.registry import fault

_FORMATS = "edges/fp8/rank-throughput"
_FP8_COMBINE = "edges/fp8-combine/expert-latency"
_CHAINED_FP8_COMBINE = "edges/fp8-combine/expert-throughput"


@fault("fp8-scales", _FORMATS, "scales")
class KernelRoundsMxfp8ScaleDown(Mutant):
    edit = Edit("quantise_mxfp8", r" \+ 0x1FFFFF", "")


@fault("fp8-scales", _FORMATS, "scales")
class KernelWrapsMxfp8ScaleOfZeros(Mutant):
    edit = Edit("quantise_mxfp8", r"- 8, 0\)", "- 8, -8)")


@fault("fp8-scales", _FORMATS, "scales")
class KernelLeavesGlobalScaleOut(Mutant):
    edit = Edit("quantise_nvfp4", r"amax \* global_scale", "amax")


@fault("fp8-scales", _FORMATS, r"^dispatch.*\), column")
class KernelSwapsNvfp4Halves(Mutant):
    edit = Edit("quantise_nvfp4", r"low, high =", "high, low =")


@fault("fp8-scales", _FORMATS, r"^dispatch.*\), column")
class KernelWrapsLargeNvfp4Values(Mutant):
    edit = Edit("_e2m1_code", r"_saturate\(half - 2\.0\)", "tl.maximum(half - 2.0, 0.0)")


@fault("fp8-scales", _FORMATS, "scales")
class KernelCopiesScalesAsWholeWords(Mutant):
    edit = Edit("send_rows", r"extra_stride_bytes // SCALE_BYTES", "extra_stride_bytes // 4 * 4 // SCALE_BYTES")


@fault("capacity", "edges/full-capacity/batched-latency", "^dispatch")
class KernelDropsLastRowOfBatch(UnchainedMutant):
    edit = Edit("route_slots", r"first_expert\(node, rank\) \+ 1\)", r"\g<0> - 1")


@fault("capacity", "edges/full-capacity/batched-latency", "expert_counts")
class KernelCountsOneShortOfFullBatch(UnchainedMutant):
    edit = Edit("fit_to_batches", r"tl\.minimum\(counts, batch_rows\)", "tl.minimum(counts, batch_rows - 1)")


@fault("other", "edges/plain/batched-latency", "^dispatch")
class KernelPacksBatchesTogether(UnchainedMutant):
    edit = Edit("first_rows", r"BY_EXPERT == IN_BATCHES", "False")


@fault("empty-expert", "edges/empty-experts/batched-latency", "^dispatch")
class KernelForgetsEmptyBatches(UnchainedMutant):
    edit = Edit(
        "live_row",
        r"begun = offsets <= number",
        r"begun = (offsets <= number) & (tl.load(summary + 1 + candidate, candidate < held) > 0)",
    )


@fault("many-experts", "many-experts/batched-latency", "^dispatch")
class KernelFindsRowsInFirstBatchesOnly(UnchainedMutant):
    edit = Edit("live_row", r"while first < held", "while first < tl.minimum(held, OFFSETS_AT_ONCE)")


@fault("quantised-combine", _FP8_COMBINE, "^combine")
class KernelReadsFirstGroupsScale(Mutant):
    edit = Edit("_packed_pointers", r"\* 16, group, 4", "* 16, group * 0, 4")


@fault("quantised-combine", _FP8_COMBINE, "^combine")
class KernelDropsShortGroupsScale(Mutant):
    edit = Edit("_packed_pointers", r"group \* GROUP < hidden", "group < hidden // GROUP")


@fault("quantised-combine", _CHAINED_FP8_COMBINE, "^combine")
class KernelWeighsPackedChainTwice(Mutant):
    edit = Edit("ep_combine_gather_fp8", r"\(\(route & 1\) == 0\) & ", "")


@fault("quantised-combine", _CHAINED_FP8_COMBINE, "^combine")
class KernelPacksOnlyOtherRanksRows(Mutant):
    edit = Edit("ep_combine_stage_fp8", r"\(head & LEADS\) != 0", "(head & 3) == 3")


@fault("quantised-combine", _FP8_COMBINE, "^combine")
class KernelFlushesE4m3Subnormals(Mutant):
    edit = Edit("e4m3_value", r"half\.to\(tl\.float32\) \* 256\.0", r"tl.where((wide & 0x78) == 0, 0.0, \g<0>)")


@fault("quantised-combine", _FP8_COMBINE, "^combine")
class KernelForgetsBiasOfPackedRows(Mutant):
    edit = Edit("_sum_packed_rows", r"tokens\.extra != 0", "False")


@fault("expert-maps", "maps/placed/rank-throughput", "^dispatch")
class KernelTakesExpertForPhysicalId(Mutant):
    edit = Edit("ep_dispatch_choose", r"good, chosen,", "good, expert,")


@fault("expert-maps", "maps/placed/expert-latency", "^dispatch")
class KernelMapsUnusedSlot(Mutant):
    edit = Edit("ep_dispatch_choose", r"count > 0, other=-1", "count > 0, other=0")


@fault("expert-maps", "maps/replicas/expert-latency", "^dispatch")
class KernelChoosesPastLastReplica(Mutant):
    edit = Edit(
        "ep_dispatch_choose",
        r"start \+ turn % tl\.maximum\(count, 1\)",
        "tl.minimum(start + turn % tl.where(count > 1, count + 1, 1), tl.load(replicas + experts) - 1)",
    )


@fault("rank-masks", "masks/silent/rank-throughput", "^dispatch")
class KernelSendsMaskedSlotToNextExpert(Mutant):
    edit = Edit("ep_dispatch_choose", r"count > 0, other", "used & (start < tl.load(replicas + experts)), other")


@fault("rank-masks", "masks/silent/expert-latency", "^dispatch|^combine|^rank|hung", hangs=True)
class KernelLeavesRejoiningRankBehind(Mutant):
    edit = Edit("ep_restart_counts", r"node\.ranks \* everywhere", "0")
