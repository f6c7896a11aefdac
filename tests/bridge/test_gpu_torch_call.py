"""`torch_call` inside XLA's CUDA graph."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import bridge

pytestmark = pytest.mark.gpu


def scribble():
    gc.collect()
    torch.cuda.empty_cache()
    return [torch.full((size,), torch.nan, device="cuda") for size in (1 << 8, 1 << 14, 1 << 18, 1 << 22) * 4]


def test_a_captured_torch_call_keeps_its_temporaries():
    calls = []

    def fn(x):
        calls.append(1)
        return (x @ torch.eye(256, device=x.device) + 1).flip(0).flip(0)

    x = jnp.zeros((256, 256))
    f = bridge.torch_call(fn, x, capture=True)
    step = jax.jit(lambda x: f(f(x) * 2) / 4 + f(f(x * 2) + 1) / 4 - 0.5, donate_argnums=0)
    for count in range(20):
        if count == 10:
            calls.clear()
        theirs = scribble()
        torch.cuda.synchronize()
        x = step(x).block_until_ready()
        assert all(tensor.isnan().all() for tensor in theirs)
    assert not calls
    np.testing.assert_array_equal(x, np.full((256, 256), 20))
