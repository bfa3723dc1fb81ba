"""The casts that a call makes for its caller. Anything else passes through, for the call's checks to refuse."""

from typing import TypeVar

import torch

Value = TypeVar("Value")

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_AUTOCAST_DTYPES = (*_HALF_DTYPES, torch.float32)


def autocast_rows(rows: Value, dtype: torch.dtype) -> Value:
    """`rows` in the buffer's `dtype`, if autocast is on for their device."""
    if not isinstance(rows, torch.Tensor) or rows.dtype == dtype:
        return rows
    if rows.dtype in _AUTOCAST_DTYPES and torch.is_autocast_enabled(rows.device.type):
        return rows.to(dtype)  # type: ignore[return-value]
    return rows


def float32_weights(weights: Value) -> Value:
    """A half-precision router's weights in float32, which holds them exactly."""
    if isinstance(weights, torch.Tensor) and weights.dtype in _HALF_DTYPES:
        return weights.float()  # type: ignore[return-value]
    return weights
