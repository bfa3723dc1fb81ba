"""The list of backends, for the terminal."""

import textwrap
from typing import Any

from ep.backends.survey import BackendSurvey
from ep.report.text import one_line

_WIDTH = 110
_LABEL_WIDTH = 14
# Flags that are true by default. They are listed only for a backend that lacks them.
_BASICS = (
    "delivers_ids",
    "delivers_weights",
    "uneven_experts",
    "repeated_ids",
    "unused_slots",
    "refuses_other_ids",
    "fp32_sums",
    "strided_inputs",
    "slots_in_place",
    "two_buffers",
    "sub_groups",
    "recomputation",
)


def render_backend(entry: BackendSurvey) -> str:
    state = f"cannot run here: {entry.unavailable}" if entry.unavailable else "can run here"
    lines = [one_line(f"{entry.name}: {state}")]
    facts = _facts(entry) if entry.limits else {}
    for label, parts in facts.items():
        if not parts:
            continue
        separator = "; " if label in ("changes", "refuses") else ", "  # these parts hold commas
        lines += textwrap.wrap(
            one_line(separator.join(parts)),
            _WIDTH,
            initial_indent=f"  {label}".ljust(_LABEL_WIDTH),
            subsequent_indent=" " * _LABEL_WIDTH,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def _facts(entry: BackendSurvey) -> dict[str, list[str]]:
    limits = entry.limits
    not_features = {*_BASICS, "compiles_each_shape"}
    fp8 = {"quantises to": limits["fp8"], "carries": limits["fp8_passthrough"]}
    return {
        "placements": limits["placements"],
        "layouts": limits["layouts"],
        "modes": limits["modes"],
        "dtypes": limits["dtypes"],
        "FP8": [f"{how} {' and '.join(formats)} scales" for how, formats in fp8.items() if formats],
        "combine in": limits["combine_formats"],
        "shapes": _shapes(limits) or ["any"],
        "features": [name for name, value in limits.items() if value is True and name not in not_features],
        "without": [name for name in _BASICS if not limits[name]],
        "changes": _changes(limits),
        "refuses": entry.also_refuses,
    }


def _changes(limits: dict[str, Any]) -> list[str]:
    parts = []
    for ranks, changes in limits["above_ranks"].items():
        fields = ", ".join(f"{name}={value}" for name, value in changes.items())
        parts.append(f"above {ranks} ranks, {fields}")
    return parts


def _shapes(limits: dict[str, Any]) -> list[str]:
    parts = []
    if counts := limits["rank_counts"]:
        unbroken = len(counts) > 2 and counts == list(range(counts[0], counts[-1] + 1))
        parts.append(f"{counts[0]} to {counts[-1]} ranks" if unbroken else f"{'/'.join(map(str, counts))} ranks")
    if limits["hidden_multiple"] > 1:
        parts.append(f"hidden a multiple of {limits['hidden_multiple']}")
    for name, noun in (("hidden_sizes", "hidden"), ("top_ks", "top-k")):
        if limits[name]:
            parts.append(f"{noun} {'/'.join(map(str, limits[name]))}")
    nouns = {"max_hidden": "hidden", "max_top_k": "top-k", "max_experts": "experts", "max_tokens": "tokens a rank"}
    parts += [f"{noun} up to {limits[name]}" for name, noun in nouns.items() if limits[name] is not None]
    if limits["max_payloads"] is not None:
        parts.append(f"payloads up to {limits['max_payloads']}")
    if limits["payload_bytes_multiple"] > 1:
        parts.append(f"payload bytes a multiple of {limits['payload_bytes_multiple']}")
    if limits["compiles_each_shape"]:
        parts.append("compiles for each shape")
    return parts
