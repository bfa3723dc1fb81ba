"""Timings as a table, with several backends side by side."""

from statistics import median, stdev

from ep.perf.results import Measurement, Results
from ep.perf.sweep import NEAR_BEST_PERCENT, Curves
from ep.report.summary import gb_per_s
from ep.report.text import aligned, figure, one_line, quoted_lines

_COLUMNS = ("time us", "spread", "logical GB/s", "wire GB/s", "of floor")


def bench_rows(results: Results) -> list[list[str]]:
    """Two header rows, then one row for each case.

    A time is the median over launches, and its spread is their standard deviation relative to it.
    """
    absent = ["-"] * len(_COLUMNS)
    cells = {measurement.key: _cells(measurement) for measurement in results.measurements}
    for failure in results.failures:
        cells[failure.key] = ["failed", *absent[1:]]
    backends = list(dict.fromkeys(backend for backend, _ in cells))
    cases = list(dict.fromkeys(case for _, case in cells))

    backend_row, column_row = [""], ["case"]
    case_rows = {case: [case] for case in cases}
    for backend in backends:
        backend_row += [backend] + [""] * (len(_COLUMNS) - 1)
        column_row += _COLUMNS
        for case, row in case_rows.items():
            row += cells.get((backend, case), absent)
    return [backend_row, column_row, *case_rows.values()]


def render_bench_table(results: Results) -> str:
    lines = [one_line(f"Runner {results.runner}"), *aligned(bench_rows(results), text_columns=1)]
    lines += [one_line(line) for measurement in results.measurements if (line := _beside(measurement))]
    return "\n".join([*lines, *failure_lines(results)])


def failure_lines(results: Results) -> list[str]:
    lines = []
    failure_by_message = {failure.message: failure for failure in results.failures}
    for message, failure in failure_by_message.items():
        lines += [one_line(f"Failed: {failure.backend} {failure.case}"), *quoted_lines(message)]
    lines += [one_line(f"Sick runner: {finding}") for finding in results.sick]
    return lines


def fewest_sms_rows(curves: Curves) -> list[list[str]]:
    """A header of token counts, then two rows for each backend that was timed under limits on SMs."""
    fewest = {(found.backend, found.tokens): found for found in curves.fewest_sms()}
    sizes = sorted({tokens for _, tokens in fewest})
    rows = [["tokens", *map(str, sizes)]]
    for backend in dict.fromkeys(backend for backend, _ in fewest):
        own = [fewest.get((backend, tokens)) for tokens in sizes]
        rows.append([f"{backend}: best us", *(figure(found.best_us if found else None) for found in own)])
        counts = [str(found.sms or "no limit") if found else "-" for found in own]
        rows.append([f"{backend}: fewest SMs within {NEAR_BEST_PERCENT}%", *counts])
    return rows


def _beside(measurement: Measurement) -> str | None:
    """A percentile against its median, or an overlap against each part alone."""
    time_us, beside_us = median(measurement.launches_us), measurement.beside_us or {}
    name = f"{measurement.backend} {measurement.case}"
    if "median" in beside_us:
        median_us = beside_us["median"]
        return f"{name}: {figure(time_us)} us is {time_us / median_us:.2f} times the median of {figure(median_us)} us."
    if beside_us.keys() >= {"call", "gemm"}:
        call_us, gemm_us = beside_us["call"], beside_us["gemm"]
        shorter_us = min(call_us, gemm_us)
        # Together they may take longer than one after the other, or by noise less than the longer alone.
        hidden = min(max(call_us + gemm_us - time_us, 0), shorter_us) / shorter_us
        return (
            f"{name}: {figure(time_us)} us together; alone, the call takes {figure(call_us)} us and the GEMM"
            f" {figure(gemm_us)} us, so {hidden:.0%} of the shorter is hidden."
        )
    return None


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
