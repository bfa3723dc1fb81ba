"""Conversions between FP32 and the row formats.

Rows are loaded and stored as integers. Triton's interpreter rounds to BF16 and FP8 differently from a GPU, so there
integer operations take the place of the GPU's conversions, and give the same bits.
"""

import triton
import triton.language as tl

from ep.contract.row_format import FP8_FP32
from ep.kernels.launch import INTERPRETED

# The UE8M0 format differs from this one only in its scales' type.
FP8_MAX = tl.constexpr(FP8_FP32.element.largest)
MIN_AMAX = tl.constexpr(FP8_FP32.amax_floor)
GROUP = tl.constexpr(FP8_FP32.group)
ON_GPU = tl.constexpr(not INTERPRETED)


@triton.jit
def widen(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The FP32 values of DTYPE bit patterns."""
    if tl.bfloat16 == DTYPE:
        value = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        value = bits.to(DTYPE, bitcast=True).to(tl.float32)
    return value


@triton.jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The DTYPE bit patterns nearest to FP32 values, ties to even."""
    if ON_GPU and tl.bfloat16 == DTYPE:
        bits = value.to(tl.bfloat16).to(tl.int16, bitcast=True)
    elif tl.bfloat16 == DTYPE:
        wide = value.to(tl.uint32, bitcast=True)
        rounded = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16
        bits = tl.where(value == value, rounded, 0x7FFF).to(tl.int16)  # rounding could carry a NaN into the sign
    elif tl.float16 == DTYPE:
        bits = value.to(tl.float16).to(tl.int16, bitcast=True)
    else:
        bits = value.to(tl.int32, bitcast=True)
    return bits


@triton.jit
def finite_size(value: tl.tensor) -> tl.tensor:
    """Absolute values, to take a maximum of. One that is not finite becomes something that no maximum picks.

    A quantiser is bound by the unit that compares and selects, which has half the rate of the one that multiplies.
    """
    if ON_GPU:
        return tl.abs(tl.fma(value, 0.0, value))  # NaN, which a GPU's maximum passes over
    else:
        return tl.where(tl.abs(value) < float("inf"), tl.abs(value), 0.0)


@triton.jit
def e4m3_code(size: tl.tensor) -> tl.tensor:
    """The e4m3 codes nearest to values from 0 to just over 448; NaN's code for anything not finite."""
    wide = size.to(tl.int32, bitcast=True)
    normal = ((wide + 0x7FFFF + ((wide >> 20) & 1)) >> 20) - (120 << 3)
    # Floats near 2**14 are 2**-9 apart, as e4m3's subnormals are, so this addition does the rounding.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(size < 0.015625, subnormal, tl.minimum(normal, 0x7E))
    return tl.where(size < float("inf"), code, 0x7F)


@triton.jit
def quantise(value: tl.tensor, UE8M0: tl.constexpr, FP8_UNIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """FP8 codes of [rows, groups * GROUP] values, and the FP32 bits of their [rows, groups] scales.

    A value that is not finite becomes NaN and leaves its group's scale alone. FP8_UNIT uses the GPU's own
    conversion (sm_89 and later), which gives the same codes.
    """
    grouped = tl.reshape(value, (value.shape[0], value.shape[1] // GROUP, GROUP))
    amax = tl.maximum(tl.max(finite_size(grouped), 2), MIN_AMAX)
    scale_bits = tl.div_rn(amax, tl.full(amax.shape, FP8_MAX, tl.float32)).to(tl.int32, bitcast=True)
    if UE8M0:
        scale_bits = (scale_bits + 0x7FFFFF) & 0x7F800000
    scale = scale_bits.to(tl.float32, bitcast=True)[:, :, None]
    if FP8_UNIT:
        # One Newton step makes the product the correctly rounded quotient, and turns infinity into NaN.
        inverse = tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
        guess = grouped * inverse
        excess = tl.fma(guess, scale, grouped * -1.0)
        codes = tl.fma(excess, inverse * -1.0, guess).to(tl.float8e4nv).to(tl.int8, bitcast=True)
    else:
        sign = (grouped.to(tl.int32, bitcast=True) >> 24) & 0x80
        code = e4m3_code(tl.div_rn(tl.abs(grouped), tl.broadcast_to(scale, grouped.shape)))
        codes = tl.where(code == 0x7F, code, code | sign).to(tl.int8)
    return tl.reshape(codes, value.shape), scale_bits
