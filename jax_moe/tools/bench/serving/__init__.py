"""The benchmarks of a server: its start, its streams and its ranks."""
