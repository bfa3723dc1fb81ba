"""The two forms of FlashInfer's NVLink all-to-all, behind one interface. `flashinfer.py` translates their results."""

import math
import threading
from collections.abc import Sequence
from typing import Any, ClassVar, Protocol

import torch

from ep.backends.adapting import count_gpus
from ep.contract.config import Config
from ep.contract.group import Group

Tensors = dict[str, torch.Tensor]
"""The tensors of one dispatch, by name: "rows", "ids", "weights", "scales", and "payload 0" and so on."""

# A mapped tensor's attributes own the DLPack record that torch reads when its last view goes, maybe after close().
_dlpack_records: list[dict[str, Any]] = []


class Calls(Protocol):
    """One rank's workspace, and the library's calls on it. `alive` is the live ranks, or None if all are."""

    def dispatch(self, sent: Tensors, alive: Sequence[int] | None) -> Tensors:
        """What has arrived, each as a [ranks * max_tokens, columns] view of the workspace."""

    def mark_gaps(self, ids: torch.Tensor) -> None:
        """Set the ids of the rows that no token filled to -1, in the library's own way."""

    def combine_region(self) -> torch.Tensor:
        """The [ranks * max_tokens, hidden] view that the last dispatch's combine reads in place."""

    def combine(self, y: torch.Tensor, out: torch.Tensor, alive: Sequence[int] | None) -> None: ...

    def close(self) -> None: ...


class Functions:
    """`flashinfer.comm.moe_a2a_*`, to which the caller brings the workspace."""

    def __init__(self, group: Group, config: Config) -> None:
        import flashinfer.comm

        self.group, self.config, self.comm = group, config, flashinfer.comm
        self.memory: Any = None
        self.combine_offset = 0
        routing_bytes = 8 * config.top_k  # each slot has an int32 id and a float32 weight
        dispatch_bytes = config.row_bytes + routing_bytes + sum(config.payload_bytes)
        combine_bytes = config.hidden * config.dtype.itemsize
        # The first call builds the library's module, under its own file lock.
        size = self.comm.moe_a2a_get_workspace_size_per_rank(
            group.size, config.max_tokens, dispatch_bytes, combine_bytes
        )
        self.workspace = _workspace_of_streams(group, size) if group.streams else self._mapped(size)
        self.metainfo = self.comm.moe_a2a_initialize(self.workspace, group.rank, group.size, config.max_tokens)
        group.barrier()  # each rank has now zeroed its part, and synced

    def dispatch(self, sent: Tensors, alive: Sequence[int] | None) -> Tensors:
        group, config = self.group, self.config
        # Payloads are packed with no padding, so each is aligned only if those with wider vectors come first.
        names = sorted(sent, key=lambda name: _vector_bytes(sent[name]), reverse=True)
        views, self.combine_offset = self.comm.moe_a2a_dispatch(
            sent["ids"],
            [sent[name] for name in names],
            self.workspace,
            self.metainfo,
            config.max_tokens,
            group.rank,
            group.size,
            config.top_k,
            config.num_experts,
            **self._mask_arguments(alive),
        )[:2]
        return {name: view.flatten(0, 1) for name, view in zip(names, views, strict=True)}

    def mark_gaps(self, ids: torch.Tensor) -> None:
        by_source = ids.unflatten(0, (self.group.size, -1))
        self.comm.moe_a2a_sanitize_expert_ids(
            by_source, self.workspace, self.metainfo, self.group.rank, -1, enable_pdl=False
        )

    def combine_region(self) -> torch.Tensor:
        config = self.config
        size = self.group.size * config.max_tokens * config.hidden * config.dtype.itemsize
        region = self.workspace[self.group.rank].narrow(0, self.combine_offset, size)
        return region.view(config.dtype).view(-1, config.hidden)

    def combine(self, y: torch.Tensor, out: torch.Tensor, alive: Sequence[int] | None) -> None:
        group, config = self.group, self.config
        self.comm.moe_a2a_combine(
            y.unflatten(0, (group.size, -1)),
            len(out),
            self.workspace,
            self.metainfo,
            config.max_tokens,
            group.rank,
            group.size,
            config.top_k,
            self.combine_offset,
            payload_in_workspace=y.data_ptr() == self.combine_region().data_ptr(),
            output=out,
            **self._mask_arguments(alive),
        )

    def close(self) -> None:
        del self.workspace, self.memory

    def _mask_arguments(self, alive: Sequence[int] | None) -> dict[str, Any]:
        if alive is None:
            return {}
        mask = self.comm.moe_a2a_active_rank_mask(alive, self.group.size)
        return {"enable_rank_mask": True, "active_rank_mask": mask}

    def _mapped(self, size: int) -> torch.Tensor:
        """The workspace of ranks that are processes: each allocates its own part and maps its peers'."""
        from flashinfer.comm.mapping import Mapping
        from flashinfer.comm.mnnvl import MnnvlMemory, TorchDistBackend

        MnnvlMemory.initialize()
        # Set directly: set_comm_from_config would make a new process group, with every process of the job.
        MnnvlMemory.comm = TorchDistBackend(self.group.process_group)
        ranks = self.group.size
        self.memory = MnnvlMemory(Mapping(ranks, self.group.rank, tp_size=ranks, moe_ep_size=ranks), size)
        workspace: torch.Tensor = self.memory.as_torch_strided_tensor(torch.uint8)
        _dlpack_records.append(dict(vars(workspace)))
        return workspace


