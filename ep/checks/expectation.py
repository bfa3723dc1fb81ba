"""What a backend owes a case, given its limits and the machine: a right result, a refusal, either, or nothing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ep.checks.case import Case, Round, Trip
from ep.contract.config import Config
from ep.contract.limits import Limits
from ep.contract.topology import Topology
from ep.verify.replicas import LEAST_HIDDEN

_SCRIPTS_WITH_PEERS = ("unequal-configs", "lone-close", "absent-rank", "lone-refusal")


@dataclass(frozen=True, kw_only=True)
class Target:
    """What is checked: a backend's limits, and the ranks that it runs on."""

    limits: Limits
    ranks: int
    placement: str
    ranks_per_node: int | None = None
    hosts: int = 1
    nvlink_domains: int | None = None  # None means that each host is a domain of its own
    native_kernels: bool = False  # the backend is `native`, or a subclass of it

    def __post_init__(self) -> None:
        object.__setattr__(self, "limits", self.limits.for_ranks(self.ranks))

    @property
    def interpreted(self) -> bool:
        """Whether the kernels run in Triton's interpreter, where each token takes milliseconds."""
        return self.native_kernels and self.placement == "cpu"

    def topology(self, ranks: int) -> Topology:
        return Topology(ranks=ranks, hosts=self.hosts, nvlink_domains=self.nvlink_domains)

    def nodes(self, config: Config, ranks: int) -> int:
        return self.topology(ranks).nodes(config.ranks_per_node)

    def refusal(self, config: Config, ranks: int) -> str | None:
        """Why the backend does not support `config` here, or None if it does."""
        return self.topology(ranks).refusal(self.limits, config)


@dataclass(frozen=True)
class Expectation:
    """What the backend owes.

    "right": the oracle's result. "refusal": an ep.Error. "either": one of those two, since the case is outside the
    backend's limits. "nothing": the case is not run, since it needs a call or a machine that is not there.
    """

    owed: Literal["right", "refusal", "either", "nothing"]
    why: str = ""


def expectation(case: Case, target: Target) -> Expectation:
    """The first rule that applies decides."""
    config, limits = case.config, target.limits.for_ranks(case.ranks)
    nodes = target.nodes(config, case.ranks)
    if config.num_qps == 0 and target.topology(case.ranks).domains(config.ranks_per_node) > 1:
        return Expectation("refusal", "num_qps=0 on several nodes")
    if nodes > 1 and target.placement == "streams":
        return Expectation("nothing", "ranks that are streams are one node")
    if case.world != "whole" and target.placement == "streams":
        return Expectation("nothing", "ranks that are streams have no process group to split")
    if config.ranks_per_node and case.ranks % min(config.ranks_per_node, case.ranks):
        return Expectation("nothing", f"{case.ranks} ranks do not make nodes of {config.ranks_per_node}")
    if reason := _why_it_cannot_run(case, target):
        return Expectation("nothing", reason)
    if reason := target.refusal(config, case.ranks):
        return Expectation("either", f"the backend {reason}")
    for round_ in case.rounds:
        if round_.spoil != "none":
            return Expectation("refusal", f"bad input ({round_.spoil})")
        if max(round_.tokens) > config.max_tokens:
            return Expectation("refusal" if limits.checks_input else "either", "more tokens than max_tokens")
        if unsupported := _unsupported_input(round_, config, limits):
            return Expectation("either", f"the backend does not support {unsupported}")
    if nodes > 1 and config.num_qps == 0:
        return Expectation("either", "num_qps=0 on several hosts of one NVLink domain")
    if case.deterministic and not limits.checks_input:
        return Expectation("either", "a library may refuse deterministic mode")
    return Expectation("right")


def _unsupported_input(round_: Round, config: Config, limits: Limits) -> str | None:
    """A kind of input in this round that the backend does not declare."""
    if unsupported := _unsupported_ids(round_, config, limits):
        return unsupported
    if round_.strides != "dense" and not limits.strided_inputs:
        return "strided inputs"
    return None


