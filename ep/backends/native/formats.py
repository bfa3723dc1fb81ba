"""The row formats that the kernels implement, and the sizes of one call's rows.

To add a format, define it in `ep.contract.row_format`, give it code in `ep.kernels.rows`, and list it in KERNEL_CODES.
The backend's limits, its memory, its results and the compile check follow from that table and the definition.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from ep.contract.rounding import round_up
from ep.contract.row_format import FP8_FP32, FP8_UE8M0, MXFP8, NVFP4, RowFormat
from ep.kernels import rows


class KernelCodes(NamedTuple):
    """The values of the kernels' constant FORMAT for one row format."""

    quantise: int  # for rows that come in the config's dtype
    copy: int  # for rows that are quantised already: by the caller, or by a rank of another node


KERNEL_CODES = {
    FP8_FP32: KernelCodes(quantise=rows.MAKE_FP8.value, copy=rows.PASS_FP8.value),
    FP8_UE8M0: KernelCodes(quantise=rows.MAKE_FP8_UE8M0.value, copy=rows.PASS_FP8.value),
    MXFP8: KernelCodes(quantise=rows.MAKE_MXFP8.value, copy=rows.PASS_MXFP8.value),
    NVFP4: KernelCodes(quantise=rows.MAKE_NVFP4.value, copy=rows.PASS_NVFP4.value),
}


def kernel_codes(row_format: RowFormat) -> KernelCodes:
    """The codes of a config's format, which may have a global scale of its own."""
    if row_format.global_scale is None:
        return KERNEL_CODES[row_format]
    codes = KERNEL_CODES[replace(row_format, global_scale=1.0)]
    return codes._replace(quantise=codes.quantise + int(np.float32(row_format.global_scale).view(np.int32)))


@dataclass(frozen=True, kw_only=True, eq=False)
class RowKind:
    """The rows of one call, which in a backward pass are not the config's. Get one from `row_kind`."""

    dtype: torch.dtype  # before any quantisation
    hidden: int
    quantisation: RowFormat | None
    # The rows and scales as they travel. Rows that are not quantised have no columns of scales.
    row_dtype: torch.dtype
    row_columns: int
    row_bytes: int  # without the scales
    scale_dtype: torch.dtype
    scale_columns: int
    scale_bytes: int
    scale_word_bytes: int  # the unit in which a receiver copies scales


@cache
def row_kind(dtype: torch.dtype, hidden: int, quantisation: RowFormat | None = None) -> RowKind:
    """Kinds are shared, and hashed by identity, since every call looks its kernels up by its kind."""
    if quantisation is None:
        row_dtype, row_columns = dtype, hidden
        scale_dtype, scale_columns = torch.float32, 0
    else:
        row_dtype, row_columns = getattr(torch, quantisation.element.dtype), quantisation.element_bytes(hidden)
        scale_dtype, scale_columns = getattr(torch, quantisation.scale_dtype), quantisation.scale_columns(hidden)
    scale_bytes = scale_columns * scale_dtype.itemsize
    return RowKind(
        dtype=dtype,
        hidden=hidden,
        quantisation=quantisation,
        row_dtype=row_dtype,
        row_columns=row_columns,
        row_bytes=row_columns * row_dtype.itemsize,
        scale_dtype=scale_dtype,
        scale_columns=scale_columns,
        scale_bytes=scale_bytes,
        scale_word_bytes=1 if scale_bytes % 4 else 4,
    )


def packed_kind(hidden: int) -> RowKind:
    """The bytes in which a row travels back in an FP8 combine: its codes and then its scales, each on 16 bytes."""
    return row_kind(torch.uint8, round_up(hidden, 16) + round_up(FP8_FP32.scale_bytes(hidden), 16))
