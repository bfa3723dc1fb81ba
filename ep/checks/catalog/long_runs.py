"""Many round trips on one buffer, for faults that are rare or that come from reusing its memory."""

from collections.abc import Iterator, Sequence
from functools import partial

from ep.checks.case import MAX_TRIPS, Case
from ep.checks.catalog.design import COMMON_VARIANTS, Check, Designer, Fields, Unfit, in_variants
from ep.checks.catalog.formats import payload_fields
from ep.contract.config import Config
from ep.contract.rounding import ceil_div
from ep.contract.row_format import FP8_FP32

# Round trips of the first, short case, which runs however little time there is.
_FIRST_TRIPS = 8
_FIRST_TRIPS_FOR_RARE_FAULTS = 52  # enough for a fault that shows on every fiftieth call

# The main soak overruns its budget to get past an 8-bit call number, unless that takes too long.
_TRIPS_TO_WRAP = 260
_MOST_SECONDS_TO_WRAP = 60


def soak(designer: Designer) -> Iterator[Case]:
    """Small integers, whose sums are exact, so that the least change in any element shows."""
    is_main = designer.is_main_variant
    yield from _long_run(
        designer,
        configs=[designer.config()],
        rounds=[{"values": "integers"}],
        first_trips=_FIRST_TRIPS_FOR_RARE_FAULTS,
        most_trips=1050 if is_main else 400,
        wrap_counters=is_main,
    )


def fp8_soak(designer: Designer) -> Iterator[Case]:
    """Quantised rows whose scales span many magnitudes, in each declared format; then FP8 combine, and payloads."""
    usual_hidden = designer.config().hidden
    wanted = []
    for row_format in dict.fromkeys([FP8_FP32, *designer.limits.row_formats]):
        fields = designer.quantised(row_format, scale_groups=2)
        wanted.append(fields | {"hidden": max(fields["hidden"], usual_hidden)})
    wanted += [{"combine_format": name} for name in designer.limits.combine_formats]
    if designer.limits.payloads:
        wanted.append(payload_fields(designer.limits, (6, 3, 20)))
    yield from _long_run(
        designer,
        configs=list(designer.configs(*wanted)),
        rounds=[{"values": "spread"}],
        first_trips=_FIRST_TRIPS,
        most_trips=300,
    )


def reuse(designer: Designer, *, borrow: bool = False) -> Iterator[Case]:
    """Sizes that rise and fall with no barrier between calls, while the last rank and then the first is slow."""
    varying: Fields = {"vary": True, "overwrite": True}
    yield from _long_run(
        designer,
        configs=[designer.config(borrow=borrow)],
        rounds=[varying | {"delay": designer.ranks - 1}, varying | {"delay": 0}],
        first_trips=_FIRST_TRIPS_FOR_RARE_FAULTS if designer.is_main_variant and not designer.is_slow else _FIRST_TRIPS,
        most_trips=200,
    )


def _long_run(
    designer: Designer,
    *,
    configs: Sequence[Config],
    rounds: Sequence[Fields],
    first_trips: int,
    most_trips: int,
    wrap_counters: bool = False,
) -> Iterator[Case]:
    """For each config a short case, which measures the pace, and then the longest that fits its part of the time.

    The nightly tier is not bound by `most_trips`.
    """

    def case_of(config: Config, *, trips: int, seed: int) -> Case:
        common: Fields = {"tokens": designer.full_tokens(config), "repeats": ceil_div(trips, len(rounds))}
        seeded = [common | fields | {"seed": seed + number} for number, fields in enumerate(rounds)]
        return designer.case(*seeded, config=config)

    if designer.is_slow and designer.fixed and designer.fixed not in COMMON_VARIANTS:
        raise Unfit("in the interpreter, this variant is left to the nightly tier")
    if designer.tier == "nightly":
        most_trips = MAX_TRIPS // 2

    for config in configs:
        yield case_of(config, trips=first_trips, seed=1000 * designer.seed)
    for config in configs:
        trips_in_budget = int(designer.budget_s / len(configs) / designer.pace_s) - first_trips
        trips = min(trips_in_budget, most_trips)
        if wrap_counters and _TRIPS_TO_WRAP * designer.pace_s < _MOST_SECONDS_TO_WRAP:
            trips = max(trips, _TRIPS_TO_WRAP)
        if trips >= first_trips:
            yield case_of(config, trips=trips, seed=1000 * designer.seed + 500)


LONG_RUNS = [
    *in_variants("soak", soak, tier="pr", share=0.03, main_share=0.11),
    Check(name="soak/fp8", tier="pr", cases=fp8_soak, share=0.02),
    *in_variants("reuse", reuse, tier="pr", share=0.025),
    Check(name="reuse/borrowed", tier="pr", cases=partial(reuse, borrow=True), share=0.03),
]
