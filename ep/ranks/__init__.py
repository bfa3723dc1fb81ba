"""Start, drive and reap ranks."""
