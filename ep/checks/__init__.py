"""The correctness suite."""
