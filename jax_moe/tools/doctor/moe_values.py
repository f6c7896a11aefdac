"""Checks a small MoE layer through the bridge against the same layer written out in NumPy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import bridge

_EXPERTS = 4
_SIZE = 256  # Both the hidden and the intermediate size.
_TOKEN_COUNTS = (1, 200)  # On Hopper, each takes kernels of its own.
_GATES = (0.7, 0.3)
_CODES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class _Matrices(NamedTuple):
    """One MXFP4 matrix of each expert."""

    blocks: np.ndarray
    scales: np.ndarray
    values: np.ndarray  # [experts, outputs, inputs]: what those two stand for.


def worst_row_error() -> float:
    """Return the largest error of a row, relative to the row's length. It is NaN if any result is."""
    generator = np.random.default_rng(0)
    gate_up = _random_matrices(generator, outputs=2 * _SIZE)
    down = _random_matrices(generator, outputs=_SIZE)
    experts = bridge.Experts.mxfp4(gate_up.blocks, gate_up.scales, down.blocks, down.scales)

    errors: list[float] = []
    for tokens in _TOKEN_COUNTS:
        x = generator.standard_normal((tokens, _SIZE)).astype(jnp.bfloat16)
        ids = generator.random((tokens, _EXPERTS)).argsort()[:, : len(_GATES)]
        gates = np.tile(_GATES, (tokens, 1))

        got = np.asarray(bridge.moe(x, ids, gates, experts), np.float64)
        want = _layer(x.astype(np.float64), ids, gates, gate_up.values, down.values)
        errors.extend(np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1))
    return float(np.max(errors))


def _random_matrices(generator: np.random.Generator, outputs: int) -> _Matrices:
    blocks = generator.integers(0, 256, (_EXPERTS, outputs, _SIZE // 32, 16), np.uint8)
    scales = generator.integers(120, 123, blocks.shape[:3], np.uint8)

    codes = np.stack([blocks & 15, blocks >> 4], axis=-1)
    values = _CODES[codes] * 2.0 ** (scales[..., None, None] - 127.0)
    return _Matrices(blocks, scales, values.reshape(_EXPERTS, outputs, _SIZE))


def _layer(x: np.ndarray, ids: np.ndarray, gates: np.ndarray, gate_up: np.ndarray, down: np.ndarray) -> np.ndarray:
    """Run every expert on every token, and then pick the chosen ones."""
    both = np.einsum("ti,eoi->teo", x, gate_up)
    gate = np.minimum(both[..., ::2], 7)
    up = np.clip(both[..., 1::2], -7, 7)
    activations = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)

    results = np.einsum("tei,eoi->teo", activations, down)
    chosen = np.take_along_axis(results, ids[..., None], axis=1)
    return (chosen * gates[..., None]).sum(1)
