"""torch.distributed._symmetric_memory for CPU ranks of one host, on files in memory that they all map."""

import math
import mmap
import os
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ep.interpreter import Unmodelled, device

_DEFAULT_PAD_BYTES = 9216  # torch's: a word for each of 32 channels and 72 ranks
_WORD_BYTES = 4
_LONGEST_SLEEP_S = 0.02


@dataclass
class _Allocation:
    """One rank's buffer and signal pad. It is dropped with its tensor, and a handle keeps the memory itself."""

    mapping: mmap.mmap  # of the buffer
    paths: tuple[str, str]
    sizes_bytes: tuple[int, int]
    group_name: str | None
    handles: dict[str, "SymmetricMemory"] = field(default_factory=dict)  # by the group's name


_allocations: dict[int, _Allocation] = {}  # by the address of the buffer


def _map(path: str, size_bytes: int) -> torch.Tensor:
    return torch.from_file(path, shared=True, size=max(size_bytes, 1), dtype=torch.uint8)[:size_bytes]


class _MissingMember(Unmodelled, AttributeError):
    """It is an AttributeError too, for code that asks what this version of torch has."""


def _free(address: int, descriptors: list[int]) -> None:
    del _allocations[address]
    for descriptor in descriptors:
        os.close(descriptor)


class SymmetricMemory:
    """Takes the place of torch's `_SymmetricMemory`, through which the module's functions allocate and meet."""

    signal_pad_size = _DEFAULT_PAD_BYTES
    multicast_ptr = 0  # as on a machine without NVSwitch
    offset = 0
    device = torch.device("cpu")

    def __init__(self, rank: int, buffers: list[torch.Tensor], pads: list[torch.Tensor]) -> None:
        self.rank, self.world_size = rank, len(buffers)
        self._buffers, self._pads = buffers, pads
        self.buffer_size, self.signal_pad_size = len(buffers[rank]), len(pads[rank])
        self.buffer_ptrs = [buffer.untyped_storage().data_ptr() for buffer in buffers]
        self.signal_pad_ptrs = [pad.data_ptr() for pad in pads]
        self._tables = np.array([self.buffer_ptrs, self.signal_pad_ptrs], dtype=np.uint64)
        self.buffer_ptrs_dev, self.signal_pad_ptrs_dev = (table.ctypes.data for table in self._tables)

    @staticmethod
    def empty_strided_p2p(
        size: Sequence[int],
        stride: Sequence[int],
        dtype: torch.dtype,
        device: Any,
        group_name: str | None = None,
        alloc_id: int | None = None,
    ) -> torch.Tensor:
        """The device is ignored."""
        elements = 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
        sizes_bytes = elements * dtype.itemsize, SymmetricMemory.signal_pad_size
        descriptors = [os.memfd_create(name) for name in ("symmetric-buffer", "signal-pad")]
        buffer_path, pad_path = (f"/proc/{os.getpid()}/fd/{descriptor}" for descriptor in descriptors)
        os.truncate(buffer_path, max(sizes_bytes[0], 1))
        os.truncate(pad_path, sizes_bytes[1])
        mapping = mmap.mmap(descriptors[0], 0)
        storage = torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
        _allocations[storage.data_ptr()] = _Allocation(mapping, (buffer_path, pad_path), sizes_bytes, group_name)
        weakref.finalize(storage, _free, storage.data_ptr(), descriptors)
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, size, stride)  # type: ignore[call-overload,no-any-return]

    @staticmethod
    def rendezvous(tensor: torch.Tensor, group_name: str | None = None) -> "SymmetricMemory | None":
        """Collective the first time. As in torch, it gives None for a tensor that is not in symmetric memory."""
        address = tensor.untyped_storage().data_ptr()
        if address not in _allocations:
            return None
        own = _allocations[address]
        group_name = group_name or own.group_name
        if group_name is None:
            raise RuntimeError("rendezvous needs a group, unless the allocation has named one")
        if group_name not in own.handles:
            own.handles[group_name] = _meet(own, dist.distributed_c10d._resolve_process_group(group_name))  # type: ignore[arg-type]
        return own.handles[group_name]

    @staticmethod
    def is_symm_mem_tensor(tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in _allocations

    @staticmethod
    def has_multicast_support(*_: Any) -> bool:
        return False

    @staticmethod
    def get_backend(_: Any) -> str:
        return "CUDA"

    @staticmethod
    def set_backend(name: str) -> None:
        """They all have the same peer pointers."""

    @staticmethod
    def set_group_info(*_: Any) -> None:
        """The ranks meet through the group itself."""

    def __getattr__(self, name: str) -> Any:
        raise _MissingMember(f"symmetric memory's {name}")

    def get_buffer(self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0) -> torch.Tensor:
        return _view(self._buffers[self._checked(rank)], sizes, dtype, storage_offset)

    def get_remote_tensor(self, peer: int, sizes: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self.get_buffer(peer, sizes, dtype)

    def get_signal_pad(
        self, rank: int, sizes: Sequence[int] = (), dtype: torch.dtype | None = None, storage_offset: int = 0
    ) -> torch.Tensor:
        dtype = dtype or torch.uint32
        sizes = sizes or (self.signal_pad_size // dtype.itemsize,)
        return _view(self._pads[self._checked(rank)], sizes, dtype, storage_offset)

    def _checked(self, rank: int) -> int:
        if not 0 <= rank < self.world_size:
            raise RuntimeError(f"rank {rank} is not one of this symmetric memory's {self.world_size}")
        return rank

    # A channel has a word for each sender. It is raised from 0 to 1 with release order, and lowered with acquire.

    def barrier(self, channel: int = 0, timeout_ms: int = 0) -> None:
        peers = [peer for peer in range(self.world_size) if peer != self.rank]
        with device.kernel("symm_mem.barrier"):
            _flip([self._word(peer, channel, self.rank) for peer in peers], 1, timeout_ms)
            _flip([self._word(self.rank, channel, peer) for peer in peers], 0, timeout_ms)

    def put_signal(self, dst_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        with device.kernel("symm_mem.put_signal"):
            _flip([self._word(dst_rank, channel, self.rank)], 1, timeout_ms)

    def wait_signal(self, src_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        with device.kernel("symm_mem.wait_signal"):
            _flip([self._word(self.rank, channel, src_rank)], 0, timeout_ms)

    def _word(self, holder: int, channel: int, sender: int) -> int:
        offset = _WORD_BYTES * (channel * self.world_size + self._checked(sender))
        if not 0 <= offset < self.signal_pad_size:
            raise RuntimeError(f"channel {channel} is outside the signal pad of {self.signal_pad_size} bytes")
        return self.signal_pad_ptrs[self._checked(holder)] + offset

    @staticmethod
    def memset32(tensor: torch.Tensor, offset: int, val: int, count: int = 1) -> torch.Tensor:
        _write_words(tensor, range(offset, offset + count), val, sem="relaxed")
        return tensor

    @staticmethod
    def stream_write_value32(tensor: torch.Tensor, offset: int, val: int) -> torch.Tensor:
        """The driver puts a fence of system scope before it."""
        _write_words(tensor, range(offset, offset + 1), val, sem="release")
        return tensor


def _meet(own: _Allocation, group: dist.ProcessGroup) -> SymmetricMemory:
    everyone: list[Any] = [None] * group.size()
    dist.all_gather_object(everyone, (os.uname().nodename, own.paths, own.sizes_bytes), group=group)
    hosts, paths, sizes = zip(*everyone, strict=True)
    if len(set(hosts)) > 1:
        raise Unmodelled("symmetric memory between hosts")
    if len(set(sizes)) > 1:
        raise RuntimeError(f"symmetric memory needs one size on all ranks; buffers and pads have {sizes} bytes")
    buffers, pads = ([_map(pair[part], own.sizes_bytes[part]) for pair in paths] for part in (0, 1))
    # At the tensor's own address, since a backend may find a view's offset by subtracting that.
    buffers[group.rank()] = torch.frombuffer(own.mapping, dtype=torch.uint8)[: own.sizes_bytes[0]]
    dist.barrier(group)  # no rank may close its files before all have mapped them
    return SymmetricMemory(group.rank(), buffers, pads)


def _view(memory: torch.Tensor, sizes: Sequence[int], dtype: torch.dtype, offset: int) -> torch.Tensor:
    end = (offset + math.prod(sizes)) * dtype.itemsize
    if end > len(memory):
        raise RuntimeError(f"the requested view ends at byte {end}, but the memory has {len(memory)}")
    return memory[offset * dtype.itemsize : end].view(dtype).view(*sizes)


def _flip(words: list[int], value: int, timeout_ms: int) -> None:
    """Set each word to `value` as soon as it holds the opposite, with a thread for each."""
    addresses = np.array(words, dtype=np.uint64)
    values = np.full(len(words), value, dtype=np.uint32)
    pending = np.ones(len(words), dtype=bool)
    sem, threads = "release" if value else "acquire", np.arange(len(words))
    began = time.monotonic()
    while pending.any():
        old = device.atomic(
            "cas", addresses, values, pending, sem=sem, scope="sys", compare=1 - values, threads=threads
        )
        pending = pending & (old != 1 - value)
        waited_s = time.monotonic() - began
        if pending.any() and not device.pretend_gpu():  # a race check does its own waiting
            if timeout_ms and waited_s > timeout_ms / 1000:
                raise RuntimeError(f"a signal of symmetric memory did not pass within {timeout_ms} ms")
            time.sleep(min(waited_s / 8, _LONGEST_SLEEP_S))


def _write_words(tensor: torch.Tensor, words: range, value: int, *, sem: str) -> None:
    if tensor.dim() != 1 or tensor.dtype != torch.uint32 or not 0 <= words.start < words.stop <= len(tensor):
        raise RuntimeError(f"expected a flat uint32 tensor that holds the words {words.start} to {words.stop - 1}")
    addresses = tensor.data_ptr() + _WORD_BYTES * np.array(words, dtype=np.uint64)
    values, threads = np.full(len(words), value, dtype=np.uint32), np.zeros(len(words), dtype=np.int64)
    with device.kernel("symm_mem.write"):
        device.store(addresses, values, np.ones(len(words), dtype=bool), sem=sem, threads=threads)
