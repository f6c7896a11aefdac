"""The benchmarks of LoRA training, beside `transformers`."""
