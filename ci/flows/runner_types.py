"""The runner matrix file."""

import difflib
import re
import tomllib
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from ep.contract.errors import InputError
from ep.contract.runner_key import RunnerKey, parse_runner_key
from flows.commands import FlowError

VERSION = 1
MAX_BYTES = 1 << 20
MAX_TYPES = 256  # the size of GitHub's largest matrix
LAUNCHERS = ("local", "torchrun", "slurm")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")  # it goes into branch, artifact and cache names
_HOSTED_LABEL = re.compile(r"ubuntu-(latest|\d\d\.\d\d)(-arm)?")
_NOUNS = {str: "text", int: "a whole number", bool: "true or false", list: "a list of text", dict: "a table of text"}


@dataclass(frozen=True, kw_only=True)
class RunnerType:
    name: str
    labels: list[str]
    key: str
    nodes: int = 1
    gpus_per_node: int = 1
    nic: str = "none"
    launcher: str = "local"
    enabled: bool = True
    provisional: bool = False
    timeout_minutes: int = 60
    pickup_minutes: int = 5
    bisect_minutes: int = 30
    hosts: list[str] = field(default_factory=list)
    slurm_options: list[str] = field(default_factory=list)
    image: str = ""
    env: dict[str, str] = field(default_factory=dict)

    @property
    def self_hosted(self) -> bool:
        return bool(self.gpus_per_node) or not all(map(_HOSTED_LABEL.fullmatch, self.labels))

    def suite_options(self) -> list[str]:
        placement = _parse_key(self.key).placement
        options = [f"--runner={self.key}", f"--placement={placement}"]
        if placement == "gpus" or self.nodes > 1:
            per_node = self.gpus_per_node if placement == "gpus" else 2
            options += [f"--ranks={self.nodes * per_node}", f"--ranks-per-node={per_node}"]
        return options


@dataclass(frozen=True, kw_only=True)
class RunnersFile:
    types: dict[str, RunnerType]
    accepted: dict[str, str]  # by a type's name, why it stopped running or gating

    @property
    def enabled(self) -> list[RunnerType]:
        return [runner for runner in self.types.values() if runner.enabled]


def one_machine(key: str, provisional: bool) -> RunnerType:
    """The type of the machine that this runs on, for a caller with no matrix file."""
    parsed = _parse_key(key)
    if parsed.nodes > 1:
        raise FlowError(f"{key} has several nodes: describe them in a runners file, and name that entry as the type")
    return RunnerType(name=key, labels=[], key=key, gpus_per_node=parsed.gpus_per_node, provisional=provisional)


def read_types(path: Path) -> dict[str, RunnerType]:
    return read_file(path).types


def read_file(path: Path) -> RunnersFile:
    with path.open("rb") as file:
        return parse_file(file.read(MAX_BYTES + 1), str(path))


def parse_types(data: bytes, source: str) -> dict[str, RunnerType]:
    return parse_file(data, source).types


def parse_file(data: bytes, source: str) -> RunnersFile:
    if len(data) > MAX_BYTES:
        raise FlowError(f"{source} is larger than the limit of 1 MiB")
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FlowError(f"{source} is not TOML in UTF-8: {error}") from None
    if document.pop("version", None) != VERSION:
        raise FlowError(f"{source} must start with version = {VERSION}")
    tables = document.pop("runner", None)
    accepted = document.pop("accepted", {})
    if not isinstance(accepted, dict) or not all(isinstance(reason, str) for reason in accepted.values()):
        raise FlowError(f'{source}: [accepted] holds lines of the form NAME = "reason"')
    if document:
        raise FlowError(f"{source} has the unknown entry {next(iter(document))!r}: a type is a table [runner.NAME]")
    if not isinstance(tables, dict) or not 1 <= len(tables) <= MAX_TYPES:
        raise FlowError(f"{source} must have 1 to {MAX_TYPES} tables named [runner.NAME]")
    types = {}
    for name, table in tables.items():
        try:
            types[name] = _build(name, table)
        except FlowError as error:
            raise FlowError(f"{source}, [runner.{name}]: {error}") from None
    return RunnersFile(types=types, accepted=accepted)


