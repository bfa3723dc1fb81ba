"""Hardware identity and health."""
