"""A backend's name in results, and the folder of its baselines. Neither depends on the working directory."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from ep.contract.errors import InputError
from ep.settings import project_table

BASELINES_FOLDER = "perf_baselines"


def default_baselines() -> Path:
    """The nearest perf_baselines from here up to the project's root; if there is none, the one to make at that root."""
    here = Path.cwd()
    root = _project_root(here) or here
    folders = [folder for folder in (here, *here.parents) if folder.is_relative_to(root)]
    home = next((folder for folder in folders if (folder / BASELINES_FOLDER).is_dir()), root)
    return Path(os.path.relpath(home / BASELINES_FOLDER))


def split_file_backend(backend: str) -> tuple[Path, str] | None:
    """The real path and the class of `path/to/file.py:Class`. None for any other form."""
    where, _, class_name = backend.rpartition(":")
    return (Path(where).expanduser().resolve(), class_name) if where.endswith(".py") else None


def backend_name(backend: str, baselines: Path | None = None) -> str:
    """A file is named from the root of its project, unless `baselines` already holds it under another spelling."""
    parts = split_file_backend(backend)
    if parts is None:
        return backend
    file, class_name = parts
    root = _project_root(file.parent) or _common_folder(file)
    usual = file.relative_to(root) if root else file
    baselines = baselines or default_baselines()

    # The first release named a file from whichever folder it ran in, or in full if the file lay outside that.
    for spelling in (usual, *(file.relative_to(folder) for folder in file.parents), file):
        meant = [folder / spelling for folder in (root, baselines.parent) if folder]
        names_another = any(path.exists() and path.resolve() != file for path in meant)
        if not names_another and _is_stored(f"{spelling}:{class_name}", baselines):
            return f"{spelling}:{class_name}"
    return f"{usual}:{class_name}"


def backend_option(name: str) -> str:
    """What to give `--backend` in the working directory, for the backend that has this name in results."""
    where, _, class_name = name.rpartition(":")
    root = _project_root(Path.cwd())
    if not where.endswith(".py") or root is None or os.path.isabs(where) or not os.path.isfile(root / where):
        return name
    return f"{os.path.relpath(root / where)}:{class_name}"


def path_from_here(backend: str, checkout: Path) -> str:
    """A backend in a file of the checkout, named so that each worktree finds its own copy."""
    parts = split_file_backend(backend)
    if parts is None or not parts[0].is_relative_to(checkout):
        return backend
    return f"{os.path.relpath(parts[0])}:{parts[1]}"


def file_name(name: str) -> str:
    """A backend may be called path/to/file.py:Class, and no name may lead out of the folder."""
    quoted = quote(name, safe="+=,@")
    return "%2E" + quoted[1:] if quoted.startswith(".") else quoted


def _is_stored(name: str, baselines: Path) -> bool:
    return any(path.name == f"{file_name(name)}.json" for path in baselines.glob("*/*.json"))


def _project_root(start: Path) -> Path | None:
    """The nearest folder with [tool.ep]; or else with a repository; or else with a pyproject.toml."""
    marks: list[Callable[[Path], bool]] = [
        _has_settings,
        lambda folder: (folder / ".git").exists(),
        lambda folder: (folder / "pyproject.toml").is_file(),
    ]
    for is_marked in marks:
        for folder in (start, *start.parents):
            if is_marked(folder):
                return folder
    return None


def _has_settings(folder: Path) -> bool:
    with suppress(InputError):  # another project's file, which this run does not use
        return (folder / "pyproject.toml").is_file() and bool(project_table(folder)[1])
    return False


def _common_folder(file: Path) -> Path | None:
    """For a file in no project: the folder that holds both it and the working directory."""
    common = Path(os.path.commonpath([file.parent, Path.cwd()]))
    return None if common == common.parent else common