class OneSided:
    """`flashinfer.moe_ep.NVLinkOneSidedAlltoAll`, which owns its workspace and marks the gaps in dispatch."""

    QUANT_FORMATS: ClassVar[dict[str, str]] = {
        "fp32": "DeepSeekFp8",
        "ue8m0": "DeepSeekFp8",  # it has no name for packed scales, but moves any that fit
        "mxfp8": "MXFP8",
        "nvfp4": "NVFP4",
    }
    MOST_TIMEOUT_S = 24 * 60 * 60

    def __init__(self, group: Group, config: Config) -> None:
        from flashinfer import moe_ep
        from flashinfer.comm.mnnvl import MnnvlMemory
        from flashinfer.fused_moe import QuantFormat

        self.config = config
        if count_gpus(group) == 1:
            MnnvlMemory.supports_mnnvl = staticmethod(lambda: True)  # it wants every NVLink up; one GPU uses none
        row_format = config.quantisation
        params = moe_ep.MoEEpCommParams(
            num_experts=config.num_experts,
            top_k=config.top_k,
            max_tokens_per_rank=config.max_tokens,
            hidden_size=config.hidden,
            dtype=config.dtype,
            dispatch_format=QuantFormat[self.QUANT_FORMATS[row_format.name]] if row_format else None,
        )
        bootstrap = moe_ep.BootstrapConfig(world_size=group.size, rank=group.rank, process_group=group.process_group)
        timeout_s = min(math.ceil(config.timeout_s), self.MOST_TIMEOUT_S)
        options = moe_ep.NVLinkOneSidedConfig(comm_backend=_communicator(group), timeout_sec=timeout_s)
        all_to_all = _for_streams(group) if group.streams else moe_ep.NVLinkOneSidedAlltoAll
        self.all_to_all = all_to_all(bootstrap, params, options)
        _dlpack_records.append(dict(vars(self.all_to_all.workspace)))
        self.awaits_combine = False
        self.region: torch.Tensor

    def dispatch(self, sent: Tensors, alive: Sequence[int] | None) -> Tensors:
        if self.awaits_combine:
            # The caller has dropped the last result, as when dispatch is timed alone. There is no call to say so.
            self.all_to_all._state["round_owner"] = None
        result = self.all_to_all.dispatch(
            sent["rows"],
            sent["ids"],
            sent["weights"],
            hidden_states_scale=sent.get("scales"),
            active_rank_mask=self._mask(alive),
        )
        self.awaits_combine = True
        self.region = self.all_to_all.get_combine_input_buffer(self.config.dtype)  # given out only before combine
        received = {"rows": result.hidden_states, "ids": result.topk_ids, "weights": result.topk_weights}
        if "scales" in sent:
            received["scales"] = result.hidden_states_scale
        return received

    def mark_gaps(self, ids: torch.Tensor) -> None:
        """Its dispatch has done so."""

    def combine_region(self) -> torch.Tensor:
        return self.region

    def combine(self, y: torch.Tensor, out: torch.Tensor, alive: Sequence[int] | None) -> None:
        self.all_to_all.combine(y, output=out, active_rank_mask=self._mask(alive))
        self.awaits_combine = False

    def close(self) -> None:
        self.all_to_all.destroy()

    def _mask(self, alive: Sequence[int] | None) -> torch.Tensor | None:
        # The option only picks a kernel at each call. Left on, it would forbid graphs and be timed.
        self.all_to_all.config.enable_rank_mask = alive is not None
        return None if alive is None else self.all_to_all.active_rank_mask(alive)


