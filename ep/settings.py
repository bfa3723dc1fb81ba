"""What to check, where and how hard: given as options, or under [tool.ep] in pyproject.toml."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, with_config

from ep.contract.errors import InputError
from ep.files import read_toml
from ep.schema import HYPHENATED_KEYS, FilePath, Text, Wanted, decode, one_of
from ep.workloads.table import WorkloadTable

Count = Annotated[int, Field(ge=1, lt=2**63), Wanted("a whole number from 1")]
Seed = Annotated[int, Field(ge=0, lt=2**63), Wanted("a whole number from 0")]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), Wanted("a positive number of seconds")]

_FOUND_BESIDE = {"regressions": "ep-regressions", "known_faults": "ep-known-faults.toml"}


_MOST_PATTERNS = 16
_OneOrMore = Annotated[str | tuple[str, ...], Wanted("text or a list of texts")]


@dataclass(frozen=True, kw_only=True)
class ImportMapping:
    """A table of [tool.ep.mappings]: how `ep import` reads a format of the user's own. docs/import.md has the keys."""

    time: Annotated[str | dict[str, str], Wanted("a column, or a table of case names and columns")]
    unit: Annotated[str, one_of("ns", "us", "ms", "s", "gb/s")]
    case: Text | None = None
    sweep: _OneOrMore = ()
    launch: Text | None = None
    rank: Text | None = None
    bytes: Text | None = None
    pattern: _OneOrMore = ()

    def __post_init__(self) -> None:
        if not self.time:
            raise ValueError("time names no column")
        if len(self.patterns) > _MOST_PATTERNS:
            raise ValueError(f"it has more than {_MOST_PATTERNS} patterns")
        for pattern in self.patterns:
            try:
                re.compile(pattern)
            except (re.error, OverflowError, RecursionError) as error:
                raise ValueError(f"{pattern[:80]!r} is not a regular expression: {error}") from None

    @property
    def times(self) -> dict[str, str]:
        """The columns of times, each under its part of the case's name."""
        if isinstance(self.time, dict):
            return self.time
        return {"" if self.case else self.time: self.time}

    @property
    def swept(self) -> tuple[str, ...]:
        return (self.sweep,) if isinstance(self.sweep, str) else self.sweep

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.pattern,) if isinstance(self.pattern, str) else self.pattern


@with_config(HYPHENATED_KEYS)
@dataclass(frozen=True, kw_only=True)
class Options:
    """What a user can set, and what each setting takes. docs/pytest.md describes them.

    A nested table is a field whose type is another dataclass, or a dict of them.
    """

    backend: Text = "native" if find_spec("triton") else "reference"
    ranks: Count = 0
    ranks_per_node: Count | None = None
    ranks_per_domain: Count | None = None
    placement: Annotated[str, one_of("cpu", "processes", "streams", "gpus")] = ""
    tier: Annotated[str, one_of("smoke", "pr", "nightly")] = "pr"
    seed: Seed = 0
    out: FilePath = Path("ep-out")
    routing: FilePath | None = None
    regressions: FilePath | None = None
    known_faults: FilePath | None = None
    timeout: Seconds | None = None
    budget: Seconds | None = None
    only: Annotated[tuple[str, ...], Wanted("a list of check names")] = ()
    runner: Text | None = None
    baselines: FilePath | None = None
    workloads: dict[str, WorkloadTable] = field(default_factory=dict)
    mappings: dict[str, ImportMapping] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """The options of one run. `resolve_settings` fills in the placement and the ranks."""

    warnings: tuple[str, ...] = ()
    """Not a setting: what `resolve_settings` found that the run was given and does not use."""


def project_table(start: Path) -> tuple[Path, dict[str, Any]]:
    """The folder of the nearest pyproject.toml, and its [tool.ep]."""
    for folder in (start, *start.parents):
        if (path := folder / "pyproject.toml").is_file():
            return folder, ep_table(read_toml(path), path)
    return start, {}


def ep_table(pyproject: dict[str, Any], source: object) -> dict[str, Any]:
    tool = pyproject.get("tool", {})
    table = tool.get("ep", {}) if isinstance(tool, dict) else {}
    if not isinstance(table, dict):
        raise InputError(f"{source}: tool.ep must be a table")
    return table


def project_settings(start: Path, keys: Collection[str]) -> Settings:
    """Only these keys of [tool.ep], for a command that a mistake in the others does not concern."""
    folder, table = project_table(start.absolute())
    wanted = {key: value for key, value in table.items() if key in keys}
    return Settings(**_checked(wanted, source=f"{folder / 'pyproject.toml'}, [tool.ep]", folder=folder))


def project_workloads(start: Path) -> dict[str, WorkloadTable]:
    return project_settings(start, ["workloads"]).workloads


def load_settings(start: Path | None = None, **given: Any) -> Settings:
    """The options that are not None, over [tool.ep] of the project that `start` (default: here) lies in."""
    folder, table = project_table((start or Path.cwd()).absolute())
    values: dict[str, Any] = {key: folder / name for key, name in _FOUND_BESIDE.items() if (folder / name).exists()}
    values |= _checked(table, source=f"{folder / 'pyproject.toml'}, [tool.ep]", folder=folder)
    options = {name: value for name, value in given.items() if value not in (None, [], ())}
    # A path needs no check, and may hold bytes that are not text.
    paths = {name: value.expanduser() for name, value in options.items() if isinstance(value, Path)}
    others = {name: value for name, value in options.items() if name not in paths}
    values |= paths | _checked(others, source="the options", folder=Path())
    if "regressions" in values and not values["regressions"].is_dir():
        raise InputError(f"there is no folder of saved cases {values['regressions']}")
    return Settings(**values)


def _checked(table: dict[str, Any], *, source: str, folder: Path) -> dict[str, Any]:
    """The settings that `table` names, by their field names, with its paths starting from `folder`."""
    table = {key.replace("_", "-"): value for key, value in table.items()}
    if isinstance(table.get("only"), str):
        table["only"] = [table["only"]]
    _refuse_misplaced_workloads(table.get("workloads"), source)
    options = decode(Options, table, source, refuse_unknown="setting", folder=folder)
    names = [key.replace("-", "_") for key in table]
    values = {name: getattr(options, name) for name in names}
    file, _, class_name = options.backend.rpartition(":")
    if file.endswith(".py"):
        values["backend"] = f"{folder / Path(file).expanduser()}:{class_name}"
    return values


def _refuse_misplaced_workloads(workloads: object, source: str) -> None:
    """Mistakes in a table's heading, which would otherwise be reported as strange keys."""
    if workloads is None:
        return
    if not isinstance(workloads, dict) or not all(isinstance(table, dict) for table in workloads.values()):
        raise InputError(f"{source}: each workload is a table of its own, as in [tool.ep.workloads.NAME]")
    for name, table in workloads.items():
        if rest := next((key for key, value in table.items() if isinstance(value, dict)), None):
            raise InputError(f'{source}: a name with a dot needs quotes, as in [tool.ep.workloads."{name}.{rest}"]')
