"""Two buffers on two streams, where each rank is late with a different one."""

from collections.abc import Iterator

from ep.checks.case import Case
from ep.checks.catalog.design import Designer, Fields, in_variants
from ep.contract.limits import Limits

_PREFILL_TOKENS = 4096
_DECODE_TOKENS = 128
_DECODE_HIDDEN = 7168


def prefill_and_decode(limits: Limits) -> tuple[Fields, Fields]:
    """Many short rows, which launch the most blocks, and a few long ones, for which libraries have other kernels."""
    most_tokens = limits.max_tokens or _PREFILL_TOKENS
    prefill = {"max_tokens": min(_PREFILL_TOKENS, most_tokens)}
    decode = {"max_tokens": min(_DECODE_TOKENS, most_tokens), "hidden": limits.nearest_hidden(_DECODE_HIDDEN)}
    return prefill, decode


def crossed_buffers(designer: Designer) -> Iterator[Case]:
    limits = designer.limits
    designer.require_two_ranks()
    for config in designer.configs(*prefill_and_decode(limits)):
        # An exact dispatch holds the host until its peers have begun it, so it cannot be overtaken.
        exact = not limits.sync_free
        round_ = {"tokens": designer.full_tokens(config), "call": "stream", "exact": exact, "repeats": 3}
        yield designer.case(round_, round_ | {"buffer": 1}, config=config, script="crossed-streams")


CROSSED_STREAMS = in_variants("streams/crossed-buffers", crossed_buffers, uncommon_tier="pr")
