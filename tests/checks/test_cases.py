"""Cases, their files, the settings and the catalog: everything that needs no ranks."""

import json
import math
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

import ep
from ep.checks.case import Case, Round, Trip, read_case, write_case
from ep.checks.catalog.design import Designer, Unfit
from ep.checks.catalog.selection import chosen_checks, every_check
from ep.checks.drawing import draw_routing, draw_trip
from ep.checks.edges import EDGE_NAMES, KINDS, edges_of
from ep.checks.expectation import Target, expectation
from ep.checks.faults.registry import all_faults
from ep.checks.known import read_known_faults
from ep.checks.shrink import shrink
from ep.contract.errors import InputError
from ep.contract.row_format import FP8_UE8M0, ROW_FORMATS
from ep.settings import Settings, load_settings

SAMPLE = Path(__file__).parent / "samples" / "case_v1.json"
CONFIG = ep.Config(num_experts=8, top_k=3, hidden=64, max_tokens=16)


def test_a_version_1_case_opens_whole_and_draws_the_same_inputs(tmp_path):
    saved = read_case(SAMPLE)
    write_case(tmp_path / "again.json", saved)
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(SAMPLE.read_text())
    inputs = draw_trip(saved.case.config, saved.case.rounds[1], Trip(1, 2))
    assert (inputs.ids.tolist(), zlib.crc32(inputs.pool.numpy().tobytes())) == ([[2, 3], [1, 2]], 97996079)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "upgrade ep"),
        ("[3, -1]", "[4, -1]", "ids must be from -1 to 3"),
        ("[3, -1]", "[3]", "must hold 2 experts"),
        ("[2, 0]", "[2]", "a token count for every rank"),
        ("[2, 0]", "[]", "a token count for every rank"),
        ("[2, 0]", "[2, 1000000000]", "at most"),
        ('"hot"', '"cold"', "routing must be one of"),
        ('"hidden": 8', '"hidden": "8"', "hidden must be an integer"),
        ('"repeats": 3', '"repeats": 0', "at least one repeat"),
    ],
)
def test_a_bad_case_file_is_refused_by_name(tmp_path, old, new, message):
    (tmp_path / "bad.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"bad.json.*{message}"):
        read_case(tmp_path / "bad.json")


def test_held_rounds_are_combined_in_both_orders():
    case = Case(config=CONFIG, rounds=tuple(Round(tokens=(1, 1), hold=hold) for hold in (1, 0, 1, 1)))
    assert " ".join(f"{call[0]}{trip.number}" for call, trip in case.schedule()) == "d0 d1 c1 c0 d2 d3 c2 c3"
    owed = [expectation(case, Target(limits=ep.Limits(live_results=n), ranks=2, placement="cpu")).owed for n in (1, 2)]
    assert owed == ["nothing", "right"]


def test_shrinking_keeps_only_what_the_failure_needs():
    def fails(case):
        last = case.rounds[-1]
        return case.config.hidden >= 8 and last.bias and (draw_routing(case.config, last, 0)[1] == 5).any()

    noisy = Round(tokens=(9, 16, 4), bias=True, strides="wide", values="spread", repeats=4)
    case = Case(config=replace(CONFIG, borrow=True), rounds=(Round(tokens=(3, 3, 3)), noisy), reference=True)
    small = shrink(case, fails, math.inf, configs=True, ranks=True)
    (only,) = small.rounds
    assert (sum(only.tokens), small.ranks, small.config.hidden, small.config.borrow) == (1, 2, 8, False)
    assert only == Round(tokens=only.tokens, bias=True, ids=only.ids) and 5 in only.ids[0]
    assert shrink(case, fails, 0, configs=True, ranks=True) == case


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("placement", "ranks"), [("cpu", 2), ("streams", 8)])
def test_the_pr_tier_reaches_every_edge_that_its_machine_can(seed, placement, ranks):
    # The kernels' limits, with every feature that only the reference declares.
    reference = vars(ep.backends.load("reference").limits)
    lacking = {name: value for name, value in reference.items() if value and not getattr(ep.Buffer.limits, name)}
    limits = replace(ep.Buffer.limits, **lacking)
    target = Target(limits=limits, ranks=ranks, placement=placement)
    reached = set()
    for check in chosen_checks(Settings(tier="pr")):
        designer = Designer(target=target, seed=seed, tier="pr", fixed=dict(check.fixed))
        try:
            # With no time at all, a check that has a share of the budget still plays its first case.
            for case in check.cases(designer) if check.cases else ():
                if expectation(case, target).owed != "nothing" and case.races == "off":
                    reached |= edges_of(case, target.nodes(case.config, case.ranks))
                if check.share:
                    break
        except Unfit:
            pass
    out_of_reach = {"graph", "side-stream"} if placement == "cpu" else {"sub-group", "killed-rank"}
    assert EDGE_NAMES - reached == {"large-offsets", *out_of_reach}


