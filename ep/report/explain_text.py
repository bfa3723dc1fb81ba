"""The words and tables of an explanation, which the terminal and the page share."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from ep.contract.row_format import ROW_FORMATS
from ep.report.text import aligned, figure, indented, one_line
from ep.workloads.routing_name import PRODUCTION, RoutingName

_LISTED_RANKS = 8  # of a proposed placement; the JSON has all of it


@dataclass(frozen=True)
class Section:
    title: str
    sentences: list[str]
    table: list[list[str]] = field(default_factory=list)  # the header first
    text_columns: int = 1


def render_explanation(facts: dict[str, Any]) -> str:
    lines = [line for sentence in opening(facts) for line in textwrap.wrap(one_line(sentence), 110)]
    lines += [f"Warning: {one_line(warning)}" for warning in facts["warnings"]]
    for section in sections(facts):
        wrapped = [line for sentence in section.sentences for line in textwrap.wrap(sentence, 108)]
        lines += ["", section.title]
        lines += indented(aligned(section.table, section.text_columns) + wrapped)
    return "\n".join(lines)


def _what_travels(shape: dict[str, Any]) -> str:
    parts = []
    if shape["fp8"]:
        parts.append(f"{ROW_FORMATS[shape['scale_format']].standard_name or 'FP8'} dispatch")
    if shape.get("combine_format"):
        parts.append("FP8 combine")
    if shape.get("payload_bytes"):
        parts.append(f"{_plural(sum(shape['payload_bytes']), 'byte')} of payloads")
    return f" with {' and '.join(parts)}" if parts else ""


def opening(facts: dict[str, Any]) -> list[str]:
    """The measurement, if one is being explained, and then the model."""
    return [*([_measured(facts["measured"])] if "measured" in facts else []), *_modelled(facts)]


def _measured(measured: dict[str, Any]) -> str:
    time_us = measured["time_us"]
    text = f"{measured['backend']} took {figure(time_us)} us for {measured['case']} on {measured['runner']}."
    if model_us := measured["model_us"]:
        text += f" That is {time_us / model_us:.2f} times the {figure(model_us)} us that the rates below allow."
    if floor_us := measured["floor_us"]:
        text += f" At the rates measured in that run, the floor is {figure(floor_us)} us."
    return text


def _modelled(facts: dict[str, Any]) -> list[str]:
    """Three paragraphs: the shape, the options and link rates, and the result."""
    shape, links = facts["scenario"], facts["links"]
    where = "one GPU" if links["one_gpu"] else _plural(shape["nodes"], "node")
    return [
        f"{_plural(shape['ranks'], 'rank')} on {where}, top-{shape['top_k']} of {shape['num_experts']} experts,"
        f" {_plural(shape['tokens'], 'token')} a rank, hidden {shape['hidden']}, {_routing(shape)}.",
        f"{shape['layout'].capitalize()} layout, {shape['mode']} mode, {shape['dtype']}{_what_travels(shape)}."
        f" Rates (runner {links['source']}, or flags): {_rates(facts)}.",
        f"A token reaches {facts['ranks_per_token']:.2f} ranks and {facts['nodes_per_token']:.2f} nodes. The least time"
        f" is {figure(facts['dispatch']['least_time_us'])} us for dispatch and"
        f" {figure(facts['combine']['least_time_us'])} us for combine. The busiest link is {facts['busiest_link']}.",
    ]


def sections(facts: dict[str, Any]) -> list[Section]:
    found = [_load(facts), _links(facts)]
    if facts["skew_sweep"]:
        found.append(_skew(facts))
    if facts["placement"]:
        found.append(_placement(facts))
    if facts["ep_against_tp"]:
        found.append(_parallelism(facts))
    return found


def _routing(shape: dict[str, Any]) -> str:
    if shape["routing"] == "uniform":
        return "uniform routing"
    if shape["routing"] == "skewed":
        return f"skew {shape['skew']:g} inside each node"
    if shape["routing"] == "group-limited":
        scored_by = "the best expert" if shape["scoring"] == "best" else "the best two experts"
        return f"{shape['top_groups']} of {shape['groups']} groups, scored by {scored_by}"
    if RoutingName.parse(shape["routing"]).kind in PRODUCTION:
        return f"{shape['routing']} routing of {shape['total_tokens']:,} tokens in all"
    return f"{shape['total_tokens']:,} tokens from {shape['routing']}"  # a file


def _rates(facts: dict[str, Any]) -> str:
    """The rate of each link that dispatch uses."""
    used = {load["link"] for load in facts["dispatch"]["links"]}
    keys = {"scale-up": "scale_up_gb_per_s", "scale-out": "scale_out_gb_per_s", "memory": "memory_gb_per_s"}
    return ", ".join(f"{link} {facts['links'][key]:g} GB/s" for link, key in keys.items() if link in used)


def _plural(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _size(size_bytes: float) -> str:
    for unit, unit_bytes in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size_bytes >= unit_bytes:
            return f"{figure(size_bytes / unit_bytes)} {unit}"
    return f"{size_bytes:.0f} B"


def _load(facts: dict[str, Any]) -> Section:
    def row(title: str, holder: str, load: list[int], imbalance: float) -> list[str]:
        counts = [f"{count:,.0f}" for count in (min(load), sum(load) / len(load), max(load))]
        return [title, *counts, f"{imbalance:.3f}", f"{holder} {load.index(max(load))}"]

    imbalance = facts["imbalance"]
    table = [["", "least", "mean", "most", "most/mean", "busiest"]]
    for holder in ("expert", "rank", "node"):
        table.append(row(f"tokens for each {holder}", holder, facts[f"tokens_per_{holder}"], imbalance[holder]))
    table.append(row("slots for each rank", "rank", facts["slots_per_rank"], imbalance["rank_slots"]))
    return Section("Load", [], table)


def _links(facts: dict[str, Any]) -> Section:
    table = [["direction", "link", "busiest", "its bytes", "all ranks' bytes", "time (us)"]]
    for direction in ("dispatch", "combine"):
        for load in facts[direction]["links"]:
            who = "all ranks" if load["rank"] is None else f"rank {load['rank']}, {load['way']}"
            sizes = [_size(load["busiest_bytes"]), _size(load["total_bytes"])]
            table.append([direction, load["link"], who, *sizes, figure(load["time_us"])])
    sentence = "Links work at once, so the slowest sets the least time. Launch and signal latency come on top."
    return Section("Links", [sentence], table, text_columns=3)


def _skew(facts: dict[str, Any]) -> Section:
    sweep = facts["skew_sweep"]
    table = [["skew", "limited by", "round trip (us)", "against even"]]
    table += [
        [f"{point['skew']:.3g}", point["limit"], figure(point["round_trip_us"]), f"{point['slowdown']:.2f}x"]
        for point in sweep["points"]
    ]
    sentences = []
    if (sweep["scale_up_limits_from"] or 0) > 1:
        sentences.append(
            f"From a skew of {sweep['scale_up_limits_from']:g} the busy rank's scale-up link is the limit."
        )
    if sweep["doubles_at"]:
        sentences.append(f"A skew of {sweep['doubles_at']:g} doubles the time.")
    else:
        worst = max(point["slowdown"] for point in sweep["points"])
        sentences.append(f"No skew doubles the time on these links: the worst is {worst:.2f}x.")
    return Section(
        "Skew: each node's first rank gets this many times its share of slots", sentences, table, text_columns=2
    )


def _placement(facts: dict[str, Any]) -> Section:
    placement = facts["placement"]
    ranks = facts["scenario"]["ranks"]
    table = [["rank", "experts"]]
    for rank in range(min(ranks, _LISTED_RANKS)):
        experts = " ".join(map(str, placement["expert_map"][rank]))
        table.append([str(rank), textwrap.shorten(experts, 96, placeholder=" ...")])
    speedup = placement["speedup"]
    gain = f"a speedup of {speedup:.2f}x" if speedup >= 1.005 else "the experts' work gains, but the exchange does not"
    within = " inside their nodes" if placement["within_nodes"] else ""
    sentences = [
        f"Moving {_plural(placement['moved_experts'], 'expert')}{within}"
        f" takes the busiest rank from {facts['imbalance']['rank_slots']:.2f} to {placement['rank_imbalance']:.2f}"
        f" times the mean slots, and the round trip from {figure(facts['least_time_us'])} to"
        f" {figure(placement['round_trip_us'])} us: {gain}.",
        f"The table shows {len(table) - 1} of {ranks:,} ranks. --json has them all in placement.expert_map,"
        " which ep.Config takes as its expert_map.",
    ]
    return Section("Proposed placement", sentences, table, text_columns=2)


def _parallelism(facts: dict[str, Any]) -> Section:
    def flip(tokens: float | None) -> str:
        return "never" if tokens is None else f"{tokens:,.1f}"

    def column(demand: dict[str, Any]) -> dict[str, str]:
        return {
            "scale-up bytes": _size(demand["scale_up_bytes"]),
            "scale-out bytes": _size(demand["scale_out_bytes"]),
            "messages": f"{demand['messages']:.1f}",
            "mean message": _size(demand["mean_message_bytes"]),
            "steps in series": str(demand["serial_steps"]),
            "latency (us)": figure(demand["latency_us"]),
            "transfer (us)": figure(demand["transfer_us"]),
            "ruled by": demand["ruled_by"],
            "flips at tokens a rank": flip(demand["flip_tokens"]),
            "flips at a batch of": flip(demand["flip_batch"]),
        }

    ep_column = column(facts["ep_against_tp"]["ep"])
    tp_column = column(facts["ep_against_tp"]["tp"])
    table = [["", "EP: dispatch + combine", "TP: all-gather + reduce-scatter"]]
    table += [[title, ep_column[title], tp_column[title]] for title in ep_column]
    links = facts["links"]
    sentence = (
        f"Assumes {links['scale_up_latency_us']:g} us a step inside a node and {links['scale_out_latency_us']:g} us"
        " between nodes, and rings for TP."
    )
    return Section("EP against TP: one rank's round trip", [sentence], table)
