"""The forward pass of a large batch, over rows that are sorted by expert."""
