"""The computation that a call is overlapped with: a shared expert's first GEMM, on this rank's tokens."""

from collections.abc import Callable

import torch

from ep.contract.config import Config

# DeepSeek-V3's gate and up projections. It is fixed, so that both sides of a comparison do the same work.
_COLUMNS = 4096
_CPU_COLUMNS = 16


class Gemm:
    def __init__(self, config: Config, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        columns = _COLUMNS if on_gpu else _CPU_COLUMNS
        # A GEMM's power, and so its clock, depends on its values.
        generator = torch.Generator(device).manual_seed(0)
        self._rows, self._weights = (
            torch.randn(count, config.hidden, generator=generator, device=device, dtype=torch.bfloat16)
            for count in (config.max_tokens, columns)
        )
        self._out = self._rows.new_empty(config.max_tokens, columns)
        self._stream = torch.cuda.Stream(device) if on_gpu else None
        self.run_beside(lambda: None)  # cuBLAS makes its workspace, which it cannot do in a capture

    def run_beside(self, call: Callable[[], None]) -> None:
        """Start the GEMM on a stream of its own, make the call, and have the current stream wait for both."""
        if self._stream is None:
            torch.mm(self._rows, self._weights.T, out=self._out)
            call()
            return
        main = torch.cuda.current_stream()
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            torch.mm(self._rows, self._weights.T, out=self._out)
        call()
        main.wait_stream(self._stream)
