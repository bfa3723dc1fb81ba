"""Timings in a table or a log of the user's own form, as [tool.ep.mappings.NAME] describes it."""

import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ep import tables
from ep.contract.errors import InputError
from ep.perf.importers import csv_table, match_lines
from ep.perf.importers.csv_table import BANDWIDTH, Cells, Header, column_name
from ep.perf.importers.launches import Part
from ep.perf.importers.log_lines import log_lines, with_plain_spaces
from ep.settings import ImportMapping

PATTERN_SECONDS = 5  # and one more for each megabyte of the log

Rows = list[tuple[str, Cells]]  # each with its place, for messages


def find_mapped_header(text: str, mapping: ImportMapping, source: str) -> Header:
    header = csv_table.find_header(text, _columns(mapping)) or csv_table.find_header(text, _time_columns(mapping))
    if header is None:
        raise InputError(f"{source} has no header with the mapping's columns: {', '.join(_columns(mapping))}")
    return header


def read_mapped_table(
    text: str, header: Header, mapping: ImportMapping, *, source: str, where: Mapping[str, str]
) -> list[Part]:
    csv_table.require_columns(header, [*_columns(mapping), *map(column_name, where)], source)
    return _parts(list(csv_table.table_rows(text, header, source)), mapping, source=source, where=where)


def read_mapped_log(text: str, mapping: ImportMapping, *, source: str, where: Mapping[str, str]) -> list[Part]:
    """A match with a time is a row. One without states settings, which hold for the rows after it."""
    groups = {column_name(group) for pattern in mapping.patterns for group in re.compile(pattern).groupindex}
    for name in (*_columns(mapping), *map(column_name, where)):
        if name not in groups:
            raise InputError(f"no pattern of the mapping has the group (?P<{name}>...)")
    rows: Rows = []
    stated: Cells = {}
    for number, cells in _matches(text, mapping.patterns, source):
        if cells.keys() & _time_columns(mapping):
            rows.append((f"{source}, line {number}", stated | cells))
        else:
            stated |= cells
    return _parts(rows, mapping, source=source, where=where)


def check_same_ranks(parts: Sequence[Part]) -> None:
    """A log that is cut off, or is one node's, may lack the slowest rank."""
    ranks = {rank for part in parts for rank in part.ranks_seen}
    for part in parts:
        if part.ranks_seen and (missing := sorted(ranks - part.ranks_seen)):
            raise InputError(
                f"{part.source}: ranks missing for {part.timings[0].case}: {', '.join(missing[:20])}. "
                "Join the logs of nodes with --files-per-launch, or pass --allow-missing-ranks if cases differ in ranks"
            )


def _time_columns(mapping: ImportMapping) -> list[str]:
    return [column_name(column) for column in mapping.times.values()]


def _columns(mapping: ImportMapping) -> list[str]:
    others = (mapping.case, *mapping.swept, mapping.launch, mapping.rank, mapping.bytes)
    return [*_time_columns(mapping), *(column_name(column) for column in others if column)]


def _matches(text: str, patterns: Sequence[str], source: str) -> Iterator[tuple[int, Cells]]:
    seconds = PATTERN_SECONDS + len(text) // 10**6
    lines = [(line.number, line.text) for line in log_lines(with_plain_spaces(text))]
    request = json.dumps({"patterns": patterns, "lines": lines, "seconds": seconds + 5})
    command = [sys.executable, "-I", "-S", match_lines.__file__]
    try:
        finished = subprocess.run(command, input=request, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise InputError(
            f"the mapping's pattern took over {seconds} s on {source}. A repeat inside a repeat, as in (a+)+, does that"
        ) from None
    if finished.returncode:
        raise InputError(f"the mapping's pattern failed on {source}: {finished.stderr.strip()[-200:]}")
    for line in finished.stdout.splitlines():
        number, groups = json.loads(line)
        yield number, {column_name(name): value.strip() for name, value in groups.items()}


def _parts(rows: Rows, mapping: ImportMapping, *, source: str, where: Mapping[str, str]) -> list[Part]:
    times = dict(zip(mapping.times, _time_columns(mapping), strict=True))
    decimal_mark = tables.find_decimal_mark(row.get(column, "") for _, row in rows for column in times.values())
    samples = csv_table.Samples(source, decimal_mark, mapping.unit)
    counts: Counter[tuple[str, ...]] = Counter()
    for place, row in rows:
        if any(row.get(column_name(name)) != value for name, value in where.items()):
            continue
        for name, column in times.items():
            if column in row:  # a log may print each time on a line of its own
                cells = _standard_row(row, mapping, name=name, place=place) | {"time_us": row[column]}
                samples.add(cells, f"{place}, column {column}")
                counts[cells["case"], cells["launch"], cells.get("rank", "")] += 1
    parts = samples.parts()
    if not parts:
        cause = "no row matches --where" if rows else "the mapping finds no row in it"
        raise InputError(f"{source} has no results: {cause}")
    if unseen := [column for column in times.values() if not any(column in row for _, row in rows)]:
        raise InputError(f"{source}: no line gives {unseen[0]}. The log is cut off, or the pattern does not fit it")
    (case, *_), most = counts.most_common(1)[0]
    if most > 1:
        parts[0].notes.append(
            f"{case} is the median of {most} rows a launch. If they differ in a setting, list its column under sweep"
        )
    return parts


def _standard_row(row: Cells, mapping: ImportMapping, *, name: str, place: str) -> Cells:
    """The row under the headings of a plain CSV. Its other columns stay, since they may show a failure."""

    def cell(column: str) -> str:
        if not row.get(column_name(column)):
            raise InputError(f"{place}: there is no value for {column}")
        return _whole_if_possible(row[column_name(column)])

    case = [cell(mapping.case)] if mapping.case else []
    case += [name] if name else []
    case += [f"{column_name(column)}={cell(column)}" for column in mapping.swept]
    case += ["per_gb"] if mapping.unit == BANDWIDTH else []
    # These are figures, even under a heading such as "result".
    cells = {column: value for column, value in row.items() if column not in _time_columns(mapping)}
    for column in csv_table.UNIT_COLUMNS:
        unit = cells.pop(column, "").casefold().replace("\N{GREEK SMALL LETTER MU}", "u") or mapping.unit
        if unit != mapping.unit:
            raise InputError(f"{place}: {column} is {unit[:20]!r}, but the mapping's unit is {mapping.unit}")
    cells["case"] = "/".join(case)
    cells["launch"] = cell(mapping.launch) if mapping.launch else row.get("launch", "0")
    if mapping.rank:
        cells["rank"] = cell(mapping.rank)
    if mapping.bytes:
        cells["logical_bytes"] = row.get(column_name(mapping.bytes), "")
    return cells


def _whole_if_possible(cell: str) -> str:
    """A dataframe writes 128 as 128.0, and a spreadsheet 4096 as 4,096. Neither must rename the case."""
    cell = re.sub(r"^(\d+)[.,]00?$", r"\1", cell)
    if re.fullmatch(r"\d{1,3}([\s,]\d{3})+", cell):
        return re.sub(r"\D", "", cell)
    return cell
