"""A case is a config and a few rounds. It is small enough to send to every rank and to save as JSON.

The names of the fields, their defaults and their choices are the saved format.
"""

import math
from dataclasses import MISSING, dataclass, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from ep.contract.config import Config
from ep.contract.errors import InputError
from ep.files import read_document, write_document
from ep.schema import Wanted, decode

FORMAT = "ep-case"
VERSION = 1
MAX_TRIPS = 1_000_000
MAX_SLOTS = 2**26  # in one round, over all ranks
_MAX_ATTEMPTS = 1000
_ROUNDS_PRINTED = 8
_CHARACTERS_PRINTED = 200  # of one field

# What the ranks do with a case. ep.checks.on_rank has a function for each.
SCRIPTS = (
    "rounds", "gradients", "unequal-configs", "stale-handle", "closed", "lone-close", "cycles", "absent-rank",
    "lone-refusal", "crossed-streams", "live-graph",
    "determinism", "batch-invariance", "old-counters", "killed-rank",
)  # fmt: skip

# The case's ranks are the world, or else the odd ranks of one twice as large, whose even ranks work too or stay idle.
WORLDS = ("whole", "two-groups", "half-idle")

# Whether the race checker runs the case, and if so whether each rank has a pretend GPU to itself.
RACES = ("off", "own-gpu", "shared-gpu")

_BAD_DISPATCH_TENSORS = ("x-shape", "x-dtype", "x-device", "ids-shape", "ids-dtype", "weights-shape")
_BAD_COMBINE_TENSORS = ("y-shape", "y-rows", "y-dtype")
BAD_TENSORS = (*_BAD_DISPATCH_TENSORS, *_BAD_COMBINE_TENSORS)
BAD_IDS = ("id-too-high", "id-too-low")

# The values of Round's text fields, the default first.
CHOICES = {
    "routing": (
        "uniform",
        "one-expert",
        "one-rank",
        "skip-expert",
        "skip-rank",
        "local",
        "remote",
        "hot",
        "grouped",
        "every-expert",
    ),
    "unused": ("none", "some", "all"),
    "values": ("normal", "integers", "spread", "extreme", "non-finite"),
    "strides": ("dense", "wide", "offset", "columns"),
    "call": ("plain", "split", "stream", "graph"),
    "output": ("new", "rows", "buffer"),
    "dirty": ("none", "ids", "nan"),
    "pressure": ("none", "inner-delays", "traffic"),
    "gradient": ("dense", "expanded", "same-rows", "same-columns", "wide", "offset", "columns", "rows-sum"),
    "checkpoint": ("none", "selective", "non-reentrant", "reentrant"),
    "frozen": ("none", "x", "topk_weights"),
    "spoil": ("none", *_BAD_DISPATCH_TENSORS, *BAD_IDS, *_BAD_COMBINE_TENSORS, "overflow"),
}


@dataclass(frozen=True, kw_only=True)
class Round:
    """A dispatch, the stand-in experts and a combine. Never change a default: saved cases leave them out."""

    tokens: tuple[int, ...]  # on each rank
    seed: int = 0
    routing: str = "uniform"
    target: int = 0  # the expert or rank that `routing` singles out
    ids: tuple[tuple[int, ...], ...] | None = None  # every rank's tokens in turn, in place of a drawn routing
    unused: str = "none"  # the slots whose id is -1
    repeated: bool = False  # some tokens choose an expert twice
    values: str = "normal"  # what x holds
    strides: str = "dense"  # how the input tensors lie in memory
    int32_ids: bool = False
    exact: bool = True  # False asks for a sync-free dispatch
    passthrough: bool = False  # x is quantised already
    bias: bool = False
    unweighted: bool = False
    running_counts: bool = False
    call: str = "plain"  # one call, start and wait, the same on a side stream, or a replayed graph
    output: str = "new"  # where the experts write: a new tensor, the received rows, or the combine buffer
    overwrite: bool = False  # x and y are reused as soon as their call returns
    hold: int = 0  # how many later dispatches happen before this one is combined
    again: bool = False  # afterwards, new rows go out on this round's handle
    buffer: int = 0  # which of the open buffers makes the calls
    reopen: bool = False  # the buffer is closed and built anew first
    delay: int | None = None  # the rank that is slow
    pressure: str = "none"  # what disturbs the calls' timing on a GPU
    dirty: str = "none"  # what freed memory holds beforehand
    repeats: int = 1  # each with new data and routing
    vary: bool = False  # each repeat draws its token counts, from 0 up to `tokens`
    spoil: str = "none"  # the bad input that every rank gives
    gradient: str = "dense"  # how the gradients lie in memory; "rows-sum" is that of a sum of the dispatched rows
    checkpoint: str = "none"  # the form of activation checkpointing under which the backward pass recomputes the round
    frozen: str = "none"  # the input that needs no gradient
    masked: tuple[int, ...] = ()  # the ranks that the mask leaves out; they have no tokens, and make no calls

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        if min(*self.tokens, self.seed, self.target, self.hold, self.buffer) < 0 or self.repeats < 1:
            raise InputError("a round's numbers cannot be negative, and it has at least one repeat")
        if any(not 0 <= rank < len(self.tokens) or self.tokens[rank] for rank in self.masked):
            raise InputError("masked must list ranks that exist and have no tokens")
        if len(set(self.masked)) == len(self.tokens) > 0:
            raise InputError("a round cannot mask every rank")

    @property
    def has_malformed_input(self) -> bool:
        """Whether a tensor or an id is bad in itself, rather than too much for the receiver."""
        return self.spoil in (*BAD_TENSORS, *BAD_IDS)


