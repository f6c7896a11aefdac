"""The model's operations on arrays. Here, and not in the model, a kernel is picked by device or size."""
