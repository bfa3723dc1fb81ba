"""Payloads travel side by side in one row of bytes for each token, which a scatter of its own delivers."""

from collections.abc import Sequence

import torch

from ep.backends.native.formats import RowKind, row_kind
from ep.contract.rounding import round_up


def payload_kind(widths: Sequence[int]) -> RowKind | None:
    """The row that holds payloads of so many bytes. Several are copied anyway, so their row is whole vectors."""
    if not widths:
        return None
    return row_kind(torch.uint8, widths[0] if len(widths) == 1 else round_up(sum(widths), 16))


def pack_payloads(payloads: Sequence[torch.Tensor], kind: RowKind) -> torch.Tensor:
    """[tokens, kind.hidden] bytes."""
    parts = [_as_bytes(payload) for payload in payloads]
    if len(parts) == 1:
        return parts[0]
    spare_bytes = kind.hidden - sum(part.shape[1] for part in parts)
    return torch.cat([*parts, parts[0].new_empty(len(parts[0]), spare_bytes)], 1)


def unpack_payloads(packed: torch.Tensor, sent: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The received bytes as contiguous tensors, each with the dtype and the row shape of its payload in `sent`."""
    payloads = []
    first = 0
    for payload in sent:
        last = first + _row_bytes(payload)
        part = packed if len(sent) == 1 else packed[:, first:last].clone(memory_format=torch.contiguous_format)
        payloads.append(_flat(part).view(payload.dtype).view(len(packed), *payload.shape[1:]))
        first = last
    return payloads


def _row_bytes(payload: torch.Tensor) -> int:
    return payload.shape[1:].numel() * payload.itemsize


def _as_bytes(payload: torch.Tensor) -> torch.Tensor:
    return _flat(payload.detach().contiguous()).view(torch.uint8).view(len(payload), _row_bytes(payload))


def _flat(contiguous: torch.Tensor) -> torch.Tensor:
    """With a stride of 1, which `flatten` does not promise for a single element."""
    return contiguous.as_strided((contiguous.numel(),), (1,))
