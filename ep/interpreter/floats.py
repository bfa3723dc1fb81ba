"""Conversions of BF16 and FP8 that round as a GPU's do, which those of Triton's interpreter do not."""

from functools import cache
from typing import Any

import numpy as np
import triton.language as tl

_NAN_BF16, _NAN_FP8 = 0x7FFF, 0x7F
_LARGEST_FINITE_FP8 = {"fp8e4nv": 0x7E, "fp8e5": 0x7B}
NARROW_TYPES = ("bf16", *_LARGEST_FINITE_FP8)
"""The names of the types that NumPy lacks. The interpreter holds their bits in unsigned integers."""


def widen(bits: np.ndarray, dtype: Any) -> np.ndarray:
    """As FP32."""
    if dtype == tl.bfloat16:
        return (bits.astype(np.uint32) << 16).view(np.float32)
    return _fp8_values(dtype.name)[bits]


def narrow(values: np.ndarray, dtype: Any) -> np.ndarray:
    """The bits of the nearest number, ties to even. FP8 saturates."""
    values = values.astype(np.float32)
    bits = values.view(np.uint32)
    if dtype == tl.bfloat16:
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return np.where(np.isnan(values), _NAN_BF16, rounded).astype(np.uint16)
    finite = _fp8_values(dtype.name)[: _LARGEST_FINITE_FP8[dtype.name] + 1]
    midpoints = (finite[:-1] + finite[1:]) / 2
    below, above = (np.searchsorted(midpoints, np.abs(values), side=side) for side in ("left", "right"))  # type: ignore[call-overload]
    codes = np.where(below % 2 == 0, below, above) | ((bits >> 24) & 0x80)
    return np.where(np.isnan(values), _NAN_FP8, codes).astype(np.uint8)


@cache
def _fp8_values(name: str) -> np.ndarray:
    codes = np.arange(256, dtype=np.uint16)
    if name == "fp8e5":  # the upper byte of an FP16
        return (codes << 8).view(np.float16).astype(np.float32)
    exponent, mantissa = (codes.astype(np.int32) >> 3) & 15, codes & 7
    magnitude = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
    magnitude[codes & 0x7F == _NAN_FP8] = np.nan
    return np.where(codes & 0x80, -magnitude, magnitude).astype(np.float32)
