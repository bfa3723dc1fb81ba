import os
import re

import pytest

from tests.runner.machines import Card, Machine
from tests.runner.scratch import Scratch

_OUTSIDE = re.compile(
    r"(NCCL|OFI|FI|TORCH_NCCL|NVSHMEM|CUDA|GITHUB|SLURM|MASTER|RUNNER|EP_CI|EP_NCCL|EP_JIT)_.*|(LOCAL_)?RANK"
)


@pytest.fixture
def plain_environment(monkeypatch):
    for name in [*filter(_OUTSIDE.fullmatch, os.environ), "LD_LIBRARY_PATH"]:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def machine(monkeypatch, tmp_path, plain_environment):
    """Eight H100s with NVLink and no NIC."""
    machine = Machine(monkeypatch, tmp_path)
    machine.cards = [Card() for _ in range(8)]
    return machine


@pytest.fixture
def scratch(tmp_path, plain_environment):
    return Scratch(tmp_path)
