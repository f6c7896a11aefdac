"""The `ogs` backend: experts on a GPU, through `matmul_ogs` or, for a few tokens, our own kernels on its layout."""

import functools

import jax
import torch

from bridge.interop.custom_call import run_on_zeros
from bridge.interop.trees import nbytes
from bridge.kernels import tuning
from bridge.kernels.backward import gradients
from bridge.kernels.family import GpuFamily
from bridge.kernels.fp8 import forward as fp8_batch
from bridge.kernels.large import forward as large_batch
from bridge.kernels.large.adapter import MAX_RANK
from bridge.kernels.mxfp4.layout import OgsLayout
from bridge.kernels.small import forward as small_batch
from bridge.spec import NO_EXPERT, Backward, MoeSpec, Routed, Scratch, Weights

# A larger call takes the GPU far longer than its Python takes the host, so a graph would gain nothing.
_MOST_CAPTURED_SCRATCH_BYTES = 2 << 30


class OgsKernel:
    def __init__(self, family: GpuFamily) -> None:
        self.family = family
        self.layout = OgsLayout(family)
        self._warm: set[MoeSpec] = set()

    def is_capturable(self, spec: MoeSpec) -> bool:
        return nbytes(self.scratch(spec)) <= _MOST_CAPTURED_SCRATCH_BYTES

    def scratch(self, spec: MoeSpec) -> Scratch:
        if spec.layout == "mxfp4":
            raise ValueError('these MXFP4 experts are laid out for the torch backend: build them with backend="ogs"')
        if spec.layout == "ogs" and spec.dtype.name != "bfloat16":
            raise ValueError(
                f'the ogs backend multiplies MXFP4 weights by bfloat16, not {spec.dtype}: use backend="torch"'
            )
        if spec.adapter_rank > MAX_RANK:
            raise ValueError(f"the ogs backend takes adapters up to rank {MAX_RANK}, not {spec.adapter_rank}")
        if spec.activation_dtype == "fp8" and (obstacle := fp8_batch.obstacle(spec)):
            raise ValueError(f'moe_activation_dtype="fp8" {obstacle}')

        if tuning.is_small_batch(spec, self.family):
            return small_batch.scratch(spec)
        if spec.activation_dtype == "fp8":
            return fp8_batch.scratch(spec)
        return large_batch.scratch(spec, self.family)

    def run(
        self,
        spec: MoeSpec,
        tokens: Routed[torch.Tensor],
        weights: Weights[torch.Tensor],
        out: torch.Tensor,
        scratch: Scratch,
    ) -> None:
        """All temporaries are in `scratch`, so a graph that records this call replays into XLA's memory."""
        if tuning.is_small_batch(spec, self.family):
            small_batch.run(spec, tokens, weights, out, scratch)
        elif spec.activation_dtype == "fp8":
            fp8_batch.run(spec, tokens, weights, out, scratch)
        else:
            large_batch.run(spec, self.layout, tokens, weights, out, scratch)

    def backward_scratch(self, spec: MoeSpec) -> Scratch:
        return gradients.scratch(spec, self.family)

    def backward(
        self,
        spec: MoeSpec,
        tokens: Routed[torch.Tensor],
        weights: Weights[torch.Tensor],
        d_out: torch.Tensor,
        scratch: Scratch,
    ) -> Backward:
        return gradients.GroupedBackward(spec, self.layout, tokens, weights, d_out, scratch)

    def warm_up(self, spec: MoeSpec, weights: Weights[jax.ShapeDtypeStruct]) -> None:
        if spec in self._warm:
            return

        # No weight will be read, so one expert's memory can stand for all.
        # But Blackwell's kernel describes the weights to the copy engine, which wants their real strides.
        if self.family is not GpuFamily.BLACKWELL:
            weights = jax.tree.map(lambda array: jax.ShapeDtypeStruct((1, *array.shape[1:]), array.dtype), weights)

        run_on_zeros(functools.partial(self._run_idle, spec), self.scratch(spec), spec.token_shapes, weights)
        self._warm.add(spec)

    def _run_idle(
        self, spec: MoeSpec, scratch: Scratch, tokens: Routed[torch.Tensor], weights: Weights[torch.Tensor]
    ) -> None:
        """A call in which no token has an expert."""
        tokens.ids.fill_(NO_EXPERT)
        weights = jax.tree.map(lambda tensor: tensor.expand(spec.experts, *tensor.shape[1:]), weights)
        self.run(spec, tokens, weights, tokens.x, scratch)
