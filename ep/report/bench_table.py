"""Timings as a table, with several backends side by side."""

from statistics import median, stdev

from ep.perf.results import Measurement, Results
from ep.report.summary import gb_per_s
from ep.report.text import aligned, figure, one_line, quoted_lines

_COLUMNS = ("time us", "spread", "logical GB/s", "wire GB/s", "of floor")


def bench_rows(results: Results) -> list[list[str]]:
    """Header rows, then a row a case. Times are medians over launches; the spread is their relative deviation."""
    cells = {measurement.key: _cells(measurement) for measurement in results.measurements}
    absent = ["-"] * len(_COLUMNS)
    cells |= {failure.key: ["failed", *absent[1:]] for failure in results.failures}
    backends = list(dict.fromkeys(backend for backend, _ in cells))
    padding = [""] * (len(_COLUMNS) - 1)
    rows = [["", *(cell for backend in backends for cell in (backend, *padding))], ["case", *_COLUMNS * len(backends)]]
    for case in dict.fromkeys(case for _, case in cells):
        rows.append([case, *(cell for backend in backends for cell in cells.get((backend, case), absent))])
    return rows


def render_bench_table(results: Results) -> str:
    lines = [one_line(f"Runner {results.runner}"), *aligned(bench_rows(results), 1)]
    for message, failure in {failure.message: failure for failure in results.failures}.items():
        lines += [one_line(f"Failed: {failure.backend} {failure.case}"), *quoted_lines(message)]
    lines += [one_line(f"Sick runner: {finding}") for finding in results.sick]
    return "\n".join(lines)


def _cells(measurement: Measurement) -> list[str]:
    launches_us = measurement.launches_us
    time_us = median(launches_us)
    return [
        figure(time_us),
        f"{stdev(launches_us) / time_us:.2%}" if len(launches_us) > 1 else "-",
        figure(gb_per_s(measurement.logical_bytes, time_us)),
        figure(gb_per_s(measurement.wire_bytes, time_us)),
        f"{measurement.floor_us / time_us:.0%}" if measurement.floor_us else "-",
    ]
