"""Dispatch and combine inside one node.

A call that is not split issues all of its launches when it is sent. A split one leaves the wait for its peers, and
all that follows that wait, until it is received.
"""

from dataclasses import dataclass

import torch

from ep.backends.native.endpoint import Endpoint
from ep.backends.native.transfer import CombineInputs, DispatchInputs
from ep.contract.dispatched import Dispatched
from ep.kernels.launch import Launch


@dataclass(slots=True)
class _SentDispatch:
    endpoint: Endpoint
    deferred: list[Launch] | None  # None unless the call is split
    result: Dispatched

    def receive(self) -> Dispatched:
        if self.deferred is not None:
            self.endpoint.run("dispatch", self.deferred)
        return self.result


@dataclass(slots=True)
class _SentCombine:
    endpoint: Endpoint
    deferred: list[Launch] | None  # None unless the call is split
    result: torch.Tensor
    inputs: CombineInputs  # kept alive for the deferred launches, which hold only their addresses

    def receive(self) -> torch.Tensor:
        if self.deferred is not None:
            self.endpoint.run("combine", self.deferred)
        return self.result


class OneNode:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint

    def send_dispatch(self, inputs: DispatchInputs, split: bool) -> _SentDispatch:
        endpoint = self.endpoint
        handle, plan = endpoint.begin_dispatch(inputs.ids)
        num_rows = None
        planned = False
        if inputs.exact and inputs.earlier is not None:
            num_rows = inputs.earlier.rows
        elif inputs.exact:
            endpoint.run("dispatch", [endpoint.plan(plan, inputs.ids, inputs.weights, tell_host=True)])
            self.synchronize("dispatch")
            endpoint.status.raise_peer_failure()
            num_rows = endpoint.status.num_rows
            planned = True
        delivery = endpoint.allocate_result(handle, plan, inputs, num_rows)

        payload = None if inputs.payload is None else endpoint.allocate_payload(delivery, inputs)
        direct = None if planned or split or payload else endpoint.direct(delivery, inputs)
        if direct is not None:
            sending = [direct]
        else:
            sending = [] if planned else [endpoint.plan(plan, inputs.ids, inputs.weights, tell_host=False)]
            if payload and inputs.payload is not None:
                sending += endpoint.scatter(payload, inputs.payload, None, first=0, final=False, wait=False)
            sending += endpoint.scatter(delivery, inputs.x, inputs.scales, first=0, final=True, wait=not split)
        receiving = endpoint.finish(delivery, wait=split)
        if payload:
            receiving += endpoint.finish(payload, wait=False)
        if split:
            endpoint.run("dispatch", sending)
            return _SentDispatch(endpoint, receiving, delivery.dispatched)
        endpoint.run("dispatch", sending + receiving)
        return _SentDispatch(endpoint, None, delivery.dispatched)

    def send_combine(self, inputs: CombineInputs, split: bool) -> _SentCombine:
        endpoint = self.endpoint
        out = inputs.y.new_empty(inputs.handle.tokens, inputs.kind.hidden)
        offer, staging = endpoint.stage(inputs)
        summing = endpoint.gather(offer, inputs, out, inputs.bias, first=0, announce=not split, wait=True, final=True)
        if split:
            endpoint.run("combine", staging + endpoint.meet(offer, announce=True, wait=False))
            return _SentCombine(endpoint, summing, out, inputs)
        endpoint.run("combine", staging + summing)
        return _SentCombine(endpoint, None, out, inputs)

    def synchronize(self, phase: str) -> None:
        if self.endpoint.group.device.type == "cuda":
            torch.cuda.current_stream(self.endpoint.group.device).synchronize()

    def close(self) -> None:
        """There is nothing to close but the peer memory, which goes with the endpoint."""
