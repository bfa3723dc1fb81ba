"""What an adapter says of the library that it finds installed."""

import sys

import pytest

from ep.backends import load
from ep.backends.libraries.installed import Api, Library

OLD, NEW = Api("some_library.comm", "a2a", "0.6"), Api("some_library.moe", "dispatch", "0.7 and later")


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(**modules):
        (tmp_path / "some_library").mkdir()
        for name, source in modules.items():
            (tmp_path / "some_library" / f"{name}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    for name in [name for name in sys.modules if name.startswith("some_library")]:
        del sys.modules[name]


def library(*apis, **fields):
    return Library(name="Some", apis=apis, install="pip install some", **fields)


def test_a_missing_library_gets_the_way_to_install_it():
    assert library(OLD).unavailable() == "some_library is not installed: pip install some"


@pytest.mark.parametrize("least_capability", [None, 99])
def test_a_version_that_does_not_fit_is_named_with_those_that_do_even_without_a_gpu(install, least_capability):
    install(__init__="__version__ = '0.9'", comm="")
    assert library(OLD, NEW, least_capability=least_capability).unavailable() == (
        "Some 0.9 is installed, but this adapter drives only Some 0.6, with some_library.comm.a2a; "
        "0.7 and later, with some_library.moe.dispatch"
    )


def test_the_installed_form_is_found(install):
    install(__init__="__version__ = '0.7'", moe="dispatch = print")
    found = library(OLD, NEW)
    assert (found.unavailable(), found.api(), found.describe()) == (None, NEW, "Some 0.7")
    assert "GPU" in library(OLD, NEW, least_capability=99).unavailable()


def test_a_broken_install_is_not_taken_for_another_version(install):
    install(__init__="", comm="import a_dependency_that_is_absent")
    assert "fails to import: ModuleNotFoundError" in library(OLD).unavailable()


@pytest.mark.parametrize(
    ("name", "released_path"),
    [
        ("deepep", "ep.backends.deepep:DeepEP"),
        ("deepep-v1", "ep.backends.deepep_v1:DeepEPV1"),
        ("deepep-v1-latency", "ep.backends.deepep_v1:DeepEPV1Latency"),
        ("flashinfer", "ep.backends.flashinfer:FlashInfer"),
    ],
)
def test_an_adapter_keeps_its_released_path(name, released_path):
    assert load(released_path) is load(name)
