"""The instructions that access memory or order accesses."""

from collections.abc import Callable

import numpy as np

from ep.interpreter import device, turns
from ep.interpreter.ptx.lanes import TYPES, Lanes, elements
from ep.interpreter.ptx.parse import Instruction

_ORDERS = ("weak", "relaxed", "acquire", "release", "acq_rel")
_SCOPES = ("cta", "cluster", "gpu", "sys")
_ATOMICS = ("add", "and", "or", "xor", "min", "max", "exch", "cas")
_CACHE_HINTS = ("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc")
_UNDERSTOOD = (*_ORDERS, *_SCOPES, *_ATOMICS, *_CACHE_HINTS, "volatile", "mmio", "global", "v2", "v4", "v8")


def _type_of(instruction: Instruction) -> np.dtype:
    rest = [name for name in instruction.modifiers if name not in _UNDERSTOOD and not name.startswith(("L1::", "L2::"))]
    if len(rest) != 1 or rest[0] not in TYPES:
        raise instruction.unmodelled()
    return TYPES[rest[0]]


def _scope(instruction: Instruction, default: str) -> str:
    scope = instruction.one_of(_SCOPES, default)
    return "cta" if scope == "cluster" else scope  # a cluster is one block unless the launch asks for more


def _order(instruction: Instruction) -> str:
    """The order of a load or a store. PTX takes a volatile one as relaxed, at system scope."""
    return instruction.one_of(_ORDERS, "relaxed" if "volatile" in instruction.modifiers else "weak")


def _load(lanes: Lanes, instruction: Instruction) -> None:
    dtype, order = _type_of(instruction), _order(instruction)
    first = lanes.address(instruction.operands[1])
    for number, target in enumerate(elements(instruction.operands[0])):
        addresses = first + np.uint64(number * dtype.itemsize)
        values = device.load(
            addresses, lanes.running, dtype, sem=order, scope=_scope(instruction, "sys"), threads=lanes.threads
        )
        values = agreed(addresses, values, lanes.running)
        lanes.write(target, values)
        turns.note_read(addresses, values, is_poll=order != "weak")


def agreed(addresses: np.ndarray, values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Give all threads that have read one word the same value, though a peer wrote it between two of the reads.

    Triton's own code takes a loaded scalar to be the same in every thread.
    """
    _, first, inverse = np.unique(np.where(mask, addresses, 0), return_index=True, return_inverse=True)
    return values[first][inverse]


def _store(lanes: Lanes, instruction: Instruction) -> None:
    dtype = _type_of(instruction)
    first = lanes.address(instruction.operands[0])
    for number, source in enumerate(elements(instruction.operands[1])):
        device.store(
            first + np.uint64(number * dtype.itemsize),
            lanes.read(source, dtype),
            lanes.running,
            sem=_order(instruction),
            scope=_scope(instruction, "sys"),
            threads=lanes.threads,
        )


def _atomic(lanes: Lanes, instruction: Instruction) -> None:
    dtype, operation = _type_of(instruction), instruction.one_of(_ATOMICS, "")
    if dtype.itemsize < 4 or any(operand.startswith("{") for operand in instruction.operands):
        raise instruction.unmodelled()
    returns = instruction.opcode == "atom"
    address, *sources = instruction.operands[1:] if returns else instruction.operands
    addresses = lanes.address(address)
    old = device.atomic(
        operation,
        addresses,
        lanes.read(sources[1 if operation == "cas" else 0], dtype),
        lanes.running,
        sem=instruction.one_of(_ORDERS, "relaxed"),
        scope=_scope(instruction, "gpu"),
        compare=lanes.read(sources[0], dtype) if operation == "cas" else None,
        threads=lanes.threads,
        returns=returns,
    )
    if returns:
        lanes.write(instruction.operands[0], old)
        turns.note_read(addresses, old, is_poll=True)


def _fence(lanes: Lanes, instruction: Instruction) -> None:
    if "proxy" in instruction.modifiers:  # it orders one thread's own accesses, which the interpreter makes in order
        return
    if not set(instruction.modifiers) <= {*_ORDERS, *_SCOPES, "sc", "gl"}:
        raise instruction.unmodelled()
    order = instruction.one_of(("acquire", "release"), "acq_rel")
    device.fence(_scope(instruction, "gpu"), sem=order, threads=lanes.threads[lanes.running])


def _barrier(lanes: Lanes, instruction: Instruction) -> None:
    if "warp" in instruction.modifiers:
        return
    reduces = "red" in instruction.modifiers
    counts = instruction.operands[2:-1] if reduces else instruction.operands[1:]
    is_whole_block = all(lanes.read(count, TYPES["u32"])[0] == device.num_threads() for count in counts)
    if "arrive" in instruction.modifiers or "cluster" in instruction.modifiers or not is_whole_block:
        raise device.Unmodelled("a barrier for a cluster, or for part of a block")
    device.barrier()
    if reduces:
        votes = lanes.read(instruction.operands[-1], TYPES["pred"])[lanes.running]
        result = {"or": votes.any(), "and": votes.all(), "popc": votes.sum()}[instruction.one_of(("or", "and"), "popc")]
        lanes.write(instruction.operands[0], np.full(len(lanes.threads), result))


def _control_grid(lanes: Lanes, instruction: Instruction) -> None:
    if "wait" in instruction.modifiers:
        device.await_earlier_grids()
    else:
        device.admit_next_grid()


def _trap(lanes: Lanes, instruction: Instruction) -> None:
    raise RuntimeError("the kernel ran a trap instruction")


def _nothing(lanes: Lanes, instruction: Instruction) -> None:
    pass


def _bulk_prefetch(lanes: Lanes, instruction: Instruction) -> None:
    if "prefetch" not in instruction.modifiers:
        raise instruction.unmodelled()


INSTRUCTIONS: dict[str, Callable[[Lanes, Instruction], None]] = {
    "ld": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "fence": _fence,
    "membar": _fence,
    "bar": _barrier,
    "barrier": _barrier,
    "griddepcontrol": _control_grid,
    "trap": _trap,
    "nanosleep": _nothing,
    "prefetch": _nothing,
    "cp": _bulk_prefetch,
}
