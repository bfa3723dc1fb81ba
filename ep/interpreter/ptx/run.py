"""Run `tl.inline_asm_elementwise` as a GPU does: once in each thread, on the elements that the thread holds.

So PTX with scalar operands runs in every thread of the block, and a tensor that has fewer elements than the block has
threads is repeated among them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ep.interpreter import Unmodelled, device, threads
from ep.interpreter.ptx import arithmetic, memory
from ep.interpreter.ptx.lanes import TYPES, Lanes, from_bits, to_bits
from ep.interpreter.ptx.parse import Program, parse

_INSTRUCTIONS = arithmetic.INSTRUCTIONS | arithmetic.WARP_INSTRUCTIONS | memory.INSTRUCTIONS


def run_inline(
    text: str,
    *,
    constraints: str,
    arguments: Sequence[np.ndarray],
    result_types: Sequence[np.dtype[Any]],
    shape: tuple[int, ...],
    pack: int,
) -> list[np.ndarray]:
    """The results, which like the arguments have this `shape`. A scalar's is (), and it may differ between threads."""
    program = parse(text)
    groups = max(1, int(np.prod(shape)) // pack)  # one run of the PTX takes `pack` elements
    if groups <= device.num_threads():
        lanes = Lanes(threads.active())
        held = lanes.threads % groups
    else:
        if threads.diverged() or any(each.opcode in arithmetic.WARP_INSTRUCTIONS for each in program.instructions):
            raise Unmodelled("inline PTX that depends on which thread holds which element of a large tensor")
        held = np.arange(groups)
        lanes = Lanes(held % device.num_threads())

    kinds = [kind.strip() for kind in constraints.split(",") if not kind.strip().startswith("~")]
    number = sum(kind.startswith("=") for kind in kinds)
    for argument in arguments:
        by_lane = argument.reshape(groups, pack)[held] if shape else threads.of_each(argument)[lanes.threads, None]
        for column in by_lane.view(_register_type(argument.dtype, pack)).T:
            tied_output = kinds[number] if kinds[number].isdigit() else number
            lanes.registers[f"${number}"] = lanes.registers[f"${tied_output}"] = to_bits(column)
            number += 1

    with np.errstate(all="ignore"):
        _run(program, lanes)

    results, number = [], 0
    for dtype in result_types:
        register_type = _register_type(dtype, pack)
        count = dtype.itemsize * pack // register_type.itemsize
        registers = [lanes.read(f"${number + offset}", TYPES["b64"]) for offset in range(count)]
        number += count
        by_lane = from_bits(np.stack(registers, axis=1), register_type).view(dtype)
        if shape:
            result = np.zeros((groups, pack), dtype=dtype)
            result[held[::-1]] = by_lane[::-1]  # each element from the first thread that holds it
            results.append(result.reshape(shape))
        else:
            results.append(threads.scalar(by_lane[:, 0]))
    return results


def _register_type(dtype: np.dtype[Any], pack: int) -> np.dtype[Any]:
    """Narrow elements are packed into registers of up to 32 bits."""
    if pack == 1 or dtype.itemsize >= 4:
        return dtype
    return np.dtype(f"u{min(4, dtype.itemsize * pack)}")


def _run(program: Program, lanes: Lanes) -> None:
    """The lanes that are furthest behind go first, so that those which a branch has parted meet again."""
    end = len(program.instructions)
    positions = np.zeros(len(lanes.threads), dtype=np.int64)
    while (position := positions.min()) < end:
        instruction = program.instructions[position]
        lanes.running = positions == position
        positions[lanes.running] += 1
        if instruction.guard:
            lanes.running &= lanes.read(instruction.guard, TYPES["pred"])
        if instruction.opcode == "bra":
            positions[lanes.running] = program.labels[instruction.operands[0]]
        elif instruction.opcode not in _INSTRUCTIONS:
            raise instruction.unmodelled()
        elif lanes.running.any():
            _INSTRUCTIONS[instruction.opcode](lanes, instruction)
