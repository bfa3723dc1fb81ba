"""Round trips on a GPU whose timing is disturbed, so that a race which is usually won is lost."""

from collections.abc import Iterator
from functools import partial

from ep.checks.case import Case
from ep.checks.catalog.design import Check, Designer, Fields, Unfit
from ep.checks.catalog.streams import prefill_and_decode
from ep.contract.config import Config

_REPEATS = {"pr": 6, "nightly": 60}


def under_pressure(kind: str, designer: Designer) -> Iterator[Case]:
    """A prefill and a decode size, with owned and with borrowed results, in the backend's main variant."""
    if designer.target.placement == "cpu":
        raise Unfit("it needs a GPU")
    designer.require_two_ranks()
    variants = designer.supported_variants()
    for variant in variants if designer.tier == "nightly" else variants[:1]:
        for size in prefill_and_decode(designer.limits):
            for borrow in (False, True) if designer.limits.borrow else (False,):
                for config in designer.configs(variant | size | {"borrow": borrow}):
                    yield designer.case(*_rounds(kind, designer, config), config=config)


def _rounds(kind: str, designer: Designer, config: Config) -> list[Fields]:
    """Calls that follow each other with no sync, whose inputs are spoiled as soon as the contract allows."""
    limits = designer.limits
    plain: Fields = {
        "tokens": designer.full_tokens(config),
        "pressure": kind,
        "exact": not limits.sync_free,
        "overwrite": True,
        "repeats": _REPEATS.get(designer.tier, _REPEATS["pr"]),
    }
    rounds = [plain | {"output": "buffer"} if limits.combine_buffer else plain]
    live = limits.live_borrowed if config.borrow else limits.live_results
    if live is None or live > 1:
        # Two handles, whose combines follow each other with no dispatch in between.
        rounds += [plain | {"repeats": 1, "hold": 1}, plain | {"repeats": 1}] * (plain["repeats"] // 2)
    return rounds


PRESSURE = [
    Check(name=f"pressure/{kind}", tier="pr", cases=partial(under_pressure, kind))
    for kind in ("inner-delays", "traffic")
]
