"""`segment_ids`, against `transformers` on each example alone."""

import copy

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import jax_moe
from tests.support.checkpoints import by_name, gradients_of, logits_of, routing_of, tokens
from tests.support.reference import relative_error

IDS, LENGTHS = tokens(2, 40), np.array([40, 31])
EXAMPLES = [(0, 0, 1), (0, 1, 18), (0, 18, 20), (0, 20, 40), (1, 0, 9), (1, 9, 31)]  # Row, start and end.
# An id may come again, and the padding's may be that of the example before it.
SEGMENTS = np.array([np.repeat([7, 0, 7, -3], [1, 17, 2, 20]), np.repeat([2, 1, 5], [9, 25, 6])])
gradient = nnx.jit(nnx.grad(lambda model, *batch: model.logprobs(*batch, segment_ids=SEGMENTS).sum()))


def each_alone(function, oracle, fill):
    """`function`'s results for the examples, put where they belong."""
    parts = [function(oracle, IDS[row, None, start:end])[0] for row, start, end in EXAMPLES]
    whole = np.full((*IDS.shape, *parts[0].shape[1:]), fill, parts[0].dtype)
    for (row, start, end), part in zip(EXAMPLES, parts, strict=True):
        whole[row, start:end] = part
    return whole


def summed_gradients(oracle):
    each = [gradients_of(oracle, IDS[row, None, start:end], [end - start]) for row, start, end in EXAMPLES]
    return {name: sum(gradients[name] for gradients in each) for name in each[0]}


def test_logits_and_logprobs(narrow, narrow_model):
    want = each_alone(logits_of, narrow.oracle, np.nan)
    is_real = np.arange(40) < LENGTHS[:, None]
    np.testing.assert_allclose(narrow_model(IDS, LENGTHS, segment_ids=SEGMENTS)[is_real], want[is_real], atol=1e-4)

    scores = np.take_along_axis(np.array(jax.nn.log_softmax(want[:, :-1])), IDS[:, 1:, None], 2)[..., 0]
    scores[0, [0, 17, 19]] = scores[1, 8] = scores[1, 30:] = 0
    got = narrow_model.logprobs(IDS, LENGTHS, segment_ids=SEGMENTS)
    np.testing.assert_allclose(got, scores, atol=1e-4)
    assert ((got == 0) == (scores == 0)).all()


def test_gradients_with_a_routing_that_lacks_each_examples_last_token(narrow, narrow_model):
    routing = each_alone(routing_of, narrow.oracle, -1)
    for row, _, end in EXAMPLES:
        routing[row, end - 1] = 99
    want = summed_gradients(narrow.oracle)
    ours = by_name(gradient(narrow_model, IDS, LENGTHS, routing))
    assert set(ours) == set(want)
    assert max(relative_error(got, want[name]) for name, got in ours.items()) < 1e-4

    assert np.isfinite(narrow_model.logprobs(IDS, LENGTHS, routing, segment_ids=SEGMENTS)).all()
    routing[0, 16] = 99
    with pytest.raises(ValueError, match="expert_ids must be from 0 to 7"):
        narrow_model.logprobs(IDS, LENGTHS, routing, segment_ids=SEGMENTS)


@pytest.mark.gpu
def test_gradients_in_bfloat16_are_as_close_as_those_of_transformers(narrow):
    rounded = copy.deepcopy(narrow.oracle).to(torch.bfloat16)
    theirs = summed_gradients(rounded)
    want = summed_gradients(rounded.float())
    routing = each_alone(routing_of, rounded, -1)
    ours = by_name(gradient(jax_moe.load(narrow.mxfp4, "bfloat16"), IDS, LENGTHS, routing))
    worst = [max(relative_error(each[name], want[name]) for name in ours) for each in (ours, theirs)]
    print("worst gradient error, ours and theirs:", *worst)
    assert worst[0] < 1.5 * worst[1]


@pytest.mark.parametrize("bad", [SEGMENTS[0], SEGMENTS[:, 1:], SEGMENTS * 1.0, SEGMENTS > 0])
def test_bad_segment_ids(narrow_model, bad):
    for call in (narrow_model, narrow_model.logprobs):
        with pytest.raises(ValueError, match=r"segment_ids must be integers \[2, 40\]"):
            call(IDS, segment_ids=bad)
