"""The cases of the race checks."""
