import pytest

from ep.checks.races.record.blocks import Room
from ep.checks.races.record.recording import Recording
from ep.checks.races.verdict import record_and_judge
from ep.ranks import Ranks


@pytest.fixture(scope="session")
def two_ranks():
    with Ranks(2, "cpu") as ranks:
        yield ranks


@pytest.fixture
def findings(two_ranks):
    """Record `on_rank(group, recording, *args)`, and return its report or its reason to skip: "" if it has no race."""

    def judge(on_rank, *args, leader=0, room=None, lockstep=False):
        def run(folder):
            priorities = (2, 1) if leader == 0 else (1, 2)
            recording = Recording(folder=folder, priorities=priorities, room=room or Room(blocks=64), lockstep=lockstep)
            return two_ranks.run(on_rank, recording, *args)

        verdict = record_and_judge(two_ranks, run)
        assert verdict.error is None, verdict.error.detail
        return verdict.report or (f"skipped: {verdict.unjudged}" if verdict.unjudged else "")

    return judge
