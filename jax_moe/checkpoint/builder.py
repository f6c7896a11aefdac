"""Building the model's modules from a checkpoint's weights."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from tqdm.auto import tqdm

import bridge
from bridge.experts import MoeBackend, dequantized
from bridge.interop import on_gpu
from jax_moe.checkpoint.canonical import EXPERTS_PATH, TensorSpec
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.checkpoint.weights import CheckpointWeights
from jax_moe.model import Model
from jax_moe.model.constant import Constant
from jax_moe.model.layers import Attention, Block, MoE
from jax_moe.model.linear import Linear, RMSNorm
from jax_moe.ops.kernels import Kernels


@functools.partial(jax.jit, donate_argnames="into", keep_unused=True)
def _copy_into(arrays: list[jax.Array], into: list[jax.Array]) -> list[jax.Array]:
    return [jnp.copy(array) for array in arrays]


def _with_constant_biases(experts: bridge.Experts, constants: Mapping[str, Constant | None]) -> bridge.Experts:
    for matrix in ("gate_up", "down"):
        if bias := constants[f"{EXPERTS_PATH}{matrix}.bias"]:
            experts = dataclasses.replace(experts, **{matrix: getattr(experts, matrix)._replace(bias=bias)})
    return experts


@dataclasses.dataclass(frozen=True)
class ModelBuilder:
    """Reads one layer at a time, so that only one is ever held in both the stored layout and the kernel's."""

    checkpoint: Checkpoint
    weights: CheckpointWeights
    dtype: jnp.dtype
    backend: MoeBackend
    own_experts: range
    dequantize: bool

    def model(self, kernels: Kernels, mesh: Mesh | None, show_progress: bool) -> Model:
        config = self.checkpoint.config
        title = f"Loading ({self.dtype}, {self.backend.kernel} backend)"
        layers = tqdm(range(config.num_layers), title, unit="layer", disable=None if show_progress else True)

        arrays = {spec.path: self._read(spec) for spec in self.weights.specs if spec.layer is None}
        return Model(
            config,
            self.checkpoint.tokenizer,
            mesh,
            base=self.checkpoint.base,
            kernels=kernels,
            embedding=arrays["embedding"],
            head=Linear(arrays["head.weight"]),
            norm=RMSNorm(arrays["norm.scale"], config.norm_eps),
            blocks=self._blocks(layers),
        )

    def _blocks(self, layers: Iterable[int]) -> list[Block]:
        blocks: list[Block] = []
        for layer in layers:
            blocks.append(self._preallocated_block(blocks[0], layer) if blocks and on_gpu() else self._block(layer))
        return blocks

    def _preallocated_block(self, like: Block, layer: int) -> Block:
        """Read a block, and move it into buffers that were allocated before the reading.

        Otherwise its weights would lie among the temporaries of reading, and leave gaps that are lost to the KV cache.
        """
        buffers = [jnp.zeros(array.shape, array.dtype) for array in jax.tree.leaves(like)]
        arrays, tree = jax.tree.flatten(self._block(layer))
        return jax.tree.unflatten(tree, jax.block_until_ready(_copy_into(arrays, buffers)))

    def _block(self, layer: int) -> Block:
        config = self.checkpoint.config
        specs = [spec for spec in self.weights.specs if spec.layer == layer]
        constants = {spec.path: self.weights.constant(spec, self.dtype, self.own_experts) for spec in specs}
        arrays: dict[str, Any] = {
            spec.path: constants[spec.path] or self._read(spec) for spec in specs if not spec.per_expert
        }
        experts = self._experts([spec for spec in specs if spec.per_expert])

        attention = Attention(
            config,
            config.windows[layer],
            norm=RMSNorm(arrays["attention.norm.scale"], config.norm_eps),
            qkv=Linear(arrays["attention.qkv.weight"], arrays["attention.qkv.bias"]),
            out=Linear(arrays["attention.out.weight"], arrays["attention.out.bias"]),
            sinks=arrays["attention.sinks"],
        )
        moe = MoE(
            config.top_k,
            self.backend,
            norm=RMSNorm(arrays["moe.norm.scale"], config.norm_eps),
            router=Linear(arrays["moe.router.weight"], arrays["moe.router.bias"]),
            experts=_with_constant_biases(experts, constants),
        )
        return Block(attention, moe)

    def _experts(self, specs: list[TensorSpec]) -> bridge.Experts:
        config = self.checkpoint.config
        arguments: dict[str, Any] = {spec.role.removeprefix("experts."): self._read(spec) for spec in specs}
        arguments |= {"alpha": config.swiglu_alpha, "limit": config.swiglu_limit}

        if not self.weights.packed:
            return bridge.Experts.dense(**arguments)
        if self.dequantize:
            return dequantized(bridge.Experts.mxfp4(**arguments, backend="torch"), self.dtype)
        return bridge.Experts.mxfp4(**arguments, backend=self.backend.kernel)

    def _read(self, spec: TensorSpec) -> jax.Array:
        return self.weights.for_model(spec, self.dtype, self.own_experts).block_until_ready()
