"""Checks at the sizes of production: a real model's shape, offsets past 32 bits, and recorded routing."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ep.checks.case import Case
from ep.checks.catalog.design import VARIANTS, Designer, Unfit, in_variants
from ep.contract.rounding import ceil_div
from ep.workloads.models import MODELS
from ep.workloads.routing import experts_in

_GIB = 2**30
_PREFILL_TOKENS = 4096
_DECODE_TOKENS = 128
_TOKENS_PAST_32_BITS = 151_552  # twice this many rows of 7168 elements are just over 2**31 elements


def full_size(designer: Designer) -> Iterator[Case]:
    """DeepSeek-V3's prefill or decode shape, compared in every element."""
    model = MODELS["deepseek-v3"]
    tokens = _DECODE_TOKENS if designer.fixed["mode"] == "latency" else _PREFILL_TOKENS
    tokens = min(tokens, designer.limits.max_tokens or tokens)
    config = designer.config(num_experts=model.num_experts, top_k=model.top_k, hidden=model.hidden, max_tokens=tokens)
    balanced = config.experts_on(designer.ranks).is_even
    if config.recv_layout.row_per_slot and designer.limits.max_recv_rows and balanced:
        # Room for the worst case would take too much memory. Uniform routing stays within a quarter over its mean.
        config = replace(config, max_recv_rows=tokens * model.top_k * 5 // 4)
    received_bytes = config.recv_capacity(designer.ranks) * config.hidden * config.dtype.itemsize
    _require_gpu_memory(designer, bytes_per_rank=7 * received_bytes + _GIB)
    yield designer.case({"tokens": designer.full_tokens(config)}, config=config)


def large_offsets(designer: Designer) -> Iterator[Case]:
    """Two ranks send all their tokens to one, whose last rows then lie past 2**31 elements."""
    designer = designer.with_ranks(2)
    config = designer.config(num_experts=2, top_k=1, hidden=7168, max_tokens=_TOKENS_PAST_32_BITS)
    received_bytes = 2 * config.max_tokens * config.hidden * config.dtype.itemsize
    _require_gpu_memory(designer, bytes_per_rank=6 * received_bytes)
    yield designer.case({"tokens": designer.full_tokens(config), "routing": "one-rank", "target": 1}, config=config)


def large_batch(designer: Designer) -> Iterator[Case]:
    """The sender's side of the same: one rank's own tokens, and so their slots and results, pass 2**31 elements."""
    designer = designer.with_ranks(1)  # each further rank would need room for as many
    config = designer.config(num_experts=2, top_k=1, hidden=7168, max_tokens=2 * _TOKENS_PAST_32_BITS)
    _require_gpu_memory(designer, bytes_per_rank=10 * config.max_tokens * config.hidden * config.dtype.itemsize)
    yield designer.case({"tokens": designer.full_tokens(config)}, config=config)


def _require_gpu_memory(designer: Designer, *, bytes_per_rank: int) -> None:
    if designer.target.placement == "cpu":
        raise Unfit("it needs a GPU")
    ranks_per_gpu = 1 if designer.target.placement == "gpus" else designer.ranks
    needed_bytes = bytes_per_rank * ranks_per_gpu
    if needed_bytes > designer.memory_bytes:
        raise Unfit(f"it needs {needed_bytes / _GIB:.0f} GiB of GPU memory")


def recorded_routing(ids: np.ndarray, designer: Designer) -> Iterator[Case]:
    """Every token of a routing file, with as many consecutive tokens in each case as the ranks have room for."""
    expert_multiple = 1 if designer.limits.uneven_experts else designer.ranks
    shape = {"num_experts": experts_in(ids, expert_multiple), "top_k": ids.shape[1]}
    if designer.target.placement != "cpu":
        shape["hidden"] = designer.limits.nearest_hidden(2048)
    tokens_per_rank = ceil_div(len(ids), designer.ranks)
    largest_first = [shape | {"max_tokens": min(max_tokens, tokens_per_rank)} for max_tokens in (1024, 128)]
    config = designer.first_config(*largest_first) or designer.config(**shape)

    tokens_per_case = config.max_tokens * designer.ranks
    for start in range(0, len(ids), tokens_per_case):
        batch = ids[start : start + tokens_per_case]
        round_ = {
            "tokens": tuple(len(share) for share in np.array_split(batch, designer.ranks)),
            "ids": tuple(tuple(token_ids) for token_ids in batch.tolist()),
            "seed": start,
        }
        yield designer.case(round_, config=config)


_THROUGHPUT_VARIANTS = [variant for variant in VARIANTS if variant["mode"] == "throughput"]
_LATENCY_VARIANTS = [variant for variant in VARIANTS if variant["mode"] == "latency"]

FULL_SIZE = in_variants("full-size", full_size, tier="pr", uncommon_tier="nightly")
LARGE_OFFSETS = [
    *in_variants("large-batch", large_batch, tier="nightly", variants=_THROUGHPUT_VARIANTS),
    *in_variants("large-offsets", large_offsets, tier="nightly", variants=_THROUGHPUT_VARIANTS),
    *in_variants(
        "large-offsets",
        large_offsets,
        tier="nightly",
        variants=_LATENCY_VARIANTS,
        concerns=lambda limits: "throughput" not in limits.modes,
    ),
]
