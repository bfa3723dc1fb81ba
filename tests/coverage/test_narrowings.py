"""What counts as covering less than the base, and what does not."""

from dataclasses import fields, replace

import pytest

import ep
from ep.checks.case import Case, Round, SavedCase, write_case
from ep.coverage.base import Base, BaseSurvey
from ep.coverage.limits import narrowed_limits
from ep.coverage.probe import limits_by_ranks
from ep.perf.results import Failure

SAVED = SavedCase(
    case=Case(config=ep.Config(num_experts=4, top_k=1, hidden=8, max_tokens=2), rounds=(Round(tokens=(1, 2)),)),
    attempts=50,
)
REFUSING = """
class Choosy(ep.Limits):
    def refusal(self, config, ranks):
        return super().refusal(config, ranks) or ("does not support that" if {test} else None)

Mine.limits = Choosy(**vars(Mine.limits))
"""


@pytest.mark.parametrize(
    ("before", "after", "narrowing"),
    [
        ({}, {"only": ["edges"]}, "checks no longer run: backward/"),
        (
            {"only": ["edges/plain/rank-*"]},
            {"only": ["edges/plain/rank-t*"]},
            "checks no longer run: edges/plain/rank-l",
        ),
        ({}, {"backend": "reference"}, "backend goes from mine.py:Mine to reference"),
        ({}, {"ranks": 1}, "ranks goes from 2 to 1"),
        ({"ranks": None}, {"ranks": 1}, "ranks goes from 2 to 1"),
        ({"ranks": 3}, {"ranks": 4}, "ranks goes from 3 to 4"),
        ({"ranks_per_node": 1}, {}, "ranks-per-node goes from 1 to the default"),
        ({}, {"ranks_per_domain": 2}, "ranks-per-domain goes from the default to 2"),
        ({"placement": "gpus"}, {}, "placement goes from gpus to cpu"),
        ({"tier": "pr"}, {}, "tier goes from pr to smoke"),
        ({}, {"budget": 1}, "budget goes from the default to 1"),
        ({"budget": 900}, {}, "budget goes from 900 to the default"),
        ({}, {"seed": 1}, "seed goes from 0 to 1"),
        ({}, {"timeout": 9000}, "timeout goes from the default to 9000"),
        ({"runner": "cpu"}, {}, "runner goes from cpu to the default"),
        ({}, {"baselines": "elsewhere"}, "baselines goes from perf_baselines to elsewhere"),
        ({"routing": "ids.csv"}, {}, "checks no longer run: routing-file/"),
        ({"routing": "ids.csv"}, {"routing": "fewer.csv"}, "routing no longer holds the base's 2 tokens"),
        ({"regressions": "kept"}, {}, "saved cases no longer run: bug"),
        ({"regressions": "kept"}, {"regressions": "perf_baselines"}, "saved cases no longer run: bug"),
    ],
)
def test_a_setting_that_covers_less_is_one_narrowing(change, before, after, narrowing):
    change.write("perf_baselines/tolerances.toml", "")
    change.write("ids.csv", "0,1\n2,3\n")
    change.write("fewer.csv", "0,1\n")
    write_case(change.root / "kept/bug.json", SAVED)
    change.table(**before)
    change.commit()
    change.table(**after)
    (found,) = change.narrowings()
    assert found.startswith(narrowing)


def test_wider_settings_are_free(change):
    change.write("ids.csv", "0,1\n")
    change.table(only=["edges/plain"], routing="ids.csv", ranks=None, placement=None)
    change.commit()
    change.write("moved/ids.csv", "0,1\n2,3\n")
    change.table(ranks=4, tier="pr", budget=500, timeout=5, runner="cpu", routing="moved/ids.csv", out="reports")
    assert change.narrowings(placement="cpu") == []


def test_an_option_applies_to_both_sides(change):
    change.commit()
    change.table(ranks=1, backend="reference")
    assert change.narrowings(ranks=2, backend="mine.py:Mine", seed=5) == []


def test_a_nested_project_file_cannot_replace_the_settings(change, monkeypatch):
    change.write("sub/notes.md", "")
    write_case(change.root / "ep-regressions/bug.json", SAVED)
    change.commit()
    monkeypatch.chdir(change.root / "sub")
    assert change.narrowings() == []
    change.table("sub/pyproject.toml", backend="../mine.py:Mine", ranks=1)
    assert change.narrowings() == ["in sub: ranks goes from 2 to 1", "in sub: saved cases no longer run: bug"]


def test_a_nearer_folder_of_baselines_cannot_hide_the_base_s(change, monkeypatch):
    change.write("sub/notes.md", "")
    change.write("perf_baselines/tolerances.toml", "")
    change.commit()
    monkeypatch.chdir(change.root / "sub")
    change.write("sub/perf_baselines/tolerances.toml", "")
    assert change.narrowings() == ["in sub: baselines goes from perf_baselines to sub/perf_baselines"]


def test_a_saved_case_may_be_renamed_but_not_edited(change):
    folder = change.root / "ep-regressions"
    write_case(folder / "bug.json", SAVED)
    change.commit()
    edits = []
    for edited in (replace(SAVED, attempts=1), replace(SAVED, case=SAVED.case.with_rounds(tokens=(1, 1)))):
        write_case(folder / "bug.json", edited)
        edits += change.narrowings()
    assert len(set(edits)) == 2 and all("bug (edited" in text for text in edits)
    write_case(folder / "renamed.json", replace(SAVED, message="reworded"))
    assert change.narrowings() == []


