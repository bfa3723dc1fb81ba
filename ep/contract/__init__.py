"""What every backend promises: config, results, limits and errors."""
