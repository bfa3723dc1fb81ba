"""Put a race or a deadlock into words: both accesses, the memory, and the edge that is missing.

The edge is found by replaying the trace with repairs: first with every one that could matter, and then with as few
of them as still order the two accesses.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

from ep.checks.races import events
from ep.checks.races.analyse.conflicts import Race
from ep.checks.races.analyse.ordering import Ordering, Repair
from ep.checks.races.analyse.program import Program, is_shared
from ep.checks.races.events import PRIVATE_SPACES, SPACE_SHIFT, SYS, Access, Site, Stuck

_RACES_TRIED = 4  # in the search for one whose edge can be named
_MISSING = {
    "release": "the flag was raised without release order",
    "acquire": "the flag was read without acquire order",
    "scope": "the signal lacks system scope, which it needs to reach another rank or block",
    "barrier-before": "no barrier comes before the release, so it publishes only its own thread's accesses",
    "barrier-after": "no barrier follows the acquire, so it holds back only its own thread",
}
# Of several explanations, the last kind here is preferred.
_KINDS = ("stream", "barrier-after", "barrier-before", "acquire", "release", "scope", "grid-wait")


def describe_races(program: Program, races: list[Race]) -> str:
    races = sorted(races, key=lambda race: _precedence(program, race))
    race, missing = races[0], None
    for candidate in races[:_RACES_TRIED]:
        if missing := _missing_edges(program, candidate):
            race = candidate
            break
    first, second = program.access(race.earlier), program.access(race.later)
    lines = [
        f"race on {_memory(program, race.address, first, second)}:",
        *_describe_access(program, first),
        *_describe_access(program, second),
        *(f"Missing: {edge}" for edge in missing or [_no_signal(program, first, second)]),
    ]
    if len(races) > 1:
        lines.append(f"Other pairs of lines that race: {len(races) - 1}.")
    return "\n".join(lines)


def _precedence(program: Program, race: Race) -> tuple[int, int]:
    """The order of the ranks' private work differs from run to run, but a block's number follows from the seed."""
    return program.access(race.later).block, race.later


def _describe_access(program: Program, access: Access) -> list[str]:
    block = program.blocks[access.block]
    launch = block.launch
    verb = "writes" if access.changes or (access.writes and access.replaces) else "reads"
    if access.reads and access.changes:
        verb = "updates"
    who = launch.name
    if not launch.by_host:
        index = block.index if any(block.index[1:]) else block.index[0]
        who = f"kernel {launch.name}, block {index} of {launch.blocks}"
    stream = f", on stream {launch.stream}" if launch.stream and not launch.name.startswith("the ") else ""
    return [f"  rank {launch.rank} {verb} it in {launch.call}: {who}{stream}", f"    {place(access.site)}"]


def place(site: Site) -> str:
    lines = [f"{_short(line.file)}:{line.number} in {line.function}" for line in site.lines[:3]]
    return ", from ".join(lines) or "an unknown line"


def _short(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file


def _memory(program: Program, address: int, *accesses: Access) -> str:
    space, offset = divmod(address, 1 << SPACE_SHIFT)
    if is_shared(address):
        memory = f"shared memory ({program.paths[space]}, byte {offset})"
    else:
        memory = f"rank {space - PRIVATE_SPACES}'s own memory"
    for access in accesses:
        launch = program.blocks[access.block].launch
        for name, start, end in sorted(launch.arguments, key=lambda argument: argument[2] - argument[1]):
            if start <= address < end:
                return f"{memory}, at byte {address - start} of {launch.name}'s argument {name}"
    return memory


def _no_signal(program: Program, first: Access, second: Access) -> str:
    if first.block == second.block:
        return "a barrier between the two, since different threads of the block make them"
    if not first.writes:
        # The read came first in this schedule. Within one call, it was more likely meant to come second.
        if program.blocks[first.block].launch.call == program.blocks[second.block].launch.call:
            return "no signal orders the two: the read does not wait for the write, or the memory is reused too early"
        return "nothing makes the writer wait until the reader has finished, so the memory is reused too early"
    if second.changes:
        return "no signal orders the two writes, so either may land last"
    return "no signal that follows the write is awaited before the read"


def _missing_edges(program: Program, race: Race) -> list[str] | None:
    first, second = program.access(race.earlier), program.access(race.later)
    if first.block == second.block:
        return [_no_signal(program, first, second)]
    narrow = [access for access in (first, second) if access.scope != SYS]
    if narrow and "weak" not in (first.sem, second.sem):
        sites = dict.fromkeys(access.site for access in narrow)
        if program.blocks[first.block].launch.rank == program.blocks[second.block].launch.rank:
            return [f"the signal lacks GPU scope, which it needs to reach another block: {place(at)}" for at in sites]
        return [_words(Repair("scope", site)) for site in sites]

    def suffice(repairs: list[Repair]) -> bool:
        return Ordering(program, frozenset(repairs), last=race.later).is_before(race.earlier, race.later)

    repairs = sorted(dict.fromkeys(_possible_repairs(program, race)), key=lambda repair: _KINDS.index(repair.kind))
    if not suffice(repairs):
        return None
    return [_words(repair) for repair in _fewest(repairs, [], suffice)]


def _possible_repairs(program: Program, race: Race) -> Iterator[Repair]:
    yield Repair("stream", None)
    for block in program.blocks.values():
        if block.launch.dependent:
            yield Repair("grid-wait", block.launch.name)
    # A plain load beside a proper poll only says what to wait for, such as the last count.
    with_polls = {
        access.block for access in program.of_kind(Access) if access.sem != "weak" and program.is_poll(access)
    }
    for at in range(race.earlier, race.later + 1):
        event = program.events[at]
        if isinstance(event, events.Fence):
            yield from (Repair(kind, event.site) for kind in ("scope", "barrier-before", "barrier-after"))
        elif isinstance(event, Access) and at in program.flags and not program.blocks[event.block].launch.by_host:
            yield Repair("scope", event.site)
            if event.changes:
                yield from (Repair(kind, event.site) for kind in ("release", "barrier-before"))
            is_plain_poll = program.is_poll(event) and event.block not in with_polls
            if is_plain_poll or (event.reads and event.sem != "weak" and event.returns):
                yield from (Repair(kind, event.site) for kind in ("acquire", "barrier-after"))


def _fewest(repairs: list[Repair], kept: list[Repair], suffice: Callable[[list[Repair]], bool]) -> list[Repair]:
    """Those of `repairs` that are needed beside `kept`, by halving. Together they are known to suffice."""
    if len(repairs) == 1:
        return [] if suffice(kept) else repairs
    early, late = repairs[: len(repairs) // 2], repairs[len(repairs) // 2 :]
    if suffice(kept + late):
        return _fewest(late, kept, suffice)
    needed = _fewest(early, kept + late, suffice)
    return needed + _fewest(late, kept + needed, suffice)


def _words(repair: Repair) -> str:
    if isinstance(repair.where, Site):
        return f"{_MISSING[repair.kind]}: {place(repair.where)}"
    if repair.kind == "grid-wait":
        return f"{repair.where} is a dependent launch, and does not wait for the kernels before it (gdc_wait) in time"
    return "one stream does not wait for the other, or for a collective"


def _last_change(program: Program, address: int) -> Access | None:
    for event in reversed(program.events):
        if isinstance(event, Access) and event.changes:
            ranges = zip(event.runs.starts, event.runs.ends, strict=True)
            if any(start <= address < end for start, end in ranges):
                return event
    return None


def describe_deadlock(program: Program) -> str:
    last: dict[int, Stuck] = {stuck.rank: stuck for stuck in program.of_kind(Stuck)}
    is_full = any(stuck.unstarted for stuck in last.values())
    lines = ["deadlock when only some blocks are resident:" if is_full else "deadlock: no rank can go on."]
    for rank, stuck in sorted(last.items()):
        who = "the host waits" if stuck.kernel is None else f"kernel {stuck.kernel} waits"
        if stuck.waiting > 1:
            who = f"{stuck.waiting} blocks of kernel {stuck.kernel} wait"
        outside = f", and {stuck.unstarted} more cannot start" if stuck.unstarted else ""
        lines.append(f"  rank {rank}, in {stuck.call}: {who} on {_memory(program, stuck.address)}{outside}")
        lines.append(f"    {place(stuck.site)}")
        if not is_full and (write := _last_change(program, stuck.address)):
            launch = program.blocks[write.block].launch
            lines.append(f"    Rank {launch.rank} last changed it in {launch.call}: {place(write.site)}")
    if is_full:
        lines.append(
            "Missing: a bound on the blocks that wait. They fill the GPU, so what they wait for cannot start:"
            " a later block of their own grid, or a call on another stream."
        )
    return "\n".join(lines)