def _vector_bytes(payload: torch.Tensor) -> int:
    """The library moves a payload in the widest vectors, up to 16 bytes, that divide its row."""
    return math.gcd(payload.shape[1] * payload.element_size(), 16)


def _workspace_of_streams(group: Group, size: int) -> torch.Tensor:
    """Rank 0 allocates `size` bytes for each rank, and the others get the same tensor."""
    workspace = None
    if group.rank == 0:
        workspace = torch.empty(group.size, size, dtype=torch.uint8, device=group.device)
        torch.cuda.current_stream().synchronize()  # the memory's last use on this stream may still be running
    shared: torch.Tensor = group.all_gather_object(workspace)[0]
    return shared


class _StreamCommunicator:
    """The part of FlashInfer's `CommBackend` that is needed when no memory handles are exchanged.

    The library keeps one communicator for the process, so any instance must serve whichever rank calls it.
    """

    _this_thread = threading.local()

    def __init__(self, group: Group) -> None:
        self._this_thread.group = group

    def Get_rank(self) -> Any:
        return self._this_thread.group.rank

    def Get_size(self) -> Any:
        return self._this_thread.group.size

    def allgather(self, value: Any) -> Any:
        return self._this_thread.group.all_gather_object(value)


def _communicator(group: Group) -> Any:
    from flashinfer.comm.mnnvl import TorchDistBackend

    communicator: Any = _StreamCommunicator(group) if group.streams else TorchDistBackend(group.process_group)
    # The library splits it into one part, itself. Its own Split would make a process group with the whole job.
    communicator.Split = lambda color, key: communicator
    return communicator


def _for_streams(group: Group) -> Any:
    """The library's class, with a plain tensor in place of the memory that processes map."""
    from flashinfer.moe_ep import NVLinkOneSidedAlltoAll

    class OnStreams(NVLinkOneSidedAlltoAll):  # type: ignore[misc]
        def _acquire_workspace(self, mapping: Any, comm: Any, metainfo: torch.Tensor) -> dict[str, Any]:
            workspace = _workspace_of_streams(group, int(metainfo[self._index.WORKSPACE_SIZE_INDEX]))
            self._module.moe_a2a_initialize(workspace, metainfo, group.rank, group.size)
            # Dispatch launches this kernel behind one that waits for the other ranks. Loading it only then can wait
            # for the device, and keep those ranks from launching.
            any_ids = torch.empty(group.size, 1, 1, dtype=torch.int32, device=group.device)
            self._module.moe_a2a_sanitize_expert_ids(any_ids, workspace, metainfo, group.rank, -1, self._enable_pdl)
            torch.cuda.current_stream().synchronize()
            group.barrier()
            # A second reference keeps destroy() from syncing the device, on which other ranks may be spinning.
            return {"workspace": workspace, "metainfo": metainfo, "views": {}, "refcount": 2, "round_owner": None}

    return OnStreams
