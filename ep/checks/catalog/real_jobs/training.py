"""What a training framework does to the backward pass: frozen inputs, strided gradients and recomputation."""

from collections.abc import Iterator

from ep.checks.case import CHOICES, Case
from ep.checks.catalog.design import COMMON_VARIANTS, Designer, Fields, in_variants


def gradient_strides(designer: Designer) -> Iterator[Case]:
    """Autograd chooses a gradient's strides, so a backend cannot ask for contiguous ones as it can for inputs."""
    forms = ["same-rows"] if _has_one_trip(designer) else ["expanded", "wide", "columns"]
    if designer.tier != "smoke" and not _has_one_trip(designer):
        forms += ["same-rows", "same-columns", "rows-sum"]
        if designer.limits.strided_inputs:  # no call of contiguous() would align it
            forms.append("offset")
    yield designer.case(*({"gradient": form} for form in forms), script="gradients")


def two_layers(designer: Designer) -> Iterator[Case]:
    """Two forward passes and then their backward passes, which must each use their own routing."""
    yield designer.case({"hold": 1, "tokens": designer.full_tokens(designer.config())}, {}, script="gradients")


def frozen_inputs(designer: Designer) -> Iterator[Case]:
    """Fine-tuning freezes the router, or every layer below this one."""
    designer.require_time_for_extras()
    yield designer.case({"frozen": "topk_weights"}, {"frozen": "x"}, script="gradients")


def recomputation(designer: Designer) -> Iterator[Case]:
    """Each case builds the backend anew, so its very first call is inside the checkpoint."""
    last_rank = designer.ranks - 1
    others_idle: Fields = {
        "tokens": designer.tokens_on_one_rank(rank=last_rank, count=1),
        "routing": "one-rank",
        "target": last_rank,
    }
    if _has_one_trip(designer):
        yield designer.case({"checkpoint": "selective"}, script="gradients")
        return
    first: Fields = {"hold": 1} if designer.limits.live_results is None else {}
    for checkpoint in CHOICES["checkpoint"][1:]:
        yield designer.case(first, others_idle, script="gradients").with_rounds(checkpoint=checkpoint)


def _has_one_trip(designer: Designer) -> bool:
    """Interpreted kernels are slow, so below the nightly tier they get little time in the uncommon variants."""
    return designer.is_slow and designer.fixed not in COMMON_VARIANTS


BACKWARD = [
    *in_variants("backward/strides", gradient_strides, uncommon_tier="pr"),
    *in_variants("backward/two-layers", two_layers, tier="pr"),
    *in_variants("backward/frozen", frozen_inputs, tier="pr"),
]
RECOMPUTATION = in_variants("backward/recomputation", recomputation, tier="pr")
