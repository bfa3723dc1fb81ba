"""Record one case on the ranks, and say what its trace shows."""

from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ep.checks.case import Case, Round
from ep.checks.on_rank.scripts import RankResult
from ep.checks.races import events
from ep.checks.races.analyse.conflicts import Conflicts
from ep.checks.races.analyse.ordering import Ordering
from ep.checks.races.analyse.program import Program, read_events
from ep.checks.races.analyse.report import describe_deadlock, describe_races
from ep.checks.races.record.blocks import Room
from ep.checks.races.record.board import create_board, saved_until
from ep.checks.races.record.script import H100_SMS, Recording, record_case
from ep.checks.races.record.trace import BOARD_FILE, Deadlock
from ep.contract.errors import Status
from ep.contract.limits import Limits
from ep.ranks import RankError, Ranks

# A rank waits while the others take their turns, so its own timeouts must be far longer than the driver's for a block.
_OWN_TIMEOUT_S = 3600.0
# A grid that grows with the tokens is tried with so many blocks resident: 4 on each SM, which 64 registers a thread
# and 8 warps a block leave.
_RESIDENT_BLOCKS = 4 * H100_SMS
_MOST_TOKENS = 16384


@dataclass(frozen=True, kw_only=True)
class RaceVerdict:
    report: str | None = None  # of a race or a deadlock
    unjudged: str | None = None  # why the trace shows neither that there is one nor that there is none
    error: RankError | None = None
    results: tuple[RankResult, ...] = ()
    kernels: frozenset[str] = frozenset()


class RaceJudge:
    def __init__(self, backend: str, limits: Limits, ranks: Ranks) -> None:
        self._backend = backend
        self._limits = limits
        self._ranks = ranks
        self._tried_large: set[tuple[str, str, str]] = set()

    def judge(self, case: Case, timeout_s: float) -> RaceVerdict:
        verdict, program = self._record(case, timeout_s)
        if verdict.report or verdict.error or verdict.unjudged:
            return verdict
        for large in self._larger_cases(case, program):
            room = Room(blocks=_RESIDENT_BLOCKS, must_not_fill=self._limits.side_stream and self._limits.two_buffers)
            crowded, _ = self._record(large, timeout_s, room)
            if crowded.report:
                return replace(crowded, report=f"with {max(large.rounds[0].tokens)} tokens a rank, {crowded.report}")
        return verdict

    def _record(self, case: Case, timeout_s: float, room: Room | None = None) -> tuple[RaceVerdict, Program]:
        sent = replace(case, config=replace(case.config, timeout_s=_OWN_TIMEOUT_S))
        error, results = None, []
        with TemporaryDirectory(prefix="ep-races-") as name:
            folder = Path(name)
            create_board(folder / BOARD_FILE, case.ranks)
            try:
                recording = Recording(folder=folder, room=room)
                results = self._ranks.run(
                    record_case, self._backend, sent, recording, timeout_s=timeout_s, per_phase=True
                )
            except RankError as raised:
                error = raised
            program = Program(read_events(folder, until=saved_until(folder / BOARD_FILE, case.ranks)))
        kernels = frozenset(launch.name for launch, _ in program.most_waiting)
        return replace(_verdict(program, error), results=tuple(results), kernels=kernels), program

    def _larger_cases(self, case: Case, program: Program) -> list[Case]:
        """A case whose grid overfills the GPU, if more of some kernel's blocks wait when there are more tokens."""
        config, needed = case.config, 0
        for name, tokens_per_block in _growing_waits(case, program).items():
            if (key := (name, config.layout, config.mode)) not in self._tried_large:
                self._tried_large.add(key)
                needed = max(needed, int(1.05 * _RESIDENT_BLOCKS * tokens_per_block) + 1)
        if not needed or needed > min(self._limits.max_tokens or _MOST_TOKENS, _MOST_TOKENS):
            return []
        config = replace(config, max_tokens=needed)
        if self._limits.refusal(config, case.ranks):
            return []
        first = case.rounds[0]
        round_ = Round(tokens=(needed,) * case.ranks, seed=first.seed, exact=first.exact, passthrough=first.passthrough)
        return [replace(case, config=config, rounds=(round_,))]


def _growing_waits(case: Case, program: Program) -> dict[str, float]:
    """For each kernel that waits in more blocks in the largest call than in some other, its tokens for each block."""
    most_tokens = max(max(round_.tokens) for round_ in case.rounds)
    sizes: dict[str, list[tuple[int, int, int]]] = {}
    for launch, waiting in program.most_waiting:
        if launch.round is not None:
            sizes.setdefault(launch.name, []).append(
                (case.rounds[launch.round].tokens[launch.rank], launch.blocks, waiting)
            )
    growing = {}
    for name, launches in sizes.items():
        waiting = max((waiting for tokens, _, waiting in launches if tokens == most_tokens), default=0)
        if waiting > 1 and any(tokens < most_tokens and blocks < waiting for tokens, blocks, _ in launches):
            growing[name] = most_tokens / (waiting - 1)
    return growing


def _verdict(program: Program, error: RankError | None) -> RaceVerdict:
    unseen = list(program.of_kind(events.Unseen))
    certain = next((each.what for each in unseen if each.certain), None)
    has_kernels = program.has_kernels()
    if error is not None and error.status == Status.UNJUDGED and not certain:
        return RaceVerdict(error=error)
    if not has_kernels and not certain and error is None:
        return RaceVerdict(unjudged="no Triton kernel ran, so there was nothing to check")
    if certain:
        return RaceVerdict(unjudged=f"the race checker has no model of {certain}")

    races = Conflicts(program, Ordering(program)).find() if has_kernels else []
    # One silence may be the machine's load. A wait of the backend's own comes in every round.
    if races and len(unseen) >= 3:
        return RaceVerdict(unjudged=f"the race checker has no model of {unseen[-1].what}")
    if races:
        return RaceVerdict(report=describe_races(program, races))
    if error is not None and error.reply is not None and error.reply.raised_a(Deadlock):
        return RaceVerdict(report=describe_deadlock(program))
    if error is not None:
        return RaceVerdict(error=error)
    if not program.has_shared_memory():
        return RaceVerdict(unjudged="the ranks shared no memory, so there was nothing to check")
    return RaceVerdict()
