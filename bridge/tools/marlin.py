"""vLLM's Marlin MXFP4 kernel, as a peer for the benchmark. Its weights are random bits: it is timed, never used."""

import importlib.util
import logging
import math
from pathlib import Path
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import torch

from bridge.interop.call import torch_call
from bridge.interop.device import on_gpu
from bridge.spec import MXFP4_GROUP, Array, Projection

logger = logging.getLogger(__name__)

_FP4_TYPE_ID = 562949953487106  # vLLM's `scalar_types.float4_e2m1f.id`.
_LOCKS = 1024  # It needs four for each multiprocessor.
_SCALE = 120  # 2**-7, which keeps the results finite.
_TILE_HEIGHTS = (8, 16, 32, 48, 64)


def load(library: Path | None) -> bool:
    """Load the kernel from `library`, or else from an installed vLLM. Returns whether there is one."""
    library = library or _installed_library()
    if library is None or not on_gpu():
        logger.info("Marlin is left out: it needs a GPU, and vLLM 0.22 or --marlin")
        return False

    torch.ops.load_library(library)
    return True


def _installed_library() -> Path | None:
    vllm = importlib.util.find_spec("vllm")
    if vllm is None or vllm.origin is None:
        return None
    return next(Path(vllm.origin).parent.glob("_moe_C.*so"), None)


class MarlinWeights(NamedTuple, Generic[Array]):
    locks: Array
    gate_up: Projection[Array]
    down: Projection[Array]


class Marlin:
    """Called like a layer."""

    def __init__(self, experts: int, hidden: int, intermediate: int) -> None:
        self.experts = experts
        # As vLLM pads them.
        self.hidden = hidden + -hidden % 256
        self.intermediate = intermediate + -intermediate % 128

    def seeded_weights(self, seed: int) -> MarlinWeights[jax.Array]:
        def projection(inputs: int, outputs: int) -> Projection[jax.Array]:
            codes = jax.random.bits(jax.random.key(seed), (self.experts, inputs // 16, 2 * outputs))
            scales = jnp.full((self.experts, inputs // MXFP4_GROUP, outputs), _SCALE, jnp.uint8)
            bias = jnp.zeros((self.experts, outputs), jnp.bfloat16)
            return Projection(codes.view(jnp.int32), scales, bias)

        return MarlinWeights(
            locks=jnp.zeros(_LOCKS, jnp.int32),
            gate_up=projection(self.hidden, 2 * self.intermediate),
            down=projection(self.intermediate, self.hidden),
        )

    def __call__(self, x: jax.Array, ids: jax.Array, gates: jax.Array, weights: MarlinWeights[jax.Array]) -> jax.Array:
        pairs = ids.size
        shapes = (
            jax.ShapeDtypeStruct((pairs, self.hidden), x.dtype),
            jax.ShapeDtypeStruct((pairs, 2 * self.intermediate), x.dtype),
        )
        results, _ = torch_call(_two_products, shapes, capture=True)(x, ids, gates, weights)
        return results[: len(x)]


def _two_products(
    x: torch.Tensor,
    ids: torch.Tensor,
    gates: torch.Tensor,
    weights: MarlinWeights[torch.Tensor],
    *,
    out: tuple[torch.Tensor, torch.Tensor],
) -> None:
    """The sort and both products. The activation and the final sum are left out, in Marlin's favour."""
    results, gate_up = out
    pairs = ids.numel()
    experts = len(weights.down.bias)

    # The sort, with vLLM's choice of a tile's height.
    height = next((each for each in _TILE_HEIGHTS if pairs / experts < 0.9 * each), _TILE_HEIGHTS[-1])
    most_rows = min(pairs + experts * (height - 1), pairs * height)
    pair_of_row = ids.new_empty(most_rows)
    expert_of_tile = ids.new_empty(math.ceil(most_rows / height))
    row_count = ids.new_empty(1)
    torch.ops._moe_C.moe_align_block_size(ids, experts, height, pair_of_row, expert_of_tile, row_count, None)

    def product(
        rows: torch.Tensor, projection: Projection[torch.Tensor], result: torch.Tensor, top_k: int, gated: bool
    ) -> None:
        assert projection.scales is not None
        torch.ops._moe_C.moe_wna16_marlin_gemm(
            a=rows,
            c_or_none=result,
            b_q_weight=projection.weight,
            b_bias_or_none=projection.bias,
            b_scales=projection.scales.view(torch.float8_e8m0fnu),
            a_scales=None,
            global_scale=None,
            b_zeros_or_none=None,
            g_idx_or_none=None,
            perm_or_none=None,
            workspace=weights.locks,
            sorted_token_ids=pair_of_row,
            expert_ids=expert_of_tile,
            num_tokens_past_padded=row_count,
            topk_weights=gates,
            moe_block_size=height,
            top_k=top_k,
            mul_topk_weights=gated,
            b_type_id=_FP4_TYPE_ID,
            size_m=len(rows),
            size_n=result.shape[1],
            size_k=rows.shape[1],
            is_full_k=True,
            use_atomic_add=False,
            use_fp32_reduce=True,
            is_zp_float=False,
            thread_k=-1,
            thread_n=-1,
            blocks_per_sm=-1,
        )

    product(x, weights.gate_up, gate_up, top_k=ids.shape[1], gated=False)
    # Half of the first result stands in for the activations.
    activations = gate_up.view(2 * pairs, -1)[:pairs]
    product(activations, weights.down, results, top_k=1, gated=True)
