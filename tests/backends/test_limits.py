"""Limits that list sizes, change with the rank count, or have rules."""

from dataclasses import replace

import pytest

import ep
from ep.backends.hooks import BuiltBackend
from ep.backends.survey import survey
from ep.report.backends import render_backend

CONFIG = ep.Config(num_experts=16, top_k=2, hidden=2048, max_tokens=16)


def test_only_listed_sizes_are_inside():
    limits = ep.Limits(hidden_sizes={7168, 2048}, top_ks=(2, 8))
    assert limits.refusal(CONFIG, 2) is None
    assert limits.refusal(replace(CONFIG, hidden=4096), 2) == "does not support hidden sizes other than 2048, 7168"
    assert limits.refusal(replace(CONFIG, top_k=4), 2) == "does not support top-k values other than 2, 8"
    assert [limits.nearest_hidden(size) for size in (1, 2048, 2049, 9000)] == [2048, 2048, 7168, 7168]
    assert ep.Limits(hidden_multiple=256).nearest_hidden(640) == 768


def test_a_rule_refuses_what_it_is_true_of():
    limits = ep.Limits(rules=[("over 4 experts a rank", lambda config, ranks: config.num_experts > 4 * ranks)])
    limits.require(CONFIG, 4)
    with pytest.raises(ep.Error, match="does not support over 4 experts a rank"):
        limits.require(CONFIG, 2)


def test_fields_change_above_each_rank_count_in_turn():
    limits = ep.Limits(bias=True, above_ranks={64: {"max_tokens": 8}, 8: {"bias": False, "max_tokens": 128}})
    found = [(limits.for_ranks(ranks).bias, limits.for_ranks(ranks).max_tokens) for ranks in (8, 9, 64, 65)]
    assert found == [(True, None), (False, 128), (False, 128), (False, 8)]
    assert limits.refusal(CONFIG, 64) is None and "over 8 tokens" in limits.refusal(CONFIG, 65)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"hidden_sizes": 7168}, "hidden_sizes must be"),
        ({"hidden_sizes": "7168"}, "hidden_sizes must be"),
        ({"top_ks": ()}, "top_ks must be"),
        ({"above_ranks": {8: {"syncfree": False}}}, "'syncfree', which is not a field"),
        ({"above_ranks": {"sync_free": False}}, "must map a rank count"),
        ({"rules": ("odd top-k", lambda config, _: config.top_k % 2)}, "must be a pair"),
    ],
)
def test_a_slip_in_a_declaration_is_named(fields, words):
    with pytest.raises(ep.Error, match=words):
        ep.Limits(**fields)


def test_deepep_v1_declares_its_internode_kernels_limits():
    limits = ep.backends.load("deepep-v1").limits
    odd = replace(CONFIG, hidden=2880)
    assert limits.refusal(odd, 8) is None and "multiple of 256" in limits.refusal(odd, 16)
    assert limits.for_ranks(8).sync_free and not limits.for_ranks(16).sync_free
    low_latency = ep.backends.load("deepep-v1-latency").limits
    assert low_latency.for_ranks(8).two_buffers and not low_latency.for_ranks(16).two_buffers


def test_the_list_of_backends_shows_sizes_and_changes():
    text = " ".join(render_backend(survey("deepep-v1-latency")).split())
    assert "hidden 2048/2560/" in text and "above 8 ranks, two_buffers=False" in text and "refuses over 8 ranks" in text


@pytest.mark.parametrize(
    ("name", "wire"),
    [
        ("native", ep.Wire(scale_out="padded")),
        ("reference", ep.Wire(scale_up="padded", scale_out="padded", forwards=False)),
        ("deepep", ep.Wire()),
        ("deepep-v1-latency", ep.Wire(scale_up="slot", scale_out="slot", forwards=False)),
    ],
)
def test_in_decode_each_backend_has_its_own_wire(name, wire):
    backend = object.__new__(ep.backends.load(name))
    backend.config = replace(CONFIG, layout="expert", mode="latency")
    assert BuiltBackend(backend).describe_wire("dispatch", exact=False) == wire