def test_adopting_ep_is_free(change):
    change.git("add", ".gitignore")
    change.git("commit", "--message=A library")
    change.table(only=["edges/plain"], ranks=1)
    assert change.narrowings() == change.narrowings(backend="mine.py:Mine") == []


def test_a_first_table_cannot_narrow_what_options_ran(change):
    (change.root / "pyproject.toml").unlink()
    change.commit()
    change.table(only=["edges/plain"])
    assert change.narrowings(backend="mine.py:Mine")[0].startswith("checks no longer run")


@pytest.mark.parametrize("options", [{}, {"backend": "adapter.py:Mine"}])
def test_a_renamed_adapter_is_free_and_is_still_held_to_its_limits(change, options):
    change.commit()
    change.git("mv", "mine.py", "adapter.py")
    change.table(backend=None if options else "adapter.py:Mine")
    assert change.narrowings(**options) == []
    change.adapter("bias=False", name="adapter.py")
    assert change.narrowings(**options) == ["backend adapter.py:Mine: Limits.bias goes from true to false"]


def test_another_backend_beside_the_old_one_is_no_rename(change):
    change.commit()
    change.adapter(name="adapter.py")
    change.table(backend="adapter.py:Mine")
    assert change.narrowings() == ["backend goes from mine.py:Mine to adapter.py:Mine"]
    (change.root / "mine.py").unlink()
    change.table(backend="reference")
    assert change.narrowings() == ["backend goes from mine.py:Mine to reference"]


def narrowed(old, new):
    return list(narrowed_limits(limits_by_ranks(ep.Limits(**old)), limits_by_ranks(ep.Limits(**new))))


def test_every_field_of_limits_has_a_narrower_and_a_wider_side():
    wide_then_narrow = {
        "rank_counts": (None, (1,)),
        "hidden_sizes": (None, (128,)),
        "top_ks": ((1, 2), (2,)),
        "hidden_multiple": (8, 12),
        "payload_bytes_multiple": (4, 16),
        "compiles_each_shape": (False, True),
        "row_order": ("source", "any"),
        "rounding_steps": (2, 3),
        "weights_applied_by": ("combine", "caller"),
        "live_results": (None, 2),
        "live_borrowed": (2, 1),
        "above_ranks": ({}, {8: {"unused_slots": False}}),
    }
    needs = {"replicas": {"expert_maps": True}, "masked_ranks_rejoin": {"rank_masks": True}}
    needs["multi_node_masks"] = {"rank_masks": True}
    for name in sorted({field.name for field in fields(ep.Limits)} - {"rules"}):
        default = getattr(ep.Limits(), name)
        by_type = (True, False) if type(default) is bool else (None, 4) if default is None else (("a", "b"), ("b",))
        wide, narrow = ({name: value} | needs.get(name, {}) for value in wide_then_narrow.get(name, by_type))
        assert len(narrowed(wide, narrow)) == 1, name
        assert name == "hidden_multiple" or not narrowed(narrow, wide), name
    assert not narrowed({"hidden_multiple": 8}, {"hidden_multiple": 4})


def test_a_field_that_an_older_ep_lacks_was_at_its_default():
    old = limits_by_ranks(ep.Limits())
    del old["0"]["unused_slots"]
    assert not list(narrowed_limits(old, limits_by_ranks(ep.Limits())))
    assert list(narrowed_limits(old, limits_by_ranks(ep.Limits(unused_slots=False))))


def test_a_refusal_in_code_is_compared_by_what_it_refuses(change):
    change.adapter(more=REFUSING.format(test="config.hidden == 2880"))
    change.commit()
    assert change.narrowings() == []
    change.adapter(more=REFUSING.format(test="config.hidden % 2 and config.fp8 and config.top_k == 7"))
    assert "Limits.refusal turns away shapes that the base supports" in change.narrowings()[0]


def test_a_check_that_the_change_takes_out_of_ep_is_a_narrowing(change, monkeypatch):
    survey = Base.survey

    def with_one_more(*arguments):
        found = survey(*arguments)
        return BaseSurvey(found.backends, {tier: [*names, "edges/gone"] for tier, names in found.catalogs.items()})

    monkeypatch.setattr(Base, "survey", with_one_more)
    change.commit()
    assert change.narrowings() == ["checks that ep no longer has in the smoke tier: edges/gone"]


@pytest.mark.parametrize("broken", ["import sys; sys.exit()", "import not_installed", "raise ep.Error('no')", "def ("])
def test_a_base_that_does_not_load_is_not_taken_for_a_new_backend(change, broken):
    change.adapter(more=broken)
    change.commit()
    change.adapter()
    assert change.narrowings()[0].endswith("cannot load mine.py:Mine")


def test_an_unchanged_adapter_that_is_built_in_place_only_warns_when_nothing_is_timed(change):
    change.write(".gitignore", "built.txt\n")
    change.write("built.txt", "")
    change.adapter(more="open(__file__.replace('mine.py', 'built.txt')).close()")
    change.commit()
    coverage = change.review().coverage
    assert not coverage.narrowings and "the limits were not compared" in coverage.notes[0]
    assert change.narrowings(will_time=True) and change.narrowings(build_trouble="no compiler")


def test_a_timed_case_that_the_change_skips_or_the_base_fails_is_a_narrowing(change):
    change.commit()
    review = change.review()
    review.compare_timed(["combine/a"], [Failure(backend="mine.py:Mine", case="dispatch/b", message="it hung")])
    skipped, failed = review.coverage.unaccepted
    assert skipped.text == "backend mine.py:Mine: cases no longer timed: combine/a"
    assert failed.text.endswith("no time for dispatch/b") and failed.detail == "it hung"
