"""The known-faults file: open bugs that a team has accepted for now, each with its reason."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from ep.backends import absolute, load
from ep.backends.hooks import installed_library
from ep.checks.catalog.selection import every_check, matches
from ep.checks.edges import EDGE_NAMES
from ep.contract.errors import InputError
from ep.files import read_toml
from ep.schema import decode
from ep.settings import Settings

VERSION = 1


@dataclass(frozen=True, kw_only=True)
class KnownFault:
    check: str  # a name, its leading parts, or a glob
    reason: str
    backend: str | None = None  # default: whichever is checked
    placement: str | None = None
    library: str | None = None  # a glob for a built-in adapter's library and version, such as "FlashInfer 0.6.*"
    message: str = ""  # a failure without this text is another fault
    avoid: tuple[str, ...] = ()  # edges that the other checks leave out


def read_known_faults(settings: Settings) -> list[KnownFault]:
    """The entries that apply to this backend, placement and installed library."""
    path = settings.known_faults
    if path is None:
        return []
    document = read_toml(path)
    version, entries = document.pop("version", 1), document.pop("fault", [])
    if type(version) is not int or not 1 <= version <= VERSION:
        raise InputError(f"{path} is of version {version!r}, and this ep reads up to {VERSION}")
    if document or not isinstance(entries, list):
        found = next(iter(document), "[fault]")
        raise InputError(f"{path}: each entry starts with [[fault]], but found {found!r}")
    names = [check.name for check in every_check(settings)]
    faults = [_entry(entry, f"{path}, fault {number}", names) for number, entry in enumerate(entries, 1)]
    return [fault for fault in faults if _applies(fault, settings, path.parent)]


def _entry(entry: object, source: str, names: list[str]) -> KnownFault:
    fault = decode(KnownFault, entry, source, refuse_unknown="key")
    if not fault.reason.strip():
        raise InputError(f"{source}: the reason is empty")
    if not any(matches(name, fault.check) for name in (*names, "routing-file/*")):
        raise InputError(f"{source}: no check matches {fault.check!r}; `ep check --list --tier nightly` names them")
    if unknown := set(fault.avoid) - EDGE_NAMES:
        raise InputError(f"{source}: {min(unknown)!r} is not an edge. They are: {', '.join(sorted(EDGE_NAMES))}")
    return fault


def _applies(fault: KnownFault, settings: Settings, folder: Path) -> bool:
    backend = fault.backend or "*"
    if backend.rpartition(":")[0].endswith(".py"):
        backend = absolute(str(folder / backend))
    same_backend = backend == settings.backend or fnmatchcase(settings.backend, backend)
    if not same_backend or fault.placement not in (None, settings.placement):
        return False
    return fault.library is None or fnmatchcase(installed_library(load(settings.backend)), fault.library)
