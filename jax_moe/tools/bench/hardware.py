"""Measures the device's bandwidth and peak FLOPs, which put a floor under the time of any work."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_moe.distributed.ranks import Ranks, SingleRank
from jax_moe.tools.bench.rows import DeviceRow

_SAMPLE_SECONDS = 0.03
_SAMPLES = 5


class Ceilings(NamedTuple):
    device: str
    bytes_per_second: float
    flops_per_second: float

    def floor(self, bytes_read: float, flops: float) -> float:
        return max(bytes_read / self.bytes_per_second, flops / self.flops_per_second)

    def row(self) -> DeviceRow:
        return {
            "device": self.device,
            "copy_GB_per_s": round(self.bytes_per_second / 1e9),
            "matmul_TFLOP_per_s": round(self.flops_per_second / 1e12, 2),
        }


def seconds_per_call(step: Callable[[Any], Any], state: Any, ranks: Ranks | None = None) -> float:
    """Return the median time of `state = step(state)`, with calls queued back to back, once it has compiled."""

    def timed(calls: int) -> float:
        nonlocal state
        start = time.perf_counter()
        for _ in range(calls):
            state = step(state)
        jax.block_until_ready(state)
        return (time.perf_counter() - start) / calls

    timed(2)
    (calls,) = (ranks or SingleRank()).all_max(max(1, round(_SAMPLE_SECONDS / timed(1))))
    return statistics.median(timed(calls) for _ in range(_SAMPLES))


def measure() -> Ceilings:
    is_gpu = jax.default_backend() == "gpu"
    elements, side, dtype = (1 << 29, 8192, jnp.bfloat16) if is_gpu else (1 << 25, 1024, jnp.float32)
    copy = seconds_per_call(jax.jit(jnp.negative, donate_argnums=0), jnp.ones(elements, jnp.float32))
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    product = jax.jit(lambda a, b: a @ b.T)
    matmul = seconds_per_call(lambda _: product(matrix, matrix), None)
    return Ceilings(jax.local_devices()[0].device_kind, 8 * elements / copy, 2 * side**3 / matmul)
