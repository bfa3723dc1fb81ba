"""The edges that no case could reach, because of a backend's limits or the machine.

An edge that is not named here counts as within reach, so the report calls it missed unless a case has reached it.
"""

from ep.checks.catalog.design import Designer
from ep.checks.edges import WIDE_HIDDEN, is_odd_hidden
from ep.checks.expectation import Target
from ep.contract.layout import LAYOUTS

_LARGE_OFFSET = 2**31
_MANY_RANKS = 16  # the most that any check starts


def edges_out_of_reach(target: Target) -> dict[str, str]:
    """Why each is out of reach, in words that follow "Further edges that"."""
    reasons: dict[str, str] = {}
    if target.placement == "cpu":
        reasons |= dict.fromkeys(("graph", "side-stream", "large-offsets"), "need a GPU")
    if target.placement == "streams":
        reasons |= dict.fromkeys(("several-nodes", "killed-rank"), "need ranks that are processes")
    undeclared = [edge for edge, is_allowed in _allowed_by_limits(target).items() if not is_allowed]
    return reasons | dict.fromkeys(undeclared, "are outside the backend's limits")


def _allowed_by_limits(target: Target) -> dict[str, bool]:
    limits = target.limits
    designer = Designer(target=target, seed=0, tier="smoke")
    variants = designer.supported_variants()
    layouts = [LAYOUTS[variant["layout"]] for variant in variants]
    sync_free = [LAYOUTS[variant["layout"]] for variant in variants if limits.sync_free or variant["mode"] == "latency"]
    widest = designer.widest_hidden()
    hidden_sizes = limits.hidden_sizes or (limits.hidden_multiple, 3 * limits.hidden_multiple)
    most_rows = _MANY_RANKS * limits.max_tokens if limits.max_tokens else None
    return {
        "zero-qps": designer.fits(num_qps=0, ranks_per_node=None),
        "one-qp": designer.fits(num_qps=1),
        "more-lanes-than-tokens": designer.fits(num_qps=5),
        "unused-slot": limits.unused_slots,
        "unused-token": limits.unused_slots,
        "sync-free": bool(sync_free),
        "sync-free-rank-layout": any(not layout.row_per_slot for layout in sync_free),
        "aligned-experts": limits.expert_alignment and any(layout.has_offsets for layout in layouts),
        "borrowed": limits.borrow,
        "interleaved-handles": limits.live_results != 1 or (limits.borrow and limits.live_borrowed > 1),
        "two-buffers": limits.two_buffers,
        "stale-handle": limits.checks_input and (limits.borrow or limits.live_results is not None),
        "graph": limits.graphs,
        "side-stream": limits.side_stream,
        "split-call": limits.split,
        "odd-hidden": any(is_odd_hidden(hidden) for hidden in hidden_sizes),
        "wide-hidden": widest is None or widest >= WIDE_HIDDEN,
        "uneven-experts": limits.uneven_experts,
        "odd-ranks": not limits.rank_counts or any(count % 2 and count > 1 for count in limits.rank_counts),
        "top-1": not limits.top_ks or 1 in limits.top_ks,
        "several-nodes": limits.multi_node,
        "unequal-configs": limits.checks_input,
        "large-offsets": most_rows is None or widest is None or most_rows * widest > _LARGE_OFFSET,
        "fp8": bool(limits.row_formats),
        "fp8-spread": bool(limits.row_formats),
        "fp8-combine": bool(limits.combine_formats),
        "payloads": limits.payloads,
        "repeated-expert": limits.repeated_ids,
        "strided": limits.strided_inputs,
        "unaligned": limits.strided_inputs,
        "cached-handle": limits.cached_handle,
        "absent-rank": limits.bounded_waits,
        "lone-refusal": limits.bounded_waits and limits.checks_input,
        "expert-map": limits.expert_maps,
        "replicas": limits.replicas,
        "masked-rank": limits.rank_masks,
        "rejoining-rank": limits.masked_ranks_rejoin,
        "killed-rank": limits.rank_masks,
        "count-over-255": most_rows is None or most_rows > 255,
        "id-over-511": limits.max_experts is None or limits.max_experts > 512,
        "over-16-local-experts": limits.max_experts is None or limits.max_experts > 16,
        "sub-group": limits.sub_groups,
        "strided-gradient": limits.autograd,
        "recomputation": limits.autograd and limits.recomputation,
        "determinism": limits.deterministic,
        "batch-invariance": limits.batch_invariant,
        "old-counters": limits.age_counters,
        "gradients": limits.autograd,
        "bias": limits.bias,
        "bad-input": limits.checks_input,
    }
