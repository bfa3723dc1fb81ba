"""Expert maps and rank masks, as `ep.kernels.optional.placement` describes them."""

from collections.abc import Sequence

import numpy as np
import torch

from ep.backends.native.endpoint import Endpoint
from ep.backends.native.geometry import physical_config
from ep.contract.config import Config
from ep.contract.dispatched import Dispatched
from ep.contract.rounding import ceil_div
from ep.kernels.optional.placement import COUNTS_PER_MASKED_RANK


class Placement:
    """Which live rank serves each slot. `config` is the caller's, with its map."""

    def __init__(self, endpoint: Endpoint, config: Config) -> None:
        self._endpoint = endpoint
        self._config = config
        self._everyone = self._serving = self._members = tuple(range(endpoint.group.size))
        # A table is kept for as long as the buffer, since a kernel or a graph may still hold its address.
        self._tables: dict[tuple[int, ...], torch.Tensor] = {}
        self._table = self._table_for(self._serving)

    @property
    def moves_experts(self) -> bool:
        """Whether physical ids differ from the caller's."""
        return self._config.expert_map is not None or self._serving != self._everyone

    def _table_for(self, serving: tuple[int, ...]) -> torch.Tensor:
        if serving not in self._tables:
            group = self._endpoint.group
            self._tables[serving] = torch.from_numpy(replica_table(self._config, group.size, serving)).to(group.device)
        return self._tables[serving]

    def physical_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """Choose a replica for each slot of the contiguous `ids`."""
        endpoint = self._endpoint
        tokens, top_k = ids.shape
        physical_ids = torch.empty_like(ids, dtype=torch.int32)
        kernel = endpoint.kernels.choose
        blocks = endpoint.machine.limit(ceil_div(tokens, kernel.constants["TOKENS"]))
        by_routing = torch.are_deterministic_algorithms_enabled()
        launch = kernel.bind(
            blocks, ids.data_ptr(), ids.itemsize // 4, physical_ids.data_ptr(), self._table.data_ptr(),
            self._config.num_experts, tokens, top_k, endpoint.group.rank, by_routing,
        )  # fmt: skip
        launch()
        return physical_ids

    def drop_spare_experts(self, got: Dispatched) -> None:
        """Cut the counts and offsets to the experts that this rank really has."""
        held = self._endpoint.held_experts
        if got.expert_counts is not None:
            got.expert_counts = got.expert_counts[:held]
        if got.expert_offsets is not None:
            got.expert_offsets = got.expert_offsets[: held + 1]

    def keep_to(self, active: Sequence[bool]) -> None:
        """Go on with the `active` ranks, on one node. A rank that masks itself is alone, and nobody serves it."""
        endpoint, rank = self._endpoint, self._endpoint.group.rank
        serving = tuple(peer for peer in self._everyone if active[peer] and active[rank])
        members = serving or (rank,)
        self._table = self._table_for(serving)
        if serving != self._serving:
            endpoint.mask += 1
        if members != self._members:
            endpoint.set_members(members)
            count = (len(self._everyone) - len(members)) * COUNTS_PER_MASKED_RANK
            has_rejoining_rank = not set(members) <= set(self._members)
            endpoint.restart_counts(count, everywhere=has_rejoining_rank)
        self._serving, self._members = serving, members
        # A rank that rejoins has missed dispatches, and all must agree on which landing area has its turn.
        endpoint.dispatches += endpoint.dispatches % len(endpoint.geometry.landings)


def replica_table(config: Config, ranks: int, serving: Sequence[int]) -> np.ndarray:
    """The physical ids of each expert on the `serving` ranks, behind the indices at which each expert's begin."""
    listed, blocks = config.experts_on(ranks), physical_config(config, ranks).experts_on(ranks)
    experts: list[int] = []
    physical_ids: list[int] = []
    block_start = 0
    for rank in serving:
        held = listed.held_by(rank)
        experts += held
        physical_ids += range(block_start, block_start + len(held))
        block_start += len(blocks.held_by(rank))
    order = np.argsort(experts, kind="stable")
    indices = np.arange(config.num_experts + 1)
    starts = len(indices) + np.searchsorted(np.array(experts)[order], indices)
    return np.concatenate([starts, np.array(physical_ids)[order]]).astype(np.int32)
