"""Reads recorded routing: one token a line (CSV) or a row (.npy), holding the ids of the experts it chose."""

import math
import re
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

import numpy as np

from ep.contract.errors import InputError

MAX_FILE_BYTES = 1 << 30
MAX_LINE_CHARS = 1 << 16
MAX_EXPERT_ID = 2**31 - 1

_LEAST_NUMBERED_ROWS = 32  # fewer may count upwards by design, as a round-robin routing does
_COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's #REF!
_LIST = re.compile(r"(?<!\w)\[([-\d\s,.]*)\]")  # as Python and numpy print one
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# Headings of columns that describe the token, as a dataframe's index does, and hold no expert id.
_NOT_AN_ID = re.compile(
    r"|unnamed.*|index|row|(token|layer|rank|step|seq|request)([ _-]?(id|idx|index))?|pos(ition)?"
    r"|.*(weight|score|prob|note|comment|remark|text).*",
    re.IGNORECASE,
)


def read_routing(path: str | Path) -> np.ndarray:
    """Expert ids as int32 [tokens, top_k]. An id of -1 is an unused slot."""
    path = Path(path)
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"larger than {MAX_FILE_BYTES >> 30} GiB; a sample of the tokens is enough")
        if path.suffix.lower() == ".npy":
            ids = _read_array(path)
        else:
            with path.open(encoding="utf-8-sig") as file:
                ids = _read_table(file)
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
        raise InputError(f"{path}: {error}") from error
    return np.array(ids, np.int32)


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
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            raise InputError(f"line {number} is longer than {MAX_LINE_CHARS:,} characters; write one token a line")
        yield number, line.rstrip("\n").replace("\N{MINUS SIGN}", "-")


def _separator(line: str) -> str | None:
    """The comma comes last, since beside another separator it is a decimal mark. None is white space."""
    return next((mark for mark in ";|\t," if mark in line.strip()), None)


def _cells(line: str, separator: str | None) -> list[str]:
    cells = [cell.strip().strip("\"'").strip() for cell in line.split(separator)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _is_numbered_header(cells: list[str]) -> bool:
    """A dataframe saved with its index and its default headings."""
    numbered = len(cells) > 2 and cells[1:] == [str(slot) for slot in range(len(cells) - 1)]
    return numbered and bool(_NOT_AN_ID.fullmatch(cells[0]))


def _is_text(cells: list[str]) -> bool:
    """A title or a header, as opposed to a first token with a typing error."""
    numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells if cell]
    return 2 * sum(numeric) < len(numeric) + (not numeric[0])


def _other_columns(preamble: Iterable[str], separator: str | None, width: int) -> set[int]:
    """Columns without ids, going by the lines above the data that name every column."""
    others: set[int] = set()
    for line in preamble:
        names = _cells(line.lstrip("# "), separator)
        named = names[1:] and all(name and not _NUMBER.fullmatch(name) for name in names[1:])
        if len(names) >= width and (named or _is_numbered_header(names)):
            others |= {column for column, name in enumerate(names) if _NOT_AN_ID.fullmatch(name)}
    return others


def _read_table(file: TextIO) -> np.ndarray:
    values = array("i")
    preamble: deque[str] = deque(maxlen=16)
    columns: list[int] = []
    skipped: set[int] = set()
    for number, line in _lines(file):
        comment = bool(_COMMENT.match(line))
        lists = [] if comment else _LIST.findall(line)
        if len(lists) > 1:
            raise InputError(f"line {number} has {len(lists)} lists; write one token a line, with its ids only")
        text = lists[0] if lists else line
        separator = _separator(text)
        cells = _cells(text, separator)
        if not cells or (columns and (comment or line in preamble)):
            continue
        if not columns:
            if comment or _is_text(cells) or (_is_numbered_header(cells) and not lists):
                preamble.append(line)
                continue
            skipped = set() if lists else _other_columns(preamble, separator, len(cells))
            columns = [column for column, cell in enumerate(cells) if cell and column not in skipped]
            if not columns:
                raise InputError(f"line {number}: going by the header, no column holds expert ids")
        filled = [column for column, cell in enumerate(cells) if cell and column not in skipped]
        if filled != columns:
            raise InputError(
                f"line {number} has {len(filled)} values where earlier lines have {len(columns)} expert ids;"
                " write -1 for an unused slot"
            )
        values.extend([_expert_id(cells[column], separator, number) for column in columns])
    ids = np.frombuffer(values, np.intc).reshape(-1, len(columns) or 1)
    if len(ids) >= _LEAST_NUMBERED_ROWS and (np.diff(ids[:, 0]) == 1).all() and ids[-1, 0] > ids[:, 1:].max(initial=0):
        raise InputError("the first column numbers the lines; remove it, or give it the heading 'token'")
    return ids


def _expert_id(cell: str, separator: str | None, number: int) -> int:
    if len(cell) < 10 and cell.isdecimal():
        return int(cell)
    if separator in (";", "\t") and _THOUSANDS.fullmatch(cell):
        raise InputError(f"line {number}: {cell!r} may have a decimal mark or a thousands mark; write plain integers")
    # numpy.savetxt and spreadsheets write 3 as 3.0e+00, 3.00 or 3,00
    value = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.nan
    if not (value.is_integer() and -1 <= value <= MAX_EXPERT_ID):
        raise InputError(f"line {number}: {cell[:40]!r} is neither an expert id nor -1")
    return int(value)
