"""Checks parsed JSON or TOML against a dataclass. pydantic does the checking, and this words what it finds."""

import difflib
import json
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from functools import cache, reduce
from operator import getitem
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import ConfigDict, Field, GetCoreSchemaHandler, GetPydanticSchema, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, ErrorDetails, core_schema

from ep.contract.errors import InputError
from ep.files import excerpt

T = TypeVar("T")
Location = tuple[str | int, ...]

# For `pydantic.with_config`: top-k and top_k are one key, in the dataclass and in those that it holds.
HYPHENATED_KEYS = ConfigDict(alias_generator=lambda name: name.replace("_", "-"), validate_by_name=True)

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)

_UNKNOWN_KEY = "unexpected_keyword_argument"
_WANTED_BY_ERROR_TYPE = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "an object",
    "dataclass_type": "an object",
}


@dataclass(frozen=True)
class Wanted:
    """Says what a field takes, for any error in it: `Annotated[int, Field(ge=1), Wanted("a whole number from 1")]`."""

    description: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.custom_error_schema(handler(source), "wanted", custom_error_message=self.description)


def _path_schema(source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
    def from_folder(text: str, info: core_schema.ValidationInfo[Path]) -> Path:
        return info.context / Path(text).expanduser()

    return core_schema.with_info_after_validator_function(from_folder, core_schema.str_schema(min_length=1))


Text = Annotated[str, Field(min_length=1), Wanted("text")]
FilePath = Annotated[Path, GetPydanticSchema(_path_schema), Wanted("a path")]  # it starts from `decode`'s folder


def one_of(*choices: str) -> GetPydanticSchema:
    """For text with a few choices, in either case: `Annotated[str, one_of("smoke", "pr")]`."""
    lowered = core_schema.chain_schema([core_schema.str_schema(to_lower=True), core_schema.literal_schema([*choices])])
    schema = core_schema.custom_error_schema(lowered, "wanted", custom_error_message=f"one of {', '.join(choices)}")
    return GetPydanticSchema(lambda source, handler: schema)


def decode(cls: type[T], value: Any, source: object, *, refuse_unknown: str | None = None, folder: Path = Path()) -> T:
    """Build the dataclass `cls` from `value`, or raise an InputError that names `source` and the place in it.

    Unknown keys are left out, since a newer ep may have added them. In a file that people type they are mistakes:
    `refuse_unknown` is then what to call one, such as "key" or "setting".
    """
    try:
        # By way of JSON, where strict mode takes a list for a tuple and an object for a dataclass, but no "7" for 7.
        text = json.dumps(value, default=_refuse_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{source}: {error}") from None
    try:
        return _adapter(cls).validate_json(
            text, strict=True, extra="forbid" if refuse_unknown else "ignore", context=folder
        )
    except ValidationError as error:
        problems = error.errors()
    # Dataframes and jq write 4096 as 4096.0.
    whole = [problem for problem in problems if _is_whole_float(problem)]
    if whole and not refuse_unknown:
        document = json.loads(text)
        for problem in whole:
            *steps, last = problem["loc"]
            reduce(getitem, steps, document)[last] = int(problem["input"])
        return decode(cls, document, source, folder=folder)
    # An unknown key comes first: it is often the misspelling of one that is missing.
    for problem in problems:
        if problem["type"] == _UNKNOWN_KEY:
            raise InputError(f"{source}: unknown {refuse_unknown} {_describe_unknown_key(cls, problem['loc'])}")
    raise InputError(f"{source}: {_describe(problems[0])}")


def _is_whole_float(problem: ErrorDetails) -> bool:
    value = problem["input"]
    return problem["type"] == "int_type" and bool(problem["loc"]) and type(value) is float and value.is_integer()


def _refuse_value(value: object) -> NoReturn:
    """TOML has dates and times, which no field takes."""
    raise TypeError(f"the {type(value).__name__} {value} must be in quotes")


def _describe(problem: ErrorDetails) -> str:
    kind, place = problem["type"], _spell(problem["loc"])
    if kind == "missing":
        return f"{place} is missing"
    if kind == "value_error":  # raised by the dataclass's own __post_init__
        reason = str(problem["ctx"]["error"])
        return f"{place}: {reason}" if place else reason
    if kind == "json_invalid":
        return f"it holds text that is not Unicode, or is nested too deeply ({problem['ctx']['error']})"
    place = place or "the content"
    wanted = problem["msg"] if kind == "wanted" else _WANTED_BY_ERROR_TYPE.get(kind)
    if wanted is None:
        return f"{place}: {problem['msg']}, got {excerpt(problem['input'])}"
    return f"{place} must be {wanted}, got {excerpt(problem['input'])}"


def _describe_unknown_key(cls: Any, location: Location) -> str:
    table, key = location[:-1], str(location[-1])
    known = list(get_type_hints(_type_at(cls, table)))
    if getattr(cls, "__pydantic_config__", None) == HYPHENATED_KEYS:
        known = [name.replace("_", "-") for name in known]
    named = f"{key!r} in {_spell(table)}" if table else repr(key)
    if close := difflib.get_close_matches(key.lower(), known, n=1):
        return f"{named}; did you mean {close[0]}?"
    return f"{named}; the keys here are {', '.join(known)}"


def _type_at(kind: Any, location: Location) -> Any:
    for step in location:
        if is_dataclass(kind):
            kind = get_type_hints(kind)[str(step).replace("-", "_")]
        elif get_origin(kind) is dict:
            kind = get_args(kind)[1]
        else:  # a list or a tuple
            kind = get_args(kind)[0]
        if get_origin(kind) in (Union, UnionType):  # only "X | None" is stored
            kind = get_args(kind)[0]
    return kind


def _spell(location: Location) -> str:
    """Such as measurements[0].launches_us[2]."""
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in location]
    return "".join(steps).removeprefix(".")
