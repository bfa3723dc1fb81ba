"""The tables that nccl-tests prints, in the column sets of its old and new releases."""

import re
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from ep.contract.errors import InputError
from ep.perf.importers.launches import Part, Timing, checked_time_us
from ep.perf.importers.log_lines import COUNT, NUMBER, Line, log_lines
from ep.perf.results import Failure

BACKEND = "nccl-tests"
UNNAMED = "collective"

PLACES = ("out_of_place", "in_place")

_CELLS = 4  # of each place: time, algbw, busbw and #wrong
_CELLS_WITH_ITERATIONS = 8  # and statistics of single iterations
# busbw is algbw times this, times (ranks - 1) / ranks.
_BUS_FACTORS = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "alltoall": 1}

_PROGRAM = re.compile(r"Collective test starting: \S{0,200}?(\w{1,40})_perf")
_DEVICE = re.compile(rf"# {{1,8}}Rank {{1,8}}({COUNT}) .{{0,200}}?(\S{{1,100}}) device\b")
_OMISSION = re.compile(r"(?i)^\W{0,40}(?:\.\.\.|\u2026)|\b(?:snip|omitted|truncated)\b")
_VERSION = re.compile(r"NCCL version (\d{1,3}\.\d{1,3}\.\d{1,3})")
_VERSION_CODE = re.compile(r"nccl-library=(\d)(\d\d)(\d\d)\b")
_FOOTER = re.compile(rf"# Out of bounds values {{0,8}}: ({COUNT})")
_ROW = re.compile(
    rf"(?<![\w.])({COUNT})\s+{COUNT}\s+((?:u?int|b?float|fp?)\d\w{{0,8}}|half|float|double|char|int)\b"
    r"(?:\s+(?!nan|inf)([a-z]{2,8})\b)?(.*)"
)
_CELL = re.compile(rf"-?(?:{NUMBER}|inf|nan)|N/A")
# With NCCL_DEBUG set, the library's messages land in the middle of a row, which goes on in a later line.
_DEBUG = re.compile(r"(\[[-\d :.]{8,30}\] )?(?<!\S)(\S{1,100}):\d{1,9}:\d{1,9} \[\d{1,3}\] ")
_GLUED_CELL = re.compile(r"N/A|-?[\d.]*")


@dataclass
class _Table:
    program: str = UNNAMED
    ranks: int = 0  # one more than the highest that is listed, since people shorten the list
    ranks_are_cut: bool = False  # the list ends in an ellipsis
    places: tuple[str, ...] = PLACES
    hosts: set[str] = field(default_factory=set)
    counts_wrong: bool = False  # old releases print the largest rounding error in that column instead
    width: int = 2 * _CELLS  # the fewest cells after the reduction that a whole row has
    has_header: bool = False
    rows: int = 0
    failed: bool = False


def nccl_timing(
    *, program: str, ranks: int, size_bytes: int, dtype: str, redop: str, place: str, time_us: float
) -> Timing:
    """A row's case is the same in the table and in the JSON report."""
    settings: dict[str, Any] = {"dtype": dtype, "size_bytes": size_bytes}
    if ranks:
        settings["ranks"] = ranks
    if redop not in ("", "none"):
        settings["redop"] = redop
    if place:
        settings["place"] = place
    return Timing(backend=BACKEND, name=program, time_us=time_us, settings=settings, logical_bytes=size_bytes)


def read_nccl_tests(text: str, part: Part, ranks: int | None = None) -> None:
    """`ranks` counts for a table whose list of ranks has lost its end."""
    if not any(mark in text for mark in ("busbw", "Avg bus bandwidth", "Collective test", "# nThread")):
        return
    table, unnamed_tables = _Table(), 0
    open_row: Line | None = None  # its cells may go on in a later line
    for line in log_lines(text):
        _read_version(line.text, part)
        content = _without_debug(line.text, table) if " NCCL " in line.text else line.text
        if row := _ROW.search(content):
            if open_row:
                break
            open_row = line._replace(text=row[0])
        elif open_row and content.strip() and all(map(_CELL.fullmatch, content.split()[:4])):
            open_row = open_row._replace(text=f"{open_row.text} {content}")
        elif table.ranks and not table.has_header and _OMISSION.search(content):
            table.ranks_are_cut = True
            continue
        elif "#" in content:
            table = _read_comment(content, table, part)
            continue
        else:
            continue
        if ranks and 0 < table.ranks <= ranks:
            table.ranks, table.ranks_are_cut = ranks, False
        if _read_row(open_row, table, part):
            open_row = None
            if table.rows == 1 and table.program == UNNAMED:
                unnamed_tables += 1
    if open_row:
        raise InputError(f"{part.source}, line {open_row.number}: the nccl-tests row is cut off")
    if table.rows:
        _mark_unfinished(part)
    if unnamed_tables > 1:
        part.notes.append(f"{part.source} has {unnamed_tables} tables that name no collective: equal rows were pooled")
    elif unnamed_tables:
        part.notes.append("this nccl-tests does not name its collective: keep different ones apart with --backend")


