"""What a model expects of a torch operation: autocast, profiler ranges and torch.compile."""
