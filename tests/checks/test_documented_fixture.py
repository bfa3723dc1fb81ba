"""The multi-rank test that docs/pytest.md shows."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_it_passes_as_written(tmp_path):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/pytest.md").read_text())
    (tmp_path / "test_mine.py").write_text(example)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "ep.plugin"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "1 passed" in done.stdout, done.stdout
