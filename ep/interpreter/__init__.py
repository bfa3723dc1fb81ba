"""What Triton's interpreter lacks to stand in for a GPU."""


class Unmodelled(Exception):
    """A kernel or its host code did something that has no model on a CPU. The message names it."""
