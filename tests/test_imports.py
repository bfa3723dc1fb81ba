"""Imports point one way, folders stay small, and importing does nothing."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
MOST_MODULES_IN_A_FOLDER = 16

# From the bottom up: a module imports only from its own layer and from earlier ones.
# A module belongs to the longest of these names that it starts with.
LAYERS = [
    "ep.contract",
    "ep.location",
    "ep.files",
    "ep.schema",
    "ep.tables",
    "ep.overwriting",
    "ep.git",
    "ep.workloads",
    "ep.settings",
    "ep.interpreter",
    "ep.kernels",
    "ep.transport",
    "ep.backends",
    "ep",  # the public names
    "ep.backends.starter",  # users copy it, so it is written against the public names
    "ep.ranks",
    "ep.plugin",
    "ep.verify",
    "ep.checks.case",
    "ep.checks.drawing",
    "ep.checks.edges",
    "ep.checks.expectation",
    "ep.checks.faults",
    "ep.checks.catalog",
    "ep.checks.on_rank",
    "ep.checks.races",
    "ep.checks",
    "ep.analysis",
    "ep.runner",
    "ep.perf.copies",
    "ep.perf.results",
    "ep.perf.selection",
    "ep.perf.names",
    "ep.perf.gate",
    "ep.perf.importers",
    "ep.perf.history",
    "ep.perf.measure",
    "ep.perf.sides",
    "ep.perf.cause",
    "ep.perf.bisect",
    "ep.perf",
    "ep.timing_entry",
    "ep.coverage",
    "ep.report",
    "ep.perf.test_benchmarks",  # it reports too, and its path is part of its tests' released names
    "ep.cli",
    "ep.__main__",
]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in ROOT.glob("ep/**/*.py")}


def layer_of(name):
    while name not in LAYERS:
        name = name.rpartition(".")[0]
    return LAYERS.index(name)


def imports(path):
    """What the file imports from ep, inside functions and under TYPE_CHECKING too."""
    names = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return [name for name in names if name.partition(".")[0] == "ep"]


def python(script):
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_every_part_has_a_layer_and_every_layer_exists():
    patterns = ("ep/*.py", "ep/*/__init__.py", "ep/checks/*/__init__.py", "ep/perf/*/__init__.py")
    parts = {module_name(path) for pattern in patterns for path in ROOT.glob(pattern)}
    assert parts - set(LAYERS) == set()
    assert set(LAYERS) - set(MODULES) == set()


def test_a_module_imports_only_from_the_layers_below_it():
    upward = [
        f"{module} imports {name}"
        for module, path in MODULES.items()
        for name in imports(path)
        if layer_of(name) > layer_of(module)
    ]
    assert upward == []


def test_no_folder_is_too_large_to_take_in():
    counts = Counter(path.parent for path in MODULES.values() if not path.name.startswith("__"))
    assert {folder: count for folder, count in counts.items() if count > MOST_MODULES_IN_A_FOLDER} == {}


def test_the_oracle_loads_no_backend_and_nothing_touches_cuda_or_the_environment():
    script = (
        "import os, sys, torch; before = dict(os.environ)\n"
        "import ep.verify.oracle\n"
        "print(any(name.startswith(('ep.backends', 'ep.kernels')) for name in sys.modules))\n"
        "import ep.cli.suite, ep.checks.run, ep.perf.measure.bench; ep.Buffer\n"
        "print(torch.cuda.is_initialized(), os.environ != before)"
    )
    assert python(script) == ["False"] * 3


def test_gate_history_import_and_trace_load_without_torch():
    modules = ", ".join(
        f"ep.cli.{name}"
        for name in ("main", "perf.gate", "perf.baseline", "perf.history", "perf.import_command", "trace")
    )
    assert python(f"import sys, {modules}; print('torch' in sys.modules)") == ["False"]
