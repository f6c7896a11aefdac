"""Where checkpoints are kept: local folders, the Hugging Face hub and object stores."""