def find_type(path: Path, name: str) -> RunnerType:
    types = read_types(path)
    if name not in types:
        raise FlowError(f"{path} has no runner type {name!r}; it has {', '.join(types)}")
    return types[name]


def _build(name: str, table: Any) -> RunnerType:
    if not _NAME.fullmatch(name) or not isinstance(table, dict):
        raise FlowError("a type is a table, and its name has up to 64 letters, digits, - and _")
    known = {entry.name: entry for entry in fields(RunnerType) if entry.name != "name"}
    for key, value in table.items():
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            raise FlowError(f"{key!r} is not a field; " + (f"did you mean {close[0]}?" if close else ", ".join(known)))
        kind: Any = get_origin(known[key].type) or known[key].type
        if type(value) is not kind or not _holds_only_text(value):
            raise FlowError(f"{key} must be {_NOUNS[kind]}, got {value!r:.60}")
    for key, entry in known.items():
        required = entry.default is MISSING and entry.default_factory is MISSING
        if required and not table.get(key):
            raise FlowError(f"{key} is missing")
    runner = RunnerType(name=name, **table)
    _check(runner)
    return runner


def _holds_only_text(value: object) -> bool:
    """False for a list or a table with anything but text in it."""
    if isinstance(value, dict):
        value = list(value.values())
    return not isinstance(value, list) or all(isinstance(item, str) for item in value)


def _check(runner: RunnerType) -> None:
    stated = (runner.nodes, runner.gpus_per_node, runner.nic)
    parsed = _parse_key(runner.key)
    if parsed.gpus_per_node:
        wanted = (parsed.nodes, parsed.gpus_per_node, parsed.nic or "none")
    else:  # the key "cpu" fits any number of nodes
        wanted = (runner.nodes, 0, runner.nic)
    for name, given, named in zip(("nodes", "gpus_per_node", "nic"), stated, wanted, strict=True):
        # One node's NIC carries no token, so the key leaves it out.
        if given != named and (name != "nic" or runner.nodes > 1):
            raise FlowError(f"{name} is {given!r}, but the key {runner.key} says {named!r}")
    if runner.launcher not in LAUNCHERS:
        raise FlowError(f"the launcher must be one of {', '.join(LAUNCHERS)}, not {runner.launcher!r}")
    if runner.nodes < 1 or not 1 <= runner.timeout_minutes <= 1200:
        raise FlowError("nodes must be 1 or more, and timeout_minutes from 1 to 1200")
    if not 0 <= runner.pickup_minutes <= 300:
        raise FlowError("pickup_minutes must be from 0 to 300")
    if runner.bisect_minutes < 0:
        raise FlowError("bisect_minutes must be 0 or more")
    if runner.launcher == "local" and runner.nodes > 1:
        raise FlowError("several nodes need the torchrun or the slurm launcher")
    for name, launcher in (("hosts", "torchrun"), ("slurm_options", "slurm"), ("image", "slurm")):
        if getattr(runner, name) and runner.launcher != launcher:
            raise FlowError(f"only the {launcher} launcher uses {name}")
    if runner.launcher == "torchrun" and len(runner.hosts) != runner.nodes:
        raise FlowError(f"hosts must name all {runner.nodes} nodes, this machine first")
    for what, names, pattern in (("host", runner.hosts, r"\w[\w.:-]*"), ("variable", runner.env, r"[A-Za-z_]\w*")):
        if bad := [name for name in names if not re.fullmatch(pattern, name, re.ASCII)]:
            raise FlowError(f"{bad[0]!r} is not a {what} name")


def _parse_key(key: str) -> RunnerKey:
    try:
        return parse_runner_key(key)
    except InputError as error:
        raise FlowError(str(error)) from None
