"""An explanation as one HTML page: its tables, three load charts and the rank-to-rank traffic."""

from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ep.analysis.model.explanation import Explanation
from ep.report.explain_text import opening, sections
from ep.report.pages.page import BLUE, GREY, chart_style, figure_svg, render_page
from ep.workloads.traffic import traffic

_MOST_BARS = 128  # beyond this, one outline keeps the page small


def explanation_page(explanation: Explanation, facts: dict[str, Any] | None = None) -> str:
    """`facts` is the explanation's JSON, if something has been added to it."""
    facts = facts or explanation.to_json()
    with chart_style():
        loads = [_load_chart(name, load) for name, load in explanation.loads().items()]
        matrices = _traffic_chart(explanation)
    return render_page(
        "explain.html.j2",
        title="Expert-parallel traffic",
        opening=opening(facts),
        warnings=facts["warnings"],
        sections=sections(facts),
        loads=loads,
        matrices=matrices,
    )


def _load_chart(name: str, load: np.ndarray) -> Markup:
    figure = Figure(figsize=(10, 1.9), layout="constrained")
    axes = figure.subplots()
    if len(load) <= _MOST_BARS:
        axes.bar(np.arange(len(load)), load, color=BLUE)
    else:
        axes.stairs(load, np.arange(len(load) + 1) - 0.5, fill=True, color=BLUE)
    axes.axhline(load.mean(), color=GREY, linestyle="--", linewidth=1)
    axes.set_title(f"Tokens for each {name} (dashed: the mean)", loc="left")
    axes.set(xlabel=name, ylabel="tokens", xlim=(-0.6, len(load) - 0.4))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure_svg(figure, f"Tokens for each {name}")


def _traffic_chart(explanation: Explanation) -> Markup:
    moved = traffic(explanation.routes, explanation.scenario.exchange, "dispatch")
    panels = {
        "Tokens, from their rank to their experts' ranks": (explanation.routes.rank_tokens, "tokens"),
        "Dispatch on the links, forwarding included": (
            (moved.scale_up_rows + moved.scale_out_rows) * moved.row_bytes / 1e6,
            "MB",
        ),
    }
    figure = Figure(figsize=(10, 4.3), layout="constrained")
    for axes, (title, (matrix, unit)) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        image = axes.imshow(matrix, cmap="Blues", vmin=0, vmax=matrix.max() or 1)
        figure.colorbar(image, label=unit, shrink=0.85)
        axes.set(title=title, xlabel="to rank", ylabel="from rank")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure_svg(figure, "Rank-to-rank traffic")
