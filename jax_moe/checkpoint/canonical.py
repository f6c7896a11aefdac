"""The one table of a model's tensors: the name of each, its shape, and where the model keeps it.

Every checkpoint is read into these tensors, and our own format stores them under these names.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from bridge.spec import MXFP4_GROUP
from jax_moe.config import ModelConfig

Shape = tuple[int, ...]

EXPERTS_PATH = "moe.experts."


@dataclass(frozen=True)
class TensorSpec:
    role: str  # Its name within its layer, such as "qkv_bias".
    path: str  # Its NNX state path within its block, or within the model if it is in no layer.
    shape: Shape
    layer: int | None = None
    packed: bool = False  # MXFP4 bytes, which are never cast.

    @property
    def name(self) -> str:
        return self.role if self.layer is None else f"layers.{self.layer}.{self.role}"

    @property
    def shard(self) -> str:
        """The name of the tensor's shard. Each layer is one shard, and so is each tensor outside the layers."""
        return self.role if self.layer is None else f"layers.{self.layer}"

    @property
    def per_expert(self) -> bool:
        """Whether its first axis counts the experts, so that each rank holds only some of its rows."""
        return self.path.startswith(EXPERTS_PATH)

    @property
    def kind(self) -> str:
        return "bias" if self.role.endswith("_bias") else "weight"

    def modules(self, config: ModelConfig) -> dict[str, Shape]:
        """Return the tensor's shape in each module that holds it in `transformers`, which keeps q, k and v apart."""
        module = self.role.removesuffix("_bias")
        if module != "qkv":
            return {module: self.shape}
        return {letter: (rows, *self.shape[1:]) for letter, rows in zip("qkv", config.qkv_sizes, strict=True)}


def tensor_specs(config: ModelConfig, packed: bool) -> list[TensorSpec]:
    """Return all of a model's tensors. The experts are in MXFP4 if `packed`."""
    specs = [
        TensorSpec("embedding", "embedding", (config.vocab_size, config.hidden_size)),
        TensorSpec("norm", "norm.scale", (config.hidden_size,)),
        TensorSpec("head", "head.weight", (config.vocab_size, config.hidden_size)),
    ]
    for layer in range(config.num_layers):
        specs += _layer_specs(config, layer, packed)
    return specs


def _layer_specs(config: ModelConfig, layer: int, packed: bool) -> list[TensorSpec]:
    hidden = config.hidden_size
    intermediate = config.intermediate_size
    experts = config.num_experts
    query_size = config.qkv_sizes[0]
    qkv_size = sum(config.qkv_sizes)

    specs = [
        TensorSpec("attention_norm", "attention.norm.scale", (hidden,), layer),
        TensorSpec("qkv", "attention.qkv.weight", (qkv_size, hidden), layer),
        TensorSpec("qkv_bias", "attention.qkv.bias", (qkv_size,), layer),
        TensorSpec("out", "attention.out.weight", (hidden, query_size), layer),
        TensorSpec("out_bias", "attention.out.bias", (hidden,), layer),
        TensorSpec("sinks", "attention.sinks", (config.num_heads,), layer),
        TensorSpec("moe_norm", "moe.norm.scale", (hidden,), layer),
        TensorSpec("router", "moe.router.weight", (experts, hidden), layer),
        TensorSpec("router_bias", "moe.router.bias", (experts,), layer),
    ]

    # After "experts.", these roles are the arguments of `bridge.Experts.mxfp4` and `bridge.Experts.dense`.
    for matrix, inputs, outputs in (("gate_up", hidden, 2 * intermediate), ("down", intermediate, hidden)):
        role = f"experts.{matrix}"
        path = f"{EXPERTS_PATH}{matrix}"
        if packed:
            scales_shape = (experts, outputs, inputs // MXFP4_GROUP)
            blocks_shape = (*scales_shape, MXFP4_GROUP // 2)  # Two values to a byte.
            specs.append(TensorSpec(f"{role}_blocks", f"{path}.weight", blocks_shape, layer, packed=True))
            specs.append(TensorSpec(f"{role}_scales", f"{path}.scales", scales_shape, layer, packed=True))
        else:
            specs.append(TensorSpec(role, f"{path}.weight", (experts, inputs, outputs), layer))
        specs.append(TensorSpec(f"{role}_bias", f"{path}.bias", (experts, outputs), layer))
    return specs


def by_shard(specs: Iterable[TensorSpec]) -> dict[str, list[TensorSpec]]:
    shards: dict[str, list[TensorSpec]] = {}
    for spec in specs:
        shards.setdefault(spec.shard, []).append(spec)
    return shards
