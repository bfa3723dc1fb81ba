"""Keep the operators in their order under Inductor.

Every rank must make the same calls in the same order, but ranks with different token counts compile different graphs.
Inductor in torch 2.11 to 2.13 notes an ordered operator's place under a name that its scheduler does not look up, and
then reorders independent calls to save memory.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor.lowering import fallback_handler, register_lowering
from torch._inductor.virtualized import V


def keep_in_order(operator: torch._ops.OpOverload) -> None:
    """Make each call of `operator` depend on the graph's last call of any operator in its namespace."""
    call_as_it_is = fallback_handler(operator, add_to_fallback_set=False)

    def is_in_namespace(operation: object) -> bool:
        return getattr(getattr(operation, "op_overload", None), "namespace", None) == operator.namespace

    @register_lowering(operator, type_promotion_kind=None)
    def lower(*arguments: Any) -> Any:
        results = call_as_it_is(*arguments)
        calls: Iterator[Any] = (operation for operation in reversed(V.graph.operations) if is_in_namespace(operation))
        this_call, last_call = next(calls), next(calls, None)
        if last_call is not None:
            V.graph.additional_star_deps[this_call.get_operation_name()].add(last_call.get_name())
        return results
