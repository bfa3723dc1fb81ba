"""The Megatron adapters on CPU ranks, so that a machine without a GPU can tell whether they fit a release.

The dispatchers' own code runs. Their one side stream and their device are replaced, in the ranks' processes only.
"""

from contextlib import nullcontext
from dataclasses import replace

import torch

from ep.backends.libraries import megatron

LIBRARY = replace(megatron.LIBRARY, least_capability=None)


class Stream:
    """On a CPU, all work is done by the time that anything could wait for it."""

    def wait_stream(self, other):
        pass

    def record_event(self):
        return self

    def synchronize(self):
        pass


def already_on_cpu(tensor, as_numpy=False, record_stream=False):
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def on_cpu(adapter):
    class OnCpu(adapter):
        limits = replace(adapter.limits, placements=("cpu",))
        unavailable = staticmethod(LIBRARY.unavailable)

        def __init__(self, group, config):
            from megatron.core.transformer.moe import token_dispatcher

            token_dispatcher.maybe_move_tensor_to_cpu = already_on_cpu
            torch.cuda.current_device = lambda: "cpu"
            torch.cuda.Stream = torch.cuda.current_stream = Stream
            torch.cuda.stream = nullcontext
            super().__init__(group, config)

    return OnCpu


AllToAll = on_cpu(megatron.Megatron)
Dropping = on_cpu(megatron.MegatronDropping)
AllGather = on_cpu(megatron.MegatronAllGather)
