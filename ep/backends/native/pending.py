"""A call that has been started."""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch

Result = TypeVar("Result")


class Pending(Generic[Result]):
    event: torch.cuda.Event | None
    """For a call on a side stream, recorded when its result is complete."""

    def __init__(self, finish: Callable[[], Result], event: torch.cuda.Event | None = None) -> None:
        self.event = event
        self._finish: Callable[[], Result] | None = finish

    def wait(self) -> Result:
        """The result, ready for work on the current stream. On a GPU this does not block the host."""
        if self._finish is not None:
            self._result = self._finish()
            self._finish = None
        return self._result
