"""GPT-OSS as a Flax NNX module.

Read `model` for what users call, `transformer` for the pass over the blocks, and `layers` for one block.
"""

from jax_moe.model.model import Model

__all__ = ["Model"]
