"""Reads recorded loads: how many tokens each expert got, in one layer or in several."""

import json
import re
from pathlib import Path

import numpy as np

from ep import tables
from ep.contract.errors import InputError
from ep.files import MAX_BYTES, read_bytes
from ep.workloads.model_config import MAX_EXPERTS
from ep.workloads.routing_records import EXPERT_HEADING, LAYER_HEADING, LOAD_HEADING

_MAX_LAYERS = 1024
_JSON_KEYS = ("tokens_per_expert", "logical_count", "loads")  # the first is that of `ep explain --json`
_INDEX_HEADING = re.compile(r"|unnamed.*|index", re.IGNORECASE)  # a dataframe's


def read_loads(path: str | Path) -> np.ndarray:
    """Each expert's load, with the largest scaled to 1. Of several layers, the least balanced one counts."""
    counts = read_counts(path)
    return counts / counts.max()


def read_counts(path: str | Path) -> np.ndarray:
    """The same loads, as the file has them."""
    path = Path(path)
    data = read_bytes(path, MAX_BYTES)
    try:
        if path.suffix.lower() == ".npy":
            loads = _read_array(path)
        elif path.suffix.lower() == ".json":
            loads = _read_json(data)
        else:
            loads = _read_table(data.decode("utf-8-sig"))
        return _least_balanced_layer(loads)
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save the loads as UTF-8 CSV, JSON or .npy") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _least_balanced_layer(loads: np.ndarray) -> np.ndarray:
    if loads.dtype.kind not in "iuf" or loads.ndim not in (1, 2) or loads.size == 0:
        raise InputError(f"wanted numbers shaped [experts] or [layers, experts], got {loads.dtype} {list(loads.shape)}")
    if loads.ndim == 1 or loads.shape[1] == 1:
        loads = loads.reshape(1, -1)
    layers = np.array(loads, np.float64)
    if layers.shape[1] > MAX_EXPERTS:
        raise InputError(f"it has {layers.shape[1]:,} experts, and the limit is {MAX_EXPERTS:,}")
    if len(wrong := np.argwhere(~np.isfinite(layers) | (layers < 0))):
        layer, expert = wrong[0]
        raise InputError(f"expert {expert} has a load of {layers[layer, expert]:g}")
    layers = layers[layers.any(axis=1)]  # dense layers are recorded as zeros
    if not len(layers):
        raise InputError("every load is zero")
    scaled = layers / layers.max(axis=1, keepdims=True)
    return layers[scaled.mean(axis=1).argmin()]


def _read_array(path: Path) -> np.ndarray:
    try:
        # Mapped, so that a header which claims terabytes allocates nothing. Object arrays (pickles) cannot be mapped.
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise InputError(f"not a complete .npy array of numbers ({error})") from None


def _read_json(data: bytes) -> np.ndarray:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from None
    if isinstance(document, dict):
        keys = [key for key in _JSON_KEYS if key in document]
        if not keys:
            raise InputError(f"wanted a list of loads, or an object with one under {' or '.join(_JSON_KEYS)}")
        document = document[keys[0]]
    try:
        return np.array(document)
    except ValueError:
        raise InputError("its layers do not all have the same number of experts") from None


