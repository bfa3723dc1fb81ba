"""The native backend on a changed copy of its kernels. The copy is made from their source, so it follows them."""

import inspect
import linecache
import re
import sys
import threading
from functools import cache
from importlib import import_module
from pkgutil import walk_packages
from types import ModuleType
from typing import ClassVar, NamedTuple

from ep import kernels
from ep.backends.native import Buffer
from ep.backends.native.geometry import Geometry
from ep.backends.native.kernel_set import KERNEL_NAMES, KernelSet
from ep.backends.native.tiles import Machine
from ep.contract.config import Config
from ep.contract.errors import UnavailableError
from ep.contract.group import Group
from ep.kernels import interpreted, launch, replayed

_PACKAGE = kernels.__name__
_KERNEL_IMPORT = re.compile(rf"^from ({re.escape(_PACKAGE)}\.[\w.]+) import", re.MULTILINE)
# These launch kernels and define none, so every copy uses the originals.
_NOT_COPIED = {launch.__name__, interpreted.__name__, replayed.__name__}
_copying = threading.Lock()


class Edit(NamedTuple):
    """In the kernel function of this name, wherever it lives, replace the one match of a pattern."""

    function: str
    pattern: str
    replacement: str

    def apply(self) -> dict[str, str]:
        """The source of each kernel module after the edit, by the module's name."""
        # A function ends at the first two blank lines, or with its file.
        definition = re.compile(rf"^def {self.function}\(.*?(?=\n\n\n|\Z)", re.MULTILINE | re.DOTALL)
        sources, matches = {}, 0
        for name, source in kernel_sources().items():
            sources[name] = source
            if body := definition.search(source):
                changed, count = re.subn(self.pattern, self.replacement, body[0])
                sources[name] = source[: body.start()] + changed + source[body.end() :]
                matches += count
        if matches != 1:
            raise UnavailableError(
                f"a seeded fault no longer applies: the kernel function {self.function} has {self.pattern!r} "
                f"{matches} times, and must have it once"
            )
        return sources


def kernel_sources() -> dict[str, str]:
    """The unchanged source of each kernel module, by the module's name."""
    names = [module.name for module in walk_packages(kernels.__path__, prefix=f"{_PACKAGE}.") if not module.ispkg]
    return {name: inspect.getsource(import_module(name)) for name in names if name not in _NOT_COPIED}


class Mutant(Buffer):
    edit: ClassVar[Edit]
    unchanged: ClassVar[type[KernelSet]] = KernelSet

    def __init__(self, group: Group, config: Config) -> None:
        with _copying:
            changed = _changed_kernels(type(self).__name__, self.edit, self.unchanged)  # type: ignore[arg-type]
            type(self)._kernel_set = changed
        super().__init__(group, config)


class _UnchainedKernels(KernelSet):
    def __init__(self, config: Config, geometry: Geometry, machine: Machine, device_index: int | None) -> None:
        geometry.chained = False  # each kernel set has a geometry of its own
        super().__init__(config, geometry, machine, device_index)


class UnchainedMutant(Mutant):
    """It sends a row for each slot. A chain through misplaced rows would end wherever stale memory sent it."""

    unchanged = _UnchainedKernels


@cache
def _changed_kernels(name: str, edit: Edit, unchanged: type[KernelSet] = KernelSet) -> type[KernelSet]:
    """A kernel set that takes every kernel from a copy of its module. `name` tells this copy from others."""
    sources = edit.apply()
    copies = {}
    for attribute in KERNEL_NAMES:
        function = getattr(KernelSet, attribute).fn
        module = _load_copy(name, function.__module__, sources)
        copies[attribute] = getattr(module, function.__name__)
    return type(f"{name}Kernels", (unchanged,), copies)


def _load_copy(name: str, module: str, sources: dict[str, str]) -> ModuleType:
    """Run `module` from `sources`, with its imports of other kernel modules turned to their copies."""
    if module in _NOT_COPIED:
        return sys.modules[module]
    copy_name = f"{module}_of_{name}"
    if copy_name in sys.modules:
        return sys.modules[copy_name]

    def import_copy(found: re.Match[str]) -> str:
        return f"from {_load_copy(name, found[1], sources).__name__} import"

    source = _KERNEL_IMPORT.sub(import_copy, sources[module])
    copy = sys.modules[copy_name] = ModuleType(copy_name)
    # Triton reads each kernel's source back by its file name.
    copy.__file__ = file = f"{copy_name}.py"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), vars(copy))
    return copy
