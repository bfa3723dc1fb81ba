"""Turn this process's addresses into ranges that mean the same on every rank."""

import re
import zlib
from bisect import bisect_right
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ep.checks.races.events import PRIVATE_SPACES, SPACE_SHIFT, Runs

_SHARED_MAPPING = re.compile(rb"^(\w+)-(\w+) r[w-].s (\w+) (\S+) (\d+) *(.*)$", re.MULTILINE)


class AddressMap:
    """Memory is shared if it is a shared mapping of a file, however it was made. The file says who else has it."""

    def __init__(self, rank: int, space_of: Callable[[int, str], int]) -> None:
        self._private_shift = (PRIVATE_SPACES + rank) << SPACE_SHIFT
        self._space_of = space_of
        self._bounds: list[int] = []  # each mapping's start and end, in order
        self._shifts: list[int] = []
        self.refresh()

    def refresh(self) -> None:
        lines = b"\n".join(line for line in Path("/proc/self/maps").read_bytes().splitlines() if b"s " in line[:40])
        self._bounds, self._shifts = [], []
        for start, end, offset, device, inode, path in _SHARED_MAPPING.findall(lines):
            file_id = (zlib.crc32(device) & 0x7FFF) << 48 | int(inode) % 2**48
            space = self._space_of(file_id, path.decode(errors="replace").removesuffix(" (deleted)"))
            self._bounds += [int(start, 16), int(end, 16)]
            self._shifts.append((space << SPACE_SHIFT) + int(offset, 16) - int(start, 16))

    def translate(self, address: int) -> int:
        place = bisect_right(self._bounds, address)
        return address + (self._shifts[place // 2] if place % 2 else self._private_shift)

    def span(self, start: int, size_bytes: int) -> Runs:
        start = self.translate(start)
        return Runs([start], [start + size_bytes], [0])

    def runs(self, addresses: np.ndarray, lanes: np.ndarray, itemsize: int) -> Runs:
        """Join the elements whose addresses and lanes follow each other. Both arrays are flat, and not empty."""
        if len(addresses) == 1:
            start = self.translate(int(addresses[0]))
            return Runs([start], [start + itemsize], [int(lanes[0])])
        is_break = (addresses[1:] - addresses[:-1] != itemsize) | (lanes[1:] - lanes[:-1] != 1)
        firsts = [0, *(is_break.nonzero()[0] + 1).tolist()]
        counts = [after - first for first, after in zip(firsts, [*firsts[1:], len(addresses)], strict=True)]
        lane_of: dict[tuple[int, int], int] = {}  # a broadcast pointer gives one range many times
        for address, count, lane in zip(addresses[firsts].tolist(), counts, lanes[firsts].tolist(), strict=True):
            start = self.translate(address)
            lane_of.setdefault((start, start + count * itemsize), lane)
        return Runs([start for start, _ in lane_of], [end for _, end in lane_of], list(lane_of.values()))


def is_shared(runs: Runs) -> bool:
    return min(runs.starts) >> SPACE_SHIFT < PRIVATE_SPACES
