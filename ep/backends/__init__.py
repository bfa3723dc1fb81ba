"""The built-in backends and their registry."""
