"""How a backend's rows travel between ranks, which decides the bytes that its links carry."""

from dataclasses import dataclass
from typing import Literal, get_args

from ep.contract.errors import InputError

Direction = Literal["dispatch", "combine"]
Rows = Literal["token", "slot", "padded"]


@dataclass(frozen=True, kw_only=True)
class Wire:
    """What a backend's `describe_wire` returns. The defaults send a row over a link no more often than it must go.

    `scale_up` is for links inside a node and `scale_out` for those between nodes. A destination gets one row for each
    "token" that needs it, one for each such "slot", or `max_tokens` rows whatever the routing, if "padded".
    """

    scale_up: Rows = "token"
    scale_out: Rows = "token"
    # A row for another node goes to that node's rank with the sender's local index, which forwards it.
    # Otherwise it goes straight to each rank that needs it.
    forwards: bool = True

    def __post_init__(self) -> None:
        for name in ("scale_up", "scale_out"):
            if getattr(self, name) not in get_args(Rows):
                raise InputError(f"{name} must be one of {get_args(Rows)}, not {getattr(self, name)!r}")


def native_wire(mode: str, exact: bool) -> Wire:
    """The native kernels' wire in both directions, which is also the one that `ep explain` models."""
    # Without a host sync, the sizes of NCCL's messages cannot follow the counts.
    return Wire(scale_out="padded" if mode == "latency" or not exact else "token")
