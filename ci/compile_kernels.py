"""Compile the native kernels to machine code for each architecture, with no GPU, and check their signals in the PTX.

    ci/python ci/compile_kernels.py [--all] [--arch 90]...

The variants are those that the backend picks for a grid of configs. The default run has every tile, and every pair of
values of a kernel's other constants. Each architecture gets every kernel and every such value. --all adds each of the
remaining variants, for one of the architectures.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

os.environ["TRITON_INTERPRET"] = "0"

from triton.backends.compiler import GPUTarget

from ep.backends.native import Buffer
from ep.backends.native.formats import KERNEL_CODES
from ep.backends.native.geometry import Geometry
from ep.backends.native.kernel_set import KernelSet
from ep.backends.native.tiles import Machine
from ep.contract.config import DTYPES, Config
from ep.kernels.launch import Variant

ARCHITECTURES = (90, 100, 103, 120, 80)  # where any would do, a variant is compiled for the first
TIMEOUT_S = 600

# The stores by which each kernel publishes flags: one for a first phase, and two kinds for a second.
RELEASES = {"ep_dispatch_direct": 5, "ep_combine_gather": 3, "ep_dispatch_plan": 1, "ep_dispatch_scatter": 2}
RELEASES |= {"ep_dispatch_wait": 2, "ep_combine_meet": 1, "ep_combine_leave": 2}


def signal_faults(name: str, ptx: str) -> list[str]:
    """What is wrong with the way in which a kernel publishes and awaits flags."""
    faults: set[str] = set()
    released: set[int] = set()
    acquires = 0
    for place, instruction, last_step in _paths(ptx):
        kind, *words = instruction.split(".")
        if _is_flag(words) and "sys" not in words:
            faults.add(f"{instruction} is not at system scope")
        if "release" in words and last_step == "store":
            faults.add(f"no barrier lies between {instruction} and the stores before it")
        if kind == "st" and _is_flag(words) and "release" in words:
            released.add(place)
        if kind == "ld" and "acquire" in words:
            acquires += 1
    if (releases := len(released)) < RELEASES.get(name, 0):
        faults.add(f"{releases} flags are released, wanted {RELEASES.get(name, 0)}")
    if releases and not acquires:
        faults.add("no flag is read with acquire order")
    return sorted(faults)


def _is_flag(words: list[str]) -> bool:
    return "global" in words and not {"relaxed", "acquire", "release"}.isdisjoint(words)


def _paths(ptx: str) -> Iterator[tuple[int, str, str]]:
    """Each memory instruction and its place, with each of "store" and "barrier" that can be last before it."""
    pattern = r"(?m)^(\$\w+):|(@!?%\w+\s+)?\b(bra(?:\.uni)?\s+\$\w+|ret\b|(?:ld|st|bar|barrier)\.[\w.:]+)"
    program = re.findall(pattern, ptx)
    labels = {label: place for place, (label, _, _) in enumerate(program)}
    seen, unvisited = set(), [(0, "store")]
    while unvisited:
        place, last_step = state = unvisited.pop()
        if state in seen or place == len(program):
            continue
        seen.add(state)
        _, predicate, instruction = program[place]
        kind, *words = instruction.split(".")
        if instruction.startswith(("bra", "ret")):
            if instruction != "ret":
                unvisited.append((labels[instruction.split()[-1]], last_step))
            if not predicate:
                continue
        elif instruction:
            yield place, instruction, last_step
        if kind in ("bar", "barrier") and "warp" not in words:
            last_step = "barrier"
        elif kind == "st" and "global" in words and not _is_flag(words):
            last_step = "store"
        unvisited.append((place + 1, last_step))


def atomic_faults(ptx: str) -> list[str]:
    """Atomics that peers take part in. CUDA defines those only between GPUs that have native atomics."""
    loaded = _loaded_registers(ptx)
    faults = []
    for instruction, address in re.findall(r"\b((?:atom|red)\.[\w.:]+)[^;\[]*\[\s*(%\w+)", ptx):
        words = instruction.split(".")
        # A rank's own memory is a parameter, and a peer's address is loaded from a table.
        if "global" in words and ("sys" in words or address in loaded):
            faults.append(f"{instruction} is an atomic that a peer may take part in")
    return faults


def _loaded_registers(ptx: str) -> set[str]:
    """The registers whose values may follow from something that was read from memory."""
    loaded: set[str] = set()
    feeds: defaultdict[str, set[str]] = defaultdict(set)
    for instruction, results, operands in re.findall(r"\b([a-z][\w.:]+)\s+(%\w+|\{[^};]*\})\s*,([^;]*);", ptx):
        written = set(re.findall(r"%\w+", results))
        if instruction.startswith("ld") and ".param" not in instruction:
            loaded |= written
        for register in re.findall(r"%\w+", operands):
            feeds[register] |= written
    unvisited = list(loaded)
    while unvisited:
        reached = feeds[unvisited.pop()] - loaded
        loaded |= reached
        unvisited += reached
    return loaded


def overlap_faults(ptx: str) -> list[str]:
    """What is wrong with a kernel that may be started before the one in front of it has ended."""
    # The wait, or any access to global memory but a prefetch, which yields no value.
    first = re.search(r"griddepcontrol\.wait|(?<![\w.])(?!prefetch)\w+(?:\.\w+)*\.global\S*", ptx)
    return [] if first and first[0] == "griddepcontrol.wait" else ["it does not begin by waiting for earlier kernels"]


class Shape(NamedTuple):
    nodes: int = 1
    node_size: int = 8
    sharers: int = 1  # ranks on one GPU
    experts: int = 256
    top_k: int = 8


COMMON_SHAPES = [Shape(), Shape(sharers=8), Shape(nodes=2), Shape(node_size=1)]
# A wide gate and a rack. They come in one format and hidden size only.
WIDE_SHAPES = [Shape(experts=512, top_k=10), Shape(node_size=72, experts=576, top_k=10)]
HIDDEN_SIZES = (7168, 4096, 2048, 2879)
FEW_SMS = 24


def _options() -> Iterator[tuple[list[Shape], tuple[int, ...], dict[str, Any]]]:
    """Fields of a config, with the shapes and hidden sizes that they come in. The less common, the fewer."""
    bfloat16, *other_dtypes = DTYPES.values()
    formats = [row_format.config_fields for row_format in KERNEL_CODES]
    one_node, with_nodes = [Shape()], [Shape(), Shape(nodes=2)]
    for layout in ("rank", "expert"):
        for fields in ({}, formats[0]):
            yield COMMON_SHAPES, HIDDEN_SIZES, fields | {"layout": layout}
            yield COMMON_SHAPES, (7168, 2048), fields | {"layout": layout, "num_sms": FEW_SMS}
        yield WIDE_SHAPES, (2048,), {"layout": layout}
        for dtype in other_dtypes:
            yield with_nodes, HIDDEN_SIZES, {"layout": layout, "dtype": dtype}
    for fields in formats:
        yield with_nodes, HIDDEN_SIZES, fields
        yield one_node, (7168,), fields | {"layout": "expert"}
        yield one_node, (7168,), fields | {"layout": "batched"}
        for dtype in other_dtypes:
            yield one_node, (7168,), fields | {"dtype": dtype}
    yield COMMON_SHAPES, (7168, 2879), {"layout": "batched"}
    for dtype in (bfloat16, *other_dtypes):
        yield with_nodes, (7168, 2879), {"combine_format": "fp8", "dtype": dtype}
    yield one_node, (7168,), {"combine_format": "fp8", "layout": "batched"}
    for widths in ((4,), (4, 448)):
        yield with_nodes, (7168,), {"payload_bytes": widths}
    yield one_node, (7168,), {"expert_map": [range(rank, 256, 8) for rank in range(8)]}


def _configs() -> Iterator[tuple[Shape, Config]]:
    for shapes, hidden_sizes, fields in _options():
        for shape, hidden, mode in itertools.product(shapes, hidden_sizes, Buffer.limits.modes):
            options = fields | {"mode": mode}
            yield shape, Config(num_experts=shape.experts, top_k=shape.top_k, hidden=hidden, max_tokens=4096, **options)


@cache
def variants(arch: int) -> list[Variant]:
    found = []
    for shape, config in _configs():
        machine = Machine(sms=132, sharers=shape.sharers, num_sms=config.num_sms, arch=arch)
        geometry = Geometry(config, shape.nodes * shape.node_size, shape.node_size, node=0, machine=machine)
        kernels = KernelSet(config, geometry, machine, device_index=None)
        for tokens in (4096, 128, 16):
            found += kernels.variants(tokens, aligned=True)
    return list(dict.fromkeys(found))


class Job(NamedTuple):
    arch: int
    number: int  # among that architecture's variants

    @property
    def variant(self) -> Variant:
        return variants(self.arch)[self.number]


def _pairs(job: Job) -> set[object]:
    """Its tile, each pair of its other constants, and its architecture with each of those and with the kernel."""
    variant = job.variant
    choices = ("FORMAT", "BY_EXPERT")  # integers that are no sizes
    sizes = {name: value for name, value in variant.constants.items() if type(value) is int and name not in choices}
    values = [(name, str(value)) for name, value in variant.constants.items() if name not in sizes]
    kernel = variant.kernel.fn.__name__
    tile = (kernel, variant.options["num_warps"], variant.options["maxnreg"], *sizes.values())
    pairs = itertools.combinations_with_replacement(values, 2)
    return {tile, *((kernel, *pair) for pair in pairs), *((job.arch, value) for value in (kernel, *values))}


def covering(jobs: list[Job]) -> list[Job]:
    """Few jobs that together have every tile and pair. Greedily, it takes the one with the most that are missing."""
    uncovered = {job: _pairs(job) for job in jobs}
    chosen = []
    while uncovered:
        best = max(uncovered, key=lambda job: len(uncovered[job]))
        chosen.append(best)
        covered = uncovered[best]
        uncovered = {job: left for job, pairs in uncovered.items() if (left := pairs - covered)}
    return chosen


def remaining(jobs: list[Job], chosen: list[Job]) -> list[Job]:
    """A job for each variant that is not `chosen`. The architectures that have the variant take turns."""

    def name(job: Job) -> str:
        """Without the constants that depend on the architecture."""
        variant = job.variant
        constants = {key: value for key, value in variant.constants.items() if key not in ("PDL", "FP8_UNIT")}
        return str((variant.kernel.fn.__name__, variant.options["num_warps"], variant.options["maxnreg"], constants))

    by_name: defaultdict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        by_name[name(job)].append(job)
    for job in chosen:
        by_name.pop(name(job), None)
    return [same[turn % len(same)] for turn, same in enumerate(by_name.values())]


def check(job: Job) -> list[str]:
    arch, variant = job.arch, job.variant
    name = variant.kernel.fn.__name__
    try:
        compiled = variant.compile(GPUTarget("cuda", arch, 32))
        ptx = compiled.asm["ptx"]
        faults = signal_faults(name, ptx) + atomic_faults(ptx)
        if variant.options["launch_pdl"]:
            faults += overlap_faults(ptx)
        if not compiled.asm["cubin"]:
            faults.append("no machine code")
    except Exception as error:  # the compiler raises many kinds
        faults = [f"{type(error).__name__}: {error}"]
    return [f"sm_{arch} {name} {variant.constants}: {fault}" for fault in faults]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--arch", type=int, action="append", choices=ARCHITECTURES)
    given, began = parser.parse_args(), time.monotonic()
    architectures = given.arch or ARCHITECTURES
    every_job = [Job(arch, number) for arch in architectures for number in range(len(variants(arch)))]
    jobs = covering(every_job)
    if given.all:
        jobs += remaining(every_job, jobs)
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        answers = pool.imap_unordered(check, jobs)
        faults = [fault for _ in jobs for fault in answers.next(TIMEOUT_S)]
    targets = ", ".join(f"sm_{arch}" for arch in architectures)
    summary = f"{len(jobs)} kernels compiled for {targets} in {time.monotonic() - began:.0f} s"
    print(*faults, f"{summary}: {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
