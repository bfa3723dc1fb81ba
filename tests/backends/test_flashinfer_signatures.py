"""The FlashInfer adapter's calls against the signatures of the installed library. It needs no GPU."""

import ast
import inspect
import pkgutil
from importlib.util import find_spec

import pytest

from ep.backends.libraries import flashinfer, flashinfer_calls

ONE_SIDED = "flashinfer.moe_ep:NVLinkOneSidedAlltoAll"
# For each form of the library: the adapter's class, and what it means by the start of each callee.
FORMS = {
    flashinfer.FUNCTIONS: (flashinfer_calls.Functions, {"self.comm": "flashinfer:comm"}),
    flashinfer.ONE_SIDED: (
        flashinfer_calls.OneSided,
        {"moe_ep": "flashinfer:moe_ep", "all_to_all": ONE_SIDED, "self.all_to_all": ONE_SIDED},
    ),
}


def calls_in(adapter, owners):
    """Each call into the library, with the object that its callee starts from and the name that follows, if any."""
    for call in ast.walk(ast.parse(inspect.getsource(adapter))):
        if isinstance(call, ast.Call):
            callee = ast.unparse(call.func)
            start, _, name = (callee, "", "") if callee in owners else callee.rpartition(".")
            if start in owners:
                yield call, owners[start], name


def misfit(call, owner, name):
    if name and not hasattr(owner, name):
        return f"there is no {name}"
    callee = getattr(owner, name) if name else owner
    is_method = inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name, None))
    keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
    try:
        inspect.signature(callee).bind(*[None] * (len(call.args) + is_method), **keywords)
    except TypeError as error:
        return f"{callee.__name__}: {error}"
    return None


def misfits(adapter, owners):
    calls = list(calls_in(adapter, owners))
    assert len(calls) >= 5, "the adapter's calls are now spelled otherwise"
    return {misfit(*call) for call in calls} - {None}


@pytest.mark.skipif(find_spec("flashinfer") is None, reason="flashinfer is not installed")
def test_the_adapter_fits():
    assert flashinfer.FLASHINFER.misfit() is None
    adapter, owners = FORMS[flashinfer.FLASHINFER.api()]
    assert misfits(adapter, {start: pkgutil.resolve_name(name) for start, name in owners.items()}) == set()


def test_a_changed_signature_is_named():
    class Changed:
        def combine(self, y, into): ...

        def destroy(self): ...

    found = misfits(flashinfer_calls.OneSided, {"self.all_to_all": Changed})
    assert "there is no dispatch" in found and any(text.startswith("combine: ") for text in found)
    assert not any("destroy" in text for text in found)
