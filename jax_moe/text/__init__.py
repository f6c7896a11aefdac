"""From text and conversations to tokens, and back. Nothing here imports JAX."""
