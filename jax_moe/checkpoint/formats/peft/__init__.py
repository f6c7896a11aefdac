"""PEFT's folder for a LoRA adapter."""

from jax_moe.checkpoint.formats.peft.contents import AdapterWeights
from jax_moe.checkpoint.formats.peft.reading import StoredAdapter
from jax_moe.checkpoint.formats.peft.writing import write

__all__ = ["AdapterWeights", "StoredAdapter", "write"]
