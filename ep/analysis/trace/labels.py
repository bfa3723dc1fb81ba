"""Gives each kernel its component: by its name or, where one kernel serves two components, by its neighbours."""

import re
from collections.abc import Callable

import numpy as np

from ep.analysis.trace.file import COPY, Trace
from ep.analysis.trace.kernel_rules import LABELS, PARTS_OF_COLLECTIVE, Rules

_NOTIFY = re.compile(r"^[^<(]*cached_notify(?!_dispatch|_combine)")
_ACTIVATION = re.compile(r"act_and_mul|silu_(and_)?mul|swiglu", re.IGNORECASE)
_OF_EXPERTS = re.compile(r"moe|expert|masked|group|gemm|matmul|^bmm_|with_weight", re.IGNORECASE)


def label_work(trace: Trace, rules: Rules) -> np.ndarray:
    """An index into LABELS for each piece of GPU work, or -1 for a copy."""

    def named(test: Callable[[str], object]) -> np.ndarray:
        """Which work has such a name. The extra entry at the end is that of COPY."""
        return np.array([bool(test(kernel)) for kernel in trace.kernel_names] + [False])[trace.name]

    label = np.array([LABELS.index(rules.label(kernel)) for kernel in trace.kernel_names] + [COPY])[trace.name]
    built_in = ~named(rules.is_users)

    # DeepEP runs the same notify before a combine and before a dispatch with a handle.
    is_call = np.isin(label, [LABELS.index(part) for part in PARTS_OF_COLLECTIVE])
    notifies, calls = _neighbours(trace, named(_NOTIFY.search) & built_in & ~is_call, is_call, following=True)
    label[notifies] = label[calls]

    # Dense layers and shared experts run the same activation as routed experts do.
    is_moe = label == LABELS.index("moe")
    is_activation = named(lambda kernel: _ACTIVATION.search(kernel) and not _OF_EXPERTS.search(kernel))
    is_matmul = named(rules.is_plain_matmul) | (is_moe & ~is_activation)
    activations, matmuls = _neighbours(trace, is_activation & is_moe & built_in, is_matmul, following=False)
    label[activations] = label[matmuls]
    return label


def _neighbours(
    trace: Trace, is_asking: np.ndarray, is_candidate: np.ndarray, *, following: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The asking kernels that have a candidate after them, or before them, on their stream; and the nearest such."""
    order = np.lexsort((trace.stream, trace.device))  # stable, so each stream stays in order of time
    if following:
        order = order[::-1]
    latest = np.maximum.accumulate(np.where(is_candidate[order], np.arange(len(order)), -1))
    found = is_asking[order] & (latest >= 0)
    asking, nearest = order[found], order[latest[found]]
    same_stream = (trace.stream[asking] == trace.stream[nearest]) & (trace.device[asking] == trace.device[nearest])
    return asking[same_stream], nearest[same_stream]
