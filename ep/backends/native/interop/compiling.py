"""What a buffer needs for torch.compile before anything is compiled. It does not load the compiler."""

import hashlib
import itertools
import weakref
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, ParamSpec, TypeVar

import torch

if TYPE_CHECKING:
    from ep.backends.native.session import Session

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

SESSIONS: "weakref.WeakValueDictionary[str, Session]" = weakref.WeakValueDictionary()
"""Operators take only tensors, numbers and text, so they find their buffer by its key here."""

_numbers = itertools.count()


def register_session(session: "Session") -> str:
    """Return its key. Torch caches graphs on disk by their text, so the key holds all that decides a result's shape."""
    endpoint = session.exchange.endpoint
    group, geometry = endpoint.group, endpoint.geometry
    sizes = (session.config.to_json(), group.rank, group.size, geometry.node_size, geometry.segment_tokens)
    key = f"{next(_numbers)}-{hashlib.sha256(repr(sizes).encode()).hexdigest()[:16]}"
    SESSIONS[key] = session
    return key


def breaks_graph(method: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Keep torch.compile out of a method that has no operator."""

    @wraps(method)
    def guarded(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling():
            from ep.backends.native.interop.eager import eagerly

            return eagerly(method, *arguments, **options)  # type: ignore[no-any-return]
        return method(*arguments, **options)

    return guarded
