import subprocess
import sys

import pytest


@pytest.fixture
def run(request, tmp_path):
    """Run `python -m ...` in a project whose mine.py holds the test module's BACKENDS."""
    (tmp_path / "mine.py").write_text(request.module.BACKENDS)
    (tmp_path / "pyproject.toml").write_text('[tool.ep]\nplacement = "cpu"\nranks = 2\n')

    def run(line):
        command = [sys.executable, "-m", *line.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)

    return run
