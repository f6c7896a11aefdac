"""Brings the results of a launch to the host."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jax_moe.engine.device.sample import SUMMARY_FIELDS, Sampled
from jax_moe.engine.scheduling.results import Logprobs, Results
from jax_moe.ops.sampling.logprobs import TokenLogprobs


class SampledStep(NamedTuple):
    """The results of a launch, on their way to the host."""

    output: Sampled
    prompt_logprobs: TokenLogprobs | None
    prompt_expert_ids: jax.Array | None


def collect(step: SampledStep) -> Results:
    """Wait for the device, and return the step's results."""
    (summary, logprobs, expert_ids), prompt_logprobs, prompt_expert_ids = jax.tree.map(np.array, step)

    counts, finite_counts, drafted = np.moveaxis(summary[..., :SUMMARY_FIELDS], -1, 0)
    by_request = functools.partial(_join_steps, counts)
    # The first step with logits that are not finite decides.
    before_fault = np.where(finite_counts < counts, counts.cumsum(axis=0) - counts + finite_counts, counts.sum(axis=0))
    return Results(
        token_ids=by_request(summary[..., SUMMARY_FIELDS:]),
        counts=counts.sum(axis=0),
        finite_counts=before_fault.min(axis=0),
        drafted=drafted,
        accepted=counts - 1,
        logprobs=Logprobs(*map(by_request, logprobs)) if logprobs else None,
        expert_ids=None if expert_ids is None else by_request(expert_ids),
        prompt_logprobs=Logprobs(*prompt_logprobs) if prompt_logprobs else None,
        prompt_expert_ids=prompt_expert_ids,
    )


def _join_steps(counts: np.ndarray, array: np.ndarray) -> np.ndarray:
    """Turn [steps, requests, draws, ...] into [requests, all draws, ...], in which those that count come first."""
    steps, requests, draws = array.shape[:3]
    if steps == 1:
        return array[0]
    is_rejected = np.arange(draws) >= counts.T[:, :, None]
    step, draw = divmod(np.argsort(is_rejected.reshape(requests, -1), kind="stable"), draws)
    return array[step, np.arange(requests)[:, None], draw]
