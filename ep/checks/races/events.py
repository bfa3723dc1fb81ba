"""What a rank records. `stamp` is the host's monotonic clock, which puts all ranks' events in one order.

An address here is the same on every rank: the number of a memory space, and an offset in it. A space is a file that
ranks have mapped, or one rank's private memory.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

SPACE_SHIFT = 48
PRIVATE_SPACES = 4096  # the first one; rank r's is PRIVATE_SPACES + r

CTA, GPU, SYS = range(3)
SCOPES = {"cta": CTA, "cluster": CTA, "gpu": GPU, "sys": SYS}

HOST = -1  # stands among a rank's streams for its host thread


class Line(NamedTuple):
    file: str
    number: int
    function: str


class Site(NamedTuple):
    """Where in the source an operation is."""

    lines: tuple[Line, ...]  # the innermost first
    feeds_loop_test: bool  # its value decides whether a loop goes on
    uses_result: bool


class Threads(NamedTuple):
    """Some threads of a block. The compiler chooses which hold a tensor's elements, so a shape names those."""

    shape: tuple[int, ...] | None  # None if `bits` are for values of %tid.x
    bits: int  # one for each thread or element

    def overlaps(self, other: "Threads") -> bool:
        return self.shape == other.shape and self.bits & other.bits != 0

    def includes(self, other: "Threads") -> bool:
        return self.shape == other.shape and other.bits & ~self.bits == 0


FIRST_THREAD = Threads(None, 1)
EVERY_THREAD = Threads(None, -1)


class Runs(NamedTuple):
    """Ranges of bytes. `lanes` has the position, in its tensor or block, of each range's first element."""

    starts: list[int]
    ends: list[int]
    lanes: list[int]


@dataclass(slots=True, kw_only=True)
class Event:
    stamp: int = 0


@dataclass(slots=True, kw_only=True)
class Launch(Event):
    """A kernel begins. A torch operation or a collective counts as a kernel of one thread, and is `by_host`."""

    rank: int
    stream: int
    name: str
    call: str  # what the suite was doing
    round: int | None = None
    by_host: bool = False
    is_triton: bool = True
    blocks: int = 1
    warps: int = 1
    dependent: bool = False  # it may start before the stream's last kernel has ended
    arguments: tuple[tuple[str, int, int], ...] = ()  # each tensor's name, start and end


@dataclass(slots=True, kw_only=True)
class BlockStart(Event):
    """Of the rank's latest launch."""

    rank: int
    block: int  # unique in the trace
    index: tuple[int, ...]


@dataclass(slots=True, kw_only=True)
class LaunchEnd(Event):
    rank: int


@dataclass(slots=True, kw_only=True)
class Access(Event):
    block: int
    site: Site
    threads: Threads
    runs: Runs
    itemsize: int = 1
    elements: int = 1  # of its tensor, masked ones too; 0 if `runs.lanes` are values of %tid.x
    reads: bool = False  # both are true of an atomic
    writes: bool = False
    changes: bool = False  # what it wrote differs from what was there
    sem: str = "weak"
    scope: int = SYS
    returns: bool = True  # the kernel gets what was read
    replaces: bool = True  # what it writes does not depend on what was there


@dataclass(slots=True, kw_only=True)
class Fence(Event):
    block: int
    site: Site
    threads: Threads
    sem: str
    scope: int


@dataclass(slots=True, kw_only=True)
class Barrier(Event):
    block: int


@dataclass(slots=True, kw_only=True)
class Exchange(Event):
    """A block's threads pool values, as in a reduction. It may be no barrier, but all get what any has acquired."""

    block: int


@dataclass(slots=True, kw_only=True)
class GridWait(Event):
    block: int


@dataclass(slots=True, kw_only=True)
class GridAdmit(Event):
    block: int


@dataclass(slots=True, kw_only=True)
class Post(Event):
    """Mark a stream's work so far, as a CUDA event or a collective does."""

    rank: int
    stream: int
    key: Hashable


@dataclass(slots=True, kw_only=True)
class Await(Event):
    """Order a stream's later work after these marks."""

    rank: int
    stream: int
    keys: list[Hashable]


@dataclass(slots=True, kw_only=True)
class Allocation(Event):
    """The allocator has handed this private memory out anew."""

    runs: Runs


@dataclass(slots=True, kw_only=True)
class Mapped(Event):
    space: int
    path: str


@dataclass(slots=True, kw_only=True)
class Spun(Event):
    """A read at this site has been repeated while nothing changed."""

    site: Site


@dataclass(slots=True, kw_only=True)
class Woken(Event):
    """What a poll reads has changed."""

    site: Site
    runs: Runs


@dataclass(slots=True, kw_only=True)
class Stuck(Event):
    """A rank cannot go on until another block or rank does."""

    rank: int
    kernel: str | None  # None if it is the host that waits
    call: str
    site: Site
    address: int
    waiting: int = 1  # blocks
    unstarted: int = 0  # blocks for which the GPU has no room


@dataclass(slots=True, kw_only=True)
class Unseen(Event):
    """The backend did something that the trace does not show."""

    what: str
    certain: bool = True  # otherwise it may only have been slow
