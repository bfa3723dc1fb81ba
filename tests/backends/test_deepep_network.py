"""What the DeepEP V2 adapter tells the library about the network, on a stand-in for the library and for sysfs."""

import math
import os
import socket
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import ep
from ep.backends import adapting
from ep.backends.libraries import deepep

CONFIG = ep.Config(num_experts=16, top_k=2, hidden=256, max_tokens=4)


def add_ports(root, count, gbps, *, state="4: ACTIVE", devices=True):
    for number in range(count):
        port = root / f"sys/class/infiniband/nic{gbps}_{number}/ports/1"
        port.mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
        (port / "rate").write_text(f"{gbps} Gb/sec (4X NDR)\n")
    if devices:
        (root / "dev/infiniband").mkdir(parents=True, exist_ok=True)
        (root / "dev/infiniband/uverbs0").touch()


class TwoRanks(ep.Group):
    def __init__(self, peer_host, peer_knows_rates):
        self.rank, self.size, self.device, self.process_group = 0, 2, torch.device("cpu"), None
        self.peer_host, self.peer_knows_rates = peer_host, peer_knows_rates

    def all_gather_object(self, value):
        if value == socket.gethostname():
            return [value, self.peer_host or value]
        if isinstance(value, tuple):
            return [value, (self.peer_host or value[0], "another card")]
        return [value, value and self.peer_knows_rates] if isinstance(value, bool) else [value, value]


@pytest.fixture
def build(monkeypatch, tmp_path):
    for name in ("EP_DISABLE_GIN", "NCCL_IB_DISABLE", "NCCL_NET"):
        monkeypatch.delenv(name, raising=False)
    rates = partial(adapting.rdma_rates_gbps, tmp_path)
    monkeypatch.setattr(adapting, "rdma_rates_gbps", rates)
    monkeypatch.setattr(deepep, "rdma_rates_gbps", rates)
    monkeypatch.setattr(deepep, "admit", lambda *_: None)
    monkeypatch.setattr(deepep, "_host_group", lambda _: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="a card"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)

    def build(*, peer_host=None, ibstat_gbs=0, smi_gbs=400, peer_knows_rates=True):
        class Buffer:
            def __init__(self, *_, **__):
                self.gin = os.environ.get("EP_DISABLE_GIN") != "1"

            def get_theoretical_num_sms(self, num_experts, num_topk, rdma_gbs=0, nvlink_gbs=0):
                """One SM for each GB/s of the slower link."""
                if not peer_host:
                    return 4
                return math.ceil(1 / max(1 / (rdma_gbs or ibstat_gbs), 1 / (nvlink_gbs or smi_gbs)))

            def destroy(self):
                pass

        monkeypatch.setitem(sys.modules, "deep_ep", SimpleNamespace(ElasticBuffer=Buffer, topk_idx_t=torch.int64))
        return deepep.DeepEP(TwoRanks(peer_host, peer_knows_rates), CONFIG)

    return build


@pytest.mark.parametrize(
    ("ports", "settings", "gin"),
    [
        ({}, {}, True),
        ({"devices": False}, {}, False),
        ({"state": "1: DOWN"}, {}, False),
        ({}, {"NCCL_IB_DISABLE": "1"}, False),
        ({}, {"NCCL_NET": "Socket"}, False),
    ],
)
def test_one_node_has_gin_only_with_a_port_that_nccl_can_use(build, tmp_path, monkeypatch, ports, settings, gin):
    add_ports(tmp_path, 8, 400, **ports)
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert build().buffer.gin is gin


def test_a_library_that_knows_its_rates_chooses_for_itself(build, tmp_path):
    add_ports(tmp_path, 8, 400)
    assert build().tuning["num_sms"] == build(peer_host="other", ibstat_gbs=50).tuning["num_sms"] == 0


@pytest.mark.parametrize("lacking", [{}, {"ibstat_gbs": 9, "smi_gbs": 0}, {"ibstat_gbs": 9, "peer_knows_rates": False}])
@pytest.mark.parametrize(("count", "gbps", "gb_per_s"), [(8, 200, 25), (32, 100, 50), (1, 400, 50)])
def test_one_that_does_not_is_given_a_gpus_share_of_the_nics(build, tmp_path, lacking, count, gbps, gb_per_s):
    add_ports(tmp_path, count, gbps)
    add_ports(tmp_path, 2, 25)
    assert build(peer_host="other", **lacking).tuning["num_sms"] == gb_per_s


def test_with_no_rate_at_all_the_machine_is_blamed(build):
    with pytest.raises(ep.contract.errors.UnavailableError, match="no RDMA port"):
        build(peer_host="other")
