"""Timings in a CSV with the columns case, launch and time_us."""

import io
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, zip_longest
from statistics import median

from ep import tables
from ep.contract.errors import InputError
from ep.perf.importers.launches import (
    GIGABYTE,
    MICROSECONDS,
    UNKNOWN_BACKEND,
    Part,
    Timing,
    checked_time_us,
    gigabyte_us,
)
from ep.perf.results import Failure, Key

COLUMNS = ("case", "launch", "time_us")
BANDWIDTH = "gb/s"  # the one unit that is not of time
HEADER_WITHIN_LINES = 100
_HEADER_WITHIN_CHARS = 100_000
_MAX_BYTES = 10**18
# Rows that differ in one of these are different experiments. Pooling them would pass for noise.
_EXPERIMENT_COLUMNS = (
    "arm", "branch", "build", "campaign", "commit", "config", "dtype", "gpu", "hidden", "phase", "runner", "sha",
    "tokens", "variant", "version",
)  # fmt: skip
# Columns that say how a row's run went. A prefix does not matter, as in is_correct or num_errors.
_PREFIX = re.compile(r"^(?:is|has|all|num|n|test|job|check)_")
_STATUS_COLUMNS = ("status", "state", "result", "outcome", "pass", "correctness")
_CHECK_COLUMNS = ("check", "validation", "verification")  # false here may mean that checking was off
_SUCCESS_COLUMNS = ("passed", "ok", "correct", "success", "succeeded", "valid", "verified", "allclose")
_FAILURE_COLUMNS = (
    "failed", "failures", "wrong", "errors", "error_count", "mismatches", "exception", "exit_code", "exitcode",
    "exit_status", "return_code", "returncode",
)  # fmt: skip
_FAILED_WORDS = (
    "fail", "error", "false", "wrong", "incorrect", "invalid", "mismatch", "timeout", "timed out", "killed", "crash",
    "cancel", "abort", "oom", "out of memory",
)  # fmt: skip
_NO = ("no", "n", "0", "0.0")
_NO_FAILURE = ("", "no", "n", "false", "none", "null", "nan", "na", "n/a", "-", "ok", "success")
UNIT_COLUMNS = ("unit", "units", "time_unit", "time_units")
_OTHER_TIME_UNIT = re.compile(r"[mn]?s|[mn]?secs?|(?:milli|nano)?seconds?|millis|nanos|min(?:ute)?s?|cycles?")
_SUMMARY_ROWS = ("total", "grand total", "sum", "average", "mean")

Cells = dict[str, str]  # one row, by column name


@dataclass
class Header:
    line: int
    separator: str
    names: list[str]


def find_header(text: str, columns: Collection[str] = COLUMNS) -> Header | None:
    """The first line that names at least two of the columns, or the only one. Titles may stand above it."""
    lines = io.StringIO(text[:_HEADER_WITHIN_CHARS], newline=None)
    for number, line in enumerate(islice(lines, HEADER_WITHIN_LINES), 1):
        for separator in tables.SEPARATORS:
            names = [column_name(cell) for cell in tables.split_line(line, separator)]
            if len(names) > 1 and len(set(columns) & set(names)) >= min(len(columns), 2):
                return Header(number, separator, names)
    return None


def is_row(text: str, header: Header) -> bool:
    """False for a title, a comment, or other output of the job that went into the same file."""
    return not text.startswith("#") and text.count(header.separator) >= len(header.names) - 1


def require_columns(header: Header, names: Collection[str], source: str) -> None:
    for name in names:
        if header.names.count(name) != 1:
            count = "more than one" if name in header.names else "no"
            raise InputError(f"{source} has {count} column {name!r}. Its columns are: {', '.join(header.names)}")


def read_csv_table(text: str, header: Header, *, source: str, where: Mapping[str, str]) -> list[Part]:
    """One part for each launch. The rows of a case in a launch are samples, and give their median."""
    where = {column_name(name): value for name, value in where.items()}
    require_columns(header, (*COLUMNS, *where), source)
    decimal_mark = tables.find_decimal_mark(row["time_us"] for _, row in table_rows(text, header, source))
    samples = Samples(source, decimal_mark)
    for place, row in table_rows(text, header, source):
        if all(row[name] == value for name, value in where.items()):
            samples.add(row, place)
    if parts := samples.parts():
        return parts
    if where:
        wanted = " and ".join(f"{name}={value}" for name, value in where.items())
        raise InputError(f"{source} has no results: no row has {wanted}")
    raise InputError(f"{source} has no results: it is only a header")


