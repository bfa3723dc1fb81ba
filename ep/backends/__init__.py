"""The built-in backends and their registry."""

from ep.backends.registry import absolute, load, names, require_available, unavailable

__all__ = ["absolute", "load", "names", "require_available", "unavailable"]
