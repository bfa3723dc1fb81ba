"""The path by which release 0.1.0 had this adapter."""

from ep.backends.libraries.deepep_v1 import DeepEPV1, DeepEPV1Latency

__all__ = ["DeepEPV1", "DeepEPV1Latency"]
