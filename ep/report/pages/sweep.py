"""A sweep as one HTML page: for each operation, time against tokens and against SMs, above the floor."""

from itertools import cycle

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from ep.contract.rounding import ceil_div
from ep.perf.results import Results
from ep.perf.sweep import NEAR_BEST_PERCENT, Curves, Fewest, Point, curves_of
from ep.report.bench_table import fewest_sms_rows
from ep.report.pages.page import AMBER, BLUE, GREEN, GREY, RED, chart_style, figure_svg, render_page

_COLOURS = (BLUE, RED, GREEN, AMBER, "#7a3fa8", "#0e8a8a")
_MARKERS = "os^Dv"
_PANELS_IN_A_ROW = 4

Styles = dict[str, dict[str, str]]  # matplotlib's options, by backend


def sweep_page(results: Results, skipped: list[str]) -> str:
    backends = dict.fromkeys(measurement.backend for measurement in results.measurements)
    styles = {
        backend: {"color": colour, "marker": marker}
        for backend, colour, marker in zip(backends, cycle(_COLOURS), cycle(_MARKERS))
    }
    with chart_style():
        sections = [
            {
                "name": curves.name,
                "by_tokens": _tokens_chart(curves, styles),
                "by_sms": _sms_chart(curves, styles),
                "table": fewest_sms_rows(curves),
            }
            for curves in curves_of(results)
        ]
    return render_page(
        "sweep.html.j2",
        title="Dispatch and combine over tokens and SMs",
        results=results,
        ranks=sorted({str(measurement.settings.get("ranks", "?")) for measurement in results.measurements}),
        launches=min((len(measurement.launches_us) for measurement in results.measurements), default=0),
        near_best_percent=NEAR_BEST_PERCENT,
        sections=sections,
        skipped=skipped,
    )


def _tokens_chart(curves: Curves, styles: Styles) -> Markup | None:
    points = sorted((point for point in curves.points if point.sms is None), key=lambda point: point.tokens)
    if not points:
        return None
    figure = Figure(figsize=(10, 3), layout="constrained")
    floors_us = _floors_us(points)
    times, *shares = figure.subplots(1, 2 if floors_us else 1, squeeze=False)[0]
    for backend, style in styles.items():
        if own := [point for point in points if point.backend == backend]:
            times.plot([point.tokens for point in own], [point.time_us for point in own], markersize=4, **style)
        for axes in shares:
            floored = [(point.tokens, 100 * point.floor_us / point.time_us) for point in own if point.floor_us]
            axes.plot([tokens for tokens, _ in floored], [share for _, share in floored], markersize=4, **style)
    times.plot(list(floors_us), list(floors_us.values()), color=GREY, linestyle="--", linewidth=1)
    times.set(yscale="log", ylabel="time, us")
    times.yaxis.set_major_locator(LogLocator())
    times.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    times.yaxis.set_minor_formatter(NullFormatter())
    for axes in shares:
        axes.axhline(100, color=GREY, linestyle="--", linewidth=1)
        axes.set(ylabel="floor over time, %", ylim=(0, None))
    for axes in (times, *shares):
        _log_axis(axes, sorted({point.tokens for point in points}), "tokens on each rank")
    shown = {backend: style for backend, style in styles.items() if any(p.backend == backend for p in curves.points)}
    lines = [Line2D([], [], markersize=4, **style) for style in shown.values()]  # type: ignore[arg-type]
    floor = [Line2D([], [], color=GREY, linestyle="--", linewidth=1)] if floors_us else []
    times.legend([*lines, *floor], [*shown, "floor"][: len(lines) + len(floor)], frameon=False)
    return figure_svg(figure, f"{curves.name}: time against tokens")


def _floors_us(points: list[Point]) -> dict[int, float]:
    """By tokens. A backend's layout can add bytes, so the lowest is the floor for all."""
    floors_us: dict[int, float] = {}
    for point in points:
        if point.floor_us:
            floors_us[point.tokens] = min(point.floor_us, floors_us.get(point.tokens, point.floor_us))
    return floors_us


def _sms_chart(curves: Curves, styles: Styles) -> Markup | None:
    sizes = sorted({point.tokens for point in curves.points if point.sms})
    if not sizes:
        return None
    columns = len(sizes) if len(sizes) <= 6 else _PANELS_IN_A_ROW
    rows = ceil_div(len(sizes), columns)
    figure = Figure(figsize=(10, 2.2 * rows), layout="constrained")
    fewest = curves.fewest_sms()
    for place, tokens in enumerate(sizes):
        axes = figure.add_subplot(rows, columns, place + 1)
        points = [point for point in curves.points if point.tokens == tokens]
        _sms_panel(axes, points, [found for found in fewest if found.tokens == tokens], styles)
        axes.set_title("1 token" if tokens == 1 else f"{tokens} tokens", loc="left", fontsize=9)
        if place % columns == 0:
            axes.set_ylabel("time, us")
    return figure_svg(figure, f"{curves.name}: time against SMs")


def _sms_panel(axes: Axes, points: list[Point], fewest: list[Fewest], styles: Styles) -> None:
    for backend, style in styles.items():
        own = [point for point in points if point.backend == backend]
        limited = sorted((point.sms, point.time_us) for point in own if point.sms)
        axes.plot([sms for sms, _ in limited], [time_us for _, time_us in limited], markersize=3, **style)  # type: ignore[arg-type]
        for point in own:
            if point.sms is None:
                axes.axhline(point.time_us, color=style["color"], linestyle=":", linewidth=1)
    for found in fewest:
        if found.sms:
            colour = styles[found.backend]["color"]
            axes.plot(found.sms, found.time_us, "o", markersize=10, markerfacecolor="none", color=colour)
    for floor_us in _floors_us(points).values():
        axes.axhline(floor_us, color=GREY, linestyle="--", linewidth=1)
    axes.set_ylim(0, 1.1 * max(point.time_us for point in points))
    _log_axis(axes, sorted({point.sms for point in points if point.sms}), "SMs")


def _log_axis(axes: Axes, values: list[int], label: str) -> None:
    axes.set_xscale("log")
    axes.set_xticks(values, [str(value) for value in values])
    axes.set_xticks([], minor=True)
    axes.set_xlabel(label)
