"""Cases, routing patterns, model shapes and byte counts."""
