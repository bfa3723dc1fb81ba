"""Test the built-in adapters against other people's libraries. It needs no GPU.

    ci/python --with test ci/libraries.py [--tier TIER]         torchtitan and transformers at their pinned versions
    ci/python --with test ci/libraries.py --newest [PACKAGE]... the newest release of each library that has a wheel

Each is installed in a temporary environment that sees this one's torch. The exit status is 1 if an adapter fails or no
longer fits, and otherwise 3 if a library could not be installed or run.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[1]
STEP_TIMEOUT_S = 1800
FAILED, COULD_NOT_JUDGE = 1, 3
TESTS = "tests/backends"
ON_CPU = f"{TESTS}/megatron_on_cpu.py"


@dataclass(frozen=True, kw_only=True)
class Library:
    package: str
    backends: tuple[str, ...] = ()
    """Those that run on CPU ranks, and so get the checks."""
    tests: tuple[str, ...] = ()
    """For a library that needs a GPU, the tests of its adapter's calls against its signatures."""
    unneeded: str = ""
    """A pattern of the dependencies that are left out, because nothing that is imported needs them."""
    also_needs: tuple[str, ...] = ()
    least_python: tuple[int, int] = (3, 11)
    """That of its wheels. Under an older Python their source can be read, but not run."""


LIBRARIES = (
    Library(package="transformers", backends=("transformers",)),
    Library(
        package="torchtitan",
        backends=("torchtitan",),
        unneeded="attn-gym|datasets|grain|pyarrow|renderers|tensorboard|torch-checkpointing|torchdata|wandb",
    ),
    Library(
        package="megatron-core",
        backends=(f"{ON_CPU}:AllToAll", f"{ON_CPU}:Dropping", f"{ON_CPU}:AllGather"),
        least_python=(3, 12),
    ),
    Library(
        package="flashinfer-python",
        tests=(f"{TESTS}/test_flashinfer_signatures.py",),
        unneeded="cuda-tile|nccl.*|nvidia-cudnn-frontend|nvidia-cutlass-dsl",
    ),
    Library(package="nccl-extensions", tests=(f"{TESTS}/test_nccl_ep_signatures.py",), also_needs=("cuda-bindings",)),
    Library(
        package="sgl-deep-ep",
        tests=(
            f"{TESTS}/test_deepep_signatures.py::test_the_v2_adapter_fits[deep_ep]",
            f"{TESTS}/test_deepep_signatures.py::test_the_v1_adapters_fit",
        ),
        unneeded=".*",
        least_python=(3, 12),
    ),
    Library(
        package="sgl-deep-ep-v25",
        tests=(f"{TESTS}/test_deepep_signatures.py::test_the_v2_adapter_fits[deep_ep_v25]",),
        unneeded=".*",
        least_python=(3, 12),
    ),
)
PINNED = LIBRARIES[:2]


class InstallError(Exception):
    pass


