"""The weights of one MoE layer, as a pytree of JAX arrays."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bridge.interop.custom_call import custom_call
from bridge.kernels import select as backends
from bridge.spec import MXFP4_GROUP, Layout, Projection


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    """GPT-OSS's experts. Build them with `dense` or `mxfp4`; the fields' layout is not part of the API.

    In the first matrix's output, even columns are the gate and odd columns are `up`. With `g = min(gate, limit)`, an
    expert computes `(g * sigmoid(alpha * g) * (clip(up, -limit, limit) + 1)) @ down + down_bias`.
    """

    gate_up: Projection
    down: Projection
    layout: Layout = field(metadata={"static": True})
    alpha: float = field(metadata={"static": True})
    limit: float | None = field(metadata={"static": True})

    @classmethod
    def dense(
        cls,
        gate_up: ArrayLike,
        down: ArrayLike,
        gate_up_bias: ArrayLike | None = None,
        down_bias: ArrayLike | None = None,
        *,
        alpha: float = 1.702,
        limit: float | None = 7.0,
    ) -> Experts:
        """From `gate_up` [experts, hidden, 2 * intermediate] and `down` [experts, intermediate, hidden]."""
        gate_up, down = jnp.asarray(gate_up), jnp.asarray(down)
        if down.ndim != 3 or not jnp.issubdtype(down.dtype, jnp.floating):
            raise ValueError(f"down must be floats [experts, intermediate, hidden], not {_describe(down)}")
        experts, intermediate, hidden = down.shape
        _expect("gate_up", gate_up, (experts, hidden, 2 * intermediate), down.dtype)
        first = Projection(gate_up, None, _bias("gate_up_bias", gate_up_bias, experts, 2 * intermediate))
        second = Projection(down, None, _bias("down_bias", down_bias, experts, hidden))
        return cls(first, second, "dense", *_activation(alpha, limit))

    @classmethod
    def mxfp4(
        cls,
        gate_up_blocks: ArrayLike,
        gate_up_scales: ArrayLike,
        down_blocks: ArrayLike,
        down_scales: ArrayLike,
        gate_up_bias: ArrayLike | None = None,
        down_bias: ArrayLike | None = None,
        *,
        alpha: float = 1.702,
        limit: float | None = 7.0,
        backend: str = "auto",
    ) -> Experts:
        """From the checkpoint's uint8 blocks [experts, outputs, inputs / 32, 16] and scales [..., inputs / 32].

        The weights stay packed. They are laid out here, once, for `backend`.
        """
        down_blocks = jnp.asarray(down_blocks)
        if down_blocks.ndim != 4 or down_blocks.shape[1] % MXFP4_GROUP:
            raise ValueError(
                "down_blocks must be [experts, hidden, intermediate / 32, 16], with hidden a multiple of 32, "
                f"not {_describe(down_blocks)}"
            )
        experts, hidden, intermediate = *down_blocks.shape[:2], down_blocks.shape[2] * MXFP4_GROUP
        first = _packed("gate_up", gate_up_blocks, gate_up_scales, gate_up_bias, (experts, 2 * intermediate, hidden))
        second = _packed("down", down_blocks, down_scales, down_bias, (experts, hidden, intermediate))
        if backends.resolve_backend(backend) == "ogs":
            return cls(_swizzled(first), _swizzled(second), "ogs", *_activation(alpha, limit))
        return cls(first, second, "mxfp4", *_activation(alpha, limit))


def sizes(experts: Experts) -> tuple[int, int, int]:
    """The number of experts, the hidden size and the intermediate size."""
    return *experts.down.bias.shape, experts.gate_up.bias.shape[1] // 2


def in_checkpoint_order(experts: Experts) -> Experts:
    """The same experts without a kernel's swizzle."""
    if experts.layout != "ogs":
        return experts
    _, hidden, intermediate = sizes(experts)
    gate_up, down = _unswizzled(experts.gate_up, hidden), _unswizzled(experts.down, intermediate)
    return dataclasses.replace(experts, gate_up=gate_up, down=down, layout="mxfp4")


@jax.jit
def _swizzled(projection: Projection) -> Projection:
    ogs, (blocks, scales, bias) = backends.ogs(), projection
    shapes = ogs.swizzled_shapes(*bias.shape, scales.shape[2] * MXFP4_GROUP)
    values, scales = custom_call(ogs.swizzle, shapes, blocks, scales, capture=False)
    return Projection(values, scales, bias)


@functools.partial(jax.jit, static_argnums=1)
def _unswizzled(projection: Projection, inputs: int) -> Projection:
    groups = (*projection.bias.shape, inputs // MXFP4_GROUP)
    shapes = jax.ShapeDtypeStruct((*groups, 16), jnp.uint8), jax.ShapeDtypeStruct(groups, jnp.uint8)
    blocks, scales = custom_call(backends.ogs().unswizzle, shapes, *projection[:2], capture=False)
    return Projection(blocks, scales, projection.bias)


def _packed(
    name: str, blocks: ArrayLike, scales: ArrayLike, bias: ArrayLike | None, shape: tuple[int, int, int]
) -> Projection:
    experts, outputs, inputs = shape
    blocks, scales = jnp.asarray(blocks), jnp.asarray(scales)
    _expect(f"{name}_blocks", blocks, (experts, outputs, inputs // MXFP4_GROUP, 16), jnp.dtype("uint8"))
    _expect(f"{name}_scales", scales, blocks.shape[:3], jnp.dtype("uint8"))
    return Projection(blocks, scales, _bias(f"{name}_bias", bias, experts, outputs))


def _bias(name: str, bias: ArrayLike | None, *shape: int) -> jax.Array:
    bias = jnp.zeros(shape, jnp.float32) if bias is None else jnp.asarray(bias, jnp.float32)
    _expect(name, bias, shape, bias.dtype)
    return bias


def _activation(alpha: float, limit: float | None) -> tuple[float, float | None]:
    return float(alpha), None if limit is None else float(limit)


def _expect(name: str, array: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}{list(shape)}, not {_describe(array)}")


def _describe(array: jax.Array) -> str:
    return f"{array.dtype}{list(array.shape)}"