def _without_debug(text: str, table: _Table) -> str:
    """The line up to NCCL's message, which starts with a time stamp or a host name straight after the last cell."""
    found = _DEBUG.search(text)
    if not found:
        return text
    before = text[: found.start()]
    time_stamp, word = found.groups()
    if time_stamp or not before.strip() or word in table.hosts:
        return before
    # `word` is a cell with a host name glued to it.
    for index in range(len(word)):
        if word[index:] in table.hosts:
            return before + word[:index]
    return before + _GLUED_CELL.findall(word)[0]


def _read_version(text: str, part: Part) -> None:
    if found := _VERSION.search(text):
        part.software["nccl"] = found[1]
    elif found := _VERSION_CODE.search(text):
        part.software["nccl"] = ".".join(str(int(number)) for number in found.groups())


def _read_comment(text: str, table: _Table, part: Part) -> _Table:
    if table.rows and (_PROGRAM.search(text) or "# nThread" in text):
        _mark_unfinished(part)
        table = _Table()
    if found := _PROGRAM.search(text):
        return _Table(program=found[1])
    if found := _FOOTER.search(text):
        if int(found[1]) and not table.failed:
            part.crash = f"{part.source}: nccl-tests found wrong results ({found[1]} out of bounds)"
        return _Table()
    if "# Avg bus bandwidth" in text:
        return _Table()
    if found := _DEVICE.search(text):
        table.ranks = max(table.ranks, int(found[1]) + 1)
        table.ranks_are_cut = False
        table.hosts.add(found[2])
    elif places := tuple(place for place in PLACES if place.replace("_", "-") in text.split()):
        table.places = places
    elif "busbw" in text:
        table.has_header = True
        if text.count("busbw") > 1:
            table.places = PLACES
        elif len(table.places) > 1:
            table.places = ("",)  # one side, and no line says which
        table.counts_wrong = "#wrong" in text
        table.width = len(table.places) * (_CELLS_WITH_ITERATIONS if "i_min" in text else _CELLS)
        if "root" in text.split():
            table.width += 1
    return table


def _mark_unfinished(part: Part) -> None:
    part.crash = (
        f"{part.source}: a table ends before nccl-tests' closing lines, so the run was killed or the log is cut"
    )


def _read_row(line: Line, table: _Table, part: Part) -> bool:
    """False if the row is not whole yet."""
    size, dtype, redop, rest = _ROW.findall(line.text)[0]
    cells = list(takewhile(_CELL.fullmatch, rest.split()))
    if len(cells) < table.width:
        return False
    table.rows += 1
    if int(size) == 0:  # a size too small to split over the ranks: nothing was sent
        return True
    where = f"{part.source}, line {line.number}"
    cells = cells[len(cells) % 2 :]  # an odd cell at the front is the root
    per_place = len(cells) // len(table.places)
    for index, place in enumerate(table.places):
        time, algbw, busbw, wrong = cells[index * per_place :][:_CELLS]
        timing = nccl_timing(
            program=table.program,
            ranks=table.ranks,
            size_bytes=int(size),
            dtype=dtype,
            redop=redop,
            place=place,
            time_us=checked_time_us(float(time.replace("N/A", "nan")), where),
        )
        _check_rank_count(table, part, algbw=algbw, busbw=busbw)
        if table.counts_wrong and wrong != "N/A" and float(wrong) != 0:
            table.failed = True
            part.failures.append(Failure(backend=BACKEND, case=timing.case, message=f"{where}: {wrong} wrong values"))
        else:
            part.timings.append(timing)
    return True


def _check_rank_count(table: _Table, part: Part, *, algbw: str, busbw: str) -> None:
    """Either sign alone has innocent causes: an ellipsis for NCCL's messages, or a fork's own bus bandwidth."""
    more = _implies_more_ranks(table, algbw, busbw)
    if not (more or table.ranks_are_cut):
        return
    sign = "its bus bandwidth is that of more" if more else "the list ends in an ellipsis"
    message = f"{part.source} lists {table.ranks} ranks, but {sign}. If the list was shortened, pass --ranks"
    if more and table.ranks_are_cut:
        raise InputError(message)
    if message not in part.notes:
        part.notes.append(message)


def _implies_more_ranks(table: _Table, algbw: str, busbw: str) -> bool:
    if not table.ranks or table.program not in _BUS_FACTORS or "N/A" in (algbw, busbw):
        return False
    ratio = _BUS_FACTORS[table.program] * (table.ranks - 1) / table.ranks
    rounding = 0.05 + 0.001 * float(busbw)
    return float(busbw) > ratio * (float(algbw) + rounding) + rounding
