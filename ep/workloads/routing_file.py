"""Reads recorded routing: one token a line (CSV) or a row (.npy), holding the ids of the experts it chose."""

import re
from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ep.contract.errors import InputError

MAX_FILE_BYTES = 1 << 30
MAX_EXPERT_ID = 2**31 - 1

_SEPARATOR = re.compile(r"[,;\t|]")
_NUMBER = re.compile(r"[-+]?\.?\d[\d.]*(e[-+]?\d+)?", re.IGNORECASE)
# Headings of columns that describe the token, as a dataframe's index does, and hold no expert id.
_NOT_AN_ID = re.compile(
    r"|#|unnamed.*|index|row|(token|layer|rank|step|seq|request)([ _-]?(id|idx|index))?|pos(ition)?"
    r"|.*(weight|score|prob).*",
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
            with path.open(encoding="utf-8-sig") as lines:
                ids = _read_table(lines)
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


def _cells(line: str) -> list[str]:
    cells = _SEPARATOR.split(line) if _SEPARATOR.search(line) else line.split()
    return [cell.strip().strip("\"'[]").strip().replace("\N{MINUS SIGN}", "-") for cell in cells]


def _read_table(lines: Iterable[str]) -> np.ndarray:
    values = array("q")
    header: list[str] = []
    columns: list[int] = []
    skipped: set[int] = set()
    for number, line in enumerate(lines, 1):
        cells = _cells(line)
        if not any(cells) or (columns and (line.startswith("#") or cells == header)):
            continue
        if not columns:
            numeric = [bool(_NUMBER.fullmatch(cell)) for cell in cells if cell]
            if line.startswith("#") or 2 * sum(numeric) <= len(numeric):
                header = cells  # a title or the header; the last one before the data names the columns
                continue
            if not cells[0] and cells[1:] == [str(slot) for slot in range(len(cells) - 1)] and not header:
                header = cells  # a dataframe saved with its index and default headings
                continue
            if len(header) == len(cells) and all(header[1:]):
                skipped = {column for column, name in enumerate(header) if _NOT_AN_ID.fullmatch(name)}
            columns = [column for column, cell in enumerate(cells) if cell and column not in skipped]
            if not columns:
                raise InputError(f"line {number}: no column of {header} holds expert ids")
        filled = [column for column, cell in enumerate(cells) if cell and column not in skipped]
        if filled != columns:
            raise InputError(
                f"line {number} has {len(filled)} values where earlier lines have {len(columns)} expert ids;"
                " write -1 for an unused slot"
            )
        values.extend([_expert_id(cells[column], number) for column in columns])
    return np.array(values, np.int64).reshape(-1, len(columns) or 1)


def _expert_id(cell: str, number: int) -> int:
    try:
        value = float(cell)  # numpy.savetxt and spreadsheets write 3 as 3.0e+00 or 3.00
    except ValueError:
        value = float("nan")
    if not (value.is_integer() and -1 <= value <= MAX_EXPERT_ID):
        raise InputError(f"line {number}: {cell[:40]!r} is neither an expert id nor -1")
    return int(value)
