"""No operation gets a time unless both directions are still right after it has been timed."""

from dataclasses import asdict, replace

import pytest
import torch

import ep
from ep.perf.measure.launch import time_workload
from ep.ranks import Ranks
from ep.verify.compare import Mismatch
from ep.workloads.cases import REHEARSAL

OPERATIONS = [
    "dispatch",
    "combine",
    "round-trip",
    "eager-dispatch",
    "eager-round-trip",
    "chain",
    "p99-dispatch",
    "p99-chain",
    "overlap-combine",
    "host-dispatch",
    "host-combine",
]
Reference = ep.backends.load("reference")


class ZeroesRows(Reference):
    calls = 0

    def dispatch(self, *arguments, **options):
        got = super().dispatch(*arguments, **options)
        self.calls += 1
        if self.calls > 1:
            got.rows.view(torch.uint8).zero_()
        return got


class ZeroesSums(Reference):
    calls = 0

    def combine(self, *arguments, **options):
        out = super().combine(*arguments, **options)
        self.calls += 1
        return out.zero_() if self.calls > 1 else out


class AnyOrder(Reference):
    limits = replace(Reference.limits, row_order="any")


class ZeroesRowsInAnyOrder(AnyOrder, ZeroesRows):
    pass


class ZeroesSumsInAnyOrder(AnyOrder, ZeroesSums):
    pass


def timed_cases(group, backend, operation, **options):
    workload = replace(REHEARSAL, operations=(operation,), **options)
    try:
        return [each["case"] for each in time_workload(group, backend, asdict(workload), None)["measurements"]]
    except Mismatch as error:
        return str(error)


def time_each(group, backend, options):
    return {operation: timed_cases(group, backend, operation, **options) for operation in OPERATIONS}


@pytest.fixture(scope="module")
def ranks():
    with Ranks(1) as ranks:
        yield ranks


@pytest.mark.parametrize("row_format", [None, "fp32"])
@pytest.mark.parametrize(
    ("fault", "direction"),
    [
        (ZeroesRows, "dispatch"),
        (ZeroesRowsInAnyOrder, "dispatch"),
        (ZeroesSums, "combine"),
        (ZeroesSumsInAnyOrder, "combine"),
    ],
)
def test_a_backend_that_goes_wrong_after_its_first_call_gets_no_time(ranks, fault, direction, row_format):
    (found,) = ranks.run(time_each, f"{__file__}:{fault.__name__}", {"row_format": row_format})
    assert {operation: text[: len(direction)] for operation, text in found.items()} == dict.fromkeys(
        OPERATIONS, direction
    )


@pytest.mark.parametrize("options", [{}, {"row_format": "fp32", "layout": "expert"}])
@pytest.mark.parametrize("backend", ["reference", f"{__file__}:AnyOrder"], ids=["source order", "any order"])
def test_a_right_backend_gets_a_time_for_every_operation(ranks, backend, options):
    (found,) = ranks.run(time_each, backend, options)
    assert found == {operation: [f"{operation}/rehearsal"] for operation in OPERATIONS}
