"""Timing, results, baselines, the gate and history."""
