"""Conversations as token ids for training. `ChatEncoder` is the public face of this package."""