class Samples:
    """The rows of one file, sorted by launch, case and rank."""

    def __init__(self, source: str, decimal_mark: str | None, unit: str = "us") -> None:
        self._source = source
        self._unit = unit  # of the cells under time_us
        self._decimal_mark = decimal_mark
        self._times_us: dict[tuple[str, Key], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._logical_bytes: dict[Key, int] = {}
        self._experiments: dict[Key, Cells] = {}  # each case's first row
        self._summary_places: dict[Key, list[str]] = defaultdict(list)
        self._failures: dict[Key, Failure] = {}

    def add(self, row: Cells, place: str) -> None:
        backend, case = row.get("backend") or UNKNOWN_BACKEND, row["case"]
        key = (backend, case)
        _check_unambiguous(row, place)
        if case and (column := _failing_column(row)):
            message = f"{place}: {column} is {row[column][:200]!r}"
            self._failures.setdefault(key, Failure(backend=backend, case=case, message=message))
            return
        for name in COLUMNS:
            if not row[name]:
                raise InputError(f"{place}: {name} is empty")
        if "\N{REPLACEMENT CHARACTER}" in backend + case:
            raise InputError(f"{place}: the name is not UTF-8 text. Save the file as UTF-8")
        if case.casefold() in _SUMMARY_ROWS:
            self._summary_places[key].append(place)
        _check_same_experiment(self._experiments.setdefault(key, row), row, place)
        time_us = _time_us(row["time_us"], self._unit, self._decimal_mark, place)
        self._times_us[row["launch"], key][row.get("rank", "")].append(time_us)
        if self._unit == BANDWIDTH:
            self._logical_bytes[key] = GIGABYTE
        elif cell := row.get("logical_bytes"):
            size = _logical_bytes(cell, self._decimal_mark, place)
            self._logical_bytes[key] = max(self._logical_bytes.get(key, 0), size)

    def parts(self) -> list[Part]:
        passed = {
            (launch, key): by_rank for (launch, key), by_rank in self._times_us.items() if key not in self._failures
        }
        # A real case of such a name has a row for each launch.
        for (_, case), places in self._summary_places.items():
            launches_of_others = {launch for launch, (_, other) in passed if other != case}
            if len(places) == 1 and len(launches_of_others) > 1:
                raise InputError(f"{places[0]}: the row {case!r} sums up the others and is no case. Delete it")
        ranks: dict[Key, set[str]] = defaultdict(set)
        for (_, key), by_rank in passed.items():
            ranks[key].update(by_rank)

        parts = []
        if self._failures:
            parts.append(Part(source=self._source, failures=list(self._failures.values())))
        for (launch, key), by_rank in passed.items():
            backend, case = key
            if missing := sorted(ranks[key] - by_rank.keys()):
                listed = ", ".join(missing[:20])
                raise InputError(f"{self._source}: ranks missing for {case!r} in launch {launch}: {listed}")
            slowest_us = max(median(times_us) for times_us in by_rank.values())
            timing = Timing(backend=backend, name=case, time_us=slowest_us, logical_bytes=self._logical_bytes.get(key))
            parts.append(Part(source=self._source, timings=[timing], ranks_seen=frozenset(by_rank) - {""}))
        return parts


def table_rows(text: str, header: Header, source: str) -> Iterator[tuple[str, Cells]]:
    """Each row under the header, with its place for messages."""
    lines = islice(io.StringIO(text, newline=None), header.line, None)
    width = len(header.names)
    try:
        for line, cells in tables.read_rows(lines, header.separator, first_line=header.line + 1):
            if tables.is_comment(cells[0]) and not any(cells[1:]):
                continue
            if any(cells[width:]):
                raise InputError(
                    f"line {line} has {len(cells)} cells under {width} columns. Quote a cell with a separator"
                )
            row = dict(zip_longest(header.names, cells[:width], fillvalue=""))
            # Files joined with cat repeat their header, and each numbers its launches from the start.
            if column_name(cells[-1]) in ("", header.names[-1]) and list(map(column_name, row.values())) == list(row):
                raise InputError(
                    f"line {line} repeats the header. Give the files apart, or their launches would be mixed"
                )
            yield f"{source}, line {line}", row
    except InputError as error:
        raise InputError(f"{source}, {error}") from None


def column_name(cell: str) -> str:
    """Time (us), TIME_US and time-us are one name."""
    words = re.findall(r"[^\W_]+", cell.casefold().replace("\N{GREEK SMALL LETTER MU}", "u"))
    return "_".join(words)


def _check_unambiguous(row: Cells, place: str) -> None:
    for name, cell in row.items():
        if name in UNIT_COLUMNS and _OTHER_TIME_UNIT.fullmatch(cell.casefold()):
            raise InputError(
                f"{place}: {name} is {cell!r}, but time_us means microseconds. "
                f"Convert the times if they are in {cell}, and remove the column {name}"
            )
        if _status_code(name, cell) == 1:
            raise InputError(
                f"{place}: a {name} of 1 could mean success or failure. Name the column exit_code or passed"
            )


def _status_code(column: str, cell: str) -> int | None:
    """Only under "status": a number under "result" or "pass" may be a figure or a count."""
    code = re.fullmatch(r"(-?\d{1,18})(?:[.,]0)?", cell)
    return int(code[1]) if code and _PREFIX.sub("", column) in ("status", "status_code") else None


def _failing_column(row: Cells) -> str | None:
    return next((name for name, cell in row.items() if _shows_failure(name, cell.casefold())), None)


def _shows_failure(column: str, cell: str) -> bool:
    if (code := _status_code(column, cell)) is not None:
        return code not in (0, 200)  # success as an exit status, and in HTTP
    column = "returncode" if column == "rc" else _PREFIX.sub("", column)  # num_rc counts connections
    if column in _STATUS_COLUMNS:
        return cell.startswith(_FAILED_WORDS)
    if column in _CHECK_COLUMNS:
        return cell != "false" and cell.startswith(_FAILED_WORDS)
    if column in _SUCCESS_COLUMNS:
        return cell in _NO or cell.startswith(_FAILED_WORDS)
    if column not in (*_FAILURE_COLUMNS, "error", "error_message"):
        return False
    if tables.read_number(cell, ".") is None and tables.read_number(cell, ",") is None:
        return cell not in _NO_FAILURE
    # A count of errors is a whole number, and a number under "error" is a distance from the right result.
    return column != "error" and bool(re.fullmatch(r"-?[1-9]\d{0,17}(?:[.,]0)?", cell))


def _check_same_experiment(first: Cells, row: Cells, place: str) -> None:
    for name, value in row.items():
        if name in _EXPERIMENT_COLUMNS and value != first[name]:
            raise InputError(
                f"{place}: case {row['case']!r} has rows of {name} {first[name]!r} and of {name} {value!r}. "
                f"Choose one with --where {name}=VALUE"
            )


def _time_us(cell: str, unit: str, decimal_mark: str | None, place: str) -> float:
    if decimal_mark is None and tables.could_be_thousands(cell, ","):
        raise InputError(
            f"{place}: the comma in {cell!r} could mark decimals or thousands. Write the time with a point"
        )
    decimal_mark = decimal_mark or "."
    number = tables.read_number(cell, decimal_mark)
    if number is None:
        raise InputError(f"{place}: time_us must be a number such as 12{decimal_mark}5, got {cell[:40]!r}")
    if unit == BANDWIDTH:
        return gigabyte_us(number, place)
    return checked_time_us(number * MICROSECONDS[unit], place)


def _logical_bytes(cell: str, decimal_mark: str | None, place: str) -> int:
    """A dataframe writes 4096 as 4096.0, and a spreadsheet may write 4,096."""
    ambiguous = decimal_mark is None and any(tables.could_be_thousands(cell, mark) for mark in ",.")
    size = tables.read_number(cell, decimal_mark or ".")
    if ambiguous or size is None or not size.is_integer() or not 0 <= size < _MAX_BYTES:
        raise InputError(f"{place}: logical_bytes must be a whole number such as 4096, got {cell[:40]!r}")
    return int(size)
