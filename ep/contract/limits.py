"""What a backend declares that it supports."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch

from ep.contract.config import Config
from ep.contract.errors import UnsupportedError

PLACEMENTS = ("cpu", "processes", "streams", "gpus")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The suite tests a backend inside these limits, and tests that it refuses cleanly outside them.

    The defaults are the basic contract: rank layout, throughput mode, any shape, no optional feature.
    """

    placements: Collection[str] = ("cpu", "processes", "gpus")
    layouts: Collection[str] = ("rank",)
    modes: Collection[str] = ("throughput",)
    dtypes: Collection[torch.dtype] = (torch.bfloat16, torch.float16, torch.float32)

    # Shapes. None is no limit.
    rank_counts: Collection[int] | None = None
    hidden_multiple: int = 1
    max_hidden: int | None = None
    max_top_k: int | None = None
    max_experts: int | None = None
    max_tokens: int | None = None
    uneven_experts: bool = True  # num_experts need not be a multiple of the rank count
    compiles_each_shape: bool = False  # the suite then draws few configs and many routings

    # Inputs and results.
    repeated_ids: bool = True
    unused_slots: bool = True
    strided_inputs: bool = True
    row_order: Literal["source", "any"] = "any"  # "source": by expert, source rank, token and slot
    # Times that a value may round to config.dtype in combine, the result included. Several nodes add one.
    rounding_steps: int = 2
    weights_applied_by: Literal["combine", "caller"] = "combine"  # in the expert layout
    live_results: int | None = 1  # dispatches that may be awaiting their combine
    live_borrowed: int = 1  # the same with borrow=True; a borrowed result also ends at its own combine

    # Optional features.
    fp8: Collection[str] = ()  # scale formats that dispatch can quantise to
    fp8_passthrough: Collection[str] = ()  # scale formats of dispatch(x, ..., scales=)
    column_scales: bool = False
    expert_alignment: bool = False
    borrow: bool = False
    combine_buffer: bool = False  # combine_buffer(handle), which combine reads in place
    max_recv_rows: bool = False  # the limit is enforced
    sync_free: bool = False  # dispatch(exact=False)
    graphs: bool = False  # sync-free calls can be captured in a CUDA graph
    cached_handle: bool = False  # dispatch(x, handle=)
    bias: bool = False  # combine(bias=)
    unweighted: bool = False  # combine(weighted=False)
    running_counts: bool = False  # dispatch(running_counts=)
    split: bool = False  # start_dispatch and start_combine
    side_stream: bool = False  # the same, with stream=
    autograd: bool = False
    multi_node: bool = False
    checks_input: bool = False  # bad tensors, bad ids and unequal configs raise ep.Error
    bounded_waits: bool = False  # a missing peer raises ep.Error after config.timeout_s

    def refusal(self, config: Config, ranks: int) -> str | None:
        """Why `config` on `ranks` ranks is outside these limits, or None if it is inside."""
        formats = {*self.fp8, *self.fp8_passthrough}
        nodes = -(-ranks // (config.ranks_per_node or ranks))
        reasons = {
            f"the {config.layout} layout": config.layout not in self.layouts,
            f"{config.mode} mode": config.mode not in self.modes,
            str(config.dtype): config.dtype not in self.dtypes,
            f"{ranks} ranks": self.rank_counts is not None and ranks not in self.rank_counts,
            f"a hidden size that is no multiple of {self.hidden_multiple}": config.hidden % self.hidden_multiple,
            f"a hidden size over {self.max_hidden}": _over(config.hidden, self.max_hidden),
            f"top-k over {self.max_top_k}": _over(config.top_k, self.max_top_k),
            f"over {self.max_experts} experts": _over(config.num_experts, self.max_experts),
            f"over {self.max_tokens} tokens a rank": _over(config.max_tokens, self.max_tokens),
            "an uneven split of experts": not self.uneven_experts and config.num_experts % ranks,
            f"FP8 with {config.scale_format} scales": config.fp8 and config.scale_format not in formats,
            "column-major scales": config.fp8 and config.scale_layout == "column" and not self.column_scales,
            "expert_alignment": config.expert_alignment > 1 and not self.expert_alignment,
            "borrowed results": config.borrow and not self.borrow,
            "max_recv_rows": config.max_recv_rows is not None and not self.max_recv_rows,
            "several nodes": nodes > 1 and not self.multi_node,
        }
        return next((f"does not support {what}" for what, outside in reasons.items() if outside), None)

    def require(self, config: Config, ranks: int) -> None:
        """Raise ep.Error unless `config` on `ranks` ranks is inside these limits."""
        if reason := self.refusal(config, ranks):
            raise UnsupportedError(f"this backend {reason}")


def _over(value: int, limit: int | None) -> bool:
    return limit is not None and value > limit
