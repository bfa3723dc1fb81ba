"""Timings measured by other tools, as results that the gate and the history accept."""
