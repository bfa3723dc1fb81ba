"""The launches of a combine whose rows travel as e4m3. See `ep.kernels.optional.fp8_combine`."""

import torch

from ep.backends.native.endpoint import Endpoint, is_aligned, token_range
from ep.backends.native.handle import Handle
from ep.backends.native.transfer import CombineInputs
from ep.kernels.combine import Offer
from ep.kernels.launch import Launch


class Fp8CombineEndpoint(Endpoint):
    """The backward pass of a dispatch is a combine too. Its rows are not packed, and take the usual way."""

    def staging_overwrites(self, y: torch.Tensor, handle: Handle) -> bool:
        return False  # packed rows have an area of their own

    def stage(self, inputs: CombineInputs) -> tuple[Offer, list[Launch]]:
        if inputs.packed is None:
            return super().stage(inputs)
        y, handle, kind, area = inputs.y, inputs.handle, inputs.kind, self.geometry.packed_area
        offer = Offer(y.data_ptr(), y.stride()[0] * y.itemsize, area, area, inputs.weighted)
        kernel, grid = self.kernels.stage_fp8(kind, handle.rows, is_aligned(kind.hidden, y))
        turn = handle.serial % len(self._landed)
        links = self._landed[turn].links if handle.links is None else handle.links.data_ptr()
        launch = kernel.bind(
            grid.blocks, self._node, offer, handle.summary_address, links,
            kind.hidden, inputs.packed.row_bytes, self.geometry.chained,
        )  # fmt: skip
        return offer, [launch]

    def gather(
        self,
        offer: Offer,
        inputs: CombineInputs,
        out: torch.Tensor,
        bias: torch.Tensor | None,
        *,
        first: int,
        announce: bool,
        wait: bool,
        final: bool,
    ) -> list[Launch]:
        """Across nodes, `out` is for a node's sums, and has packed rows too."""
        if inputs.packed is None:
            return super().gather(offer, inputs, out, bias, first=first, announce=announce, wait=wait, final=final)
        handle, kind = inputs.handle, inputs.kind
        kernel, grid = self.kernels.gather_fp8(kind, len(out), is_aligned(kind.hidden, out, bias))
        tokens = token_range(out, bias, grid, first=first, fan_out=self.geometry.fan_out)._replace(hidden=kind.hidden)
        routes, plane = handle.records.data_ptr(), handle.tokens * handle.top_k

        launches = self.meet(offer, announce=announce, wait=True) if wait else []
        launch = kernel.bind(
            grid.blocks, self._node, offer, tokens, routes, plane, handle.top_k,
            inputs.packed.row_bytes, self._targets, self._factors,
        )  # fmt: skip
        launches.append(launch)
        if final and self._has_peers:
            launches.append(self.kernels.leave.bind(1, self._node))
        return launches
