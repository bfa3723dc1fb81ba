"""The native backend on a changed copy of its kernels. The copy is made from their source, so it follows them."""

import inspect
import linecache
import re
import sys
import threading
from functools import cache
from importlib import import_module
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
    """Inside one function of one kernel module, replace what a pattern matches."""

    module: str
    function: str
    pattern: str
    replacement: str

    def apply(self, source: str) -> str:
        body = re.search(rf"^def {self.function}\(.*?(?=\n\n\n|\Z)", source, re.MULTILINE | re.DOTALL)
        changed, count = re.subn(self.pattern, self.replacement, body[0]) if body else ("", 0)
        if not body or not count:
            raise UnavailableError(
                f"a seeded fault no longer applies: {_PACKAGE}.{self.module}.{self.function} has no {self.pattern!r}"
            )
        return source[: body.start()] + changed + source[body.end() :]


def source_of(module: str) -> str:
    return inspect.getsource(import_module(f"{_PACKAGE}.{module}"))


class Mutant(Buffer):
    edit: ClassVar[Edit]

    def __init__(self, group: Group, config: Config) -> None:
        with _copying:
            type(self)._kernel_set = _changed_kernels(type(self).__name__, self.edit)
        super().__init__(group, config)


@cache
def _changed_kernels(name: str, edit: Edit) -> type[KernelSet]:
    def copy(module: str) -> ModuleType:
        if (own_name := f"_ep_{name}_{module}") not in sys.modules:
            source = edit.apply(source_of(module)) if module == edit.module else source_of(module)
            source = _KERNEL_IMPORT.sub(lambda found: f"from {copy(found[1]).__name__} import", source)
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
