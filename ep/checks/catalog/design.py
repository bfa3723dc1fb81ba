"""What a check is, and how its cases are fitted to a backend's limits and to the machine."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from ep.checks.case import Case, Round
from ep.checks.expectation import Target
from ep.contract.config import DTYPES, MODES, Config
from ep.contract.layout import LAYOUTS
from ep.contract.limits import Limits
from ep.contract.rounding import round_up
from ep.contract.row_format import FP8_FP32, FP8_UE8M0, RowFormat

TIERS = ("smoke", "pr", "nightly")

# A variant is a layout with a mode. Libraries pair them as the common ones do; the contract allows the others too.
MAIN_VARIANT = {"layout": "rank", "mode": "throughput"}
LATENCY_VARIANT = {"layout": "expert", "mode": "latency"}
COMMON_VARIANTS = (MAIN_VARIANT, LATENCY_VARIANT)
# Every backend meets these, if only to skip them. It meets any other layout only by declaring it.
BASIC_VARIANTS = (*COMMON_VARIANTS, {"layout": "expert", "mode": "throughput"}, {"layout": "rank", "mode": "latency"})
RAREST_VARIANT = {"layout": "batched", "mode": "throughput"}
VARIANTS = (*BASIC_VARIANTS, {"layout": "batched", "mode": "latency"}, RAREST_VARIANT)

# Every backend meets these row formats, if only to refuse them. It meets any other format only by declaring it, so a
# backend that was written before a format existed is never asked for it.
BASIC_FORMATS = (FP8_FP32, FP8_UE8M0)

_RAGGED_TOKENS = (5, 7, 3, 6, 2)
_GLOBAL_SCALE = 5.3  # no power of two, and large enough for the largest drawn values to saturate

Fields = dict[str, Any]  # some fields of a Config or of a Round, by name


class Unfit(Exception):
    """No config with the wanted fields is inside the backend's limits, or the machine cannot run the check."""


