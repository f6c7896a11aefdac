"""`bridge.moe` as a layer of your own Flax model, trained from scratch: python examples/own_model.py"""

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import bridge


class Mixture(nnx.Module):
    def __init__(self, hidden: int, intermediate: int, experts: int, rngs: nnx.Rngs) -> None:
        self.router = nnx.Linear(hidden, experts, rngs=rngs)
        self.gate_up = nnx.Param(rngs.normal((experts, hidden, 2 * intermediate)) / hidden**0.5)
        self.down = nnx.Param(rngs.normal((experts, intermediate, hidden)) / intermediate**0.5)

    def __call__(self, x: jax.Array) -> jax.Array:
        logits, expert_ids = jax.lax.top_k(self.router(x), 2)
        experts = bridge.Experts.dense(self.gate_up[...], self.down[...])
        return bridge.moe(x, expert_ids, jax.nn.softmax(logits), experts)


@nnx.jit
def train(model: Mixture, optimiser: nnx.Optimizer, x: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - jnp.abs(x)) ** 2))(model)
    optimiser.update(model, gradients)
    return loss


rngs = nnx.Rngs(0)
model = Mixture(hidden=16, intermediate=32, experts=4, rngs=rngs)
optimiser = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
losses = [train(model, optimiser, rngs.normal((128, 16))) for _ in range(100)]
print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")
