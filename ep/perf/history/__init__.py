"""Nightly tracking: the store of runs, and the steps and drift found in it."""
