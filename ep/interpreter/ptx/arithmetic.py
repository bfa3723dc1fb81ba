"""The instructions that touch only registers."""

from collections.abc import Callable

import numpy as np
import triton.language as tl

from ep.interpreter import floats
from ep.interpreter.ptx.lanes import TYPES, WARP, Lanes
from ep.interpreter.ptx.parse import Instruction


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: (a.astype(np.float64) * b + c).astype(a.dtype),
    "div": _divide,
    "rem": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
    "abs": np.abs,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "popc": lambda a: np.array([int(value).bit_count() for value in a], dtype=np.uint32),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "ex2": np.exp2,
    "lg2": np.log2,
    "tanh": np.tanh,
}
_NARROW_FLOATS = {"bf16": tl.bfloat16, "f16": tl.float16, "e4m3": tl.float8e4nv, "e5m2": tl.float8e5}
_HARMLESS = ("lo", "rn", "approx", "full", "ftz", "to", "global")
_COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),  # false for NaN
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}


def _type_of(instruction: Instruction, *, other_modifiers: tuple[str, ...] = ()) -> np.dtype:
    """Its one type. A modifier that is not understood could change the result, so it is refused."""
    rest = [modifier for modifier in instruction.modifiers if modifier not in other_modifiers]
    if len(rest) != 1 or rest[0] not in TYPES:
        raise instruction.unmodelled()
    return TYPES[rest[0]]


def _read_narrow(lanes: Lanes, operand: str, name: str) -> np.ndarray:
    """[lanes, 1 or 2] FP32 values, the lower half of a pair first."""
    element = _NARROW_FLOATS[name.removesuffix("x2")]
    bits = lanes.read(operand, TYPES[f"b{element.primitive_bitwidth * (2 if name.endswith('x2') else 1)}"])
    halves = bits[:, None].view(TYPES[f"b{element.primitive_bitwidth}"])
    return halves.view(np.float16).astype(np.float32) if element == tl.float16 else floats.widen(halves, element)


def _write_narrow(lanes: Lanes, operand: str, name: str, values: np.ndarray) -> None:
    element = _NARROW_FLOATS[name.removesuffix("x2")]
    halves = values.astype(np.float16) if element == tl.float16 else floats.narrow(values, element)
    lanes.write(operand, halves.view(f"u{halves.itemsize * halves.shape[1]}")[:, 0])


def _is_narrow(name: str) -> bool:
    return name.removesuffix("x2") in _NARROW_FLOATS


def _elementwise(lanes: Lanes, instruction: Instruction) -> None:
    target, *sources = instruction.operands
    *hints, name = instruction.modifiers
    if _is_narrow(name) and set(hints) <= set(_HARMLESS):
        values = [_read_narrow(lanes, source, name) for source in sources]
        _write_narrow(lanes, target, name, _ELEMENTWISE[instruction.opcode](*values))
        return
    dtype = _type_of(instruction, other_modifiers=(*_HARMLESS, "wide"))
    values = [lanes.read(source, dtype) for source in sources]
    if "wide" in instruction.modifiers:
        wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
        values = [value.astype(wide) for value in values[:2]] + [lanes.read(addend, wide) for addend in sources[2:]]
    lanes.write(target, _ELEMENTWISE[instruction.opcode](*values))


def _set_predicate(lanes: Lanes, instruction: Instruction) -> None:
    dtype = _type_of(instruction, other_modifiers=(*_COMPARISONS, "and", "or", "xor", "ftz"))
    targets, a, b, *other = instruction.operands
    holds = _COMPARISONS[instruction.modifiers[0]](lanes.read(a, dtype), lanes.read(b, dtype))
    results = [holds, ~holds]
    if other:
        combine = _ELEMENTWISE[instruction.modifiers[1]]
        results = [combine(result, lanes.read(other[0], TYPES["pred"])) for result in results]
    for target, result in zip(targets.split("|"), results, strict=False):
        lanes.write(target.strip(), result)


def _select(lanes: Lanes, instruction: Instruction) -> None:
    dtype = _type_of(instruction)
    target, a, b, predicate = instruction.operands
    lanes.write(target, np.where(lanes.read(predicate, TYPES["pred"]), lanes.read(a, dtype), lanes.read(b, dtype)))


def _convert(lanes: Lanes, instruction: Instruction) -> None:
    is_to_fp8 = instruction.modifiers[-2] in ("e4m3x2", "e5m2x2")  # which always saturates
    rounding = ("rn", "rzi", "satfinite") if is_to_fp8 else ("rn", "rzi")
    types = [modifier for modifier in instruction.modifiers if modifier not in rounding]
    if len(types) != 2 or not all(name in TYPES or _is_narrow(name) for name in types):
        raise instruction.unmodelled()
    (target, *sources), (to_type, from_type) = instruction.operands, types
    if _is_narrow(from_type):
        values = _read_narrow(lanes, sources[0], from_type)
    else:  # of two sources, the first becomes the upper half
        values = np.stack([lanes.read(source, TYPES[from_type]) for source in reversed(sources)], axis=1)
    if "rzi" in instruction.modifiers:
        values = np.trunc(values)
    if _is_narrow(to_type):
        _write_narrow(lanes, target, to_type, values)
    else:
        lanes.write(target, values[:, 0].astype(TYPES[to_type]))


def _shuffle(lanes: Lanes, instruction: Instruction) -> None:
    mode = instruction.one_of(("idx", "up", "down", "bfly"), "")
    target, source, distance, bounds, _ = instruction.operands
    whole_warp = 0 if mode == "up" else WARP - 1
    if "|" in target or np.any(lanes.read(bounds, TYPES["u32"]) != whole_warp):
        raise instruction.unmodelled()
    own, step = lanes.threads % WARP, lanes.read(distance, TYPES["s32"]) % WARP
    wanted = {"idx": step, "up": own - step, "down": own + step, "bfly": own ^ step}[mode]
    wanted = np.where((wanted >= 0) & (wanted < WARP), wanted, own)
    by_thread = np.zeros(lanes.threads.max() + WARP, dtype=np.uint32)
    by_thread[lanes.threads] = lanes.read(source, TYPES["b32"])
    lanes.write(target, by_thread[lanes.threads - own + wanted])


def _vote(lanes: Lanes, instruction: Instruction) -> None:
    target, predicate, _ = instruction.operands
    warps, bits = lanes.threads // WARP, (1 << lanes.threads % WARP).astype(np.uint32)

    def ballot(votes: np.ndarray) -> np.ndarray:
        by_warp = np.zeros(warps.max() + 1, dtype=np.uint32)
        np.bitwise_or.at(by_warp, warps[votes], bits[votes])
        return by_warp[warps]

    ayes, voters = ballot(lanes.running & lanes.read(predicate, TYPES["pred"])), ballot(lanes.running)
    results = {"ballot": ayes, "any": ayes != 0, "all": ayes == voters, "uni": (ayes == 0) | (ayes == voters)}
    lanes.write(target, results[instruction.one_of(tuple(results), "ballot")])


INSTRUCTIONS: dict[str, Callable[[Lanes, Instruction], None]] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    "setp": _set_predicate,
    "selp": _select,
    "cvt": _convert,
}
# These pass values between the threads of a warp, so each lane must be a thread.
WARP_INSTRUCTIONS: dict[str, Callable[[Lanes, Instruction], None]] = {"shfl": _shuffle, "vote": _vote}
