"""Replay the ranks' traces under the PTX memory model, and explain the accesses that it leaves unordered."""
