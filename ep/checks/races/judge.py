"""Run a case under the race checker and, if its waiting blocks grow with the tokens, one that overfills the GPU."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from ep.checks.case import Case, Round
from ep.checks.races.analyse.program import Program
from ep.checks.races.record.blocks import Room
from ep.checks.races.record.recording import Recording
from ep.checks.races.record.script import record_case
from ep.checks.races.verdict import RaceVerdict, record_and_judge
from ep.contract.limits import Limits
from ep.ranks import Ranks

# A rank waits while the others take their turns, so its own waits must not time out. The driver still bounds each step.
_OWN_TIMEOUT_S = 3600.0
# Four on each of an H100's 132 SMs, which is what blocks of 8 warps with 64 registers a thread leave room for.
RESIDENT_BLOCKS = 528
_LEAST_TOKENS_COMPARED = 16  # below that, even a bounded grid grows
_MOST_TOKENS = 16384
_LARGE_CASE_S = 180.0


class RaceJudge:
    def __init__(self, backend: str, limits: Limits, ranks: Ranks) -> None:
        self._backend = backend
        self._limits = limits
        self._ranks = ranks
        # A backend that takes calls on two streams must leave room for the other while it waits.
        self._room = Room(blocks=RESIDENT_BLOCKS, must_not_fill=limits.side_stream and limits.two_buffers)
        self._tried_large: set[tuple[str, str, str]] = set()
        self._kernels: set[str] = set()
        self._kernels_run: set[str] = set()
        self._has_seen_shared_memory = False

    @property
    def kernels_never_run(self) -> list[str]:
        return sorted(self._kernels - self._kernels_run)

    def judge(self, case: Case, timeout_s: float) -> RaceVerdict:
        priorities = random.Random(case.rounds[0].seed).sample(range(1, case.ranks + 1), case.ranks)
        verdict = self._record(case, priorities, timeout_s=timeout_s, per_phase=True)
        is_wrong = any(result.wrong_result for result in verdict.results)
        if verdict.is_deadlock or verdict.error or (is_wrong and not verdict.report and not verdict.unjudged):
            # The leader's later signals can order the very accesses that it has got wrong. In lockstep they do not.
            again = self._record(case, priorities, lockstep=True, timeout_s=timeout_s, per_phase=True)
            return again if again.report and not again.is_deadlock else verdict
        if verdict.report or verdict.unjudged:
            return verdict
        large = self._overfilling_case(case, verdict.program)
        if large is None:
            return verdict
        # Rank 0 has the tokens. It leads, and so has to wait for its peers.
        crowded = self._record(large, list(range(case.ranks, 0, -1)), timeout_s=_LARGE_CASE_S, per_phase=False)
        size = f"with {large.config.max_tokens} tokens"
        if crowded.report:
            return replace(crowded, report=f"{size}, {crowded.report}")
        if crowded.error:
            return replace(verdict, unjudged=f"more blocks wait as a call grows, and {size}: {crowded.error}")
        return verdict

    def _record(self, case: Case, priorities: list[int], *, lockstep: bool = False, **timing: Any) -> RaceVerdict:
        sent = replace(case, config=replace(case.config, timeout_s=_OWN_TIMEOUT_S))

        def run(folder: Path) -> list[Any]:
            recording = Recording(
                folder=folder,
                priorities=tuple(priorities),
                room=self._room,
                lockstep=lockstep,
                seed=case.rounds[0].seed,
                shares_gpu=case.races == "shared-gpu",
            )
            return self._ranks.run(record_case, recording, self._backend, sent, **timing)

        # A single rank shares nothing. It counts only for a backend whose exchange the checker has seen.
        verdict = record_and_judge(self._ranks, run, must_share=case.ranks > 1 or not self._has_seen_shared_memory)
        self._has_seen_shared_memory |= verdict.program.has_shared_memory()
        self._kernels_run |= verdict.program.kernels()
        self._kernels.update(*(result.kernels for result in verdict.results))
        return verdict

    def _overfilling_case(self, case: Case, program: Program) -> Case | None:
        config, tokens = case.config, 0
        for name, tokens_per_block in _growing_waits(case, program).items():
            if (key := (name, config.layout, config.mode)) not in self._tried_large:
                self._tried_large.add(key)
                tokens = max(tokens, int(tokens_per_block * (RESIDENT_BLOCKS + 8)))
        tokens = min(tokens, self._limits.max_tokens or tokens, _MOST_TOKENS)
        if tokens <= RESIDENT_BLOCKS // 8 or self._limits.refusal(replace(config, max_tokens=tokens), case.ranks):
            return None
        first = case.rounds[0]
        counts = (tokens, *[1] * (case.ranks - 1))
        round_ = Round(tokens=counts, seed=first.seed, exact=first.exact, passthrough=first.passthrough)
        return replace(case, config=replace(config, max_tokens=tokens), rounds=(round_,))


def _growing_waits(case: Case, program: Program) -> dict[str, float]:
    """For each kernel that waits in more blocks in a call of twice the tokens, the tokens that add one such block."""
    waiting: dict[str, dict[int, int]] = {}  # by kernel and token count
    for launch, blocks in program.polling_blocks():
        if launch.round is not None:
            by_tokens = waiting.setdefault(launch.name, {})
            tokens = case.rounds[launch.round].tokens[launch.rank]
            by_tokens[tokens] = max(blocks, by_tokens.get(tokens, 0))
    most = max(max(round_.tokens) for round_ in case.rounds)
    growing = {}
    for name, by_tokens in waiting.items():
        half = max((tokens for tokens in by_tokens if _LEAST_TOKENS_COMPARED <= tokens <= most // 2), default=None)
        if half is not None and by_tokens.get(most, 0) > by_tokens[half]:
            growing[name] = most / (by_tokens[most] - 1)
    return growing
