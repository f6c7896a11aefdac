"""Fine-tune with Tunix's trainer and its default loss: python examples/with_tunix.py MODEL CHATS.jsonl OUTPUT_FOLDER"""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tunix.sft import peft_trainer, utils

import jax_moe

BATCH, STEPS = 2, 20


class TunixModel(nnx.Module):
    """Tunix's calling convention, for training. Attention is causal, and starts afresh at each position zero."""

    def __init__(self, model: nnx.Module) -> None:
        self.model = model

    def __call__(
        self, tokens: jax.Array, positions: jax.Array, cache: None, attention_mask: jax.Array
    ) -> tuple[jax.Array, None]:
        if cache is not None:
            raise ValueError("sample with jax_moe.LLM, which has a cache of its own")
        # Padding on the left is all at position zero, so this hides it too.
        return self.model(tokens, segment_ids=jnp.cumsum(positions == 0, axis=1)), None


def batch_of(examples: list[tuple[np.ndarray, np.ndarray]], length: int) -> dict[str, jax.Array | np.ndarray]:
    """The arguments of Tunix's default loss."""

    def padded(rows: list[np.ndarray]) -> np.ndarray:
        return np.stack([np.pad(row, (0, length - len(row))) for row in rows])

    is_token = padded([np.ones(len(ids), bool) for ids, _ in examples])
    return {
        "input_tokens": padded([ids for ids, _ in examples]),
        "input_mask": padded([mask for _, mask in examples]),
        "positions": utils.build_positions_from_mask(is_token),
        "attention_mask": utils.make_causal_attn_mask(is_token),
    }


def main(source: str, chats: str, output: str) -> None:
    model = jax_moe.load(source)
    jax_moe.add_lora(model, rank=16, alpha=32, rngs=nnx.Rngs(0))

    encoder = jax_moe.ChatEncoder(model)
    with Path(chats).open(encoding="utf-8-sig") as lines:
        examples = [encoder.encode(json.loads(line)["messages"]) for line in lines if line.strip()]
    length = max(len(ids) for ids, _ in examples)
    held_out, *batches = (batch_of(examples[at : at + BATCH], length) for at in range(0, len(examples), BATCH))

    config = peft_trainer.TrainingConfig(eval_every_n_steps=STEPS, max_steps=STEPS)
    trainer = peft_trainer.PeftTrainer(TunixModel(model), optax.adam(1e-3), config)
    print("held-out loss before:", trainer.eval_loss_fn(trainer.model, **held_out))
    trainer.train(batches)
    print("held-out loss after:", trainer.eval_loss_fn(trainer.model, **held_out))
    jax_moe.save_adapter(model, output)


if __name__ == "__main__":
    main(*sys.argv[1:])
