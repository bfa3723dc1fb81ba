"""The native backend on a changed copy of its kernels. The copy is made from their source, so it follows them."""

import inspect
import linecache
import re
import sys
import threading
from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import ClassVar, NamedTuple

from ep.backends.native import Buffer
from ep.backends.native.kernel_set import KernelSet
from ep.contract.config import Config
from ep.contract.errors import UnavailableError
from ep.contract.group import Group

_PACKAGE = "ep.kernels"
_KERNEL_IMPORT = re.compile(rf"^from {re.escape(_PACKAGE)}\.(?!launch\b|interpreted\b)(\w+) import", re.MULTILINE)
_copying = threading.Lock()


class Edit(NamedTuple):
    """In the kernel function of this name, wherever it lives, replace what a pattern matches."""

    function: str
    pattern: str
    replacement: str

    def apply(self) -> dict[str, str]:
        """The source of each kernel module."""
        sources, count = {}, 0
        for module in iter_modules(import_module(_PACKAGE).__path__):
            source = inspect.getsource(import_module(f"{_PACKAGE}.{module.name}"))
            if body := re.search(rf"^def {self.function}\(.*?(?=\n\n\n|\Z)", source, re.MULTILINE | re.DOTALL):
                changed, count = re.subn(self.pattern, self.replacement, body[0])
                source = source[: body.start()] + changed + source[body.end() :]
            sources[module.name] = source
        if not count:
            raise UnavailableError(f"a seeded fault no longer applies: no kernel {self.function} has {self.pattern!r}")
        return sources


class Mutant(Buffer):
    edit: ClassVar[Edit]

    def __init__(self, group: Group, config: Config) -> None:
        with _copying:
            type(self)._kernel_set = _changed_kernels(type(self).__name__, self.edit)
        super().__init__(group, config)


@cache
def _changed_kernels(name: str, edit: Edit) -> type[KernelSet]:
    sources = edit.apply()

    def copy(module: str) -> ModuleType:
        if (own_name := f"_ep_{name}_{module}") not in sys.modules:
            source = _KERNEL_IMPORT.sub(lambda found: f"from {copy(found[1]).__name__} import", sources[module])
            # Triton reads each kernel's source back by its file name.
            file = f"{own_name}.py"
            linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
            made = sys.modules[own_name] = ModuleType(own_name)
            made.__file__ = file
            exec(compile(source, file, "exec"), vars(made))
        return sys.modules[own_name]

    kernels = {attribute: kernel.fn for attribute, kernel in vars(KernelSet).items() if attribute.endswith("_kernel")}
    copies = {key: getattr(copy(fn.__module__.rpartition(".")[2]), fn.__name__) for key, fn in kernels.items()}
    return type(f"{name}Kernels", (KernelSet,), copies)