class Environment:
    """A virtual environment whose own packages come before those of the one that runs this."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        venv.create(folder, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        shared = [entry for entry in sys.path if entry.endswith("-packages")]
        (self.packages / "shared.pth").write_text(f"import site; list(map(site.addsitedir, {shared!r}))\n")

    def succeeds(self, module: str, *words: str) -> bool:
        command = [str(self.folder / "bin/python"), "-m", module, *words]
        try:
            return subprocess.run(command, cwd=ROOT, timeout=STEP_TIMEOUT_S).returncode == 0
        except subprocess.TimeoutExpired:
            print(f"{module} took over {STEP_TIMEOUT_S} s", flush=True)
            return False

    def install(self, *words: str) -> None:
        options = ["--quiet", "--disable-pip-version-check", "--no-warn-conflicts", "--only-binary=:all:"]
        if not self.succeeds("pip", "install", *options, *words):
            raise InstallError

    def distribution(self, package: str) -> metadata.Distribution:
        return next(iter(metadata.distributions(name=package, path=[str(self.packages), *sys.path])))


def install_pinned(environment: Environment) -> None:
    pins = (ROOT / "ci/requirements-libraries.txt").read_text() + (ROOT / "ci/requirements-test.txt").read_text()
    (transformers,) = re.findall(r"(?m)^transformers==\S+", pins)
    environment.install(transformers)
    environment.install("--no-deps", "--requirement=ci/requirements-libraries.txt")


def install_newest(environment: Environment, library: Library) -> None:
    python = "{}.{}".format(*max(sys.version_info[:2], library.least_python))
    # Unless it ignores Requires-Python, pip goes back to an older release without a word.
    for_python = [f"--python-version={python}", "--ignore-requires-python"]
    environment.install("--no-deps", f"--target={environment.packages}", *for_python, library.package)
    requirements = map(Requirement, environment.distribution(library.package).requires or ())
    needed = [
        str(requirement)
        for requirement in requirements
        if not re.fullmatch(f"torch|{library.unneeded}", canonicalize_name(requirement.name))
        and (requirement.marker is None or requirement.marker.evaluate({"extra": ""}))
    ]
    same_torch = f"torch=={metadata.version('torch')}"  # so that nothing brings another
    environment.install(same_torch, *needed, *library.also_needs)


def passes_tests(environment: Environment, tests: tuple[str, ...]) -> bool:
    """These tests skip a library that they cannot find, which must not count as a fit."""
    report = environment.folder / "junit.xml"
    if not environment.succeeds("pytest", "-q", "-ra", f"--junitxml={report}", *tests):
        return False
    return ElementTree.parse(report).find(".//skipped") is None


def passes_checks(environment: Environment, backend: str, options: argparse.Namespace) -> bool:
    words = [f"--backend={backend}", "--placement=cpu", f"--tier={options.tier}", f"--out={environment.folder / 'out'}"]
    if options.budget:
        words.append(f"--budget={options.budget}")
    return environment.succeeds("ep", "check", *words)


def try_library(library: Library, options: argparse.Namespace) -> tuple[int, str]:
    """The exit status that it earns, and its line in the report."""
    if library.backends and sys.version_info < library.least_python:
        return COULD_NOT_JUDGE, "{} was not tried: it needs Python {}.{}".format(library.package, *library.least_python)
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="ep-library-") as folder:
        environment = Environment(Path(folder))
        try:
            if options.newest is None:
                install_pinned(environment)
            else:
                install_newest(environment, library)
        except InstallError:
            return COULD_NOT_JUDGE, f"{library.package} could not be installed"
        name = f"{library.package} {environment.distribution(library.package).version}"
        print(f"\n== {name}", flush=True)
        if library.tests:
            what = "the signature tests"
            passed = passes_tests(environment, library.tests)
        else:
            what = f"the {options.tier} tier on CPU ranks"
            failing = [backend for backend in library.backends if not passes_checks(environment, backend, options)]
            passed = not failing
    took = f"{time.monotonic() - started:.0f} s"
    if passed:
        return 0, f"{name} passes {what} ({took})"
    return FAILED, f"{name} FAILS {what}: its adapter no longer fits, or it has a new fault ({took})"


def main() -> int:
    by_name = {library.package: library for library in LIBRARIES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tier", choices=("smoke", "pr", "nightly"), default="pr")
    parser.add_argument("--budget", type=float, help="as for ep check")
    parser.add_argument("--newest", nargs="*", choices=list(by_name), metavar="PACKAGE", help=", ".join(by_name))
    options = parser.parse_args()
    libraries = PINNED if options.newest is None else [by_name[name] for name in options.newest or by_name]

    results = [try_library(library, options) for library in libraries]
    report = "".join(f"- {line}\n" for _, line in results)
    print(f"\n{report}", end="")
    if summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with open(summary, "a") as file:
            file.write(report)
    return min((status for status, _ in results if status), default=0)


if __name__ == "__main__":
    sys.exit(main())
