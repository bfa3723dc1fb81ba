"""The traffic model and profiler-trace summaries."""
