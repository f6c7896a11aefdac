"""One rank's MoE layer as custom calls: dispatch, experts and combine, forward and backward."""

from dataclasses import dataclass
from typing import Generic, NamedTuple

import jax
import numpy as np
import torch

from bridge.exchange.base import Exchange, Identity
from bridge.experts.ordering import in_turn
from bridge.experts.weights import Experts, in_checkpoint_order, sizes_of
from bridge.interop.custom_call import custom_call
from bridge.interop.trees import shapes_of
from bridge.kernels import select
from bridge.spec import ActivationDtype, Adapters, Array, Kernel, MoeSpec, Projection, Routed, Scratch, Weights


class MoeBackend(NamedTuple):
    """What runs the experts, and how tokens reach them."""

    kernel: str  # "ogs" or "torch".
    exchange: Exchange
    batch_invariant: bool = False
    activation_dtype: ActivationDtype = "auto"

    def check(self) -> None:
        """Raise if these choices do not go together on this machine. Every call of the layer checks them too."""
        select.check_activation_dtype(self.activation_dtype, self.kernel, self.batch_invariant)


class BackwardInputs(NamedTuple, Generic[Array]):
    tokens: Routed[Array]
    d_out: Array  # [tokens, hidden]: the gradient of the layer's result.


class Gradients(NamedTuple, Generic[Array]):
    d_x: Array  # [tokens, hidden]
    d_gates: Array  # [tokens, top_k]
    d_adapters: Adapters[Array]
    # With several ranks, the inputs as this rank received them, so that `weight_gradients` need not communicate.
    received: BackwardInputs[Array] | None


def check_experts(backend: MoeBackend, experts: Experts, dtype: np.dtype) -> None:
    """Raise what a call of the layer would raise for these experts and tokens of this dtype. Nothing compiles."""

    def prepare(experts: Experts, tokens: Routed[jax.Array]) -> None:
        layer, _ = _prepare(backend, experts, tokens)
        layer.kernel.scratch(layer.spec)

    x = jax.ShapeDtypeStruct((1, sizes_of(experts).hidden), dtype)
    ids, gates = jax.ShapeDtypeStruct((1, 1), np.int32), jax.ShapeDtypeStruct((1, 1), np.float32)
    jax.eval_shape(prepare, experts, Routed(x, ids, gates))


def forward(backend: MoeBackend, experts: Experts, tokens: Routed[jax.Array]) -> jax.Array:
    """The layer's result [tokens, hidden]."""
    layer, weights = _prepare(backend, experts, tokens)
    # Scratch is a result, so that XLA keeps it for as long as a graph can replay into it.
    results = (shapes_of(tokens.x), layer.kernel.scratch(layer.spec))

    capture = layer.kernel.is_capturable(layer.spec) and layer.exchange.capturable
    if capture:
        layer.kernel.warm_up(layer.spec, shapes_of(weights))

    def call(tokens: Routed[jax.Array]) -> jax.Array:
        out, _ = custom_call(layer.forward, results, tokens, weights, capture=capture)
        return out

    return in_turn(backend.exchange, call, tokens, shapes_of(tokens.x))


