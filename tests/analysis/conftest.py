import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from ep.cli.main import main


@pytest.fixture
def ep(monkeypatch, capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ep", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err, words=" ".join(out.split()))

    return run


@pytest.fixture
def ep_json(ep):
    def run(*arguments):
        result = ep(*arguments, "--json")
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


@pytest.fixture
def field():
    if "EP_FIELD_DATA" not in os.environ:
        pytest.skip("EP_FIELD_DATA is not set")
    return Path(os.environ["EP_FIELD_DATA"])