def _read_table(text: str) -> np.ndarray:
    """A layer on each line, or an expert on each line. Headings may name the columns `layer` and `expert`."""
    lines = [(number, line) for number, line in enumerate(text.splitlines(), 1) if not tables.is_comment(line)]
    lines = [(number, line) for number, line in lines if line.strip(tables.SEPARATORS + " ")]
    if not lines:
        raise InputError("holds no loads")
    # A title may stand above a header that names the experts.
    lines = lines[next((index for index, (_, line) in enumerate(lines[:16]) if _names_experts(line)), 0) :]
    separator = tables.separator_of(lines[0][1])
    rows = [tables.Row(number, _cells(line, separator)) for number, line in lines]
    headings: list[str] = []
    if len(rows) > 1 and _is_header(rows[0].cells):
        headings = rows.pop(0).cells
    if any(map(EXPERT_HEADING.fullmatch, headings)) and sum(map(bool, map(LOAD_HEADING.fullmatch, headings))) == 1:
        headings, rows = _named_columns(headings, rows)
    values = _numbers(rows, width=len(rows[0].cells))
    if len(headings) != values.shape[1]:
        if values.shape[1] == 2 and len(values) > 2 and (values[:, 0] == np.arange(len(values))).all():
            return values[:, 1]  # each expert's id, and its load
        return values

    expert, layer, index = (
        [column for column, heading in enumerate(headings) if pattern.fullmatch(heading)]
        for pattern in (EXPERT_HEADING, LAYER_HEADING, _INDEX_HEADING)
    )
    loads = np.delete(values, expert + layer + index, axis=1)
    if not expert:
        return loads
    if loads.shape[1] != 1:
        raise InputError(f"beside {headings[expert[0]]!r} it needs one column of loads, and has {loads.shape[1]}")
    layers = values[:, layer[0]] if layer else np.zeros(len(values))
    return _by_layer_and_expert(layers, values[:, expert[0]], loads[:, 0])


def _named_columns(headings: list[str], rows: list[tables.Row]) -> tuple[list[str], list[tables.Row]]:
    """Only the layer, the expert and its load. Other columns name a step or a phase, or give a share."""
    wanted = (LAYER_HEADING, EXPERT_HEADING, LOAD_HEADING)
    columns = [column for column, heading in enumerate(headings) if any(name.fullmatch(heading) for name in wanted)]
    for row in rows:
        if not columns[-1] < len(row.cells) <= len(headings):
            raise InputError(f"line {row.line} has {len(row.cells)} values under {len(headings)} headings")
    kept = [tables.Row(row.line, [row.cells[column] for column in columns]) for row in rows]
    return [headings[column] for column in columns], kept


def _names_experts(line: str) -> bool:
    separator = tables.separator_of(line)
    return separator is not None and any(map(EXPERT_HEADING.fullmatch, _cells(line, separator)))


def _is_header(cells: list[str]) -> bool:
    """Words, or the experts' ids as a dataframe heads its columns."""
    are_ids = len(cells) > 2 and cells == [str(expert) for expert in range(len(cells))]
    return are_ids or not tables.is_number(cells[0])


def _cells(line: str, separator: str | None) -> list[str]:
    """A list as Python prints it is a line too."""
    return tables.split_line(line.strip("[] ").rstrip(tables.SEPARATORS), separator) or [""]


def _numbers(rows: list[tables.Row], *, width: int) -> np.ndarray:
    decimal_mark = tables.find_decimal_mark(cell for row in rows for cell in row.cells)
    values = np.empty((len(rows), width))
    for row, numbers in zip(rows, values, strict=True):
        if len(row.cells) != width:
            raise InputError(f"line {row.line} has {len(row.cells)} values where earlier lines have {width}")
        for column, cell in enumerate(row.cells):
            value = tables.read_number(cell, decimal_mark or ".")
            if value is None:
                raise InputError(f"line {row.line}: {cell[:40]!r} is not a number")
            if decimal_mark is None and tables.could_be_thousands(cell, "."):
                raise InputError(f"line {row.line}: {cell!r} may have a decimal mark or a thousands mark")
            numbers[column] = value
    return values


def _by_layer_and_expert(layers: np.ndarray, experts: np.ndarray, loads: np.ndarray) -> np.ndarray:
    """An expert that is listed twice, as by two ranks or steps, has the sum."""
    if len(wrong := experts[(experts % 1 != 0) | (experts < 0) | (experts >= MAX_EXPERTS)]):
        raise InputError(f"{wrong[0]:g} is not an expert id from 0 to {MAX_EXPERTS - 1}")
    if (loads < 0).any():
        raise InputError(f"expert {experts[loads.argmin()]:g} has a load of {loads.min():g}")
    names, layer_of = np.unique(layers, return_inverse=True)
    if len(names) > _MAX_LAYERS:
        raise InputError(f"it has {len(names):,} layers, and the limit is {_MAX_LAYERS:,}")
    table = np.zeros((len(names), int(experts.max()) + 1))
    np.add.at(table, (layer_of, experts.astype(np.int64)), loads)
    return table
