"""Seeded kernel faults edit source by text, so a change to a kernel can leave one with nothing to edit."""

import ast

import pytest

import ep
from ep.checks.faults import in_feature_kernels, in_kernels
from ep.checks.faults.mutation import Edit, Mutant, kernel_sources

MODULES = (in_kernels.__name__, in_feature_kernels.__name__)
MUTANTS = [mutant for mutant in Mutant.__subclasses__() if mutant.__module__ in MODULES]


def test_every_edit_applies_once_and_changes_the_code_of_one_module():
    assert MUTANTS
    originals = kernel_sources()
    for mutant in MUTANTS:
        edited = mutant.edit.apply()
        (module,) = [name for name in originals if edited[name] != originals[name]]
        # An edit that fell in a comment would seed no fault.
        assert ast.dump(ast.parse(edited[module])) != ast.dump(ast.parse(originals[module])), mutant.__name__


@pytest.mark.parametrize(
    "edit", [Edit("no_such_kernel", "PHASE", ""), Edit("rearm", "no such text", ""), Edit("rearm", "PHASE", "")]
)
def test_an_edit_with_no_match_or_several_is_refused(edit):
    with pytest.raises(ep.Error, match="no longer applies"):
        edit.apply()
