"""The backward pass on a GPU."""
