import jax
import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from jax_moe import SamplingParams
from jax_moe.ops import sampling
from jax_moe.sampling_params import SamplerTier


@pytest.mark.any_device
def test_filters_keep_what_transformers_keeps():
    settings = [(k, p) for k in (1, 2, 40, 999, 1000, 5000) for p in (1e-9, 0.3, 0.9, 1.0)]
    logits = np.random.default_rng(0).normal(-2, 3, (len(settings), 1000)).astype(np.float32)
    top_k, top_p = zip(*settings, strict=True)
    ours = jax.jit(sampling.truncate)(logits, np.int32(top_k), np.float32(top_p))
    for row, got, (k, p) in zip(torch.tensor(logits), ours, settings, strict=True):
        want = TopKLogitsWarper(k)(None, row[None])
        np.testing.assert_array_equal(got, (TopPLogitsWarper(p)(None, want) if p < 1 else want)[0])


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [(1, 4, 1, [4, 3, 2, 1]), (0.5, 4, 1, [16, 9, 4, 1]), (1, 3, 1, [4, 3, 2, 0]), (1, 4, 0.6, [4, 3, 0, 0])],
)
def test_frequencies(temperature, top_k, top_p, weights):
    draws = 20_000
    logits = np.tile(np.log(np.float32([0.4, 0.3, 0.2, 0.1])), (draws, 1))
    options = {"temperature": np.float32(temperature), "top_k": np.int32(top_k), "top_p": np.float32(top_p)}
    options = {name: np.full(draws, value) for name, value in options.items()}
    arrays = sampling.SamplingArrays(options, np.ones((draws, 2), np.uint32), np.arange(draws))
    tokens = jax.jit(sampling.sample, static_argnums=2)(logits, arrays, SamplerTier.FILTERED)
    frequencies = np.bincount(tokens, minlength=4) / draws
    np.testing.assert_allclose(frequencies, np.divide(weights, sum(weights)), atol=0.012)
    np.testing.assert_array_equal(frequencies == 0, np.equal(weights, 0))


@pytest.mark.parametrize(
    "bad",
    [
        *({"temperature": value} for value in (-1, float("nan"), float("inf"), "1")),
        *({"top_p": value} for value in (0, 1.5, float("nan"))),
        *({"max_tokens": value} for value in (0, 1.5, True)),
        *({"top_k": -2}, {"n": 0}, {"logprobs": 21}, {"seed": 2**64}, {"stop": [""]}),
    ],
    ids=str,
)
def test_bad_params_are_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must be"):
        SamplingParams(**bad)
