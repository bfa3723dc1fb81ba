"""The native backend: the host side of ep's own kernels."""

from ep.backends.native.buffer import Buffer

__all__ = ["Buffer"]
