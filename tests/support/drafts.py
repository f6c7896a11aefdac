"""A drafter that knows the answers, a policy that decides by chance, and seeded draft heads."""

import json
import random
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from jax_moe.checkpoint.config_file import ConfigFile
from jax_moe.checkpoint.formats import draft_head
from jax_moe.engine.speculation.config import SpeculativeConfig
from jax_moe.engine.speculation.drafters import NgramDrafter
from jax_moe.engine.speculation.policy import DraftPolicy, StepCosts

FREE = StepCosts(fixed=1, experts=0, inactive=0, per_token=0, per_key=0, drafting=0)


def ngram(drafts, **others):
    return {"method": "ngram", "num_speculative_tokens": drafts, **others}


def eagle3(folder, drafts=3, **others):
    return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": drafts, **others}


class FicklePolicy(DraftPolicy):
    """Drafts start, stop and change their length at any step."""

    def __init__(self, drafts, share=0.8):
        super().__init__(SpeculativeConfig.of(ngram(drafts)), FREE)
        self.most = drafts
        self.share = share
        self.random = random.Random(0)

    @property
    def wants_drafts(self):
        return self.random.random() < self.share

    def expects_drafts(self, requests):
        return True

    def lengths(self, requests):
        return [self.random.choice([self.most, self.random.randint(1, self.most)]) for _ in requests]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ToldDrafter(NgramDrafter):
    """It finds the one of `texts` that a sequence has followed so far, and drafts from its row of `guesses`."""

    texts: jax.Array  # [texts, length]
    guesses: jax.Array

    def propose(self, memory, batch, next_tokens):
        def for_request(pages, last):
            tokens = memory[pages].reshape(-1)
            agrees = (self.texts[:, : len(tokens)] == tokens) & (jnp.arange(len(tokens)) < last)
            return self.guesses[agrees.sum(axis=1).argmax(), last + jnp.arange(1, batch.row_width)]

        drafts = jax.vmap(for_request)(batch.pages.full[batch.pages.slot], batch.first_position)
        return drafts, batch.query_count - 1, memory


def head_config(model_config, draft_vocab, **changes):
    layer = {
        "model_type": "llama",
        "vocab_size": model_config.vocab_size,
        "hidden_size": model_config.hidden_size,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 1024,
    }
    values = {"speculators_model_type": "eagle3", "transformer_layer_config": layer, "draft_vocab_size": draft_vocab}
    return values | {"eagle_aux_hidden_state_layer_ids": [0, 1, 1]} | changes


def write_head(folder, model_config, draft_vocab=200, **changes):
    """With seeded weights."""
    values = head_config(model_config, draft_vocab, **changes)
    config_file = ConfigFile(folder, values)
    shapes = draft_head.tensor_shapes(draft_head.read_config(config_file, model_config))

    rng = np.random.default_rng(0)
    tensors = {}
    for name, shape in shapes.items():
        mean, deviation = (1, 0.2) if len(shape) == 1 else (0, 1 if "embed" in name else shape[1] ** -0.5)
        tensors[name] = rng.normal(mean, deviation, shape).astype(np.float32)
    tensors["d2t"] = np.sort(rng.choice(model_config.vocab_size, draft_vocab, replace=False)) - np.arange(draft_vocab)

    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(values))
    return folder
