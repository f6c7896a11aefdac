"""The code between an engine and its users, which `LLM`, `jax-moe generate` and the server share.

`offline` runs a list of prompts, and `completion` turns the engine's updates into text. Where the engines run in other
processes or threads, a `Controller` hands requests to each rank's `Worker`, over a `Link`.
"""
