"""The kernels that a backend has, so that a report can name those which no race check has run."""

import sys
from collections.abc import Collection
from typing import Any

from triton.runtime.interpreter import InterpretedFunction


def kernels_beside(modules: Collection[str]) -> set[str]:
    """The Triton functions that no other one calls, in these modules and in the others of their packages."""
    packages = tuple(f"{name.rpartition('.')[0]}." for name in modules if "." in name)
    functions = [
        function
        for name, module in list(sys.modules.items())
        if name in modules or name.startswith(packages)
        for member in list(vars(module).values())
        if (function := _function_behind(member)) and function.__module__ == name
    ]
    called = {name for function in functions for name in function.__code__.co_names}
    return {function.__name__ for function in functions} - called


def _function_behind(member: Any) -> Any:
    """An autotuner or a heuristic holds its kernel, as a kernel holds its function."""
    while type(member).__module__.startswith("triton.runtime.") and hasattr(member, "fn"):
        if isinstance(member, InterpretedFunction):
            return member.fn
        member = member.fn
    return None