def _unsupported_ids(round_: Round, config: Config, limits: Limits) -> str | None:
    # The experts that each token chooses, if the round lists its ids.
    choices = [[expert for expert in token_ids if expert >= 0] for token_ids in round_.ids or ()]
    has_repeats = (
        round_.repeated
        or config.top_k > config.num_experts
        or any(len(set(experts)) < len(experts) for experts in choices)
    )
    has_unused_slots = round_.unused != "none" or any(len(experts) < config.top_k for experts in choices)
    if has_repeats and not limits.repeated_ids:
        return "repeated ids"
    if has_unused_slots and not limits.unused_slots:
        return "unused slots"
    return None


def _why_it_cannot_run(case: Case, target: Target) -> str | None:
    """What the case needs that this backend or this machine lacks."""
    config, limits = case.config, target.limits.for_ranks(case.ranks)
    if case.ranks == 1 and case.script in _SCRIPTS_WITH_PEERS:
        return "it needs two ranks"
    if case.races != "off" and (target.placement != "cpu" or target.hosts > 1):
        return "the race checker needs the cpu placement, on one host"
    gpu_calls = ("stream", "graph") if case.races == "off" else ("graph",)  # the race checker stands in for streams
    for round_ in case.rounds:
        if (round_.call in gpu_calls or round_.pressure != "none") and target.placement == "cpu":
            return "it needs a GPU"
        if reason := _conflicting_options(round_, config, limits):
            return reason
        if not limits.refuses_other_ids and (unsupported := _unsupported_ids(round_, config, limits)):
            return f"the backend leaves {unsupported} undefined"
        # A config that is outside the limits altogether does run, to see that the backend refuses it.
        if (feature := _undeclared_quantisation(round_, config, limits)) and not target.refusal(config, case.ranks):
            return f"the backend does not declare {feature}"
    for feature, is_needed in _features(case):
        if is_needed and not getattr(limits, feature):
            return f"the backend does not declare {feature}"
    if reason := _why_masks_cannot_run(case, target) or _why_replicas_cannot_be_traced(case):
        return reason
    most_kept = limits.live_borrowed if config.borrow else limits.live_results
    holds_results = any(round_.hold for round_ in case.rounds)
    if most_kept is not None and holds_results and _most_live_results(case) > most_kept:
        return f"the backend keeps only {most_kept} {'results' if most_kept > 1 else 'result'} alive"
    return None


def _why_masks_cannot_run(case: Case, target: Target) -> str | None:
    if case.script == "killed-rank":
        if target.placement == "streams":
            return "a rank that is a stream cannot die alone"
        if case.deterministic or any(round_.reopen for round_ in case.rounds):
            return "a dead rank cannot join a collective"
    if not case.has_masks:
        return None
    limits = target.limits.for_ranks(case.ranks)
    if limits.rank_masks and not limits.multi_node_masks and target.nodes(case.config, case.ranks) > 1:
        return "the backend does not declare multi_node_masks"
    if case.script not in ("rounds", "killed-rank") or case.reference:
        return "only plain rounds can have a mask"
    if any(round_.hold or round_.call == "graph" or round_.spoil != "none" for round_ in case.rounds):
        return "a mask changes only between whole, eager round trips"
    return None


def _why_replicas_cannot_be_traced(case: Case) -> str | None:
    """The oracle learns which replica served a slot by tracing each received row to its token."""
    config = case.config
    if not config.has_replicas or case.script == "gradients":  # whose result is the same for every choice
        return None
    if case.script not in ("rounds", "killed-rank") or case.reference:
        return "only plain rounds can have replicas"
    has_tiny_values = any(round_.values not in ("normal", "integers") for round_ in case.rounds)
    if config.hidden < LEAST_HIDDEN or (config.quantisation and has_tiny_values):
        return f"with replicas, rows must have {LEAST_HIDDEN} values that tell them apart"
    return None


