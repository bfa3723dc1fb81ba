"""The path by which release 0.1.0 had this adapter."""

from ep.backends.libraries.flashinfer import FlashInfer

__all__ = ["FlashInfer"]
