"""Loading an EAGLE-3 draft head."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors import safe_open

from jax_moe.checkpoint.canonical import Shape
from jax_moe.checkpoint.config_file import CONFIG, ConfigFile
from jax_moe.checkpoint.formats.draft_head.settings import read_config
from jax_moe.checkpoint.formats.shards import Safetensors, shards_of
from jax_moe.checkpoint.storage.source import locate
from jax_moe.model import Model
from jax_moe.model.eagle3 import Eagle3Config, Eagle3Head, Eagle3Weights
from jax_moe.model.linear import Linear, RMSNorm

logger = logging.getLogger(__name__)

_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"
_OFFSETS = "d2t"


def load_head(location: str, revision: str | None, model: Model) -> Eagle3Head:
    """Load a draft head for `model`, in the model's dtype, on the default device."""
    source = locate(location, revision)
    config_file = ConfigFile.read(source.folder / CONFIG)
    config = read_config(config_file, model.config)
    logger.info("The draft head's taps are %s", list(config.taps))

    source.fetch_weights(is_orbax=False)
    tensors = Safetensors(source.folder, shards_of(source.folder, config_file))
    token_ids = _token_ids(tensors, config.draft_vocab, config.layer.vocab_size)

    # A head's file may leave out what it shares with the model.
    shared = {_EMBEDDING: model.embedding}
    if config.draft_vocab == config.layer.vocab_size and isinstance(model.head, Linear):
        shared[_HEAD] = model.head.weight
    layer_name = "midlayer" if "midlayer.hidden_norm.weight" in tensors.stored else "layers.0"

    arrays = {}
    for name, shape in tensor_shapes(config).items():
        stored_name = name.replace("layers.0", layer_name)
        if name in shared and name not in tensors.stored:
            arrays[name] = jnp.copy(shared[name][...])  # A training step may donate the model's own.
        else:
            tensors.check(stored_name, shape, packed=False)
            arrays[name] = tensors.to_device(stored_name, model.dtype, rows=None)
    return Eagle3Head(config, _weights(arrays, token_ids, config.layer.norm_eps))


def tensor_shapes(config: Eagle3Config) -> dict[str, Shape]:
    """Return the shape of each weight. The format also has two tables that map between the vocabularies."""
    layer = config.layer
    hidden = layer.hidden_size
    joined = len(config.taps) * hidden
    q_size, kv_size, _ = layer.qkv_sizes

    shapes: dict[str, Shape] = {"input_norm": (joined,)} if config.tap_norm == "together" else {}
    if config.tap_norm == "each":
        shapes = {f"fc_norm.{index}": (hidden,) for index in range(len(config.taps))}
    shapes |= {
        "embed_tokens": (layer.vocab_size, hidden),
        "fc": (hidden, joined),
        "layers.0.input_layernorm": (hidden,),
        "layers.0.hidden_norm": (hidden,),
        "layers.0.self_attn.q_proj": (q_size, 2 * hidden),
        "layers.0.self_attn.k_proj": (kv_size, 2 * hidden),
        "layers.0.self_attn.v_proj": (kv_size, 2 * hidden),
        "layers.0.self_attn.o_proj": (hidden, q_size),
        "layers.0.post_attention_layernorm": (hidden,),
        "layers.0.mlp.gate_proj": (layer.intermediate_size, hidden),
        "layers.0.mlp.up_proj": (layer.intermediate_size, hidden),
        "layers.0.mlp.down_proj": (hidden, layer.intermediate_size),
        "norm": (hidden,),
        "lm_head": (config.draft_vocab, hidden),
    }
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _token_ids(tensors: Safetensors, draft_vocab: int, vocab: int) -> jax.Array:
    """Return the model's id for each of the head's tokens. The format stores the differences."""
    if _OFFSETS not in tensors.stored:
        if draft_vocab != vocab:
            raise ValueError(f"{tensors.folder}: tensor {_OFFSETS} is missing")
        return jnp.arange(vocab, dtype=jnp.int32)

    path, shape, dtype = tensors.stored[_OFFSETS]
    if shape != (draft_vocab,) or dtype not in ("I32", "I64"):
        raise ValueError(f"{path}: tensor {_OFFSETS} must be {draft_vocab} integers, not {dtype} {list(shape)}")
    with safe_open(path, framework="numpy") as file:
        token_ids = np.arange(draft_vocab) + file.get_tensor(_OFFSETS)

    if token_ids.min() < 0 or token_ids.max() >= vocab:
        raise ValueError(f"{path}: tensor {_OFFSETS} leads outside the vocabulary of {vocab} tokens")
    return jnp.asarray(token_ids, jnp.int32)


def _weights(arrays: dict[str, jax.Array], token_ids: jax.Array, eps: float) -> Eagle3Weights:
    def norm(name: str) -> RMSNorm:
        return RMSNorm(arrays[f"{name}.weight"], eps)

    def linear(*names: str) -> Linear:
        return Linear(jnp.concatenate([arrays[f"{name}.weight"] for name in names]))

    return Eagle3Weights(
        embedding=nnx.Param(arrays[_EMBEDDING]),
        tap_norms=tuple(RMSNorm(arrays[name], eps) for name in arrays if name.startswith(("input_norm", "fc_norm"))),
        fc=linear("fc"),
        token_norm=norm("layers.0.input_layernorm"),
        state_norm=norm("layers.0.hidden_norm"),
        q=linear("layers.0.self_attn.q_proj"),
        kv=linear("layers.0.self_attn.k_proj", "layers.0.self_attn.v_proj"),
        out=linear("layers.0.self_attn.o_proj"),
        mlp_norm=norm("layers.0.post_attention_layernorm"),
        gate_up=linear("layers.0.mlp.gate_proj", "layers.0.mlp.up_proj"),
        down=linear("layers.0.mlp.down_proj"),
        norm=norm("norm"),
        head=linear("lm_head"),
        token_ids=nnx.Variable(token_ids),
    )