@dataclass(kw_only=True)
class Designer:
    """Builds the cases of one check, for one backend on one machine."""

    target: Target
    seed: int
    tier: str
    memory_bytes: int = 0  # of a rank's GPU
    budget_s: float = 0.0  # this check's share of the time budget
    pace_s: float = 1.0  # how long one round trip took in the last case that ran
    fixed: Fields = field(default_factory=dict)  # config fields that the check's name promises
    unfit: list[str] = field(default_factory=list)  # why wanted configs were left out, for the report
    unmet: str = ""  # what the user asked of this check that the backend does not support; the check then fails

    @property
    def ranks(self) -> int:
        return self.target.ranks

    @property
    def limits(self) -> Limits:
        return self.target.limits

    @property
    def variants(self) -> list[Fields]:
        """The basic variants, and those of the other layouts that the backend declares."""
        return [variant for variant in VARIANTS if _meets(variant, self.limits)]

    @property
    def is_main_variant(self) -> bool:
        """Whether this check is in the first variant that the backend supports, which gets the longest runs."""
        return self.fixed in self.supported_variants()[:1]

    @property
    def is_slow(self) -> bool:
        """Whether interpreted kernels leave this tier time for only the cases that matter most."""
        return self.target.interpreted and self.tier != "nightly"

    @property
    def is_crowded(self) -> bool:
        """Whether this tier has no time for every feature in every variant, all of which the native backend has."""
        return self.target.native_kernels and self.tier != "nightly"

    @property
    def is_brief(self) -> bool:
        """Whether an optional feature gets only its first case here."""
        if self.is_slow and self.tier == "smoke":
            return True
        return self.is_crowded and self.fixed not in COMMON_VARIANTS

    def supported_variants(self) -> list[Fields]:
        """Those for which a config fits. The backend's rules may forbid a pair of a declared layout and mode."""
        return [variant for variant in self.variants if self.fits(**variant)]

    def fits(self, **wanted: Any) -> bool:
        """Whether there is a config with these fields. Nothing is noted for the report."""
        try:
            self.config(**wanted)
        except Unfit:
            return False
        return True

    def with_ranks(self, ranks: int) -> "Designer":
        """The same designer for another rank count, without pretend nodes."""
        return replace(self, target=replace(self.target, ranks=ranks, ranks_per_node=None))

    def least_rank_count(self, at_least: int) -> int | None:
        """The least rank count from `at_least` on that the backend supports, if there is one."""
        return min((count for count in self.limits.rank_counts or [at_least] if count >= at_least), default=None)

    def require_one_node(self) -> None:
        """For a check that is there to cross pretend nodes."""
        if self.target.ranks_per_node or self.target.hosts > 1:
            raise Unfit("every other check has several nodes")

    def require_two_ranks(self) -> None:
        if self.ranks == 1:
            raise Unfit("it needs two ranks")

    def require_time_for_extras(self) -> None:
        """The native kernels have many variants, and other libraries may compile for a minute for each config."""
        if self.is_crowded or (self.limits.compiles_each_shape and self.tier != "nightly"):
            raise Unfit("for this backend, it is left to the nightly tier")

    def config(self, **wanted: Any) -> Config:
        """A small config with the wanted fields, inside the backend's limits.

        The other fields take the first of their usual values that fits. They therefore stay the same from case to
        case, and few kernels are compiled.
        """
        wanted = {"ranks_per_node": self.target.ranks_per_node} | self.fixed | wanted
        least_top_k = min(self.limits.top_ks or (1,))
        # One rank can fill all of a token's slots. Otherwise no rank and no expert could be left without tokens.
        local_experts = max(4, least_top_k)
        usual_experts = round_up(max(local_experts * self.ranks, wanted.get("top_k", least_top_k)), self.ranks)
        experts = wanted.get("num_experts", usual_experts)
        free = {name: values for name, values in self._usual_values(experts).items() if name not in wanted}

        refusals: Counter[str] = Counter()
        for values in product(*free.values()):
            config = Config(**wanted, **dict(zip(free, values, strict=True)))
            if reason := self.target.refusal(config, self.ranks):
                refusals[reason] += 1
            elif config.top_k <= config.num_experts or "top_k" in wanted:
                return config
        if not refusals:
            raise Unfit(f"the backend's least top-k, {least_top_k}, is over this case's {experts} experts")
        # Every candidate has the wanted fields, so the most frequent reason is about one of those.
        reason, _ = refusals.most_common(1)[0]
        raise Unfit(f"the backend {reason}")

    def _usual_values(self, experts: int) -> dict[str, Sequence[Any]]:
        """The values to try for each field that a check leaves open, the preferred one first."""
        top_ks = [top_k for top_k in (3, 2, 4, 1) if top_k <= experts]
        if self.limits.top_ks:
            top_ks = [top_k for top_k in top_ks if top_k in self.limits.top_ks] or [min(self.limits.top_ks)]
        return {
            "layout": _declared(LAYOUTS, self.limits.layouts),
            "mode": _declared(MODES, self.limits.modes),
            "dtype": _declared(DTYPES.values(), self.limits.dtypes),
            "num_experts": list(dict.fromkeys([experts, round_up(min(self.limits.top_ks or (1,)), self.ranks)])),
            "max_tokens": (16, 4, 1),
            "top_k": top_ks or [1],
            "hidden": [self.limits.nearest_hidden(hidden) for hidden in (64, 256, 2048, 1, 4096, 7168)],
        }

    def configs(self, *alternatives: Fields) -> Iterator[Config]:
        """A config for each set of wanted fields that fits. The others are noted for the report."""
        for wanted in alternatives:
            try:
                yield self.config(**wanted)
            except Unfit as unfit:
                self.unfit.append(str(unfit))

    def first_config(self, *alternatives: Fields) -> Config | None:
        """A config for the first set of wanted fields that fits."""
        return next(self.configs(*alternatives), None)

    def further_formats(self) -> list[RowFormat]:
        """The row formats that the backend declares, other than the basic ones."""
        return [row_format for row_format in self.limits.row_formats if row_format not in BASIC_FORMATS]

    def quantised(self, row_format: RowFormat, *, scale_groups: int) -> Fields:
        """The config fields for rows in this format that have about so many scale groups."""
        hidden = self.limits.nearest_hidden(scale_groups * row_format.group)
        fields = row_format.config_fields | {"hidden": min(hidden, self.widest_hidden() or hidden)}
        if row_format.global_scale is not None:
            fields["global_scale"] = _GLOBAL_SCALE
        return fields

    def widest_hidden(self) -> int | None:
        """The largest hidden size that the backend declares, or None if it declares no largest."""
        limits = self.limits
        if limits.hidden_sizes:
            return max(limits.hidden_sizes)
        if limits.max_hidden:
            return limits.max_hidden - limits.max_hidden % limits.hidden_multiple
        return None

    def pretend_node_size(self) -> int:
        """A `ranks_per_node` that makes two nodes or, of an odd rank count, one node of each rank."""
        return self.ranks // 2 if self.ranks % 2 == 0 else 1

    def ragged_tokens(self, config: Config) -> tuple[int, ...]:
        """Small token counts that differ from one rank to the next."""
        counts = (_RAGGED_TOKENS[rank % len(_RAGGED_TOKENS)] for rank in range(self.ranks))
        return tuple(min(count, config.max_tokens) for count in counts)

    def equal_tokens(self, count: int) -> tuple[int, ...]:
        return (count,) * self.ranks

    def full_tokens(self, config: Config) -> tuple[int, ...]:
        return self.equal_tokens(config.max_tokens)

    def tokens_on_one_rank(self, rank: int, count: int) -> tuple[int, ...]:
        return tuple(count if other == rank else 0 for other in range(self.ranks))

    def some_unused_slots(self) -> str:
        """A value for `Round.unused`: some slots, if the backend supports that."""
        return "some" if self.limits.unused_slots else "none"

    def case(self, *rounds: Fields, config: Config | None = None, **case_fields: Any) -> Case:
        """A case with one round for each set of fields, or with one plain round.

        Unless its fields say otherwise, a round has a seed of its own and a few tokens on each rank. Its input is
        already quantised if the backend cannot quantise to the config's format itself.
        """
        config = config or self.config()
        defaults: Fields = {"tokens": self.ragged_tokens(config), "passthrough": self.limits.needs_passthrough(config)}
        built = []
        for number, fields in enumerate(rounds or [{}]):
            seeded: Fields = defaults | {"seed": 1000 * self.seed + number}
            built.append(Round(**(seeded | fields)))
        return Case(config=config, rounds=tuple(built), **case_fields)


