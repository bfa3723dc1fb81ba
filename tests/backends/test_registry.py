import json
import subprocess
import sys

import pytest
import torch

import ep
from ep.backends import registry
from ep.contract.errors import InputError, UnavailableError

SOURCE = """
import ep

class Mine(ep.backends.load("reference")):
    limits = ep.Limits(hidden_multiple=64, rank_counts={4, 2}, repeated_ids=False, bias=True)

class OnGpu(Mine):
    limits = ep.Limits(placements=("gpus",))

class NoLimits:
    dispatch = combine = close = print

instance = 3
"""
LIBRARIES = {"deepep": "deep_ep", "deepep-v1": "deep_ep", "deepep-v1-latency": "deep_ep", "flashinfer": "flashinfer"}


@pytest.mark.parametrize("name", registry.BUILT_IN)
def test_built_in_backends_load_and_can_be_subclassed(name):
    class Child(ep.backends.load(name)):
        pass

    assert isinstance(Child.limits, ep.Limits)


def test_loading_an_adapter_imports_no_library_and_starts_no_cuda():
    script = (
        "import sys, ep; ep.backends.names(); assert 'torch' not in sys.modules;"
        f"[ep.backends.load(name) for name in {list(LIBRARIES)}];"
        "assert not {'deep_ep', 'flashinfer'} & set(sys.modules); assert not sys.modules['torch'].cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_a_file_and_its_module_name_give_one_class(project):
    (project / "my_kernels.py").write_text(SOURCE)
    assert registry.load("my_kernels.py:Mine") is registry.load("my_kernels:Mine")


def test_a_file_in_a_package_keeps_its_relative_imports(project):
    (project / "src/pkg").mkdir(parents=True)
    (project / "src/pkg/__init__.py").write_text("")
    (project / "src/pkg/core.py").write_text(SOURCE)
    (project / "src/pkg/adapter.py").write_text("from .core import Mine")
    assert registry.load("src/pkg/adapter.py:Mine").__module__ == "pkg.core"


@pytest.mark.parametrize("file", ["json.py", "my kernels-2.py"])
def test_a_file_whose_name_cannot_be_imported_loads_and_hides_nothing(project, file):
    (project / file).write_text(SOURCE)
    assert registry.load(f"{file}:Mine").limits.hidden_multiple == 64
    assert sys.modules["json"] is json


def test_an_absolute_name_works_from_another_directory(project, monkeypatch):
    (project / "mine.py").write_text(SOURCE)
    name = registry.absolute("mine.py:Mine")
    monkeypatch.chdir(project.parent)
    assert registry.load(name).__name__ == "Mine"
    assert registry.absolute("pkg.module:Mine") == "pkg.module:Mine"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("DeepEP", "Did you mean deepep"),
        ("", "unknown backend"),
        ("mine.py", "name the class as well"),
        ("mine.py:", "not of the form"),
        (".mine:Mine", "not of the form"),
        ("mine.py:Nine", "its backends are: Mine, OnGpu"),
        ("mine.py:instance", "not a class"),
        ("mine.py:NoLimits", "lacks the class attribute `limits"),
        ("absent.py:Mine", "no backend file"),
        ("absent.module:Mine", "no module 'absent'"),
        ("raises.py:Mine", r"ZeroDivisionError.*raises.py, line 2"),
        ("exits.py:Mine", "SystemExit"),
        ("typo.py:Mine", "SyntaxError"),
    ],
)
def test_a_bad_name_says_what_is_wrong(project, name, message):
    files = {"mine": SOURCE, "raises": "\n1 / 0", "exits": "raise SystemExit(0)", "typo": "class"}
    for stem, text in files.items():
        (project / f"{stem}.py").write_text(text)
    with pytest.raises(InputError, match=message):
        registry.load(name)


def test_a_missing_dependency_is_not_bad_usage(project):
    (project / "mine.py").write_text("import my_unbuilt_extension")
    with pytest.raises(UnavailableError, match="my_unbuilt_extension"):
        registry.load("mine.py:Mine")


def test_entry_points_are_listed_but_replace_no_built_in_name(install, ep_cli):
    points = "[ep.backends]\nmine = vendor:Mine\nreference = vendor:Mine\nbroken = vendor_gone:Mine\n"
    (install("vendor", {"entry_points.txt": points}) / "vendor.py").write_text(SOURCE + "print('a banner')")
    status, out, _ = ep_cli("backends", "--json")
    entries = {entry["name"]: entry for entry in json.loads(out)["backends"]}
    assert status == 0 and list(entries) == [*registry.BUILT_IN, "broken", "mine"]
    assert entries["mine"]["unavailable"] is None and entries["mine"]["limits"]["rank_counts"] == [2, 4]
    assert entries["reference"]["limits"]["hidden_multiple"] == 1
    assert "vendor_gone" in entries["broken"]["unavailable"]


@pytest.mark.parametrize(("name", "library"), LIBRARIES.items())
def test_a_missing_library_says_what_to_install(monkeypatch, ep_cli, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    how = "pip install 'flashinfer-python" if library == "flashinfer" else "build DeepEP"
    with pytest.raises(UnavailableError, match=f"{name} cannot run here: {library} is not installed: {how}"):
        registry.require_available(name)
    status, out, _ = ep_cli("backends", name)
    assert status == 3 and how in out


@pytest.mark.parametrize(
    ("source", "capability", "reason"),
    [
        ("ElasticBuffer = 1", None, "needs a CUDA GPU"),
        ("ElasticBuffer = 1", (8, 0), "capability 9.0 or later, and this one has 8"),
        ("assert False, 'Invalid NCCL versions'", (9, 0), "fails to import: AssertionError: Invalid NCCL versions"),
        ("Buffer = 1", (9, 0), "is installed, but this adapter drives only DeepEP 2.5"),
    ],
)
def test_an_unusable_library_says_why(project, monkeypatch, source, capability, reason):
    (project / "deep_ep.py").write_text(source)
    monkeypatch.syspath_prepend(project)
    monkeypatch.delitem(sys.modules, "deep_ep", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert reason in registry.unavailable(registry.load("deepep"))


def test_the_listing_shows_a_users_limits(project, ep_cli, monkeypatch):
    (project / "mine.py").write_text(SOURCE)
    status, out, _ = ep_cli("backends", "mine.py:Mine")
    facts = dict(line.split(None, 1) for line in out.splitlines())
    assert status == 0 and facts["mine.py:Mine:"] == "can run here"
    assert facts["shapes"] == "2/4 ranks, hidden a multiple of 64"
    assert (facts["features"], facts["without"]) == ("bias", "repeated_ids")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, out, _ = ep_cli("backends", "mine.py:OnGpu")
    assert status == 3 and "needs a CUDA GPU" in out
    assert ep_cli("backends", "mine.py:Nine")[0] == 2
