"""The checks models/NAME: each catalogue model's real shape, in every layout and mode that the backend declares."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import numpy as np

from ep.checks.case import Case
from ep.checks.catalog.design import BASIC_VARIANTS, Check, Designer, Fields
from ep.contract.config import MODES, Config
from ep.workloads.models import MODELS, Model

# Values of max_tokens, the preferred one first. Some libraries take only certain values.
_CPU_MAX_TOKENS = (4, 16, 1, 128)
_GPU_MAX_TOKENS = (16, 4, 1, 128)
_CPU_TOKENS = 3
_GPU_TOKENS = 16


def model_shape(model: Model, designer: Designer) -> Iterator[Case]:
    """Plain rows in each layout and mode, then enough quantised cases to have every format and every mode."""
    shape = {"num_experts": model.num_experts, "top_k": model.top_k, "hidden": model.hidden}
    limits = designer.limits
    variants = [
        shape | variant
        for variant in (BASIC_VARIANTS if designer.is_slow else designer.variants)
        if variant["layout"] in limits.layouts and variant["mode"] in limits.modes
    ]
    configs = [_config(designer, variant) for variant in variants]
    row_formats = [row_format for row_format in limits.row_formats if model.hidden % row_format.group == 0]
    if designer.is_slow:
        row_formats = row_formats[: len(MODES)]
    for turn in range(max(len(row_formats), len(MODES)) if row_formats else 0):
        quantised, mode = row_formats[turn % len(row_formats)].config_fields, MODES[turn % len(MODES)]
        own_mode_first = sorted(variants, key=lambda variant: variant["mode"] != mode)
        configs.append(_config(designer, *(variant | quantised for variant in own_mode_first)))
    for config in dict.fromkeys(configs):
        if config is not None:
            yield designer.case(_round(config, designer), config=config)


def _config(designer: Designer, *alternatives: Fields) -> Config | None:
    """A config for the first set of fields that fits. Only if none does is the report told why."""
    sizes = _CPU_MAX_TOKENS if designer.target.placement == "cpu" else _GPU_MAX_TOKENS
    notes = len(designer.unfit)
    config = designer.first_config(*(wanted | {"max_tokens": size} for wanted in alternatives for size in sizes))
    del designer.unfit[notes if config else notes + 1 :]
    return config


def _round(config: Config, designer: Designer) -> Fields:
    """Every rank sends to the last expert, and the slots go to the experts at boundaries before any others."""
    most_tokens = _CPU_TOKENS if designer.target.placement == "cpu" else _GPU_TOKENS
    tokens = min(most_tokens, config.max_tokens)
    rng = np.random.default_rng(designer.seed)
    last = config.num_experts - 1
    others = dict.fromkeys([*_boundary_experts(config, designer.ranks), *rng.permutation(config.num_experts).tolist()])
    waiting = [expert for expert in others if expert != last]

    ids = []
    for _, token in product(range(designer.ranks), range(tokens)):
        chosen = [last] if token == tokens - 1 or config.top_k == config.num_experts else []
        taken = waiting[: config.top_k - len(chosen)]
        waiting = waiting[len(taken) :] + taken
        ids.append(tuple(taken + chosen))
    return {"tokens": designer.equal_tokens(tokens), "ids": tuple(ids)}


def _boundary_experts(config: Config, ranks: int) -> list[int]:
    """The ends of each rank's experts, and the ids at which a table or a type of a power of two runs out."""
    expert_map = config.experts_on(ranks)
    held = [list(expert_map.held_by(rank)) for rank in range(ranks)]
    ends = [expert for experts in held for expert in (*experts[:1], *experts[-1:])]
    powers = [expert for power in (256, 128, 64, 32) for expert in (power, power - 1)]
    return [expert for expert in (*ends, *powers) if expert < config.num_experts]


MODEL_SHAPES = [
    Check(name=f"models/{name}", tier="pr", cases=partial(model_shape, model)) for name, model in MODELS.items()
]
