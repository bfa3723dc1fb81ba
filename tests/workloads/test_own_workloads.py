"""[tool.ep.workloads]: the table, its cases, its check, and its comparison with a base."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from ep.checks.catalog.design import Designer
from ep.checks.catalog.selection import chosen_checks
from ep.checks.expectation import Target
from ep.cli.workload_options import find_variants, table_from_options
from ep.contract.errors import InputError
from ep.contract.limits import Limits
from ep.coverage.workloads import narrowed_workloads, new_cases, with_untracked_files
from ep.perf.measure.bench import Bench, RankSetup, can_time
from ep.perf.sides import server
from ep.settings import load_settings
from ep.workloads.cases import select
from ep.workloads.extra_cases import every_extra
from ep.workloads.own import read_workloads, timed_workloads

SHAPE = "experts = 384\ntop-k = 8\nhidden = 7168\n"
CONFIG = {"n_routed_experts": 384, "num_experts_per_tok": 8, "hidden_size": 7168}


def settings_with(folder, body, name="mine", config=CONFIG, **options):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "ids.csv").write_text("0,1\n2,3\n")
    (folder / "pyproject.toml").write_text(f"[tool.ep.workloads.{name}]\n{body}\n")
    return load_settings(folder, **options)


def workloads_with(folder, body, **options):
    return read_workloads(settings_with(folder, body, **options).workloads)


def names(workloads):
    return [case for workload in workloads for case in workload.cases]


@pytest.mark.parametrize(("tier", "checked"), [("smoke", False), ("pr", True), ("nightly", True)])
def test_a_tier_keeps_the_check_out_of_smaller_ones(tmp_path, tier, checked):
    settings = settings_with(tmp_path, SHAPE + 'tier = "pr"', tier=tier)
    assert ("workloads/mine" in [check.name for check in chosen_checks(settings)]) == checked
    assert timed_workloads(read_workloads(settings.workloads))


def test_cases_are_named_for_each_combination(tmp_path):
    body = 'experts = 4\ntop_k = 2\nhidden = 128\ntokens = 16\nformats = ["BF16", "fp8"]\n'
    own = timed_workloads(workloads_with(tmp_path, body + 'layouts = "expert"\nrouting = ["gate", "ids.csv"]'))
    assert names(own) == [
        f"{operation}/mine/16/{row_format}/expert{routing}"
        for routing in ("", "/ids")
        for operation, row_format in (("dispatch", "bf16"), ("combine", "bf16"), ("dispatch", "fp8"))
    ]
    assert names(select(own=own)) == names(select()) + names(own)
    assert len(names(select())) == 36


@pytest.mark.parametrize(
    "body",
    [SHAPE, 'config = "config.json"', 'model = "config.json"', 'model = "Qwen3-235B"\nexperts = 384\nhidden = 7168'],
)
def test_each_way_to_give_a_shape(tmp_path, body):
    (own,) = workloads_with(tmp_path, body)
    assert (own.model.num_experts, own.model.top_k, own.model.hidden) == (384, 8, 7168)


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("mine", "experts = 8", "'mine': it lacks top-k, hidden"),
        ("mine", SHAPE + "token = 3", "did you mean tokens"),
        ("mine", SHAPE + "tokens = [0]", "workloads.mine.tokens must be a list of 1 to 16 whole numbers"),
        ("mine", SHAPE + "tokens = []", "tokens must be a list"),
        ("mine", SHAPE + "tokens = true", "tokens must be a list"),
        ("mine", SHAPE + 'layouts = ["flat"]', "layouts takes rank, expert"),
        ("mine", SHAPE + 'formats = ["fp32"]', "formats takes bf16, fp8"),
        ("mine", SHAPE + 'operations = ["send"]', "operations takes dispatch"),
        ("mine", SHAPE + 'routing = "skwed"', "routing takes gate"),
        ("mine", SHAPE + 'routing = "ids.csv"', "has 2 ids for each token, but top-k is 8"),
        ("mine", SHAPE + "groups = 5\ntop-groups = 2", "do not split into 5"),
        ("mine", SHAPE + "groups = 4", "needs both groups and top-groups"),
        ("mine", "experts = 2\ntop-k = 3\nhidden = 8", "only 2 experts"),
        ("mine", 'model = "qwen3-235b"\nconfig = "config.json"', "not both"),
        ("mine", 'config = "gone.json"', "gone.json"),
        ("mine", 'model = "qwen9"', "qwen9"),
        ("uniform", SHAPE, "choose another"),
        ('"a/b"', SHAPE, "a name has"),
        ("glm-4.5", SHAPE, "needs quotes"),
    ],
)
def test_a_bad_table_is_named(tmp_path, name, body, message):
    with pytest.raises(InputError, match=message):
        workloads_with(tmp_path, body, name=name)


def designed(folder, body, limits, placement="cpu"):
    (check,) = chosen_checks(settings_with(folder, body, tier="smoke", only=["workloads"]))
    target = Target(limits=limits, ranks=2, placement=placement)
    designer = Designer(target=target, seed=0, tier="smoke", memory_bytes=80 * 2**30)
    return list(check.cases(designer)), designer


def test_the_check_has_the_real_shape_and_few_tokens_on_a_cpu(tmp_path):
    limits = Limits(layouts=("expert",), modes=("latency",), max_tokens=256)
    for placement, tokens in (("cpu", 16), ("processes", 128)):
        (case,), designer = designed(tmp_path, SHAPE, limits, placement)
        config = case.config
        assert (config.num_experts, config.top_k, config.hidden, config.layout) == (384, 8, 7168, "expert")
        assert case.rounds[0].tokens == (tokens, tokens)
        assert not designer.unmet  # 4096 tokens are only a default
        assert any("over 256 tokens" in note for note in designer.unfit)


@pytest.mark.parametrize(
    ("keys", "limits", "what"),
    [
        ("", Limits(max_experts=256), "its shape"),
        ("tokens = [16, 4096]", Limits(max_tokens=256), "4096 tokens"),
        ('layouts = ["rank", "expert"]', Limits(), "the expert layout"),
        ('formats = ["bf16", "fp8"]', Limits(), "the format fp8"),
    ],
)
def test_what_the_limits_exclude_is_unmet(tmp_path, keys, limits, what):
    assert f"outside the backend's limits, for {what}" in designed(tmp_path, SHAPE + keys, limits)[1].unmet


def test_a_workload_with_every_case_skipped_is_reported(tmp_path):
    own = timed_workloads(workloads_with(tmp_path, SHAPE + "tokens = 16"))
    assert can_time("cpu", own)
    assert not can_time("cpu", [replace(own[0], tokens=4096)])
    bench = Bench(setups={"b": RankSetup(placement="cpu", ranks=2)}, workloads=own, runner="", commit=None)
    bench.skipped["b", "combine/mine/16/bf16"] = "too wide"
    assert not bench.untimed_workloads()
    bench.skipped["b", "dispatch/mine/16/bf16"] = "too wide"
    assert "too wide" in bench.untimed_workloads()["b", "mine"]


def test_options_describe_a_workload_or_change_a_table(tmp_path, monkeypatch):
    settings_with(tmp_path / "Kimi K2", SHAPE + "tokens = [16, 32]")
    monkeypatch.chdir(tmp_path / "Kimi K2")

    def cases(workload=None, **keys):
        tables = table_from_options(workload, None, operations=["dispatch"], **keys)
        return names(timed_workloads(read_workloads(tables)))

    assert cases(model="config.json", tokens=[8]) == ["dispatch/Kimi-K2/8/bf16"]
    assert cases("mine", formats=["fp8"]) == ["dispatch/mine/16/fp8", "dispatch/mine/32/fp8"]
    assert [variant.tokens for variant in find_variants("combine/mine/32/bf16")[1]] == [32]
    with pytest.raises(InputError, match="this project has mine"):
        cases("other")


@pytest.mark.parametrize(
    ("before", "after", "narrowing"),
    [
        (SHAPE, 'config = "config.json"', None),
        (SHAPE + "tokens = 16", SHAPE + 'tokens = [1, 16]\nformats = ["fp8", "bf16"]', None),
        (SHAPE, SHAPE + "tokens = 128", "tokens loses 4096"),
        (SHAPE, SHAPE + 'formats = "fp8"', "formats loses bf16"),
        (SHAPE, SHAPE + 'operations = "dispatch"', "operations loses combine"),
        (SHAPE, SHAPE + 'routing = "skewed"', "routing loses gate"),
        (SHAPE, SHAPE + 'layouts = "rank"', "layouts goes from all of the backend's to rank"),
        (SHAPE + 'layouts = "expert"', SHAPE, "layouts loses expert"),
    ],
)
def test_narrowings(tmp_path, before, after, narrowing):
    old, new = workloads_with(tmp_path / "old", before), workloads_with(tmp_path / "new", after)
    assert list(narrowed_workloads(old, new)) == ([f"workload mine: {narrowing}"] if narrowing else [])


def test_edited_files_are_narrowings_and_untracked_ones_are_not(tmp_path):
    body = 'config = "config.json"\ntop-k = 2\nrouting = "ids.csv"'
    old = settings_with(tmp_path / "old", body).workloads
    new = workloads_with(tmp_path / "new", body, config=CONFIG | {"hidden_size": 128})
    (tmp_path / "new/ids.csv").write_text("0,1\n")
    (narrowing,) = narrowed_workloads(read_workloads(old), new)
    assert "hidden goes from 7168 to 128; routing ids is edited" in narrowing
    assert new_cases([], new) == set(names(timed_workloads(new)))

    (tmp_path / "old/config.json").unlink()
    (tmp_path / "old/ids.csv").unlink()
    base = SimpleNamespace(root=tmp_path / "new", tree=tmp_path / "old")
    assert not list(narrowed_workloads(read_workloads(with_untracked_files(base, old)), new))


def test_a_side_takes_the_workloads_that_it_understands(tmp_path):
    (sent,) = timed_workloads(workloads_with(tmp_path, SHAPE + "tokens = 16"))
    fields = json.loads(json.dumps(sent.to_fields()))
    newer = [fields | {"name": "a", "a_later_field": 1}, fields | {"name": "b", "row_format": "a-later-format"}]
    request = {"version": 1, "do": "describe", "backend": "reference", "workloads": [fields, *newer]}
    assert server._answer(request, {})["cases"] == names(select(["*"])) + sent.cases + names(every_extra())
