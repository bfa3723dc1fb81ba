"""Which ranks share a node."""

import socket
from collections import Counter
from itertools import groupby

from ep.contract.errors import InputError
from ep.contract.group import Group


def find_node_size(group: Group, ranks_per_node: int | None) -> int:
    """Collective. The ranks in each node: `ranks_per_node` if given, else those on each host."""
    hosts = group.all_gather_object(socket.gethostname())
    if ranks_per_node is not None:
        size = min(ranks_per_node, group.size)
        if group.size % size:
            raise InputError(f"ranks_per_node={size} does not divide {group.size} ranks")
        return size
    runs = [len(list(ranks)) for _, ranks in groupby(hosts)]
    if len(runs) != len(set(hosts)) or len(set(runs)) > 1:
        raise InputError(
            f"each host must hold an equal block of consecutive ranks, but they hold {dict(Counter(hosts))} in "
            f"{len(runs)} blocks; renumber the ranks, or set ranks_per_node"
        )
    return runs[0]
