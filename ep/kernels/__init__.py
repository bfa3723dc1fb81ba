"""The Triton kernels of the native backend."""
