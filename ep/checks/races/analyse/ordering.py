"""Happens-before, as the PTX memory model has it, in vector clocks.

A clock maps an actor to the position of its last event that is known to have happened. An actor is a stream, a block,
or some threads of a block. A block's threads share what they know at a barrier. Between barriers, a release publishes
only what the releasing threads know and have done, and an acquire informs only the acquiring ones.

Each rank is taken to have a GPU of its own, so only system scope reaches from one rank to another.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ep.checks.races import events
from ep.checks.races.analyse.program import BlockFacts, Program
from ep.checks.races.events import CTA, EVERY_THREAD, FIRST_THREAD, GPU, HOST, SYS, Access, Site, Threads

Clock = dict[Hashable, int]  # never changed once it is made

_RELEASING = ("release", "acq_rel", "sc")
_ACQUIRING = ("acquire", "acq_rel", "sc")


class Repair(NamedTuple):
    """A step of synchronisation that the replay pretends is there."""

    kind: str  # release, acquire, scope, barrier-before, barrier-after, grid-wait or stream
    where: Site | str | None  # a kernel's name for grid-wait


class Origin(NamedTuple):
    """Who can acquire a clock: those inside `scope` of this block."""

    scope: int
    rank: int
    block: int

    def narrowed(self, scope: int) -> "Origin":
        scope = min(scope, self.scope)
        return Origin(scope, self.rank, self.block if scope == CTA else -1)

    def reaches(self, rank: int, block: int) -> bool:
        return self.scope == SYS or (self.scope == GPU and self.rank == rank) or self.block == block


def join(first: Clock, second: Clock) -> Clock:
    if first is second or not second:
        return first
    if not first:
        return second
    later = {actor: at for actor, at in second.items() if first.get(actor, -1) < at}
    return first | later if later else first


def _join_each(first: dict, second: dict) -> dict:  # type: ignore[type-arg]
    """Join two tables of clocks."""
    if first is second or not second:
        return first
    return first | {key: join(first.get(key, {}), clock) for key, clock in second.items()}


class Knowledge(NamedTuple):
    known: Clock
    fenced: dict[int, Clock]  # by scope: what a fence has made ready for the next write of a flag
    observed: dict[Origin, Clock]  # what relaxed reads have met, and a fence would acquire

    def joined(self, other: "Knowledge") -> "Knowledge":
        if self is other or other is _NOTHING:
            return self
        return Knowledge(
            join(self.known, other.known),
            _join_each(self.fenced, other.fenced),
            _join_each(self.observed, other.observed),
        )

    def knowing(self, clock: Clock) -> "Knowledge":
        return Knowledge(join(self.known, clock), self.fenced, self.observed)


_NOTHING = Knowledge({}, {}, {})


@dataclass(slots=True)
class _Block:
    number: int
    facts: BlockFacts
    common: Knowledge  # to all threads
    private: dict[Threads, Knowledge] = field(default_factory=dict)  # since the last barrier
    active: set[Threads] = field(default_factory=set)  # those that have made an access since then
    pollers: set[Threads] = field(default_factory=set)  # of those, the ones with an ordered read
    released: dict[int, dict[int, Clock]] = field(default_factory=dict)  # by piece of memory, and scope
    has_waited: bool = False  # for the stream's earlier kernels
    has_admitted: bool = False

    def knowledge_of(self, threads: Threads) -> Knowledge:
        knowledge = self.common
        if threads != EVERY_THREAD:
            for others, theirs in self.private.items():
                if threads.overlaps(others):
                    knowledge = knowledge.joined(theirs)
        return knowledge

    def learn(self, threads: Threads, knowledge: Knowledge) -> None:
        if threads == EVERY_THREAD:
            self.common = self.common.joined(knowledge)
        else:
            self.private[threads] = self.private.get(threads, _NOTHING).joined(knowledge)

    def releasable(self, threads: Threads, at: int) -> Clock:
        """What these threads know, and their own accesses."""
        threads = _writers(threads)
        own: Clock = {(self.number, others): at for others in self.active if _publishes(threads, others)}
        return join(self.knowledge_of(threads).known, own)

    def barrier(self, at: int) -> None:
        for knowledge in self.private.values():
            self.common = self.common.joined(knowledge)
        self.common = self.common.knowing({self.number: at})
        self.private.clear()
        self.active.clear()
        self.pollers.clear()

    def exchange(self, at: int) -> None:
        for threads in self.pollers:
            self.common = self.common.joined(self.private.get(threads, _NOTHING)).knowing({(self.number, threads): at})
        self.pollers.clear()


def _writers(threads: Threads) -> Threads:
    """If every thread writes one flag, a reader may see the first write alone."""
    return FIRST_THREAD if threads == EVERY_THREAD else threads


def _publishes(releasing: Threads, accessing: Threads) -> bool:
    """Whether a release covers an earlier access with no barrier between them."""
    if accessing == EVERY_THREAD:  # a scalar's load, which often only the releasing threads use
        return True
    if accessing == FIRST_THREAD:  # the flags that other threads raise say nothing of it
        return releasing == FIRST_THREAD
    return releasing.includes(accessing)


@dataclass(slots=True)
class _Stream:
    complete: Knowledge = _NOTHING  # all its work so far
    early: Knowledge = _NOTHING  # what has ended before a dependent launch can start


@dataclass(slots=True)
class _Launch:
    stream: _Stream
    start: Knowledge
    earlier: Knowledge  # what a wait for the earlier grids gives
    blocks: list[_Block] = field(default_factory=list)
    admits_after_waiting: bool = False


class Ordering:
    """Replays a program up to position `last`. `clocks` then has what each access came after."""

    def __init__(self, program: Program, repairs: frozenset[Repair] = frozenset(), last: int | None = None) -> None:
        self._program = program
        self._repairs = repairs
        self.clocks: dict[int, Clock] = {}
        self._streams: dict[tuple[int, int], _Stream] = {}
        self._launches: dict[int, _Launch] = {}  # by rank
        self._blocks: dict[int, _Block] = {}
        self._marks: dict[Hashable, Knowledge] = {}
        self._published: dict[int, dict[Origin, Clock]] = {}  # by piece of memory
        for at, event in enumerate(program.events[: None if last is None else last + 1]):
            self._replay(at, event)

    def is_before(self, earlier: int, later: int) -> bool:
        access, clock = self._program.access(earlier), self.clocks[later]
        return (
            clock.get(self._program.blocks[access.block].stream, -1) >= earlier
            or clock.get(access.block, -1) >= earlier
            or clock.get((access.block, access.threads), -1) >= earlier
        )

    def _has(self, kind: str, where: Site | str | None) -> bool:
        return bool(self._repairs) and (kind, where) in self._repairs

    def _replay(self, at: int, event: events.Event) -> None:
        match event:
            case Access():
                self._access(at, event)
            case events.Barrier():
                self._blocks[event.block].barrier(at)
            case events.Exchange():
                self._blocks[event.block].exchange(at)
            case events.Launch():
                self._begin_launch(event)
            case events.BlockStart():
                launch = self._launches[event.rank]
                self._blocks[event.block] = _Block(event.block, self._program.blocks[event.block], launch.start)
                launch.blocks.append(self._blocks[event.block])
            case events.LaunchEnd():
                self._end_launch(at, self._launches[event.rank])
            case events.Fence():
                self._fence(at, event)
            case events.GridWait():
                block = self._blocks[event.block]
                block.common = block.common.joined(self._launches[block.facts.launch.rank].earlier)
                block.has_waited = True
            case events.GridAdmit():
                self._admit(self._blocks[event.block])
            case events.Post():
                posted = self._stream(event.rank, event.stream).complete.joined(self._stream(event.rank, HOST).complete)
                self._marks[event.key] = self._marks.get(event.key, _NOTHING).knowing(posted.known)
            case events.Await():
                stream = self._stream(event.rank, event.stream)
                for key in event.keys:
                    stream.complete = stream.complete.joined(self._marks.get(key, _NOTHING))
                stream.early = stream.complete

    # Streams

    def _stream(self, rank: int, number: int) -> _Stream:
        if number != HOST and self._has("stream", None):
            number = 0
        return self._streams.setdefault((rank, number), _Stream())

    def _begin_launch(self, event: events.Launch) -> None:
        stream, host = self._stream(event.rank, event.stream), self._stream(event.rank, HOST).complete
        earlier = stream.complete.joined(host)
        starts_early = event.dependent and not self._has("grid-wait", event.name)
        self._launches[event.rank] = _Launch(stream, stream.early.joined(host) if starts_early else earlier, earlier)

    def _admit(self, block: _Block) -> None:
        """The next kernel starts when all blocks have admitted it or ended, so one that has waited first is enough."""
        if block.has_waited and not block.has_admitted:
            self._launches[block.facts.launch.rank].admits_after_waiting = True
        block.has_admitted = True

    def _end_launch(self, at: int, launch: _Launch) -> None:
        complete = launch.earlier
        for block in launch.blocks:
            self._admit(block)
            for knowledge in (block.common, *block.private.values()):
                complete = complete.joined(knowledge)
            del self._blocks[block.number]
        complete = complete.knowing({block.facts.stream: at for block in launch.blocks[:1]})
        launch.stream.complete = Knowledge(
            self._pruned(complete.known),
            {scope: self._pruned(clock) for scope, clock in complete.fenced.items()},
            {origin: self._pruned(clock) for origin, clock in complete.observed.items()},
        )
        launch.stream.early = launch.earlier if launch.admits_after_waiting else launch.start

    def _pruned(self, clock: Clock) -> Clock:
        """Without the blocks whose whole kernels it has."""
        blocks = self._program.blocks
        kept = {}
        for actor, at in clock.items():
            block = actor[0] if isinstance(actor, tuple) and isinstance(actor[1], Threads) else actor
            if not isinstance(block, int) or clock.get(blocks[block].stream, -1) < at:
                kept[actor] = at
        return kept

    # Memory

    def _access(self, at: int, access: Access) -> None:
        block = self._blocks[access.block]
        launch, site = block.facts.launch, access.site
        block.active.add(access.threads)
        if flags := self._program.flags.get(at):
            # A torch operation ends as a whole before the next begins, and a host's poll waits for a copy.
            sem = "acq_rel" if launch.by_host and (access.writes or self._program.is_host_poll(access)) else access.sem
            scope = SYS if self._has("scope", site) else access.scope
            is_one_warp = launch.warps == 1
            if access.reads and (sem != "weak" or self._has("acquire", site)):
                self._read_flags(block, access, flags, scope, acquires=sem in _ACQUIRING or self._has("acquire", site))
                if is_one_warp or self._has("barrier-after", site):
                    block.barrier(at)
            if access.writes:
                if is_one_warp or self._has("barrier-before", site):
                    block.barrier(at)
                self._write_flags(at, block, access, flags, scope, sem in _RELEASING or self._has("release", site))
        self.clocks[at] = block.knowledge_of(access.threads).known

    def _read_flags(self, block: _Block, access: Access, flags: list[int], scope: int, *, acquires: bool) -> None:
        met: dict[Origin, Clock] = {}
        for published in _distinct(self._published.get(piece) for piece in flags):
            for origin, clock in published.items():
                met = _join_each(met, {origin.narrowed(scope): clock})
        rank = block.facts.launch.rank
        met = {origin: clock for origin, clock in met.items() if origin.reaches(rank, block.number)}
        if access.returns:
            block.pollers.add(access.threads)
        if acquires:
            known: Clock = {}
            for clock in met.values():
                known = join(known, clock)
            block.learn(access.threads, Knowledge(known, {}, {}))
        else:
            block.learn(access.threads, Knowledge({}, {}, met))

    def _write_flags(
        self, at: int, block: _Block, access: Access, flags: list[int], scope: int, releases: bool
    ) -> None:
        fenced = block.knowledge_of(_writers(access.threads)).fenced
        if releases:
            fenced = _join_each(fenced, {scope: block.releasable(access.threads, at)})
        # A release is carried on by the same block's later writes of that flag, and by anyone's atomics.
        for earlier in _distinct(block.released.get(piece) for piece in flags):
            fenced = _join_each(fenced, earlier)
        if releases:
            block.released.update(dict.fromkeys(flags, fenced))
        origin = Origin(scope, block.facts.launch.rank, block.number)
        new: dict[Origin, Clock] = {}
        for fence_scope, clock in fenced.items():
            new = _join_each(new, {origin.narrowed(fence_scope): clock})
        continues = access.reads or not access.changes
        results: dict[int, dict[Origin, Clock]] = {}  # by the id of what was there
        for piece in flags:
            old = self._published.get(piece) if continues else None
            if id(old) not in results:
                results[id(old)] = _join_each(new, old or {})
            self._published[piece] = results[id(old)]

    def _fence(self, at: int, fence: events.Fence) -> None:
        block = self._blocks[fence.block]
        scope = SYS if self._has("scope", fence.site) else fence.scope
        if block.facts.launch.warps == 1 or self._has("barrier-before", fence.site):
            block.barrier(at)
        groups = [fence.threads]
        if fence.threads == EVERY_THREAD:
            groups += {FIRST_THREAD, *block.active, *block.private} - {EVERY_THREAD}
        for threads in groups:
            if fence.sem in _ACQUIRING:
                for origin, clock in block.knowledge_of(threads).observed.items():
                    if origin.narrowed(scope).reaches(block.facts.launch.rank, block.number):
                        block.learn(threads, Knowledge(clock, {}, {}))
            if fence.sem in _RELEASING:
                clock = block.common.known if threads == EVERY_THREAD else block.releasable(threads, at)
                block.learn(threads, Knowledge({}, {scope: clock}, {}))
        if self._has("barrier-after", fence.site):
            block.barrier(at)


def _distinct(tables: Iterable[dict | None]) -> list[dict]:  # type: ignore[type-arg]
    return list({id(table): table for table in tables if table}.values())