class Trip(NamedTuple):
    """One round trip: a repeat of a round or, if `cached`, the second dispatch and combine on that repeat's handle."""

    number: int  # of the round
    repeat: int
    cached: bool = False

    def __str__(self) -> str:
        text = f"round {self.number}"
        if self.repeat:
            text += f", repeat {self.repeat}"
        if self.cached:
            text += ", on the cached handle"
        return text


@dataclass(frozen=True, kw_only=True)
class Case:
    config: Config
    rounds: tuple[Round, ...]
    script: str = "rounds"
    deterministic: bool = False  # under torch.use_deterministic_algorithms, which also fills new memory
    reference: bool = False  # the reference all-to-all runs the rounds too, and the results are compared
    world: str = "whole"  # one of WORLDS
    races: str = "off"  # one of RACES

    def __post_init__(self) -> None:
        if self.world not in WORLDS:
            raise InputError(f"world must be one of {', '.join(WORLDS)}, not {self.world!r}")
        if self.races not in RACES:
            raise InputError(f"races must be one of {', '.join(RACES)}, not {self.races!r}")
        if self.races != "off" and (self.script != "rounds" or self.world != "whole"):
            raise InputError("the race checker runs only plain rounds, on the whole world")
        if self.script not in SCRIPTS:
            raise InputError(f"script must be one of {', '.join(SCRIPTS)}, not {self.script!r}")
        if not self.rounds or not self.ranks or any(len(round_.tokens) != self.ranks for round_ in self.rounds):
            raise InputError("a case needs rounds, each with a token count for every rank")
        most_slots = max(sum(round_.tokens) for round_ in self.rounds) * self.config.top_k
        if self.trips > MAX_TRIPS or most_slots > MAX_SLOTS:
            raise InputError(f"a case has at most {MAX_TRIPS} repeats, of at most {MAX_SLOTS} slots")
        for round_ in self.rounds:
            _check_ids(round_, self.config)
        self.config.experts_on(self.ranks)  # raises if the expert map is for another rank count
        if self.script == "killed-rank" and self.has_rejoining_rank:
            raise InputError("a rank that has been killed must stay masked")

    @property
    def compares_results(self) -> bool:
        """The race checker runs a GPU's kernel variants, whose FP8 arithmetic the interpreter may get wrong."""
        return self.races == "off" or not (self.config.quantisation or self.config.combine_format)

    @property
    def has_masks(self) -> bool:
        return any(round_.masked for round_ in self.rounds)

    @property
    def has_rejoining_rank(self) -> bool:
        """Whether a rank is masked in one round and active in the next."""
        return any(set(before.masked) - set(after.masked) for before, after in pairwise(self.rounds))

    @property
    def ranks(self) -> int:
        return len(self.rounds[0].tokens)

    @property
    def world_ranks(self) -> int:
        """The ranks that must be started."""
        return self.ranks if self.world == "whole" else 2 * self.ranks

    @property
    def trips(self) -> int:
        """The number of round trips, those on a cached handle included."""
        return sum(2 * round_.repeats if round_.again else round_.repeats for round_ in self.rounds)

    def schedule(self) -> list[tuple[str, Trip]]:
        """Every "dispatch" and "combine" in order. A captured round is one "graph", after all earlier combines."""
        calls: list[tuple[str, Trip]] = []
        # For each trip that awaits its combine, the number of the dispatch after which that combine is due.
        due_after: dict[Trip, int] = {}

        def combine_due(last_dispatch: float) -> None:
            due = [trip for trip in due_after if due_after[trip] <= last_dispatch]
            # Of those that are due together, the latest dispatch is combined first.
            for trip in sorted(reversed(due), key=lambda trip: due_after[trip]):
                del due_after[trip]
                calls.append(("combine", trip))
                if self.rounds[trip.number].again:
                    cached = trip._replace(cached=True)
                    calls.extend([("dispatch", cached), ("combine", cached)])

        dispatch_number = 0
        for number, round_ in enumerate(self.rounds):
            if round_.reopen or round_.call == "graph":
                combine_due(math.inf)
            if round_.call == "graph":
                calls.append(("graph", Trip(number, repeat=0)))
                continue
            for repeat in range(round_.repeats):
                trip = Trip(number, repeat)
                calls.append(("dispatch", trip))
                due_after[trip] = dispatch_number + round_.hold
                combine_due(dispatch_number)
                dispatch_number += 1
        combine_due(math.inf)
        return calls

    def with_rounds(self, **changes: Any) -> "Case":
        """This case with the same changes to every round."""
        return replace(self, rounds=tuple(replace(round_, **changes) for round_ in self.rounds))

    def to_json(self) -> dict[str, Any]:
        """Only the fields that are not at their defaults, so that an older ep meets no field that it does not need."""
        whole_config = self.config.to_json()
        config = {name: whole_config[name] for name in _non_defaults(self.config)}
        return _non_defaults(self) | {"config": config, "rounds": [_non_defaults(round_) for round_ in self.rounds]}

    def __str__(self) -> str:
        options = self.to_json()
        config, rounds = options.pop("config"), options.pop("rounds")
        lines = [f"{self.ranks} ranks, {_format_fields(config)}"]
        if options:
            lines.append(_format_fields(options))
        for number, round_ in enumerate(rounds[:_ROUNDS_PRINTED]):
            lines.append(f"round {number}: {_format_fields(round_)}")
        if len(rounds) > _ROUNDS_PRINTED:
            lines.append(f"and {len(rounds) - _ROUNDS_PRINTED} more rounds")
        return "\n".join(lines)


