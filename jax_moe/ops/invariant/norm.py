"""RMSNorm. Every batch runs the same compiled kernel, with one program for each token."""

import jax
import triton
import triton.language as tl

from jax_moe.ops.launch import KernelCall


def call(x: jax.Array, scale: jax.Array, eps: float) -> KernelCall:
    hidden = x.shape[-1]
    return KernelCall(
        kernel=norm_rows,
        inputs=[x, scale],
        outputs=[jax.ShapeDtypeStruct(x.shape, x.dtype)],
        grid=(x.size // hidden, 1),
        constants={"HIDDEN": hidden, "PADDED": triton.next_power_of_2(hidden), "EPS": eps},
    )


@triton.jit
def norm_rows(x, scale, out, HIDDEN: tl.constexpr, PADDED: tl.constexpr, EPS: tl.constexpr):
    columns = tl.arange(0, PADDED)
    offsets = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    row = tl.load(x + offsets, columns < HIDDEN, other=0.0).to(tl.float32)
    factors = tl.load(scale + columns, columns < HIDDEN)

    normed = row * tl.rsqrt(tl.sum(row * row) / HIDDEN + EPS) * factors
    tl.store(out + offsets, normed.to(out.dtype.element_ty), columns < HIDDEN)