def _conflicting_options(round_: Round, config: Config, limits: Limits) -> str | None:
    if round_.call == "graph":
        syncs = round_.exact and config.mode == "throughput"
        if syncs or round_.vary or round_.again or round_.hold or round_.dirty != "none":
            return "only a sync-free round of fixed sizes can be captured"
    if round_.passthrough and not config.quantisation:
        return "FP8 input needs fp8=True"
    if round_.unweighted and not config.recv_layout.weighted_combine:
        return "the rank layout's combine applies no weights"
    slots = min(max(round_.tokens), config.max_tokens) * config.top_k
    if config.recv_layout.batch_per_expert and slots > config.num_experts * config.max_tokens:
        return "in the batched layout, a rank sends an expert at most max_tokens rows"
    if round_.output == "rows" and (config.quantisation or (config.borrow and not limits.combine_buffer)):
        return "the experts cannot write into these rows"
    return None


def _undeclared_quantisation(round_: Round, config: Config, limits: Limits) -> str | None:
    """The field of Limits that would have to list the config's row format, if it does not."""
    row_format = config.quantisation
    if row_format is None:
        return None
    if round_.passthrough:
        return None if limits.passes_through(row_format) else "fp8_passthrough"
    return None if limits.quantises(row_format) else "fp8"


def _features(case: Case) -> Iterator[tuple[str, bool]]:
    """Each optional feature, as Limits names it, and whether the case needs it."""
    rounds = case.rounds
    tests_validation = case.script in ("unequal-configs", "stale-handle", "lone-refusal")
    yield "two_buffers", len({round_.buffer for round_ in rounds}) > 1
    yield "expert_maps", case.config.expert_map is not None
    yield "replicas", case.config.has_replicas
    yield "rank_masks", case.has_masks
    yield "masked_ranks_rejoin", case.has_rejoining_rank
    yield "combine_formats", case.config.combine_format is not None
    yield "payloads", bool(case.config.payload_bytes)
    yield "autograd", case.script == "gradients"
    yield "recomputation", any(round_.checkpoint != "none" for round_ in rounds)
    yield "sub_groups", case.world != "whole"
    yield "deterministic", case.script == "determinism"
    yield "batch_invariant", case.script == "batch-invariance"
    yield "age_counters", case.script == "old-counters"
    yield "checks_input", tests_validation or any(round_.has_malformed_input for round_ in rounds)
    yield "bounded_waits", case.script in ("absent-rank", "lone-refusal")
    yield "sync_free", case.config.mode == "throughput" and any(not round_.exact for round_ in rounds)
    yield "graphs", any(round_.call == "graph" for round_ in rounds)
    yield "split", any(round_.call in ("split", "stream") for round_ in rounds)
    yield "side_stream", any(round_.call == "stream" for round_ in rounds)
    yield "cached_handle", any(round_.again for round_ in rounds)
    yield "bias", any(round_.bias for round_ in rounds)
    yield "unweighted", any(round_.unweighted for round_ in rounds)
    yield "running_counts", any(round_.running_counts for round_ in rounds)
    yield "combine_buffer", any(round_.output == "buffer" for round_ in rounds)
    yield "max_recv_rows", any(round_.spoil == "overflow" for round_ in rounds)


def _most_live_results(case: Case) -> int:
    """The most dispatches on one buffer that any handle must last for, its own included."""
    dispatches: Counter[int] = Counter()  # so far, on each buffer
    dispatches_before: dict[Trip, int] = {}
    most = 1
    for call, trip in case.schedule():
        buffer = case.rounds[trip.number].buffer
        if call == "combine":
            most = max(most, dispatches[buffer] - dispatches_before[trip])
        else:
            dispatches_before[trip] = dispatches[buffer]
            dispatches[buffer] += 1
    return most
