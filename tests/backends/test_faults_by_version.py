"""A known fault may be that of only some versions of a library."""

import sys
from types import SimpleNamespace

import pytest

from ep.backends.libraries.flashinfer import FlashInfer
from ep.checks.known import read_known_faults
from ep.settings import Settings

ENTRIES = """
[[fault]]
check = "edges/strides"
reason = "old"
library = "FlashInfer 0.6.*"

[[fault]]
check = "edges/plain"
reason = "any"
"""


@pytest.mark.parametrize(
    ("backend", "version", "reasons"),
    [("flashinfer", "0.6.17", ["old", "any"]), ("flashinfer", "0.7.8", ["any"]), ("reference", "0.6.17", ["any"])],
)
def test_an_entry_applies_to_the_versions_that_it_names(tmp_path, monkeypatch, backend, version, reasons):
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(__version__=version))
    monkeypatch.setitem(sys.modules, "flashinfer.comm", SimpleNamespace(moe_a2a_active_rank_mask=None))
    monkeypatch.setattr(FlashInfer, "unavailable", lambda: None)
    path = tmp_path / "faults.toml"
    path.write_text(ENTRIES)
    assert [fault.reason for fault in read_known_faults(Settings(backend=backend, known_faults=path))] == reasons
