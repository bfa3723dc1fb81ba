"""Runs the inline PTX that Triton kernels use for signals. Triton's interpreter has none."""
