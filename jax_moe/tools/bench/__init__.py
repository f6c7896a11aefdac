"""Benchmarks. Each figure is measured beside its floor, and beside its peers, in one run."""
