"""Compiles the kernels that JAX launches for a GPU that need not be there, through a launcher that stops short."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jax_moe.config import ModelConfig
from jax_moe.ops import attention
from jax_moe.ops.attention.batch import Batch, PageTables
from jax_moe.ops.attention.cache import PAGE_SIZE, empty_pool
from jax_moe.ops.attention.kernels import TritonAttention
from jax_moe.ops.dense import LinearWeights, NormWeights
from jax_moe.ops.invariant import InvariantKernels
from jax_moe.ops.launch import KernelCall, Launcher

TOKEN_COUNTS = (1, 64, 4096)  # Between them, they reach every size of attention's tiles.
_PRODUCT_COUNTS = tuple(2**power for power in range(4, 15))


@dataclass(frozen=True)
class _CompileOnly(Launcher):
    shared_bytes: dict[str, int] = field(default_factory=dict, compare=False)  # By the kernel's hash.

    def __call__(self, call: KernelCall) -> Sequence[jax.Array]:
        compiled = self.compile(call)
        self.shared_bytes[compiled.hash] = compiled.metadata.shared
        return [jnp.zeros(output.shape, output.dtype) for output in call.outputs]


def compile_attention(
    capability: int, config: ModelConfig, counts: Sequence[int] = TOKEN_COUNTS, batch_invariant: bool = False
) -> list[int]:
    """Compile the forward pass for these counts of tokens, and the backward pass. Return each kernel's shared bytes."""
    launcher = _CompileOnly(capability)
    backend = TritonAttention(launcher, batch_invariant)

    def attend(qkv: jax.Array, window: int | None, is_cached: bool) -> jax.Array:
        table = jnp.zeros((1, 1), jnp.int32)
        pages = PageTables(table, table, table[0]) if is_cached else None
        batch = Batch.of_rows(len(qkv), table[0], pages=pages)
        pool = empty_pool(config, qkv.dtype, 1, PAGE_SIZE) if is_cached else None
        step = attention.prepare(backend, config, window, batch, pool)
        return attention.attend(qkv, jnp.zeros(config.num_heads, qkv.dtype), pool, step)[0].sum()

    def every_kernel() -> None:
        for window in dict.fromkeys(config.windows):
            for count in counts:
                qkv = jnp.zeros((count, sum(config.qkv_sizes)), jnp.bfloat16)
                attend(qkv, window, is_cached=True)
            jax.grad(attend)(qkv, window, is_cached=False)

    jax.eval_shape(every_kernel)
    return list(launcher.shared_bytes.values())


def compile_invariant(capability: int, config: ModelConfig, counts: Sequence[int] = _PRODUCT_COUNTS) -> list[int]:
    """Do the same for the norm, the products and the router of `batch_invariant`."""
    launcher = _CompileOnly(capability)
    kernels = InvariantKernels(launcher)
    hidden, heads = config.hidden_size, config.qkv_sizes[0]

    def zeros(*shape: int) -> jax.Array:
        return jnp.zeros(shape, jnp.bfloat16)

    def layer(outputs: int, inputs: int) -> LinearWeights:
        return LinearWeights(zeros(outputs, inputs), zeros(outputs))

    def every_kernel() -> None:
        for count in counts:
            x = kernels.linear_residual(zeros(count, hidden), zeros(count, heads), layer(hidden, heads))
            kernels.norm_linear(x, NormWeights(zeros(hidden), config.norm_eps), layer(sum(config.qkv_sizes), hidden))
            kernels.choose(kernels.logits(x, layer(config.num_experts, hidden)), jnp.ones(count, bool), config.top_k)
            kernels.logits(x, layer(config.vocab_size, hidden)._replace(bias=None))

    jax.eval_shape(every_kernel)
    return list(launcher.shared_bytes.values())
