"""Peer memory inside a node, and lanes between nodes."""
