"""Checkpoints of the published shapes, in the published file format, with seeded weights."""

import json
import math
import zlib
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from bridge.spec import MXFP4_GROUP
from jax_moe.checkpoint.architectures.gpt_oss import GptOss, alternating_layer_types
from jax_moe.checkpoint.canonical import Shape, TensorSpec
from jax_moe.checkpoint.config_file import CONFIG, ConfigFile
from jax_moe.checkpoint.formats import draft_head, shards
from jax_moe.checkpoint.reader import SEEDED_MARK
from jax_moe.config import ModelConfig
from jax_moe.tools.weights import hub_format
from jax_moe.tools.weights.shapes import SHAPES
from jax_moe.validation import ceil_div

_CODE_RMS = 2.93  # Of the sixteen MXFP4 values.
# The published heads' widths are not known to us. These are SpecForge's for 20b.
_DRAFT_VOCABULARY = 32_000
_DRAFT_MLP_RATIO = 6


def _layout(shape: str, layers: int | None) -> GptOss:
    most = SHAPES[shape]["num_hidden_layers"]
    if layers is None:
        layers = most
    if not 1 <= layers <= most:
        raise ValueError(f"the {shape} shape has from 1 to {most} layers, not {layers}")

    changes = {"num_hidden_layers": layers, "layer_types": alternating_layer_types(layers), SEEDED_MARK: True}
    return GptOss(ConfigFile(Path(shape), SHAPES[shape] | changes))


def config(shape: str, layers: int | None = None) -> ModelConfig:
    return _layout(shape, layers).config


def scale_codes(inputs: int) -> tuple[int, int]:
    """Return the range of scales with which random MXFP4 codes keep about the size of their input."""
    middle = round(hub_format.UNIT_SCALE - math.log2(_CODE_RMS * math.sqrt(inputs)))
    return middle - 2, middle + 2


def _spread(name: str, shape: Shape) -> tuple[float, float]:
    """Return a tensor's mean and deviation. What all tokens share stays small, or all would choose the same experts."""
    if name.endswith("norm.weight"):
        return 1, 0.1
    if name.endswith("sinks"):
        return 2, 1
    if name.endswith("bias"):
        return 0, 0.02
    if "embed_tokens" in name:
        return 0, 1
    gain = 0.3 if "o_proj" in name else 1.5
    return 0, gain / math.sqrt(shape[-1])


def _tensor(name: str, shape: Shape) -> np.ndarray:
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    if name.endswith("_scales"):
        low, high = scale_codes(inputs=shape[-1] * MXFP4_GROUP)
        return generator.integers(low, high, shape, np.uint8)

    size = math.prod(shape)
    random_words = generator.bit_generator.random_raw(ceil_div(size, 8))
    random_bytes = random_words.view(np.uint8)[:size].reshape(shape)
    if name.endswith("_blocks"):
        return random_bytes

    # A table of 256 values is many times faster than drawing a billion normals.
    mean, deviation = _spread(name, shape)
    half = np.abs(generator.standard_normal(128))
    table = mean + np.concatenate([half, -half]) * deviation / np.sqrt(np.mean(half**2))
    table_bits = table.astype(jnp.bfloat16).view(np.uint16)
    return table_bits[random_bytes].view(jnp.bfloat16)


def write(folder: Path, shape: str, layers: int | None = None) -> None:
    """Write seeded weights of a shape. The same arguments give the same bytes."""
    hub_format.check_empty(folder)
    layout = _layout(shape, layers)

    def stored_tensors(spec: TensorSpec) -> dict[str, np.ndarray]:
        return {name: _tensor(name, size) for name, size in layout.recipe(spec).parts.items()}

    hub_format.write(folder, layout, stored_tensors)


def write_draft_head(folder: Path, model: ModelConfig) -> None:
    """Write a seeded EAGLE-3 head for that model, in the format of `speculators`, which vLLM loads too."""
    draft_vocab = min(_DRAFT_VOCABULARY, model.vocab_size)
    layers = model.num_layers
    values = {
        "architectures": ["Eagle3DraftModel"],
        "speculators_model_type": "eagle3",
        "speculators_config": {  # By which vLLM knows the format.
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"architectures": [], "name_or_path": None},
        },
        "draft_vocab_size": draft_vocab,
        "eagle_aux_hidden_state_layer_ids": [min(2, layers - 1), layers // 2, max(layers - 3, 0)],
        "norm_before_fc": True,
        "norm_before_residual": True,
        "transformer_layer_config": {
            "model_type": "llama",
            "attention_bias": False,
            "head_dim": model.head_dim,
            "hidden_act": "silu",
            "hidden_size": model.hidden_size,
            "intermediate_size": _DRAFT_MLP_RATIO * model.hidden_size,
            "max_position_embeddings": model.context_length,
            "num_attention_heads": model.num_heads,
            "num_hidden_layers": 1,
            "num_key_value_heads": model.num_kv_heads,
            "rms_norm_eps": model.norm_eps,
            "rope_parameters": {"rope_type": "default", "rope_theta": model.rope_theta},
            "tie_word_embeddings": False,
            "vocab_size": model.vocab_size,
        },
    }
    config_file = ConfigFile(folder / CONFIG, values)
    shapes = draft_head.tensor_shapes(draft_head.read_config(config_file, model))
    tensors = {name: _tensor(name, shape) for name, shape in shapes.items()}
    tensors["d2t"] = np.zeros(draft_vocab, np.int64)
    tensors["t2d"] = np.arange(model.vocab_size) < draft_vocab

    shards.write_shard(folder / "model.safetensors", tensors)
    config_file.path.write_text(json.dumps(values, indent=2))
