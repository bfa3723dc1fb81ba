"""What a user can write under [tool.ep.workloads.NAME]. Nothing here opens a file; `ep.workloads.own` does that."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, with_config

from ep.contract.errors import InputError
from ep.schema import HYPHENATED_KEYS, FilePath, Wanted
from ep.workloads.model_config import MAX_EXPERTS, MAX_HIDDEN, MAX_TOP_K
from ep.workloads.models import MODELS, Scoring
from ep.workloads.routing_name import RoutingName

_MOST_TOKENS = 2**17
_MOST_VALUES = 16  # in one list


def _as_tuple(value: Any) -> tuple[Any, ...]:
    """A single value stands for a list of one."""
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _model_or_file(text: str, info: ValidationInfo) -> str:
    if text.lower() in MODELS:
        return text.lower()
    path = _from_folder(text, info)
    return path if text.endswith(".json") or os.path.exists(path) else text


def _routing_or_file(text: str, info: ValidationInfo) -> str:
    assert isinstance(info.context, Path)
    try:
        return str(RoutingName.parse(text).from_folder(info.context))
    except InputError:
        return text  # read_workload refuses it, with the reason


def _from_folder(text: str, info: ValidationInfo) -> str:
    assert isinstance(info.context, Path)
    return os.path.abspath(info.context / os.path.expanduser(text))


def _up_to(most: int) -> tuple[Any, Wanted]:
    return Field(ge=1, le=most), Wanted(f"a whole number from 1 to {most}")


def _list_of(what: str) -> tuple[Any, BeforeValidator, Wanted]:
    wanted = Wanted(f"a list of 1 to {_MOST_VALUES} {what}")
    return Field(min_length=1, max_length=_MOST_VALUES), BeforeValidator(_as_tuple), wanted


_Name = Annotated[str, Field(min_length=1), AfterValidator(str.lower)]
_Tokens = Annotated[int, Field(ge=1, le=_MOST_TOKENS)]
_Routing = Annotated[str, Field(min_length=1), AfterValidator(_routing_or_file)]


@with_config(HYPHENATED_KEYS)
@dataclass(frozen=True, kw_only=True)
class WorkloadTable:
    """docs/workloads.md describes the keys. An empty tuple is a key that was left out.

    `model` and `routing` hold names, or the absolute paths of files.
    """

    model: Annotated[str, Field(min_length=1), AfterValidator(_model_or_file), Wanted("a model's name")] | None = None
    config: FilePath | None = None
    experts: Annotated[int, *_up_to(MAX_EXPERTS)] | None = None
    top_k: Annotated[int, *_up_to(MAX_TOP_K)] | None = None
    hidden: Annotated[int, *_up_to(MAX_HIDDEN)] | None = None
    groups: Annotated[int, *_up_to(MAX_EXPERTS)] | None = None
    top_groups: Annotated[int, *_up_to(MAX_EXPERTS)] | None = None
    scoring: Scoring | None = None
    tokens: Annotated[tuple[_Tokens, ...], *_list_of(f"whole numbers from 1 to {_MOST_TOKENS}")] = ()
    layouts: Annotated[tuple[_Name, ...], *_list_of("names")] = ()
    formats: Annotated[tuple[_Name, ...], *_list_of("names")] = ()
    combine_format: Literal["fp8"] | None = None
    payload_bytes: Annotated[tuple[_Tokens, ...], *_list_of(f"whole numbers from 1 to {_MOST_TOKENS}")] = ()
    routing: Annotated[tuple[_Routing, ...], *_list_of("names or files")] = ()
    operations: Annotated[tuple[_Name, ...], *_list_of("names")] = ()
    tier: Literal["smoke", "pr", "nightly"] = "smoke"  # the smallest tier that checks it
