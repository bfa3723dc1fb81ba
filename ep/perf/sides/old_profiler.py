"""Profiles a commit whose ep cannot answer `profile`: the first release, and those up to the one that added it.

That commit's interpreter runs this file as `old_profiler.py FOLDER DESCRIPTOR`. It starts the commit's usual server,
whose every `launch` then leaves traces in FOLDER and no times. The modules are named as those commits have them.
"""

import importlib.util
import os
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

SCRIPT = Path(__file__)
_FOLDER = "EP_PROFILE_FOLDER"


def _is_release() -> bool:
    return not Path(import_module("ep").__path__[0], "timing_entry.py").exists()


def _theirs(module: str) -> Any:
    return import_module(f"ep.perf.{module}" if _is_release() else f"ep.perf.measure.{module}")


def _ours(module: str) -> Any:
    """One of today's profiling modules, under its own name in a package that lacks it."""
    name = f"ep.perf.measure.profiling.{module}"
    spec = importlib.util.spec_from_file_location(name, SCRIPT.parents[1] / f"measure/profiling/{module}.py")
    assert spec and spec.loader
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def profile_workload(group: Any, *arguments: Any) -> dict[str, Any]:
    """What a rank runs in place of `time_workload`."""
    launch = _theirs("launch")
    if group.rank == 0 or not group.streams:
        _ours("spills")
        record_case = _ours("recording").record_case

        def record(calls: Any, operations: list[str]) -> dict[str, float]:
            record_case(calls, operations[0], _theirs("timing").time_operations, os.environ[_FOLDER])
            return {}

        launch.time_operations = record
    group.barrier()
    return launch.time_workload(group, *arguments)


def _main(folder: str, descriptor: str) -> None:
    os.environ[_FOLDER] = folder
    _theirs("bench").time_workload = profile_workload
    if _is_release():
        sys.exit(runpy.run_path(str(SCRIPT.with_name("release_server.py")))["_main"](int(descriptor)))
    sys.exit(import_module("ep.perf.sides.server").main(int(descriptor)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
