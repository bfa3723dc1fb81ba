"""Stored baselines: DIR/<runner key>/<backend>.json beside DIR/tolerances.toml, on disk or in a git commit."""

import subprocess
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from urllib.parse import quote

from ep.contract.errors import InputError
from ep.contract.stored import MAX_BYTES, decode, parse_document, read_bytes, write_document
from ep.perf import tolerances as tolerances_file
from ep.perf.results import Key, Measurement, validate_measurements
from ep.perf.tolerances import Tolerances, parse_tolerances

FORMAT = "ep-baseline"
VERSION = 1
_GIT_TIMEOUT_S = 60


@dataclass(frozen=True, kw_only=True)
class Acceptance:
    """Someone's decision to let a case be slower."""

    reason: str
    date: str
    from_us: float | None  # None if the case had no stored baseline
    to_us: float


@dataclass(frozen=True, kw_only=True)
class Retirement:
    """Someone's decision to stop gating a case."""

    backend: str
    case: str
    reason: str
    date: str


@dataclass(kw_only=True)
class Baseline(Measurement):
    date: str
    commit: str | None = None
    software: dict[str, str] = field(default_factory=dict)
    accepted: Acceptance | None = None  # the latest; git holds the earlier ones


@dataclass(kw_only=True)
class _File:
    runner: str
    backend: str
    cases: list[Baseline]
    retired: list[Retirement] = field(default_factory=list)


@dataclass(kw_only=True)
class Store:
    """What one copy of the baselines folder holds for one runner key."""

    baselines: dict[Key, Baseline] = field(default_factory=dict)
    retired: dict[Key, Retirement] = field(default_factory=dict)
    tolerances: Tolerances = field(default_factory=Tolerances)


def read_baselines(directory: Path | str, runner: str) -> dict[Key, Baseline]:
    return read_store(directory, runner).baselines


def read_store(directory: Path | str, runner: str) -> Store:
    """A folder that is not there holds no baselines."""
    directory = Path(directory)
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is not a folder: give the one that holds a folder for each runner key")
    store = Store()
    for path in (directory / tolerances_file.FILE_NAME, *sorted((directory / _file_name(runner)).glob("*.json"))):
        if path.exists():
            _add_file(store, runner, path.name, read_bytes(path), path)
    return store


def read_store_at(ref: str, directory: Path | str, runner: str) -> Store:
    """The copy of `directory` in the git commit `ref`."""
    # git runs above the folder, because the change under test may have deleted it or made it a link.
    directory = Path(directory).absolute()
    parent = next(folder for folder in directory.parents if folder.is_dir())
    inside = directory.relative_to(parent)
    commit = _git(parent, ref, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").decode().strip()
    wanted = f"{inside / tolerances_file.FILE_NAME}", f"{inside / _file_name(runner)}/"
    store = Store()
    for line in _git(parent, ref, "ls-tree", "-z", "--long", commit, "--", *wanted).split(b"\0")[:-1]:
        details, _, name = line.decode(errors="replace").partition("\t")
        _, kind, blob, size = details.split()
        if kind == "blob" and (name.endswith(".json") or name == wanted[0]):
            if int(size) > MAX_BYTES:
                raise InputError(f"{ref}:{name} is larger than the limit of {MAX_BYTES // 2**20} MiB")
            _add_file(store, runner, Path(name).name, _git(parent, ref, "cat-file", "blob", blob), f"{ref}:{name}")
    return store


def write_backend(store: Store, directory: Path | str, runner: str, backend: str) -> Path:
    """Replace one backend's file. Cases are sorted, so that a diff shows only what changed."""
    cases = [
        # median_us is for whoever reads the diff; the gate uses the launches.
        {"case": baseline.case, "median_us": float(f"{median(baseline.launches_us):.6g}")}
        | {name: value for name, value in asdict(baseline).items() if value is not None}
        for key, baseline in sorted(store.baselines.items())
        if key[0] == backend
    ]
    retired = [asdict(entry) for key, entry in sorted(store.retired.items()) if key[0] == backend]
    path = Path(directory, _file_name(runner), f"{_file_name(backend)}.json")
    write_document(path, FORMAT, VERSION, {"runner": runner, "backend": backend, "cases": cases, "retired": retired})
    return path


def _file_name(name: str) -> str:
    """A backend may be called path/to/file.py:Class, and no name may lead out of the folder."""
    quoted = quote(name, safe="+=,@")
    return "%2E" + quoted[1:] if quoted.startswith(".") else quoted


def _add_file(store: Store, runner: str, name: str, data: bytes, source: object) -> None:
    if name == tolerances_file.FILE_NAME:
        store.tolerances = parse_tolerances(data, source)
        return
    content = decode(_File, parse_document(data, source, FORMAT, VERSION), source)
    if content.runner != runner:
        raise InputError(f"{source} was measured on runner {content.runner!r}, but lies in the folder of {runner!r}")
    backends = {content.backend, *(case.backend for case in content.cases), *(case.backend for case in content.retired)}
    if {f"{_file_name(backend)}.json" for backend in backends} != {name}:
        raise InputError(f"{source} must hold only the backend it is named for, but holds {sorted(backends)}")
    try:
        validate_measurements(content.cases)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    store.baselines.update((baseline.key, baseline) for baseline in content.cases)
    store.retired.update(((entry.backend, entry.case), entry) for entry in content.retired)


def _git(folder: Path, ref: str, *arguments: str) -> bytes:
    command = ["git", "--literal-pathspecs", "-C", str(folder), *arguments]
    try:
        return subprocess.run(command, capture_output=True, check=True, timeout=_GIT_TIMEOUT_S).stdout
    except subprocess.CalledProcessError as error:
        detail = error.stderr.decode(errors="replace").strip()
        raise InputError(f"cannot read the baselines at {ref!r}; is that commit fetched? git said: {detail}") from None
    except (subprocess.TimeoutExpired, OSError) as error:
        raise InputError(f"cannot read the baselines at {ref!r}: {error}") from None
