"""The file formats: safetensors shards, Orbax, PEFT's adapters and EAGLE-3 draft heads."""
