"""One MoE layer in plain float32 PyTorch, sharing no code with the product."""

import jax.numpy as jnp
import numpy as np
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import bridge

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def tensor(array):
    array = np.array(array)
    return torch.tensor(array.astype(np.float32) if array.dtype == jnp.bfloat16 else array, device=DEVICE)


class Layer:
    def __init__(self, packed, biases, **activation):
        self.packed, self.biases, self.activation = packed, biases, activation
        pairs = packed[:2], packed[2:]
        self.matrices = [convert_moe_packed_tensors(*map(tensor, pair), dtype=torch.float32) for pair in pairs]

    @classmethod
    def seeded(cls, experts=8, hidden=128, intermediate=64, seed=0, **activation):
        generator, packed, biases = np.random.default_rng(seed), [], []
        for inputs, outputs in ((hidden, 2 * intermediate), (intermediate, hidden)):
            shape, lowest = (experts, outputs, inputs // 32), 125 - round(np.log2(inputs) / 2)
            packed += [generator.integers(0, 256, (*shape, 16), np.uint8)]
            packed += [generator.integers(lowest, lowest + 3, shape, np.uint8)]
            biases += [generator.standard_normal((experts, outputs), np.float32) / 4]
        return cls(packed, biases, **activation)

    def experts(self, kind="mxfp4", dtype=jnp.bfloat16, **options):
        if kind == "mxfp4":
            return bridge.Experts.mxfp4(*self.packed, *self.biases, **self.activation, **options)
        matrices = [jnp.asarray(matrix.cpu().numpy(), dtype) for matrix in self.matrices]
        return bridge.Experts.dense(*matrices, *self.biases, **self.activation)

    def inputs(self, tokens, top_k=4, dtype=jnp.bfloat16, seed=0):
        generator, (experts, hidden, _) = np.random.default_rng(seed), self.matrices[0].shape
        ids = generator.random((tokens, experts)).argsort()[:, :top_k].astype(np.int32)
        gates = generator.dirichlet(np.ones(top_k), tokens).astype(np.float32)
        return generator.standard_normal((tokens, hidden), np.float32).astype(dtype), ids, gates

    def __call__(self, x, ids, gates):
        return (
            self.forward(tensor(x), tensor(ids), tensor(gates), *self.matrices, *map(tensor, self.biases)).cpu().numpy()
        )

    def gradients(self, x, ids, gates, d_out):
        """Of x, the gates, both matrices and both biases."""
        leaves = [
            each.clone().requires_grad_()
            for each in (*map(tensor, (x, gates)), *self.matrices, *map(tensor, self.biases))
        ]
        out = self.forward(leaves[0], tensor(ids), *leaves[1:])
        return [each.cpu().numpy() for each in torch.autograd.grad(out, leaves, tensor(d_out))]

    def forward(self, x, ids, gates, gate_up, down, gate_up_bias, down_bias):
        alpha, limit = self.activation.get("alpha", 1.702), self.activation.get("limit", 7) or float("inf")
        out = torch.zeros_like(x)
        for expert in range(len(down)):
            rows, slots = torch.where(ids == expert)
            both = x[rows] @ gate_up[expert] + gate_up_bias[expert]
            gate, up = both[:, ::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
            y = (gate * torch.sigmoid(alpha * gate) * (up + self.activation.get("up_offset", 1))) @ down[
                expert
            ] + down_bias[expert]
            out = out.index_add(0, rows, y * gates[rows, slots, None])
        return out


def worst_row_error(got, want):
    got, want = np.asarray(got, np.float32), np.asarray(want, np.float32)
    assert got.shape == want.shape
    return np.max(np.linalg.norm(got - want, axis=-1) / np.maximum(np.linalg.norm(want, axis=-1), 1e-9))


def relative_error(got, want):
    return worst_row_error(np.ravel(got), np.ravel(want))
