"""Backends with a fault put in on purpose. They test the checks: `ep selftest` fails if one survives."""