def backward(backend: MoeBackend, experts: Experts, inputs: BackwardInputs[jax.Array]) -> Gradients[jax.Array]:
    layer, weights = _prepare(backend, experts, inputs.tokens)

    def as_received(array: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((layer.spec.tokens, array.shape[1]), array.dtype)

    shapes = Gradients(
        d_x=shapes_of(inputs.tokens.x),
        d_gates=shapes_of(inputs.tokens.gates),
        d_adapters=shapes_of(weights.adapters),
        received=jax.tree.map(as_received, inputs) if layer.spec.ranks > 1 else None,
    )
    results = (shapes, layer.kernel.backward_scratch(layer.spec))

    def call(tokens: Routed[jax.Array]) -> Gradients[jax.Array]:
        gradients, _ = custom_call(layer.backward, results, inputs._replace(tokens=tokens), weights, capture=False)
        return gradients

    return in_turn(backend.exchange, call, inputs.tokens, shapes)


def weight_gradients(backend: MoeBackend, experts: Experts, received: BackwardInputs[jax.Array]) -> Weights[jax.Array]:
    """From the rows that this rank's experts computed. A packed matrix gets None."""
    layer, weights = _prepare(MoeBackend(backend.kernel, Identity()), experts, received.tokens)

    def trainable(projection: Projection[jax.Array]) -> Projection[jax.Array | None]:
        is_dense = projection.scales is None
        return Projection(weight=projection.weight if is_dense else None, scales=None, bias=projection.bias)

    shapes = shapes_of(Weights(trainable(weights.gate_up), trainable(weights.down)))
    results = (shapes, layer.kernel.backward_scratch(layer.spec))
    d_weights, _ = custom_call(layer.weight_gradients, results, received, weights, capture=False)
    return d_weights


@dataclass(frozen=True)
class _TorchLayer:
    """The bodies of those three custom calls. Each writes its first argument."""

    spec: MoeSpec
    kernel: Kernel
    exchange: Exchange

    def forward(
        self, results: tuple[torch.Tensor, Scratch], tokens: Routed[torch.Tensor], weights: Weights[torch.Tensor]
    ) -> None:
        out, scratch = results
        delivery = self.exchange.dispatch(tokens, self.spec.experts, out)
        self.kernel.run(self.spec, delivery.tokens, weights, delivery.results, scratch)
        self.exchange.combine(delivery, out)

    def backward(
        self,
        results: tuple[Gradients[torch.Tensor], Scratch],
        inputs: BackwardInputs[torch.Tensor],
        weights: Weights[torch.Tensor],
    ) -> None:
        out, scratch = results
        # The result's gradient takes the same way as the tokens, so its rows arrive in the same order.
        delivery = self.exchange.dispatch(inputs.tokens, self.spec.experts, out.d_x)
        routed_d_out = inputs.tokens._replace(x=inputs.d_out)
        d_out = self.exchange.dispatch(routed_d_out, self.spec.experts, out.d_x).tokens.x

        gradients = self.kernel.backward(self.spec, delivery.tokens, weights, d_out, scratch)
        gradients.to_x(delivery.results)
        gradients.to_adapters(out.d_adapters)
        d_gates = self.exchange.combine(delivery, out.d_x, gradients.to_gates())
        assert d_gates is not None
        out.d_gates.copy_(d_gates)

        if out.received is not None:
            jax.tree.map(torch.Tensor.copy_, out.received, BackwardInputs(delivery.tokens, d_out))

    def weight_gradients(
        self,
        results: tuple[Weights[torch.Tensor], Scratch],
        received: BackwardInputs[torch.Tensor],
        weights: Weights[torch.Tensor],
    ) -> None:
        out, scratch = results
        gradients = self.kernel.backward(self.spec, received.tokens, weights, received.d_out, scratch)
        gradients.to_weights(out)


def _prepare(
    backend: MoeBackend, experts: Experts, tokens: Routed[jax.Array]
) -> tuple[_TorchLayer, Weights[jax.Array]]:
    """The torch side for these shapes, and the weights in a layout that its kernel reads."""
    backend.check()
    if backend.kernel == "torch":
        experts = in_checkpoint_order(experts)

    sizes = sizes_of(experts)
    spec = MoeSpec(
        tokens=backend.exchange.ranks * len(tokens.x),
        top_k=tokens.ids.shape[1],
        experts=sizes.experts,
        ranks=backend.exchange.ranks,
        hidden=sizes.hidden,
        intermediate=sizes.intermediate,
        dtype=tokens.x.dtype,
        layout=experts.layout,
        alpha=experts.alpha,
        limit=experts.limit,
        gate_up_rank=_adapter_rank(experts.gate_up),
        down_rank=_adapter_rank(experts.down),
        masks_adapters=tokens.adapter_mask is not None,
        batch_invariant=backend.batch_invariant,
        activation_dtype=backend.activation_dtype,
    )
    layer = _TorchLayer(spec, select.kernel(backend.kernel), backend.exchange)
    return layer, Weights(_with_kernels_offset(experts), experts.down)


def _adapter_rank(projection: Projection[jax.Array]) -> int:
    return projection.adapter.a.shape[-1] if projection.adapter else 0


def _with_kernels_offset(experts: Experts) -> Projection[jax.Array]:
    """The first projection. Every kernel adds 1 to `up`, so the bias makes up for any other offset."""
    if experts.up_offset == 1:
        return experts.gate_up
    return experts.gate_up._replace(bias=experts.gate_up.bias.at[:, 1::2].add(experts.up_offset - 1))
