"""Run a case again on the reference all-to-all, and compare the two backends' results."""

import copy
from dataclasses import replace

import numpy as np
import torch

from ep.backends import load
from ep.backends.adapting import shares_a_gpu
from ep.checks.on_rank.execute import Executor
from ep.checks.on_rank.trip_state import TripState
from ep.checks.on_rank.verifier import Step, Verifier
from ep.verify.compare import bits, require_bits


def compare_with_reference(executor: Executor) -> None:
    """Collective. `executor` has run and verified its case."""
    verifier, reference = executor.verifier, _run_reference(executor)
    for wrong in reference.wrong_results:
        verifier.wrong_results.append(replace(wrong, step=Step.REFERENCE, message=f"the reference: {wrong.message}"))
    if verifier.wrong_results:
        return

    config = executor.config
    reference_trips = {state.trip: (state, row_order) for state, row_order in reference.checked}
    for state, row_order in verifier.checked:
        wanted, wanted_order = reference_trips[state.trip]
        with verifier.recording(state, Step.REFERENCE, ", which is what the reference gave"):
            # Two right backends may quantise the same row differently.
            if config.quantisation is None or state.round.passthrough:
                _require_same_rows(state, row_order, wanted, wanted_order)
            # A caller who applies the weights rounds once more than the reference does.
            if executor.limits.who_weights(config) != "caller":
                state.round_trip.check_combine(state.combined, wanted.combined)


def _run_reference(executor: Executor) -> Verifier:
    group = executor.group
    if group.device.type == "cuda" and (group.streams or shares_a_gpu(group)):
        group = copy.copy(group)  # NCCL has nothing to add between ranks on one GPU
        group.device = torch.device("cpu")
    without_hazards = executor.case.with_rounds(call="plain", output="new", delay=None, dirty="none")
    reference = Executor(group, load("reference"), without_hazards)
    reference.execute()
    reference.verify()
    reference.close()
    return reference.verifier


def _require_same_rows(got: TripState, got_order: np.ndarray, wanted: TripState, wanted_order: np.ndarray) -> None:
    got_rows = bits(got.dispatched.rows).flatten(0, -2).cpu()[got_order]
    wanted_rows = bits(wanted.dispatched.rows).flatten(0, -2).cpu()[wanted_order]
    require_bits(lambda row: f"dispatch, rank {got.round_trip.rank}, row {got_order[row]}", got_rows, wanted_rows)
