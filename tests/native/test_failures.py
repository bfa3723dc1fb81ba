"""A rank that fails must not leave a wrong result on a rank that never waited for it."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ep
from ep.checks.run import run_checks
from ep.ranks import Ranks
from ep.settings import Settings


def combine_without_rank_0(group):
    # Rank 1 gives up on rank 0 at once. Rank 3, its partner in the other node, hears from all that it waits for.
    config = ep.Config(
        num_experts=4, top_k=4, hidden=16, max_tokens=1, ranks_per_node=2, timeout_s=3 if group.rank == 1 else 12
    )
    x = torch.ones(1, 16, dtype=config.dtype, device=group.device)
    routing = torch.arange(4, device=group.device)[None], torch.ones(1, 4, device=group.device)
    with ep.Buffer(group, replace(config, timeout_s=120)) as warm_up:
        got = warm_up.dispatch(x, *routing)
        warm_up.combine(got.rows, got.handle)
        warm_up.check()
        group.barrier()
    buffer, message = ep.Buffer(group, config), None
    group.barrier()
    got = buffer.dispatch(x, *routing)
    if group.rank:
        try:
            buffer.combine(got.rows, got.handle)
            buffer.check()
        except ep.Error as error:
            message = str(error)
    group.barrier()
    return message


@pytest.mark.slow
@pytest.mark.parametrize("placement", ["cpu", pytest.param("processes", marks=pytest.mark.gpu)])
def test_a_timeout_in_one_node_fails_the_partner_in_another(placement):
    with Ranks(4, placement) as ranks:
        _, waiter, _, partner = ranks.run(combine_without_rank_0, timeout_s=300)
    assert waiter.startswith("rank 1 timed out after 3 s waiting for rank 0 in combine")
    assert partner.startswith("rank 3 has no result: on another node, rank 1 timed out waiting for rank 0 in combine")


@pytest.mark.parametrize("placement", ["cpu", pytest.param("processes", marks=pytest.mark.gpu)])
def test_the_cases_that_once_failed(tmp_path, placement):
    cases = Path(__file__).with_name("cases")
    report = run_checks(Settings(placement=placement, regressions=cases, only=("saved",), out=tmp_path), shrink_s=0)
    assert [(outcome.state, outcome.message) for outcome in report.outcomes] == [("passed", "")] * 2
