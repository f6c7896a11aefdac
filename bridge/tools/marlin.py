"""vLLM's Marlin MXFP4 kernel, as a peer for the benchmark. Its weights are random bits: it is timed, never used."""

import importlib.util
import logging
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import torch

from bridge.interop.call import torch_call
from bridge.interop.device import on_gpu
from bridge.spec import MXFP4_GROUP

logger = logging.getLogger(__name__)

_FP4_TYPE_ID = 562949953487106  # vLLM's `scalar_types.float4_e2m1f.id`.
_LOCKS = 1024  # It needs four for each multiprocessor.


def load(library: Path | None) -> bool:
    """Load the kernel from `library`, or else from an installed vLLM. Returns whether there is one."""
    if library is None and (vllm := importlib.util.find_spec("vllm")) and vllm.origin:
        library = next(Path(vllm.origin).parent.glob("_moe_C.*so"), None)
    if library is None or not on_gpu():
        logger.info("Marlin is left out: it needs a GPU, and vLLM 0.22 or --marlin")
        return False
    torch.ops.load_library(library)
    return True


def _two_products(
    x: torch.Tensor,
    ids: torch.Tensor,
    gates: torch.Tensor,
    weights: tuple[torch.Tensor, ...],
    *,
    out: list[torch.Tensor],
) -> None:
    """The sort and both products. The activation and the final sum are left out, in Marlin's favour."""
    locks, *matrices = weights
    (tokens, top_k), experts, ops = ids.shape, len(matrices[0]), torch.ops._moe_C
    slots, hidden, inner = tokens * top_k, x.shape[1], out[1].shape[1] // 2
    block = next((size for size in (8, 16, 32, 48) if slots / experts < 0.9 * size), 64)
    padded = min(slots + experts * (block - 1), slots * block)
    order = [ids.new_empty(size) for size in (padded, -(-padded // block), 1)]
    ops.moe_align_block_size(ids, experts, block, *order, None)

    def product(
        rows: torch.Tensor, result: torch.Tensor, matrix: list[torch.Tensor], fan_out: int, gated: bool
    ) -> None:
        codes, bias, scales = matrix
        ops.moe_wna16_marlin_gemm(
            *(rows, result, codes, bias, scales.view(torch.float8_e8m0fnu), None, None, None, None, None, locks),
            *(*order, gates, block, fan_out, gated, _FP4_TYPE_ID, len(rows), result.shape[1], rows.shape[1]),
            *(True, False, True, False, -1, -1, -1),
        )

    product(x, out[1], matrices[:3], top_k, gated=False)
    product(out[1].view(-1, inner)[:slots], out[0].view(slots, hidden), matrices[3:], 1, gated=True)


@dataclass
class Marlin:
    experts: int
    hidden: int
    intermediate: int

    def __post_init__(self) -> None:
        # As vLLM pads them.
        self.hidden += -self.hidden % 256
        self.intermediate += -self.intermediate % 128

    def seeded_weights(self, seed: int) -> tuple[jax.Array, ...]:
        key, arrays = jax.random.key(seed), [jnp.zeros(_LOCKS, jnp.int32)]
        for inputs, outputs in ((self.hidden, 2 * self.intermediate), (self.intermediate, self.hidden)):
            arrays += [
                jax.random.bits(key, (self.experts, inputs // 16, 2 * outputs)).view(jnp.int32),
                jnp.zeros((self.experts, outputs), jnp.bfloat16),
                jnp.full((self.experts, inputs // MXFP4_GROUP, outputs), 120, jnp.uint8),
            ]
        return tuple(arrays)

    def __call__(self, x: jax.Array, ids: jax.Array, gates: jax.Array, weights: tuple[jax.Array, ...]) -> jax.Array:
        results = [jax.ShapeDtypeStruct((ids.size, width), x.dtype) for width in (self.hidden, 2 * self.intermediate)]
        rows, _ = torch_call(_two_products, results, capture=True)(x, ids, gates, weights)
        return rows[: len(x)]