def configs_by_check(limits, prefixes):
    """The configs of these checks' cases, and the notes on what was left out."""
    target = Target(limits=limits, ranks=2, placement="cpu")
    found = {}
    for check in every_check(Settings()):
        if check.name.startswith(prefixes):
            designer = Designer(target=target, seed=0, tier="pr", fixed=dict(check.fixed))
            found[check.name] = [case.config for case in check.cases(designer)], designer.unfit
    return found


def test_a_new_row_format_is_tried_on_the_backends_that_declare_it_and_on_no_other(monkeypatch):
    with_formats = ("edges/fp8/rank-throughput", "combinations/rank-throughput", "soak/fp8", "sweeps/hidden-sizes")
    older = ep.Limits(modes=("throughput", "latency"), hidden_sizes=(64, 128, 256, 640), fp8=("fp32",))
    before = configs_by_check(older, (*with_formats, "refusals/outside-limits"))

    monkeypatch.setitem(ROW_FORMATS, "group-32", replace(FP8_UE8M0, name="group-32", group=32))
    assert configs_by_check(older, (*with_formats, "refusals/outside-limits")) == before
    tried = configs_by_check(replace(older, fp8=("group-32",)), with_formats)
    assert set(tried) == set(with_formats)
    for name, (configs, _) in tried.items():
        assert {config.scale_format for config in configs if config.fp8} == {"group-32"}, name


def test_seeded_faults_cover_every_kind_and_a_third_are_in_the_kernels():
    faults = all_faults()
    assert {fault.kind for fault in faults} == set(KINDS)
    assert len(faults) >= 30 and 3 * sum(fault.in_kernel for fault in faults) >= len(faults)


def test_options_override_the_nearest_pyproject_whose_paths_are_its_own(tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "ep-regressions").mkdir()
    (tmp_path / "pyproject.toml").write_text(
        '[tool.ep]\nbackend = "a.py:B"\nranks-per-node = 2\ntier = "Smoke"\nseed = 4'
    )
    settings = load_settings(tmp_path / "src", seed=0, ranks=None)
    assert settings == Settings(
        backend=f"{tmp_path}/a.py:B", ranks_per_node=2, tier="smoke", seed=0, regressions=tmp_path / "ep-regressions"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [("rank = 2", "did you mean ranks"), ("ranks = true", "whole number"), ("timeout = inf", "seconds"), ("=", "TOML")],
)
def test_bad_settings_are_named(tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.ep]\n{line}\n")
    with pytest.raises(InputError, match=f"pyproject.toml.*{message}"):
        load_settings(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[fault]]\ncheck = "edges/fp8"', "reason is missing"),
        ('[[fault]]\ncheck = "edges/fp9"\nreason = "r"', "no check matches"),
        ('[[fault]]\ncheck = "edges"\nreason = "r"\navoid = ["fp9"]', "not an edge"),
        ('[[fault]]\ncheck = "edges"\nreason = 2026-01-01', "in quotes"),
        ('[[fault]]\ncheck = "edges"\nreasons = "r"', "unknown key 'reasons'; did you mean reason"),
        ('[[faults]]\ncheck = "edges"', "starts with"),
        ("version = 2", "reads up to 1"),
    ],
)
def test_a_bad_known_faults_file_is_refused(tmp_path, text, message):
    (tmp_path / "known.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_known_faults(Settings(known_faults=tmp_path / "known.toml"))
