"""The runner key: the name under which a machine type's baseline and history are kept."""

import re

from ep.runner.findings import Job
from ep.runner.gpus import Gpu, read_gpus
from ep.runner.nics import Port, fabric, read_ports


def runner_key(placement: str, ranks: int, nodes: int = 1) -> str:
    """MODEL_NODESxGPUS[_INTERCONNECT][_NIC]_PLACEMENT for the GPUs that the ranks use, or "cpu".

    Software is left out, so that an upgrade is compared with the times before it.
    """
    job = Job(placement=placement, ranks=ranks, nodes=nodes)
    return key_of(job, read_gpus().visible if job.gpus_per_node else [], read_ports())


def key_of(job: Job, visible: list[Gpu], ports: list[Port]) -> str:
    gpus = visible[: job.gpus_per_node]
    if not gpus:
        return "cpu"
    parts = ["-".join(sorted({model_name(gpu.name) for gpu in gpus})), f"{job.nodes}x{len(gpus)}"]
    if len(gpus) > 1:
        used = {gpu.index for gpu in gpus}
        # One link is enough: a card that has lost its links is a sick runner, not another type.
        parts.append("nvlink" if any(used.intersection(gpu.nvlink_peers) for gpu in gpus) else "pcie")
    if job.nodes > 1:
        up = [port for port in fabric(ports) if port.active]
        parts.append(f"{up[0].kind}{max(port.rate_gbps for port in up):.0f}" if up else "tcp")
    return "_".join([*parts, job.placement])


def model_name(name: str) -> str:
    words = re.findall(r"[a-z0-9]+", name.lower())
    return "-".join(word for word in words if word not in ("nvidia", "geforce", "tesla")) or "unknown"
