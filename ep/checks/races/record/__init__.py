"""What runs on a rank under a race check: the schedule, and the hooks that write the trace."""
