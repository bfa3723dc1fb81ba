"""The registers of the threads that run one piece of inline PTX."""

import re
import time
from typing import Any

import numpy as np
from triton.runtime.interpreter import interpreter_builder

from ep.interpreter import Unmodelled, device

WARP = 32
TYPES: dict[str, np.dtype[Any]] = {
    "pred": np.dtype(bool),
    "f32": np.dtype("f4"),
    "f64": np.dtype("f8"),
    **{f"b{bits}": np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
}
_ADDRESS = re.compile(r"\[\s*([^\s+\]]+)\s*(?:\+\s*(\S+?)\s*)?\]")
_FLOAT_BITS = re.compile(r"0[fFdD]([0-9a-fA-F]{8,16})")
_UNKNOWN_SPECIAL = re.compile(
    r"%(n?cluster|envreg|pm\d|lanemask|gridid|n(sm|warp)id|\w*smem|is_explicit|current_graph)"
)
_SMS = 132


def to_bits(values: np.ndarray) -> np.ndarray:
    """As a register holds them. A signed number is extended, so it reads the same at any greater width."""
    if values.dtype.kind == "f":
        values = values.view(f"u{values.itemsize}")
    return values.astype(np.uint64)


def from_bits(bits: np.ndarray, dtype: np.dtype[Any]) -> np.ndarray:
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


def special_register(name: str, threads: np.ndarray) -> np.ndarray | int | None:
    """What each of `threads` reads from a register such as %tid.x. None if there is no such special register."""
    register, _, axis = name.partition(".")
    block, grid = interpreter_builder.grid_idx, interpreter_builder.grid_dim
    match register:
        case "%tid":
            return threads if axis == "x" else 0
        case "%ntid":
            return device.num_threads() if axis == "x" else 1
        case "%laneid":
            return threads % WARP
        case "%warpid":
            return threads // WARP
        case "%ctaid":
            return int(block["xyz".index(axis)])
        case "%nctaid":
            return int(grid["xyz".index(axis)])
        case "%smid":
            return int(block[0]) % _SMS
        case "%globaltimer" | "%globaltimer_lo" | "%clock" | "%clock64":
            return time.monotonic_ns()
        case "%globaltimer_hi":
            return time.monotonic_ns() >> 32
    if _UNKNOWN_SPECIAL.match(name):
        raise Unmodelled(f"the special register {name}")
    return None


class Lanes:
    """A lane is one run of the PTX: one thread's, or one element's if a tensor has more elements than threads."""

    def __init__(self, threads: np.ndarray) -> None:
        self.threads = threads  # each lane's %tid.x
        self.running = np.ones(len(threads), dtype=bool)  # the lanes that take the current instruction
        self.registers: dict[str, np.ndarray] = {}

    def read(self, operand: str, dtype: np.dtype[Any]) -> np.ndarray:
        if operand in self.registers:
            return from_bits(self.registers[operand], dtype)
        if operand.startswith("!"):
            return ~self.read(operand[1:].strip(), dtype)
        if operand.startswith("{"):  # parts of one value, the lowest first
            parts = elements(operand)
            part_type = np.dtype(f"u{dtype.itemsize // len(parts)}")
            return np.stack([self.read(part, part_type) for part in parts], axis=1).view(dtype)[:, 0]
        value = self._constant(operand, dtype)
        return from_bits(np.full(len(self.threads), value, dtype=np.uint64), dtype)

    def _constant(self, operand: str, dtype: np.dtype[Any]) -> np.ndarray | int:
        if float_bits := _FLOAT_BITS.fullmatch(operand):
            return int(float_bits[1], 16)
        if operand[0] in "+-0123456789":
            try:
                if dtype.kind == "f":
                    return to_bits(np.array([float(operand)], dtype=dtype))
                return int(operand.rstrip("U"), 0) % 2**64
            except ValueError:
                raise Unmodelled(f"the PTX operand {operand}") from None
        special = special_register(operand, self.threads)
        return 0 if special is None else special  # a register that nothing has written yet

    def write(self, operand: str, values: np.ndarray) -> None:
        if operand.startswith("{"):
            parts = elements(operand)
            split = np.ascontiguousarray(values).view(f"u{values.itemsize // len(parts)}").reshape(-1, len(parts))
            for number, part in enumerate(parts):
                self.write(part, split[:, number])
            return
        self.registers[operand] = np.where(self.running, to_bits(values), self.registers.get(operand, np.uint64(0)))

    def address(self, operand: str) -> np.ndarray:
        found = _ADDRESS.fullmatch(operand)
        if not found:
            raise Unmodelled(f"the PTX address {operand}")
        return self.read(found[1], TYPES["u64"]) + self.read(found[2] or "0", TYPES["u64"])


def elements(operand: str) -> list[str]:
    """The registers of a vector such as `{a, b}`, or the one register that the operand is."""
    return [element.strip() for element in operand.strip("{}").split(",")]
