"""Finds a backend's class from its name. Nothing is imported until it is asked for."""

import difflib
import hashlib
import importlib
import importlib.util
import os
import sys
import threading
import traceback
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from ep.backends.hooks import unavailable
from ep.contract.errors import Error, InputError, UnavailableError, UnknownBackendError

ENTRY_POINT_GROUP = "ep.backends"
BUILT_IN = {
    "native": "ep.backends.native:Buffer",
    "reference": "ep.backends.reference:Reference",
    "allgather": "ep.backends.allgather:AllGather",
    "deepep": "ep.backends.libraries.deepep:DeepEP",
    "deepep-v1": "ep.backends.libraries.deepep_v1:DeepEPV1",
    "deepep-v1-latency": "ep.backends.libraries.deepep_v1:DeepEPV1Latency",
    "flashinfer": "ep.backends.libraries.flashinfer:FlashInfer",
    "nccl-ep": "ep.backends.libraries.nccl_ep:NcclEP",
    "nccl-ep-latency": "ep.backends.libraries.nccl_ep:NcclEPLatency",
    "megatron": "ep.backends.libraries.megatron:Megatron",
    "megatron-allgather": "ep.backends.libraries.megatron:MegatronAllGather",
    "megatron-dropping": "ep.backends.libraries.megatron:MegatronDropping",
    "torchtitan": "ep.backends.libraries.torchtitan:TorchTitan",
    "transformers": "ep.backends.libraries.transformers:Transformers",
}
_FORMS = "package.module:Class or path/to/file.py:Class"
_loading = threading.RLock()  # stream ranks are threads, and must not see a half-run file


def names() -> list[str]:
    """The built-in names, then those of installed entry points. A built-in name cannot be taken over."""
    return list(_targets())


def absolute(name: str) -> str:
    """`name` in a form that means the same backend from any working directory, for handing to workers."""
    where, _, attribute = name.rpartition(":")
    return f"{Path(where).expanduser().resolve()}:{attribute}" if where.endswith(".py") else name


def load(name: str) -> type[Any]:
    """The class named by a built-in name, an entry point, `package.module:Class` or `path/to/file.py:Class`.

    A built-in adapter loads without its library: `unavailable` says whether it can run.
    """
    where, _, attribute = _target(name).rpartition(":")
    if not where or not attribute or (where.startswith(".") and not where.endswith(".py")):
        raise InputError(f"backend {name!r} is not of the form {_FORMS}")
    with _loading:
        module = _import(name, where)
    found: Any = module
    for part in attribute.split("."):
        if not hasattr(found, part):
            offered = [key for key, value in vars(module).items() if isinstance(value, type) and not _lacks(value)]
            raise UnknownBackendError(f"{where} has no {attribute!r}; its backends are: {', '.join(offered) or 'none'}")
        found = getattr(found, part)
    if not isinstance(found, type):
        raise InputError(f"backend {name!r} is a {type(found).__name__}, not a class")
    if missing := _lacks(found):
        raise InputError(f"{name} is not a backend: it lacks {', '.join(missing)}")
    return found


def require_available(name: str) -> type[Any]:
    """`load(name)`, or UnavailableError if the backend cannot run on this machine."""
    backend = load(name)
    if reason := unavailable(backend):
        raise UnavailableError(f"backend {name} cannot run here: {reason}")
    return backend


def _targets() -> dict[str, str]:
    installed = {point.name: f"{point.module}:{point.attr or ''}" for point in entry_points(group=ENTRY_POINT_GROUP)}
    return BUILT_IN | {name: installed[name] for name in sorted(installed) if name not in BUILT_IN}


def _target(name: str) -> str:
    if ":" in name:
        return name
    if name in BUILT_IN:  # without the scan of every installed package
        return BUILT_IN[name]
    known = _targets()
    if name in known:
        return known[name]
    if name.endswith(".py"):
        raise InputError(f"name the class as well as the file: {name}:Class")
    close = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    raise UnknownBackendError(f"unknown backend {name!r}.{hint} Give one of {', '.join(known)}, or {_FORMS}")


def _lacks(backend: type) -> list[str]:
    from ep.contract.limits import Limits  # needs torch, which `names` does not

    missing = [f"{call}()" for call in ("dispatch", "combine", "close") if not callable(getattr(backend, call, None))]
    if not isinstance(getattr(backend, "limits", None), Limits):
        missing.append("the class attribute `limits = ep.Limits(...)`")
    return missing


def _import(name: str, where: str) -> ModuleType:
    try:
        if where.endswith(".py"):
            return _import_file(_built_copy(Path(where).expanduser().resolve()))
        if not where.startswith("ep."):
            _search_last(os.getcwd())  # as under `python -m`; the `ep` script leaves it out
        return importlib.import_module(where)
    except (Error, KeyboardInterrupt):
        raise
    except ModuleNotFoundError as error:
        if error.name and f"{where}.".startswith(f"{error.name}."):
            raise UnknownBackendError(f"backend {name}: there is no module {error.name!r}. Give {_FORMS}") from error
        raise UnavailableError(f"backend {name} needs a module that is not installed: {error}") from error
    except BaseException as error:  # sys.exit() and pytest.skip() too
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "importlib" not in frame.filename]
        place = "" if isinstance(error, SyntaxError) else f" ({frames[-1].filename}, line {frames[-1].lineno})"
        raise InputError(f"backend {name} failed to import: {type(error).__name__}: {error}{place}") from error


def _built_copy(path: Path) -> Path:
    """Under `ep suite --build`, the file in the worktree that was built, so that it finds the build's outputs."""
    checkout, tree = os.environ.get("EP_CHECKOUT"), os.environ.get("EP_CANDIDATE_TREE")
    if not checkout or not tree or not path.is_relative_to(checkout):
        return path
    copy = tree / path.relative_to(checkout)
    return copy if copy.is_file() else path


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UnknownBackendError(f"there is no backend file {path}")
    root = path.parent
    parts = [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root != root.parent:  # inside a package: keep its relative imports
        root, parts = root.parent, [root.name, *parts]
    _search_last(str(root))

    # Under its own name if that leads here, so that the user's `import` gets the same classes.
    own_name = ".".join(parts)
    if all(part.isidentifier() for part in parts) and _leads_to(own_name, path):
        return importlib.import_module(own_name)

    private_name = f"_ep_backend_{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
    if private_name not in sys.modules:
        spec = importlib.util.spec_from_file_location(private_name, path)
        assert spec and spec.loader  # true of every .py path
        module = sys.modules[private_name] = importlib.util.module_from_spec(spec)  # dataclasses look it up
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[private_name]
            raise
    return sys.modules[private_name]


def _leads_to(module_name: str, path: Path) -> bool:
    try:
        spec = importlib.util.find_spec(module_name)
    except (ModuleNotFoundError, ValueError):
        return False
    return bool(spec and spec.origin and Path(spec.origin).resolve() == path)


def _search_last(directory: str) -> None:
    """Last, so that a source tree never hides the installed package that holds its compiled extension."""
    if directory not in sys.path:
        sys.path.append(directory)
    importlib.invalidate_caches()
