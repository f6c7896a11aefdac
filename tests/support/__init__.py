"""Checkpoints, oracles, servers and processes that several tests need."""