def _declared(values: Iterable[Any], declared: Collection[Any]) -> list[Any]:
    """Those of `values` that the backend declares or, if there is none, all, so that a refusal can name the cause."""
    return [value for value in values if value in declared] or list(values)


def _meets(variant: Fields, limits: Limits) -> bool:
    return variant in BASIC_VARIANTS or variant["layout"] in limits.layouts


def _every_backend(limits: Limits) -> bool:
    return True


MakeCases = Callable[[Designer], Iterable[Case]]
Concerns = Callable[[Limits], bool]


@dataclass(frozen=True, kw_only=True)
class Check:
    """One test. It has either `cases`, or a Hypothesis `strategy` that draws cases."""

    name: str
    tier: str = "smoke"  # the smallest tier that runs it
    cases: MakeCases | None = None
    strategy: Callable[[Designer], Any] | None = None
    share: float = 0.0  # of the run's time budget, after which the check stops; 0 runs every case
    fixed: tuple[tuple[str, Any], ...] = ()  # becomes Designer.fixed
    attempts: int = 1  # runs of each case, for a failure that does not show every time
    concerns: Concerns = _every_backend  # a backend that it does not concern has no such check, not even a skipped one
    leading_tier: str | None = None  # in place of `tier`, if its variant is one of a backend's leading ones
    main_share: float | None = None  # in place of `share`, if its variant is the first of those
    promoted_from: str | None = None  # its tier in the catalog, if `leading_tier` has taken the place of that

    @property
    def tests_refusals(self) -> bool:
        return self.name.startswith("refusals/")


def in_variants(
    name: str,
    cases: MakeCases,
    *,
    tier: str = "smoke",
    uncommon_tier: str | None = None,
    share: float = 0.0,
    main_share: float | None = None,
    variants: Sequence[dict[str, str]] = VARIANTS,
    concerns: Concerns = _every_backend,
    essential: bool = False,
) -> list[Check]:
    """A check named NAME/LAYOUT-MODE for each variant.

    `uncommon_tier` puts the uncommon ones in a larger tier, unless a backend has no common variant with that layout or
    that mode. `main_share` is the share of the first variant that a backend supports. A crowded tier tries the rarest
    variant only in the checks that are `essential`.
    """

    def cases_in_time(designer: Designer) -> Iterable[Case]:
        if designer.is_crowded and designer.fixed == RAREST_VARIANT and not essential:
            raise Unfit("for the native kernels, this variant is left to the nightly tier")
        return cases(designer)

    def concerns_in(variant: Fields, limits: Limits) -> bool:
        return _meets(variant, limits) and concerns(limits)

    return [
        Check(
            name=f"{name}/{variant['layout']}-{variant['mode']}",
            tier=tier if variant in COMMON_VARIANTS else uncommon_tier or tier,
            cases=cases_in_time,
            share=main_share if main_share and variant == MAIN_VARIANT else share,
            fixed=tuple(variant.items()),
            concerns=partial(concerns_in, variant),
            leading_tier=tier,
            main_share=main_share,
        )
        for variant in variants
    ]


def scripted(script: str) -> MakeCases:
    """The cases of a check that is all in its script: one case, with one plain round."""
    return lambda designer: [designer.case(script=script)]
