"""Replace attributes for as long as a case is recorded."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest import mock


class Patches(ExitStack):
    def replace(self, owner: Any, name: str, value: Any) -> None:
        self.enter_context(mock.patch.object(owner, name, value, create=True))

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Call `wrapper(original, ...)` in place of a function or method, if this version of the library has it."""
        if original := getattr(owner, name, None):
            self.replace(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