def _check_ids(round_: Round, config: Config) -> None:
    if round_.ids is None:
        return
    tokens = sum(round_.tokens)
    right_shape = len(round_.ids) == tokens and all(len(token_ids) == config.top_k for token_ids in round_.ids)
    if not right_shape or round_.vary:
        raise InputError(f"ids must hold {config.top_k} experts for each of {tokens} tokens")
    if not all(-1 <= expert < config.num_experts for token_ids in round_.ids for expert in token_ids):
        raise InputError(f"ids must be from -1 to {config.num_experts - 1}")


@dataclass(frozen=True, kw_only=True)
class SavedCase:
    """A case, and where and how it failed."""

    case: Case
    backend: str | None = None
    placement: str | None = None
    check: str | None = None
    message: str | None = None
    attempts: int = 1  # more than one if the failure did not show every time


@dataclass(frozen=True, kw_only=True)
class _StoredCase:
    """A Case as it is in a file, where the config's dtype is still a name."""

    config: dict[str, Any]
    rounds: tuple[Round, ...]
    script: str = "rounds"
    deterministic: bool = False
    reference: bool = False
    world: str = "whole"
    races: str = "off"


@dataclass(frozen=True, kw_only=True)
class _StoredFile:
    case: _StoredCase
    backend: str | None = None
    placement: str | None = None
    check: str | None = None
    message: str | None = None
    attempts: Annotated[int, Field(ge=1, le=_MAX_ATTEMPTS), Wanted(f"a whole number from 1 to {_MAX_ATTEMPTS}")] = 1


def write_case(path: Path, saved: SavedCase) -> None:
    body = _non_defaults(saved)
    del body["case"]  # it comes last in the file, after the few lines that say what it is
    write_document(path, FORMAT, VERSION, body | {"case": saved.case.to_json()})


def read_case(path: Path | str) -> SavedCase:
    stored = decode(_StoredFile, read_document(path, FORMAT, VERSION), path)
    try:
        case_fields: dict[str, Any] = vars(stored.case) | {"config": Config.from_json(stored.case.config)}
        saved_fields: dict[str, Any] = vars(stored) | {"case": Case(**case_fields)}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return SavedCase(**saved_fields)


def _non_defaults(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that are not at their defaults."""
    return {
        field.name: getattr(instance, field.name)
        for field in fields(instance)
        if field.default is MISSING or getattr(instance, field.name) != field.default
    }


def _format_fields(values: dict[str, Any]) -> str:
    """Such as `tokens=[2,0] seed=7`."""
    words = []
    for name, value in values.items():
        word = f"{name}={value}".replace(" ", "").replace("(", "[").replace(")", "]")
        if len(word) > _CHARACTERS_PRINTED:
            word = word[: _CHARACTERS_PRINTED - len("...")] + "..."
        words.append(word)
    return " ".join(words)
