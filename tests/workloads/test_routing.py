"""The generators take short cuts, so each is compared with the distribution that it stands for."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from scipy import stats

from ep.contract.errors import InputError
from ep.workloads import routing

GENERATORS = {
    "uniform": routing.uniform,
    "groups": partial(routing.group_limited, groups=4, top_groups=2),
    "skewed": partial(routing.skewed, skew=1.9, ranks_per_node=2),
}


def real_gate(tokens, top_k, experts, groups, top_groups, scoring):
    scores = 1 / (1 + np.exp(-np.random.default_rng(1).standard_normal((tokens, groups, experts // groups))))
    group_scores = np.sort(scores, axis=2)[:, :, -1 if scoring == "best" else -2 :].sum(axis=2)
    scores[group_scores < np.sort(group_scores, axis=1)[:, [-top_groups]]] = 0
    return np.argsort(scores.reshape(tokens, experts), axis=1)[:, -top_k:]


def sets(ids):
    return Counter(map(frozenset, ids.reshape(-1, ids.shape[-1]).tolist()))


@pytest.mark.parametrize("generate", GENERATORS.values(), ids=GENERATORS)
def test_ids_are_distinct_in_range_and_seeded(generate):
    ids = generate(4, 500, 6, 16, seed=3)
    assert (ids.shape, ids.dtype, ids.min(), ids.max()) == ((4, 500, 6), np.int32, 0, 15)
    assert {len(chosen) for chosen in sets(ids)} == {6}
    assert np.array_equal(ids, generate(4, 500, 6, 16, seed=3))
    assert not np.array_equal(ids, generate(4, 500, 6, 16, seed=4))
    assert generate(4, 0, 6, 16).shape == (4, 0, 6)


@pytest.mark.parametrize("generate", [routing.uniform, partial(routing.skewed, skew=1)])
def test_every_set_and_every_slot_is_equally_likely(generate):
    ids = generate(2, 20_000, 3, 8)
    assert len(sets(ids)) == 56
    assert stats.chisquare(list(sets(ids).values())).pvalue > 1e-3
    assert stats.chisquare(np.bincount(ids[:, :, -1].ravel())).pvalue > 1e-3


@pytest.mark.parametrize("scoring", ["best", "best-two"])
@pytest.mark.parametrize(("top_k", "groups", "top_groups"), [(3, 4, 2), (4, 4, 3), (2, 4, 3)])
def test_group_limited_draws_what_a_real_gate_does(scoring, top_k, groups, top_groups):
    drawn = sets(routing.group_limited(1, 40_000, top_k, 12, groups=groups, top_groups=top_groups, scoring=scoring))
    wanted = sets(real_gate(40_000, top_k, 12, groups, top_groups, scoring))
    assert stats.chi2_contingency([(drawn[chosen], wanted[chosen]) for chosen in drawn | wanted]).pvalue > 1e-3


@pytest.mark.parametrize("skew", [1, 2.5, 8])
def test_skew_is_the_first_ranks_share_and_nodes_stay_even(skew):
    ids = routing.skewed(32, 2048, 8, 256, skew=skew, ranks_per_node=8)
    load = np.bincount(ids.ravel() // 8, minlength=32).reshape(4, 8) / (2048 * 8)
    assert load[:, 0] == pytest.approx(skew, rel=0.03)
    assert load.mean(axis=1) == pytest.approx(1, rel=0.01)


def test_deal_uses_each_token_once_or_repeats_the_file():
    ids = np.arange(5, dtype=np.int32)[:, None]
    assert routing.deal(ids, 2)[:, :, 0].tolist() == [[0, 1, 2], [3, 4, -1]]
    assert routing.deal(ids, 2, 4)[:, :, 0].tolist() == [[0, 1, 2, 3], [4, 0, 1, 2]]


@pytest.mark.parametrize(
    ("generate", "message"),
    [
        (partial(routing.uniform, 2, 1, 9, 8), "cannot choose 9"),
        (partial(routing.group_limited, 2, 1, 2, 8, groups=3, top_groups=1), "equal groups"),
        (partial(routing.group_limited, 2, 1, 2, 8, groups=2, top_groups=3), "3 of 2 groups"),
        (partial(routing.group_limited, 2, 1, 5, 8, groups=4, top_groups=2), "2 groups of 2 have 4"),
        (partial(routing.skewed, 2, 1, 2, 8, skew=3), "from 1 to 2"),
        (partial(routing.skewed, 2, 1, 2, 8, skew=float("nan")), "from 1 to 2"),
    ],
)
def test_an_impossible_gate_is_refused(generate, message):
    with pytest.raises(InputError, match=message):
        generate()
