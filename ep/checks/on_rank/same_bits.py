"""Determinism and batch invariance: results are compared with earlier ones bit for bit, and not with the oracle."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from ep.checks.case import Trip
from ep.checks.drawing import draw_trip
from ep.checks.on_rank.execute import Executor
from ep.checks.on_rank.trip_state import TripState
from ep.checks.on_rank.verifier import Step
from ep.ranks import phase
from ep.verify.compare import bits, require_bits, require_form
from ep.verify.inputs import Inputs
from ep.verify.round_trip import RoundTrip

# In FP32, LARGE + SMALL - LARGE is zero and LARGE - LARGE + SMALL is not. FP16 holds both.
_LARGE, _SMALL = 2.0**11, 2.0**-13
_PICK_SEED = 11  # keeps the choice of tokens apart from the inputs' random numbers


class _OrderSensitiveTrip(RoundTrip):
    """A round trip whose sums show the order of their terms, even after they are rounded to 16 bits."""

    def use_cancelling_experts(self) -> None:
        shape = (self.config.num_experts, self.config.hidden)
        gains = np.random.default_rng(0).choice([_LARGE, -_LARGE, _SMALL], size=shape)
        self._local_gains = self._local_gains.clone()  # on a CPU, it is the one that is cached for later cases
        self._local_gains[: len(self.held)] = torch.from_numpy(gains[list(self.held)]).to(self._local_gains)


def determinism(executor: Executor) -> None:
    """Every trip has the first round's inputs. A trip with other inputs lies between each two."""
    pool = _draw_pool(executor)
    other = _picked(pool, np.roll(np.arange(len(pool.ids)), 1), pool.starts)
    first: dict[str, torch.Tensor] = {}
    for trip in _trips(executor):
        state = _round_trip(executor, trip, pool)
        with executor.verifier.recording(state, Step.COMBINE, "; the same inputs must give the same bits"):
            results = {"dispatch": _live_rows(state), "combine": _combined(state)}
            for name, now in results.items():
                before = first.setdefault(name, now)
                at = f"{name}, rank {executor.group.rank}"
                require_form(at, now, before.shape, [before.dtype], before.device)
                require_bits(partial(_name_row, at, "row" if name == "dispatch" else "token"), now, before)
        _round_trip(executor, Trip(0, 0), other)


def batch_invariance(executor: Executor) -> None:
    """Every trip draws its tokens from those of the first round. Each token must give what it gave there."""
    pool, group = _draw_pool(executor), executor.group
    if not len(pool.ids):
        return
    first_trip, *later_trips = _trips(executor)
    state = _round_trip(executor, first_trip, pool)
    first = torch.cat(group.all_gather_object(_combined(state)))
    for trip in later_trips:
        round_ = executor.case.rounds[trip.number]
        rng = np.random.default_rng((round_.seed, trip.repeat, _PICK_SEED))
        # A rank repeats a token only once it has had them all.
        picks = [np.resize(rng.permutation(len(pool.ids)), count) for count in round_.tokens]
        starts = [0, *np.cumsum(round_.tokens).tolist()]
        state = _round_trip(executor, trip, _picked(pool, np.concatenate(picks), starts))
        own = picks[group.rank]
        with executor.verifier.recording(state, Step.COMBINE, "; the same token must give the same bits"):
            require_bits(partial(_name_both_places, pool, group.rank, own), _combined(state), first[own])


def _trips(executor: Executor) -> Iterator[Trip]:
    for number, round_ in enumerate(executor.case.rounds):
        for repeat in range(round_.repeats):
            yield Trip(number, repeat)


def _draw_pool(executor: Executor) -> Inputs:
    """The first round's inputs. Large terms cancel only if their weights are equal, so two tokens in three have one."""
    inputs = draw_trip(executor.config, executor.case.rounds[0], Trip(0, 0))
    one_weight = np.arange(len(inputs.weights))[:, None] % 3 != 2
    return replace(inputs, weights=np.where(one_weight, np.nan_to_num(inputs.weights[:, :1], nan=1), inputs.weights))


def _picked(pool: Inputs, tokens: np.ndarray, starts: list[int]) -> Inputs:
    """Inputs made of these tokens of `pool`."""
    rows = pool.rows(torch.device("cpu"))[tokens]
    return replace(
        pool,
        starts=starts,
        ids=pool.ids[tokens],
        weights=pool.weights[tokens],
        pool=rows.flatten(),
        stride=rows.shape[1],
        scales=None if pool.scales is None else pool.scales[tokens],
        bias=None if pool.bias is None else pool.bias[tokens],
    )


def _round_trip(executor: Executor, trip: Trip, inputs: Inputs) -> TripState:
    executor.open()
    state = executor.prepare(trip)
    round_trip = _OrderSensitiveTrip(executor.group, executor.limits, inputs, executor.nodes)
    round_trip.use_cancelling_experts()
    state.round_trip = round_trip
    executor.dispatch_and_combine(state)
    executor.synchronize()
    phase(f"comparing ({trip})")
    return state


def _live_rows(state: TripState) -> torch.Tensor:
    """The rows that are not padding, in the order in which dispatch put them."""
    rows = state.dispatched.rows
    is_live = (state.round_trip.ids_of(state.dispatched) >= 0).any(dim=-1)
    return bits(rows)[is_live].view(rows.dtype).cpu()


def _combined(state: TripState) -> torch.Tensor:
    round_trip, config = state.round_trip, state.round_trip.config
    shape = (len(round_trip.x), config.hidden)
    out = require_form(f"combine, rank {round_trip.rank}", state.combined, shape, [config.dtype], round_trip.device)
    return out.to("cpu", copy=True)


def _name_row(at: str, noun: str, row: int) -> str:
    return f"{at}, {noun} {row}"


def _name_both_places(pool: Inputs, rank: int, picks: np.ndarray, token: int) -> str:
    first_rank = int(np.searchsorted(pool.starts, picks[token], side="right")) - 1
    first_token = picks[token] - pool.starts[first_rank]
    return f"combine, rank {rank}, token {token} (token {first_token} of rank {first_rank} in round 0)"
