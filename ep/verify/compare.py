"""Element-by-element comparisons whose failures say where, what came and what was wanted."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from ep.contract.errors import Error

HOST_ELEMENTS = 2**17
"""Up to so many elements on a rank, the host compares faster than kernels launch."""

_CHUNK_ELEMENTS = 2**23
_MAX_CHUNK_ROWS = 2**16  # quantising pads a short row to a whole scale group
_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

RowName = Callable[[int], str]
"""Names a row of the tensors that are being compared, for the failure's message."""


@dataclass(frozen=True, kw_only=True)
class WrongRow:
    """The row of a result that a mismatch is about, from which `ep.verify.provenance` can tell whose it is."""

    call: Literal["dispatch", "combine"]
    token: int  # that it should be, numbered through all ranks
    values: torch.Tensor  # on the host
    weight: float | None = None  # the first of its weights that is wrong


class Mismatch(Error):
    """A backend's result breaks the contract."""

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index
        """The first wrong row of the tensors that were compared."""
        self.wrong_row: WrongRow | None = None


@contextmanager
def keeping_wrong_row(row_at: Callable[[int], WrongRow]) -> Iterator[None]:
    """Give the block's Mismatch its `wrong_row`. `row_at` takes an index into the rows that the block compares."""
    try:
        yield
    except Mismatch as mismatch:
        if mismatch.index is not None:
            mismatch.wrong_row = row_at(mismatch.index)
        raise


def bits(values: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, among which NaN equals itself and -0.0 differs from 0.0."""
    return values.view(_INTEGER_OF_WIDTH[values.itemsize])


def row_chunks(rows: int, row_elements: int) -> Iterator[slice]:
    """Cut `rows` rows into chunks whose float64 copies take little memory."""
    step = max(1, min(_CHUNK_ELEMENTS // row_elements, _MAX_CHUNK_ROWS))
    for first in range(0, rows, step):
        yield slice(first, min(first + step, rows))


def require_form(
    what: str, value: object, shape: Sequence[int], dtypes: Sequence[torch.dtype], device: torch.device
) -> torch.Tensor:
    """Return `value` if it is a tensor of this shape, one of these dtypes and this device."""
    if not isinstance(value, torch.Tensor):
        raise Mismatch(f"{what}: got {type(value).__name__}, wanted a tensor of shape {list(shape)}")
    if value.shape != tuple(shape):
        raise Mismatch(f"{what}: got shape {list(value.shape)}, wanted {list(shape)}")
    if value.dtype not in dtypes:
        raise Mismatch(f"{what}: got dtype {value.dtype}, wanted {' or '.join(map(str, dtypes))}")
    if value.device != device:
        raise Mismatch(f"{what}: got a tensor on {value.device}, wanted {device}")
    return value


def require_in_memory(what: str, result: object) -> None:
    """Each tensor among the fields of `result` must have a pointer. The pending result of a collective has none."""
    fields = enumerate(result) if isinstance(result, tuple | list) else getattr(result, "__dict__", {}).items()
    for name, value in fields:
        if isinstance(value, torch.Tensor) and value.numel() and not value.data_ptr():
            raise Mismatch(f"{what}, {name}: got {type(value).__name__} with a null pointer, wanted a tensor in memory")


def require_bits(row_name: RowName, got: torch.Tensor, wanted: torch.Tensor, other: torch.Tensor | None = None) -> None:
    """Each element of `got` must be that of `wanted` bit for bit, or else that of `other`."""
    if torch.equal(bits(got), bits(wanted)):
        return
    wrong = bits(got) != bits(wanted)
    if other is not None:
        wrong &= bits(got) != bits(other)
    if not wrong.any():
        return
    row, column = _first_true(wrong)
    got_text = repr(got[row, column].item())
    wanted_text = repr(wanted.view(got.dtype)[row, column].item())
    if got_text == wanted_text:  # only NaNs print alike and differ
        got_text = f"nan with bits {bits(got)[row, column].item():#x}"
        wanted_text = f"nan with bits {bits(wanted)[row, column].item():#x}"
    raise Mismatch(f"{row_name(row)}, column {column}: got {got_text}, wanted {wanted_text}{_others_wrong(wrong)}", row)


def require_close(row_name: RowName, got: torch.Tensor, wanted: torch.Tensor, bound: torch.Tensor) -> None:
    """`got` must lie within `bound` of the float64 `wanted`. NaN matches NaN, and an infinite bound allows anything."""
    got = got.double()
    close = (got - wanted).abs() <= bound
    if close.all():
        return
    same_non_finite = (got == wanted) | (got.isnan() & wanted.isnan())
    wrong = ~(close | same_non_finite | bound.isinf())
    if not wrong.any():
        return
    row, column = _first_true(wrong)
    raise Mismatch(
        f"{row_name(row)}, column {column}: got {got[row, column].item():.9g}, wanted {wanted[row, column].item():.9g}"
        f" (bound {bound[row, column].item():.2g}){_others_wrong(wrong)}",
        row,
    )


def require_rows_equal(row_name: RowName, what: str, got: np.ndarray, wanted: np.ndarray) -> None:
    """Compare small host arrays bit for bit. A failure shows the whole row."""
    wanted_as_got = wanted.astype(got.dtype)
    if got.tobytes() != wanted_as_got.tobytes():
        row = next(row for row in range(len(got)) if got[row].tobytes() != wanted_as_got[row].tobytes())
        raise Mismatch(f"{row_name(row)}, {what}: got {got[row].tolist()}, wanted {wanted[row].tolist()}", row)


def fingerprints(rows: torch.Tensor) -> np.ndarray:
    """A 64-bit hash of each row of integers."""
    odd_multipliers = np.random.default_rng(0).integers(2**62, size=rows.shape[1]) * 2 + 1
    return (rows.long() * torch.from_numpy(odd_multipliers).to(rows.device)).sum(dim=1).cpu().numpy()


def pair_rows(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """For each wanted row, the row of `got` that stands for it. Both are [rows, parts] of fingerprints.

    Rows whose parts all agree are paired first. Of those left, rows whose first part agrees are paired, and then the
    rest in order. So a wrong row is compared with the row that it most likely should have been.
    """
    partner = np.full(len(wanted), -1)
    unpaired = list(range(len(got)))
    for parts in range(got.shape[1], -1, -1):
        by_prefix: dict[bytes, list[int]] = {}
        for row in reversed(unpaired):  # so that pop() gives the earliest
            by_prefix.setdefault(got[row, :parts].tobytes(), []).append(row)
        for row in np.flatnonzero(partner < 0).tolist():
            if matching := by_prefix.get(wanted[row, :parts].tobytes()):
                partner[row] = matching.pop()
        unpaired = sorted(row for rows in by_prefix.values() for row in rows)
    return partner


def _first_true(mask: torch.Tensor) -> tuple[int, int]:
    """Its row and column."""
    return divmod(int(mask.flatten().to(torch.uint8).argmax()), mask.shape[1])


def _others_wrong(wrong: torch.Tensor) -> str:
    others = int(wrong.sum()) - 1
    return f"; {others} more of the {wrong.numel()} elements compared with it are wrong" if others else ""
