"""Quantisers for MXFP8 and NVFP4, whose groups are short and whose scales are one byte each."""

import triton
import triton.language as tl

from ep.contract.row_format import MXFP8, NVFP4
from ep.kernels.numbers import FP8_MAX, e4m3_code, finite_size

MXFP8_GROUP = tl.constexpr(MXFP8.group)
NVFP4_GROUP = tl.constexpr(NVFP4.group)
FP4_MAX = tl.constexpr(NVFP4.element.largest)


@triton.jit
def e4m3_value(code: tl.tensor, FP8_UNIT: tl.constexpr) -> tl.tensor:
    """The FP32 values of e4m3 codes."""
    if FP8_UNIT:
        value = code.to(tl.int8).to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        # Moved to the top of an FP16's mantissa, the bits mean 2**-8 of their value, subnormals included.
        wide = code.to(tl.int32)
        half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.int16).to(tl.float16, bitcast=True)
        value = tl.where((wide & 0x7F) == 0x7F, float("nan"), half.to(tl.float32) * 256.0)
    return value


@triton.jit
def quantise_mxfp8(value: tl.tensor, FP8_UNIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The e4m3 codes of [rows, columns] values, and the UE8M0 byte of each group.

    A value that is not finite becomes NaN and leaves its group's scale alone.
    """
    grouped = tl.reshape(value, (value.shape[0], value.shape[1] // MXFP8_GROUP, MXFP8_GROUP))
    amax = tl.maximum(tl.max(finite_size(grouped), 2), 0.0)
    # 448 is 1.75 * 2**8, so amax / 448 rounds up to the next power of two just when amax's mantissa is over 1.75.
    exponent = tl.maximum(((amax.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8, 0)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)[:, :, None]
    if FP8_UNIT:
        # The conversion saturates. Adding zero times the value turns infinity into NaN first.
        codes = tl.fma(grouped, inverse, grouped * 0.0).to(tl.float8e4nv).to(tl.int8, bitcast=True)
    else:
        sign = (grouped.to(tl.int32, bitcast=True) >> 24) & 0x80
        code = e4m3_code(tl.abs(grouped) * inverse)
        codes = tl.where(code == 0x7F, code, code | sign).to(tl.int8)
    return tl.reshape(codes, value.shape), exponent.to(tl.int8)


@triton.jit
def _saturate(value: tl.tensor) -> tl.tensor:
    """Clamp to between 0 and 1, which a GPU does as part of the operation before."""
    return tl.minimum(tl.maximum(value, 0.0), 1.0)


@triton.jit
def _e2m1_code(half: tl.tensor) -> tl.tensor:
    """The e2m1 codes nearest to twice these values of 0 or more, in the lowest byte of each word."""
    # The codes count four steps up to 2, two more up to 4, and one more up to 6.
    # Floats near 2**23 are 1 apart, so the additions do the rounding.
    steps = _saturate(half) * 4.0 + 8388608.0
    steps += _saturate(half - 1.0) * 2.0
    steps += _saturate(half - 2.0)
    return steps.to(tl.int32, bitcast=True)


@triton.jit
def quantise_nvfp4(
    value: tl.tensor, GLOBAL_SCALE_BITS: tl.constexpr, FP8_UNIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The e2m1 codes of [rows, columns] values, two to a byte, and the e4m3 scale of each group.

    A value that is not finite becomes zero, since e2m1 has no NaN, and leaves its group's scale alone.
    """
    grouped = tl.reshape(value, (value.shape[0], value.shape[1] // NVFP4_GROUP, NVFP4_GROUP))
    size = finite_size(grouped)
    amax = tl.maximum(tl.max(size, 2), 0.0)
    global_scale = tl.full(amax.shape, GLOBAL_SCALE_BITS, tl.int32).to(tl.float32, bitcast=True)
    scale = tl.minimum(amax * global_scale * (1.0 / FP4_MAX), FP8_MAX)
    scale_code = scale.to(tl.float8e4nv).to(tl.int8, bitcast=True) if FP8_UNIT else e4m3_code(scale)
    inverse = tl.where(scale_code > 0, tl.div_rn(global_scale, e4m3_value(scale_code, FP8_UNIT)), 0.0)
    codes = _e2m1_code(size * (0.5 * inverse)[:, :, None]) | ((grouped.to(tl.int32, bitcast=True) >> 28) & 8)
    low, high = tl.split(tl.reshape(codes, (value.shape[0], value.shape[1] // 2, 2)))
    return (low + high * 16).to(tl.int8), scale_code.to(tl.int8)
