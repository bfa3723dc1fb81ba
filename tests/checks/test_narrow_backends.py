"""A backend with one layout, one mode or few shapes is checked as fully as any, and is told what was really reached."""

from contextlib import suppress
from dataclasses import replace

import pytest
import torch

import ep
from ep.backends.reference import Reference
from ep.checks.case import Case, Round
from ep.checks.catalog.design import Designer, Unfit
from ep.checks.catalog.selection import chosen_checks
from ep.checks.edges import EDGE_NAMES, edges_of, verified_edges
from ep.checks.expectation import Target, expectation
from ep.checks.faults.registry import all_faults
from ep.checks.reach import edges_out_of_reach
from ep.checks.run import run_checks
from ep.report.checks import render_checks
from ep.settings import Settings

NARROW = {
    "expert-throughput": {"layouts": ("expert",), "modes": ("throughput",)},
    "rank-latency": {"layouts": ("rank",), "modes": ("latency",)},
    "batched-latency": {"layouts": ("batched",), "modes": ("latency",)},
    "few-shapes": {
        "layouts": ("expert",),
        "modes": ("latency",),
        "dtypes": (torch.float16,),
        "hidden_sizes": (200, 512, 7168),
        "top_ks": (8,),
    },
}
CONFIG = ep.Config(num_experts=8, top_k=3, hidden=64, max_tokens=4)


class ExpertOnly(Reference):
    limits = replace(Reference.limits, **NARROW["expert-throughput"])


class LatencyOnly(Reference):
    limits = replace(Reference.limits, **NARROW["few-shapes"])


def smoke(limits, **settings):
    return chosen_checks(Settings(tier="smoke", **settings), limits)


def named_edges_in_smoke(limits):
    """The families of edges/* that have a case to run, and the edges that those would verify."""
    target = Target(limits=limits, ranks=2, placement="cpu")
    families, edges = set(), set()
    for check in smoke(limits, only=("edges",)):
        with suppress(Unfit):
            for case in check.cases(Designer(target=target, seed=0, tier="smoke", fixed=dict(check.fixed))):
                if expectation(case, target).owed == "right":
                    families.add(check.name.split("/")[1])
                    edges |= verified_edges(case, nodes=1)
    return families, edges


@pytest.mark.parametrize("name", NARROW)
def test_smoke_gives_a_narrow_backend_every_edge_inside_its_limits(name):
    limits = replace(Reference.limits, **NARROW[name])
    all_families, all_edges = named_edges_in_smoke(Reference.limits)
    families, edges = named_edges_in_smoke(limits)
    outside_limits = set() if "expert" in limits.layouts else {"alignment"}
    if limits.top_ks:
        outside_limits.add("one-expert-each")  # two ranks then have two experts, too few for top-8
    assert all_families - families == outside_limits
    out_of_reach = edges_out_of_reach(Target(limits=limits, ranks=2, placement="cpu"))
    assert all_edges - edges == all_edges & out_of_reach.keys()
    assert out_of_reach.keys() <= EDGE_NAMES


def test_a_rule_against_a_common_variant_brings_in_the_others():
    rule = ("this pair", lambda config, ranks: (config.layout, config.mode) == ("expert", "latency"))
    limits = ep.Limits(layouts=("rank", "expert"), modes=("throughput", "latency"), rules=[rule])
    names = {check.name for check in smoke(limits)}
    assert {"edges/gradients/expert-throughput", "edges/gradients/rank-latency"} <= names


def test_only_a_backend_that_declares_a_layout_meets_it_unless_it_is_asked_for_by_name():
    assert not [check for check in chosen_checks(Settings(tier="nightly"), ep.Limits()) if "batched" in check.name]
    assert not [check for check in smoke(ep.Limits(), only=("edges/*",)) if "batched" in check.name]
    name = "edges/plain/batched-latency"
    assert [check.name for check in smoke(ep.Limits(), only=(name,))] == [name]


def test_the_first_supported_variant_gets_the_long_soak():
    shares = {check.name: check.share for check in chosen_checks(Settings(only=("soak",)), ExpertOnly.limits)}
    assert shares["soak/expert-throughput"] == shares["soak/rank-throughput"] > shares["soak/expert-latency"]


def test_smoke_has_the_checks_that_catch_the_faults_of_narrow_backends():
    faults = [fault for fault in all_faults() if "in_narrow_backends" in fault.backend]
    assert faults
    for fault in faults:
        assert fault.check in [check.name for check in smoke(ep.backends.load(fault.backend).limits)]


@pytest.mark.parametrize(
    ("edge", "case"),
    [
        ("bias", Case(config=CONFIG, rounds=(Round(tokens=(0, 0), bias=True), Round(tokens=(1, 1))))),
        ("wide-hidden", Case(config=replace(CONFIG, hidden=8192), rounds=(Round(tokens=(2, 2), unused="all"),))),
        ("ragged", Case(config=CONFIG, rounds=(Round(tokens=(1, 2)),), script="unequal-configs")),
        ("slow-rank", Case(config=CONFIG, rounds=(Round(tokens=(2,), delay=0),))),
        ("large-then-small", Case(config=CONFIG, rounds=(Round(tokens=(4, 4)), Round(tokens=(1, 1), reopen=True)))),
        (
            "full-capacity",
            Case(config=replace(CONFIG, layout="batched"), rounds=(Round(tokens=(4, 4), routing="one-rank"),)),
        ),
    ],
)
def test_an_edge_that_a_case_has_but_does_not_test_is_not_counted(edge, case):
    assert edge in edges_of(case, nodes=1) - verified_edges(case, nodes=1)


def test_a_case_that_shows_a_known_fault_reaches_no_edge(tmp_path):
    check = "edges/gradients/expert-throughput"
    (tmp_path / "known.toml").write_text(f'[[fault]]\ncheck = "{check}"\nreason = "open"\n')
    backend = "ep.checks.faults.in_narrow_backends:ExpertOnlyZeroGradient"
    settings = Settings(
        backend=backend, placement="cpu", tier="smoke", only=(check,), known_faults=tmp_path / "known.toml"
    )
    (outcome,) = run_checks(settings).outcomes
    assert (outcome.state, outcome.cases, outcome.edges) == ("known", 1, {})


@pytest.mark.slow
@pytest.mark.parametrize("backend", [ExpertOnly, LatencyOnly])
def test_a_right_narrow_backend_passes_smoke_and_misses_only_what_larger_tiers_have(tmp_path, backend):
    settings = Settings(backend=f"{__file__}:{backend.__name__}", placement="cpu", tier="smoke", budget=3, out=tmp_path)
    report = run_checks(settings)
    text = render_checks(report)
    assert report.status == 0, text
    reached = {edge for kind in report.edges.values() for edge, count in kind.items() if count}
    assert {"gradients", "fp8", "empty-rank", "full-capacity", "top-all", "odd-hidden", "uneven-experts"} <= reached
    assert f"Edges reached: {len(reached)} of {len(EDGE_NAMES) - len(report.out_of_reach)}" in text
    assert report.out_of_reach["sync-free-rank-layout"] == "are outside the backend's limits"
