"""Reads recorded routing: one token a line (CSV, JSON Lines) or a row (.npy), with the ids of the experts it chose."""

import re
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from ep import tables
from ep.contract.errors import InputError
from ep.workloads.routing_records import (
    EXPERT_HEADING,
    LAYER_HEADING,
    LIST,
    LOAD_HEADING,
    NOT_AN_ID,
    TOKEN_HEADING,
    IdsInOneCell,
    LoadsTableError,
    Token,
    column_headed,
    json_tokens,
)

MAX_FILE_BYTES = 1 << 30
MAX_LINE_CHARS = 1 << 16
MAX_EXPERT_ID = 2**31 - 1
MAX_LAYERS = 1024

_LEAST_NUMBERED_ROWS = 32  # fewer may count upwards by design, as a round-robin routing does
_LEAST_COUNTED_EXPERTS = 8
_MOST_HEADER_LINES = 16
_JSON_OBJECT = re.compile(r'\s*\[?\s*\{\s*("|$)')
_LAYER_TITLE = re.compile(r"\W*layer[ _:=]*(\d{1,9})\W*", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Recording:
    ids: np.ndarray  # int32 [tokens, top_k] of all layers. An id of -1 is an unused slot.
    layers: list[str] = field(default_factory=list)  # their names, if the file has any
    layer_of: np.ndarray | None = None  # for each token, an index into `layers`

    def least_balanced_layer(self) -> tuple[np.ndarray, str | None]:
        """Its ids, and its name if there are others. An exchange serves one layer, and a pool hides their skew."""
        if self.layer_of is None or len(self.layers) < 2:
            return self.ids, None

        def busiest_share(layer: int) -> float:
            ids = self.ids[self.layer_of == layer]
            _, loads = np.unique(ids[ids >= 0], return_counts=True)
            return float(loads.max(initial=0) / max(loads.sum(), 1))

        # A few tokens are always unbalanced, as those of a layer in which the recording stopped.
        tokens = np.bincount(self.layer_of)
        layer = max(np.flatnonzero(2 * tokens >= np.median(tokens)).tolist(), key=busiest_share)
        return self.ids[self.layer_of == layer], self.layers[layer]


def read_routing(path: str | Path) -> np.ndarray:
    """Every token of the file, as int32 [tokens, top_k]. An id of -1 is an unused slot."""
    return read_recording(path).ids


def read_recording(path: str | Path) -> Recording:
    path = Path(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"larger than {MAX_FILE_BYTES >> 30} GiB; a sample of the tokens is enough")
        if path.suffix.lower() == ".npy":
            recording = Recording(_read_array(path))
        else:
            with path.open(encoding="utf-8-sig") as file:
                recording = _read_text(file)
        ids = recording.ids
        if ids.size == 0:
            raise InputError("holds no expert ids")
        wrong = np.argwhere((ids < -1) | (ids > MAX_EXPERT_ID))
        if len(wrong):
            token, slot = wrong[0]
            raise InputError(f"token {token}, slot {slot}: {ids[token, slot]} is neither an expert id nor -1")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save the ids as UTF-8 CSV, or as .npy") from error
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error
    return Recording(np.array(ids, np.int32), recording.layers, recording.layer_of)


def _read_array(path: Path) -> np.ndarray:
    try:
        # Mapped, so that a header which claims terabytes allocates nothing. Object arrays (pickles) cannot be mapped.
        ids = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(f"not a complete .npy array of integers ({error})") from error
    if ids.dtype.kind not in "iu" or ids.ndim not in (2, 3):
        raise InputError(f"wanted integers shaped [tokens, top_k], got {ids.dtype} shaped {list(ids.shape)}")
    return ids.reshape(-1, ids.shape[-1]) if ids.size else ids


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    number = 0
    while line := file.readline(MAX_LINE_CHARS + 1):
        number += 1
        if len(line) > MAX_LINE_CHARS:
            raise InputError(f"line {number} is longer than {MAX_LINE_CHARS:,} characters; write one token a line")
        yield number, line.rstrip("\n").replace("\N{MINUS SIGN}", "-")


def _cells(text: str, separator: str | None) -> list[str]:
    cells = [cell.strip("\"' ") for cell in tables.split_line(text, separator)]
    while cells and not cells[-1]:
        cells.pop()
    if len(cells) == 1 and separator:  # a spreadsheet that held each line in one cell has quoted it whole
        return [cell.strip("\"' ") for cell in cells[0].split(separator)]
    return cells


def _is_numbered_header(cells: list[str]) -> bool:
    """A dataframe saved with its index and its default headings."""
    index, *headings = cells
    default_headings = [str(slot) for slot in range(len(headings))]
    return len(headings) > 1 and headings == default_headings and bool(NOT_AN_ID.fullmatch(index))


def _is_text(cells: list[str]) -> bool:
    """A title or a header, as opposed to a first token with a typing error."""
    filled = [cell for cell in cells if cell]
    numbers = sum(tables.is_number(cell) for cell in filled)
    words = len(filled) - numbers
    if words == numbers:
        return not filled or not tables.is_number(filled[0])  # "layer 3" is a title, and "3,x" is a token
    return words > numbers


def _read_text(file: TextIO) -> Recording:
    lines = _lines(file)
    first = list(islice(lines, _MOST_HEADER_LINES))
    is_json = any(_JSON_OBJECT.match(line) for _, line in first)
    tokens = json_tokens(chain(first, lines)) if is_json else _join_slots(_table_tokens(chain(first, lines)))
    values, layer_of = array("i"), array("i")
    layers: dict[str, int] = {}
    top_k = 0
    for token in tokens:
        top_k = top_k or len(token.ids)
        if len(token.ids) != top_k:
            raise _ragged(token.line, len(token.ids), top_k)
        try:
            values.extend(token.ids)
        except OverflowError:
            raise InputError(f"line {token.line} has a number that is neither an expert id nor -1") from None
        layer_of.append(layers.setdefault(token.layer, len(layers)))
        if len(layers) > MAX_LAYERS:
            raise InputError(f"it has more than {MAX_LAYERS:,} layers")
    ids = np.frombuffer(values, np.intc).reshape(-1, top_k or 1)
    if _is_experts_and_counts(ids):
        raise LoadsTableError()
    if _first_column_numbers_lines(ids):
        raise InputError("the first column numbers the lines; remove it, or give it the heading 'token'")
    return Recording(ids, list(layers), np.frombuffer(layer_of, np.intc))


def _ragged(line: int, values: int, top_k: int) -> InputError:
    return InputError(
        f"line {line} has {values} values where earlier lines have {top_k} expert ids; write -1 for an unused slot"
    )


@dataclass
class _Columns:
    skipped: set[int] = field(default_factory=set)
    layer: int | None = None
    token: int | None = None


def _columns(header_lines: Iterable[str], separator: str | None, width: int) -> _Columns:
    """Going by those lines above the data that name every column. The first heading may be empty."""
    columns = _Columns()
    for line in header_lines:
        headings = _cells(line.lstrip("# "), separator)
        if len(headings) == width == 1 and " " not in headings[0] and LOAD_HEADING.fullmatch(headings[0]):
            raise LoadsTableError()
        if len(headings) < max(width, 2):
            continue
        all_named = all(heading and not tables.is_number(heading) for heading in headings[1:])
        if not (all_named or _is_numbered_header(headings)):
            continue
        columns.skipped |= {column for column, heading in enumerate(headings) if NOT_AN_ID.fullmatch(heading)}
        if len(headings) > width and separator is None:  # a title, whose words are no headings
            continue
        rest = {column: heading for column, heading in enumerate(headings) if column not in columns.skipped}
        counts = {column for column, heading in rest.items() if LOAD_HEADING.fullmatch(heading)}
        if counts and (len(counts) == len(rest) or any(map(EXPERT_HEADING.fullmatch, rest.values()))):
            raise LoadsTableError()
        columns.skipped |= counts
        if columns.layer is None:
            columns.layer = column_headed(LAYER_HEADING, headings)
        if columns.token is None:
            columns.token = column_headed(TOKEN_HEADING, headings)
    return columns


def _table_tokens(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[Token, str | None]]:
    """Each row, and the token that it names if it may be just one slot of that token."""
    header_lines: deque[str] = deque(maxlen=_MOST_HEADER_LINES)
    id_columns: list[int] = []  # known from the first token on
    columns = _Columns()
    one_cell: IdsInOneCell | None = None
    layer = ""
    for number, line in lines:
        started = bool(id_columns or one_cell)
        if title := _LAYER_TITLE.fullmatch(line):
            layer = title[1]
            continue
        if tables.is_comment(line):
            if not started:
                header_lines.append(line)
            continue
        if line in header_lines or not line.strip(tables.SEPARATORS + ' "'):  # files joined with cat repeat headers
            continue
        if not started:
            one_cell = next(filter(None, (IdsInOneCell.find(header, line) for header in header_lines)), None)
        if one_cell:
            named_layer, cells = one_cell.read(line, number)
            yield Token(number, named_layer or layer, [_expert_id(cell, None, number) for cell in cells]), None
            continue
        lists = LIST.findall(line)
        if len(lists) > 1:
            raise InputError(f"line {number} has {len(lists)} lists; write one token a line, with its ids only")
        if lists and not started and LOAD_HEADING.fullmatch(line.partition("[")[0]):
            raise LoadsTableError()
        text = lists[0] if lists else line
        separator = tables.separator_of(text)
        cells = _cells(text, separator)
        if not cells:
            continue
        if not started:
            if _is_text(cells) or (_is_numbered_header(cells) and not lists):
                header_lines.append(line)
                continue
            if not lists:
                columns = _columns(header_lines, separator, len(cells))
        filled = [column for column, cell in enumerate(cells) if cell and column not in columns.skipped]
        id_columns = id_columns or filled
        if not id_columns:
            raise InputError(f"line {number}: going by the header, no column holds expert ids")
        if filled != id_columns:
            raise _ragged(number, len(filled), len(id_columns))
        ids = [_expert_id(cells[column], separator, number) for column in id_columns]
        layer = _cell(cells, columns.layer) or layer  # a spreadsheet names a merged cell only once
        yield Token(number, layer, ids), _cell(cells, columns.token) if len(ids) == 1 else None


def _cell(cells: list[str], column: int | None) -> str | None:
    return cells[column] if column is not None and column < len(cells) else None


def _join_slots(rows: Iterable[tuple[Token, str | None]]) -> Iterator[Token]:
    """A table may have a row for each slot. Then the rows of a token stand together, and name it."""
    by_slot = None  # the first token decides, since in a top-1 routing equal ids of the vocabulary may meet
    for _, group in groupby(rows, lambda row: (row[0].layer, row[1] or row[0].line)):
        tokens = [token for token, _ in group]
        if by_slot is None:
            by_slot = len(tokens) > 1
        if by_slot:
            yield tokens[0]._replace(ids=[id_ for token in tokens for id_ in token.ids])
        else:
            yield from tokens


def _is_experts_and_counts(ids: np.ndarray) -> bool:
    """Two columns without a header: 0, 1, 2 and so on, beside numbers far too large to be those experts."""
    if ids.shape[1] != 2 or len(ids) < _LEAST_COUNTED_EXPERTS:
        return False
    return bool((ids[:, 0] == np.arange(len(ids))).all() and ids[:, 1].max() > 2 * len(ids))


def _first_column_numbers_lines(ids: np.ndarray) -> bool:
    """It counts upwards, and past every expert that the other columns name."""
    if len(ids) < _LEAST_NUMBERED_ROWS:
        return False
    first, others = ids[:, 0], ids[:, 1:]
    return bool((np.diff(first) == 1).all() and first[-1] > others.max(initial=0))


def _expert_id(cell: str, separator: str | None, line: int) -> int:
    if len(cell) < 10 and cell.isdecimal():
        return int(cell)
    # Semicolons and tabs come from spreadsheets, whose locale may set thousands apart with a point.
    point_is_ambiguous = separator in (";", "\t") and tables.could_be_thousands(cell, ".")
    if point_is_ambiguous or tables.could_be_thousands(cell, ","):
        raise InputError(f"line {line}: {cell!r} may have a decimal mark or a thousands mark; write plain integers")
    # numpy.savetxt and spreadsheets write 3 as 3.0e+00, 3.00 or 3,00
    value = tables.read_number(cell, tables.find_decimal_mark([cell]) or ".")
    if value is None or not value.is_integer() or not -1 <= value <= MAX_EXPERT_ID:
        raise InputError(f"line {line}: {cell[:40]!r} is neither an expert id nor -1")
    return int(value)
