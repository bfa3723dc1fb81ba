"""Whether a library is installed in a version that its adapter can drive."""

import sys
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType

import torch


@dataclass(frozen=True)
class Api:
    """One form of a library's interface that an adapter drives.

    It is recognised by a name that it defines and not by a version number, so that forks and source builds count.
    """

    module: str
    attribute: str
    """A name in the module, or a dotted path from there."""
    versions: str
    """The releases that have it, in words: "2.0 and 2.1"."""

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


@dataclass(frozen=True, kw_only=True)
class Library:
    name: str
    apis: tuple[Api, ...]
    """The first that is installed is used."""
    install: str
    """How to get it: "pip install ..."."""
    least_capability: int | None = None
    """The major compute capability that it needs, or None if it runs without a GPU."""
    subpackage: str | None = None
    """The one that has the version, if several projects share the package: "megatron.core"."""
    distribution: str | None = None
    """In its place, the pip package that has the version."""

    def unavailable(self) -> str | None:
        """Why the adapter cannot run here, or None."""
        if not self._installed_apis():
            return f"{self.apis[0].package} is not installed: {self.install}"
        try:
            return self.misfit() or self._why_no_gpu()
        except Exception as error:  # a compiled extension fails in many ways, and often just for lack of a GPU
            failure = f"{type(error).__name__}: {error}"
            return self._why_no_gpu() or f"{self.name} is installed but fails to import: {failure}"

    def misfit(self) -> str | None:
        """Why the adapter cannot drive the installed version, or None. It raises what importing the library raises."""
        installed = self._installed_apis()
        if not installed or self.api() is not None:
            return None
        drives = "; ".join(dict.fromkeys(f"{api.versions}, with {api.module}.{api.attribute}" for api in self.apis))
        found = f"{self.name} {self._version(installed[0])}"
        return f"{found} is installed, but this adapter drives only {self.name} {drives}"

    def api(self) -> Api | None:
        """The form that is installed."""
        for api in self._installed_apis():
            if _defines(_module_if_present(api.module), api.attribute):
                return api
        return None

    def describe(self) -> str:
        """Its name and installed version, for reports."""
        api = self.api() or self.apis[0]
        return f"{self.name} {self._version(api)}"

    def _version(self, api: Api) -> str:
        if self.distribution is None:
            return version_of(self.subpackage or api.package)
        try:
            return metadata.version(self.distribution)
        except metadata.PackageNotFoundError:
            return f"without the package {self.distribution}"

    def _installed_apis(self) -> list[Api]:
        return [api for api in self.apis if _is_installed(api.package)]

    def _why_no_gpu(self) -> str | None:
        if self.least_capability is None:
            return None
        if not torch.cuda.is_available():
            return "it needs a CUDA GPU, and torch sees none"
        major, _ = torch.cuda.get_device_capability()
        if major < self.least_capability:
            return (
                f"it needs a GPU of compute capability {self.least_capability}.0 or later, and this one has {major}.x"
            )
        return None


def version_of(package: str) -> str:
    """The package's own word for it if it has one, since a repackaged wheel numbers itself differently."""
    if version := getattr(import_module(package), "__version__", None):
        return str(version)
    distributions = _distributions_by_package().get(package)
    return metadata.version(distributions[0]) if distributions else "of unknown version"


@cache
def _distributions_by_package() -> dict[str, list[str]]:
    return dict(metadata.packages_distributions())  # it reads every installed package's list of files


def _is_installed(package: str) -> bool:
    return sys.modules.get(package) is not None or find_spec(package) is not None


def _defines(owner: object, path: str) -> bool:
    for name in path.split("."):
        if not hasattr(owner, name):
            return False
        owner = getattr(owner, name)
    return True


def _module_if_present(name: str) -> ModuleType | None:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # the module is there, and lacks something that it needs
