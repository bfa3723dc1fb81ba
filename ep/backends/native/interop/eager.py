"""The way out of a compiled graph. Importing it loads torch's compiler, so only traced code does."""

from collections.abc import Callable
from typing import Any

import torch


@torch.compiler.disable(
    reason="this call of ep.Buffer has no operator. Those that have one are combine, and dispatch with exact=False,"
    " in latency mode or with a handle. Run the call without fullgraph=True to see any error in its arguments."
)
def eagerly(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return function(*arguments, **options)
