"""Routing files in which one field holds all of a token's ids: JSON Lines, and tables with the ids in one cell."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ep import tables
from ep.contract.errors import InputError

LAYER_HEADING = re.compile(r"(moe[ _-]?)?layer([ _-]?(id|idx|index|num|number|no|name))?", re.IGNORECASE)
EXPERT_HEADING = re.compile(r"(logical[ _-]?)?expert([ _-]?(id|idx|index))?|id", re.IGNORECASE)
TOKEN_HEADING = re.compile(r"token([ _-]?(id|idx|index|pos|position))?|pos(ition)?", re.IGNORECASE)
LOAD_HEADING = re.compile(
    r".*(count|load|freq|hits|usage|activations|selections|per[ _-]?expert).*|((num|n|total)[ _-]?)?tokens",
    re.IGNORECASE,
)
# Headings of columns that describe the token, as a dataframe's index does, and hold no expert id.
NOT_AN_ID = re.compile(
    r"|unnamed.*|index|row|(rank|step|seq|req|request|batch|sample|prompt|slot|iteration)([ _-]?(id|idx|index))?"
    r"|k|time(stamp)?|top[ _-]?k[ _-]?(rank|slot|pos)|.*(weight|score|prob|logit|note|comment|remark|text).*"
    rf"|{LAYER_HEADING.pattern}|{TOKEN_HEADING.pattern}",
    re.IGNORECASE,
)
LIST = re.compile(r"(?<!\w)\[([-\d\s,.]*)\]")  # as Python and numpy print one

_IDS_HEADING = re.compile(
    r"((routed|selected|chosen|top[ _-]?k)[ _-]?)?(expert[ _-]?)?(ids|idx|indices|experts)|top[ _-]?k", re.IGNORECASE
)
_NOT_A_LIST_OF_IDS = re.compile(r".*(layer|token|input|output|shape|weight|score|prob|logit).*", re.IGNORECASE)
_BETWEEN_IDS = re.compile(r"[\s,;|]+")


class LoadsTableError(InputError):
    """The file counts each expert's tokens, and so holds no ids."""

    def __init__(self, message: str = "it is a table of loads, not of expert ids; give it as loads:FILE") -> None:
        super().__init__(message)


class Token(NamedTuple):
    line: int
    layer: str  # empty where the file names none
    ids: list[int]


def json_tokens(lines: Iterable[tuple[int, str]]) -> Iterator[Token]:
    """Records without ids describe the run. They stand before the first token, or have a type of their own."""
    token_types: list[Any] = []
    for number, line in lines:
        if not line.strip("[] \t") or tables.is_comment(line):
            continue
        try:
            record = json.loads(line.strip().rstrip(","))
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"line {number} is cut off, or is not a JSON object; write one object a line")
        key = _key_of_ids(record, number)
        if key is None:
            if record.get("type") in token_types:
                raise InputError(f"line {number} has no list of expert ids, as earlier lines have")
            continue
        token_types = [record.get("type")]
        layer = next((str(value) for name, value in record.items() if LAYER_HEADING.fullmatch(name)), "")
        rows = record[key] if isinstance(record[key][0], list) else [record[key]]
        if len(rows) > 1 and not layer:
            raise InputError(f"line {number}: the lists in {key} could be tokens or layers; give each record its layer")
        for ids in rows:
            if not isinstance(ids, list) or not all(type(id_) in (int, float) and id_ % 1 == 0 for id_ in ids):
                raise InputError(f"line {number}: {key} must be a list of whole numbers")
            yield Token(number, layer, [int(id_) for id_ in ids])


def _key_of_ids(record: dict[str, Any], line: int) -> str | None:
    lists = [key for key, value in record.items() if isinstance(value, list) and value]
    keys = [key for key in lists if _IDS_HEADING.fullmatch(key)]
    if len(keys) != 1 and any(LOAD_HEADING.fullmatch(key) for key in lists):
        raise LoadsTableError()
    if not keys:
        keys = [key for key in lists if not _NOT_A_LIST_OF_IDS.fullmatch(key) and not isinstance(record[key][0], str)]
    if len(keys) > 1:
        raise InputError(f"line {line}: both {keys[0]} and {keys[1]} could hold the expert ids; keep one")
    return keys[0] if keys else None


@dataclass(frozen=True)
class IdsInOneCell:
    """The columns of a table such as `layer,expert_ids` over `1,"[0, 3]"` or `1,0 3`."""

    separator: str | None
    width: int
    ids: int
    layer: int | None

    @classmethod
    def find(cls, header: str, first_row: str) -> "IdsInOneCell | None":
        separator = tables.separator_of(header)
        headings = tables.split_line(header.lstrip("# ").rstrip(tables.SEPARATORS), separator)
        cells = _cells(first_row, separator)
        if len(headings) < 2 or len(cells) < len(headings) or any(cells[len(headings) :]):
            return None
        columns = [column for column, heading in enumerate(headings) if _IDS_HEADING.fullmatch(heading)]
        if not columns and LIST.search(first_row):
            columns = [column for column, heading in enumerate(headings) if not NOT_AN_ID.fullmatch(heading)]
        columns = [column for column in columns if len(_split(cells[column])) > 1]
        if len(columns) != 1:
            return None
        if LOAD_HEADING.fullmatch(headings[columns[0]]):
            raise LoadsTableError()
        return cls(separator, len(headings), columns[0], column_headed(LAYER_HEADING, headings))

    def read(self, line: str, number: int) -> tuple[str, list[str]]:
        """A row's layer, and the text of each id."""
        cells = _cells(line, self.separator)
        if any(cells[self.width :]):
            raise InputError(f"line {number} has {len(cells)} cells under {self.width} headings")
        cells += [""] * self.width
        return "" if self.layer is None else cells[self.layer], _split(cells[self.ids])


def column_headed(pattern: re.Pattern[str], headings: list[str]) -> int | None:
    return next((column for column, heading in enumerate(headings) if pattern.fullmatch(heading)), None)


def _cells(line: str, separator: str | None) -> list[str]:
    """A list is one cell, even without quotes."""
    glue = "|" if separator != "|" else " "
    return tables.split_line(LIST.sub(lambda found: glue.join(_split(found[1])), line), separator)


def _split(cell: str) -> list[str]:
    return [piece for piece in _BETWEEN_IDS.split(cell.strip("()")) if piece]
