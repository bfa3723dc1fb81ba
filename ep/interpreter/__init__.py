"""What Triton's interpreter lacks to stand in for a GPU."""
