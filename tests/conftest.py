"""Markers and fixtures come from ep.plugin, which pyproject.toml loads."""

import os
from pathlib import Path

from hypothesis import settings

# The programs that tests start import this checkout's ep, whether or not it is installed.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
