"""The weights of one MoE layer, as a pytree of JAX arrays."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from bridge.interop.custom_call import custom_call
from bridge.kernels import select
from bridge.kernels.mxfp4 import unpacking
from bridge.spec import MXFP4_GROUP, MXFP4_GROUP_BYTES, Adapters, Layout, Projection


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Experts:
    """GPT-OSS's experts. Build them with `dense` or `mxfp4`; the fields' layout is not part of the API.

    In the first matrix's output, even columns are the gate and odd columns are `up`. With `g = min(gate, limit)`, an
    expert computes `(g * sigmoid(alpha * g) * (clip(up, -limit, limit) + up_offset)) @ down + down_bias`.
    The defaults are GPT-OSS's. Plain SwiGLU has `alpha=1`, `limit=None` and `up_offset=0`.
    """

    gate_up: Projection[jax.Array]
    down: Projection[jax.Array]
    layout: Layout = field(metadata={"static": True})
    alpha: float = field(metadata={"static": True})
    limit: float | None = field(metadata={"static": True})
    up_offset: float = field(default=1.0, metadata={"static": True})

    def __post_init__(self) -> None:
        if self.limit is not None and self.up_offset != 1:
            raise ValueError(f"an up_offset of {self.up_offset} needs limit=None: the kernels clip only with 1")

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
        up_offset: float = 1.0,
    ) -> Experts:
        """From `gate_up` [experts, hidden, 2 * intermediate] and `down` [experts, intermediate, hidden]."""
        gate_up = jnp.asarray(gate_up)
        down = jnp.asarray(down)
        if down.ndim != 3 or not jnp.issubdtype(down.dtype, jnp.floating):
            raise ValueError(f"down must be floats [experts, intermediate, hidden], not {_describe(down)}")
        experts, intermediate, hidden = down.shape
        _expect("gate_up", gate_up, (experts, hidden, 2 * intermediate), down.dtype)

        return cls(
            gate_up=Projection(gate_up, None, _bias("gate_up_bias", gate_up_bias, experts, 2 * intermediate)),
            down=Projection(down, None, _bias("down_bias", down_bias, experts, hidden)),
            layout="dense",
            alpha=float(alpha),
            limit=None if limit is None else float(limit),
            up_offset=float(up_offset),
        )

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
        up_offset: float = 1.0,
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
        experts, hidden, groups, _ = down_blocks.shape
        intermediate = groups * MXFP4_GROUP

        gate_up = _packed("gate_up", gate_up_blocks, gate_up_scales, gate_up_bias, (experts, 2 * intermediate, hidden))
        down = _packed("down", down_blocks, down_scales, down_bias, (experts, hidden, intermediate))
        layout: Layout = "mxfp4"
        if select.resolve_backend(backend) == "ogs":
            gate_up = _swizzled(gate_up, hidden)
            down = _swizzled(down, intermediate)
            layout = "ogs"

        return cls(gate_up, down, layout, float(alpha), None if limit is None else float(limit), float(up_offset))


class Sizes(NamedTuple):
    experts: int
    hidden: int
    intermediate: int


def sizes_of(experts: Experts) -> Sizes:
    """From the biases, whose shapes are the same in every layout."""
    count, hidden = experts.down.bias.shape
    return Sizes(count, hidden, intermediate=experts.gate_up.bias.shape[1] // 2)


def with_adapters(experts: Experts, adapters: Adapters[jax.Array]) -> Experts:
    gate_up = experts.gate_up._replace(adapter=adapters.gate_up)
    down = experts.down._replace(adapter=adapters.down)
    return dataclasses.replace(experts, gate_up=gate_up, down=down)


def dequantized(experts: Experts, dtype: jnp.dtype) -> Experts:
    """Packed experts as dense ones. Bfloat16 holds their values exactly."""
    experts = in_checkpoint_order(experts)
    gate_up, down = (
        each._replace(weight=unpacked(each.weight, each.scales, dtype), scales=None)
        for each in (experts.gate_up, experts.down)
    )
    return dataclasses.replace(experts, gate_up=gate_up, down=down, layout="dense")


def in_checkpoint_order(experts: Experts) -> Experts:
    """The same experts without a kernel's swizzle."""
    if experts.layout != "ogs":
        return experts

    sizes = sizes_of(experts)
    gate_up = _unswizzled(experts.gate_up, sizes.hidden)
    down = _unswizzled(experts.down, sizes.intermediate)
    return dataclasses.replace(experts, gate_up=gate_up, down=down, layout="mxfp4")


@functools.partial(jax.jit, static_argnums=1)
def _swizzled(projection: Projection[jax.Array], inputs: int) -> Projection[jax.Array]:
    layout = select.ogs().layout
    experts, outputs = projection.bias.shape
    shapes = layout.shapes(experts, outputs, inputs)

    values, scales = custom_call(layout.swizzle, shapes, projection.weight, projection.scales, capture=False)
    return Projection(values, scales, projection.bias)


@functools.partial(jax.jit, static_argnums=1)
def _unswizzled(projection: Projection[jax.Array], inputs: int) -> Projection[jax.Array]:
    layout = select.ogs().layout
    experts, outputs = projection.bias.shape
    groups = inputs // MXFP4_GROUP
    shapes = (
        jax.ShapeDtypeStruct((experts, outputs, groups, MXFP4_GROUP_BYTES), jnp.uint8),
        jax.ShapeDtypeStruct((experts, outputs, groups), jnp.uint8),
    )

    blocks, scales = custom_call(layout.unswizzle, shapes, projection.weight, projection.scales, capture=False)
    return projection._replace(weight=blocks, scales=scales)


@functools.partial(jax.jit, static_argnums=2)
def unpacked(blocks: jax.Array, scales: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Return one matrix of every expert, [experts, inputs, outputs], from a checkpoint's blocks and scales."""
    experts, outputs, groups, _ = blocks.shape
    shape = jax.ShapeDtypeStruct((experts, groups * MXFP4_GROUP, outputs), dtype)
    return custom_call(unpacking.unpack_matrices, shape, blocks, scales, capture=False)


def _packed(
    name: str, blocks: ArrayLike, scales: ArrayLike, bias: ArrayLike | None, shape: tuple[int, int, int]
) -> Projection[jax.Array]:
    """A checked projection in the checkpoint's order. `shape` is its experts, outputs and inputs."""
    experts, outputs, inputs = shape
    groups = inputs // MXFP4_GROUP
    blocks = jnp.asarray(blocks)
    scales = jnp.asarray(scales)

    _expect(f"{name}_blocks", blocks, (experts, outputs, groups, MXFP4_GROUP_BYTES), jnp.dtype("uint8"))
    _expect(f"{name}_scales", scales, (experts, outputs, groups), jnp.dtype("uint8"))
    return Projection(blocks, scales, _bias(f"{name}_bias", bias, experts, outputs))


def _bias(name: str, bias: ArrayLike | None, experts: int, outputs: int) -> jax.Array:
    if bias is None:
        return jnp.zeros((experts, outputs), jnp.float32)

    bias = jnp.asarray(bias, jnp.float32)
    _expect(name, bias, (experts, outputs), bias.dtype)
    return bias


def _expect(name: str, array: jax.Array, shape: tuple[int, ...], dtype: jnp.dtype) -> None:
    if array.shape != shape or array.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}{list(shape)}, not {_describe(array)}")


def _describe(array: jax.Array) -> str:
    return f"{array.dtype}{list(array.shape)}"
