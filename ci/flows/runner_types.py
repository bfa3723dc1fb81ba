"""The runner matrix file."""

import difflib
import re
import tomllib
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, get_origin

from flows.commands import FlowError

VERSION = 1
MAX_BYTES = 1 << 20
MAX_TYPES = 256  # the size of GitHub's largest matrix
LAUNCHERS = ("local", "torchrun", "slurm")
_KEY = re.compile(r"[a-z0-9-]+_(\d{1,4})x(\d{1,3})(?:_nvlink|_pcie)?(?:_([a-z0-9]+))?_(processes|streams|gpus)")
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
    hosts: list[str] = field(default_factory=list)
    slurm_options: list[str] = field(default_factory=list)
    image: str = ""
    env: dict[str, str] = field(default_factory=dict)

    def suite_options(self) -> list[str]:
        placement = self.key.rpartition("_")[2]
        options = [f"--runner={self.key}", f"--placement={placement}"]
        if placement == "gpus" or self.nodes > 1:
            per_node = self.gpus_per_node if placement == "gpus" else 2
            options += [f"--ranks={self.nodes * per_node}", f"--ranks-per-node={per_node}"]
        return options


def one_machine(key: str, provisional: bool) -> RunnerType:
    """The type of the machine that this runs on, for a caller with no matrix file."""
    nodes, gpus, _ = _hardware(key) or (1, 0, "none")
    if nodes > 1:
        raise FlowError(f"{key} has several nodes: describe them in a runners file, and name that entry as the type")
    return RunnerType(name=key, labels=[], key=key, gpus_per_node=gpus, provisional=provisional)


def read_types(path: Path) -> dict[str, RunnerType]:
    with path.open("rb") as file:
        return parse_types(file.read(MAX_BYTES + 1), str(path))


def parse_types(data: bytes, source: str) -> dict[str, RunnerType]:
    if len(data) > MAX_BYTES:
        raise FlowError(f"{source} is larger than the limit of 1 MiB")
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise FlowError(f"{source} is not TOML in UTF-8: {error}") from None
    if document.pop("version", None) != VERSION:
        raise FlowError(f"{source} must start with version = {VERSION}")
    tables = document.pop("runner", None)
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
    return types


def find_type(path: Path, name: str) -> RunnerType:
    types = read_types(path)
    if name not in types:
        raise FlowError(f"{path} has no runner type {name!r}; it has {', '.join(types)}")
    return types[name]


def _build(name: str, table: Any) -> RunnerType:
    # The name goes into branch, artifact and cache names.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name) or not isinstance(table, dict):
        raise FlowError("a type is a table, and its name has up to 64 letters, digits, - and _")
    known = {entry.name: entry for entry in fields(RunnerType) if entry.name != "name"}
    for key, value in table.items():
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            raise FlowError(f"{key!r} is not a field; " + (f"did you mean {close[0]}?" if close else ", ".join(known)))
        kind: Any = get_origin(known[key].type) or known[key].type
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
        if type(value) is not kind or not all(isinstance(item, str) for item in items):
            raise FlowError(f"{key} must be {_NOUNS[kind]}, got {value!r:.60}")
    for key, entry in known.items():
        if entry.default is entry.default_factory is MISSING and not table.get(key):
            raise FlowError(f"{key} is missing")
    runner = RunnerType(name=name, **table)
    _check(runner)
    return runner


def _check(runner: RunnerType) -> None:
    stated = (runner.nodes, runner.gpus_per_node, runner.nic)
    wanted = _hardware(runner.key) or (runner.nodes, 0, runner.nic)
    for name, given, named in zip(("nodes", "gpus_per_node", "nic"), stated, wanted, strict=True):
        # One node's NIC carries no token, so the key leaves it out.
        if given != named and (name != "nic" or runner.nodes > 1):
            raise FlowError(f"{name} is {given!r}, but the key {runner.key} says {named!r}")
    if runner.launcher not in LAUNCHERS:
        raise FlowError(f"the launcher must be one of {', '.join(LAUNCHERS)}, not {runner.launcher!r}")
    if runner.nodes < 1 or not 1 <= runner.timeout_minutes <= 1200:
        raise FlowError("nodes must be 1 or more, and timeout_minutes from 1 to 1200")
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


def _hardware(key: str) -> tuple[int, int, str] | None:
    """The nodes, GPUs a node and NIC that a key names; None for "cpu"."""
    if key == "cpu":
        return None
    if not (match := _KEY.fullmatch(key)):
        raise FlowError(f"{key!r} is not a runner key such as h100-80gb-hbm3_1x8_nvlink_gpus: ep doctor prints it")
    return int(match[1]), int(match[2]), match[3] or "none"
