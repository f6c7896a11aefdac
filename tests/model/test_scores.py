"""`model.score` and temperatures, against `transformers`."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

from tests.support.checkpoints import OUR_NAMES, by_name, tokens
from tests.support.reference import relative_error

# Two rows of 270 are more than one chunk of logits, and leave the second partly empty.
IDS, LENGTHS, TEMPERATURES = tokens(2, 270), np.array([270, 31]), np.float32([0.7, 1.6])
EVERYTHING = {"output_hidden_states": True, "output_router_logits": True}


def scores_of(oracle, ids, temperature):
    """The fields of `Scores` for one sequence."""
    ids = torch.tensor(ids).long()
    output = oracle(ids[None, :-1], **EVERYTHING)
    policy = torch.distributions.Categorical(logits=output.logits[0] / temperature)
    return [policy.log_prob(ids[1:]), policy.entropy(), *(x[0] for x in output.hidden_states), *output.router_logits]


def total(arrays):
    return sum((array * array).sum() / array.shape[-1] for array in arrays)


def test_every_field_and_its_gradient(narrow, narrow_model):
    def loss(model):
        scores = model.score(IDS, LENGTHS, temperature=TEMPERATURES, **EVERYTHING)
        return total(x.reshape(2, 269, -1) for x in jax.tree.leaves(scores)), scores

    gradients, scores = nnx.jit(nnx.grad(loss, has_aux=True))(narrow_model)
    assert (len(scores.hidden_states), len(scores.router_logits)) == (3, 2)

    narrow.oracle.zero_grad()
    for row, length in enumerate(LENGTHS):
        want = scores_of(narrow.oracle, IDS[row, :length], TEMPERATURES[row])
        total(x.reshape(length - 1, -1) for x in want).backward()
        for ours, theirs in zip(jax.tree.leaves(scores), want, strict=True):
            np.testing.assert_allclose(ours[row, : length - 1], theirs.detach(), atol=2e-4)
            assert not np.asarray(ours)[row, length - 1 :].any()

    ours = by_name(gradients)
    theirs = dict(narrow.oracle.named_parameters())
    for name in ("model.embed_tokens.weight", "lm_head.weight", "model.layers.0.mlp.router.weight"):
        our_name = name
        for old, new in OUR_NAMES.items():
            our_name = our_name.replace(old, new)
        assert relative_error(ours[our_name], theirs[name].grad) < 1e-4


def test_one_temperature_for_packed_examples(narrow, narrow_model):
    options = {"segment_ids": [[0] * 4 + [1] * 5], "temperature": 0.5}
    scores = narrow_model.score(IDS[:1, :9], **options)
    assert scores.hidden_states is scores.router_logits is None

    first, second = (scores_of(narrow.oracle, ids, 0.5) for ids in (IDS[0, :4], IDS[0, 4:9]))
    logprobs, entropy = ([*first[field].tolist(), 0, *second[field].tolist()] for field in (0, 1))
    np.testing.assert_allclose(scores.entropy[0], entropy, atol=1e-4)
    np.testing.assert_allclose(narrow_model.logprobs(IDS[:1, :9], **options)[0], logprobs, atol=1e-4)


def test_a_lone_token_has_no_scores(narrow_model):
    shapes = [x.shape for x in jax.tree.leaves(narrow_model.score(IDS[:, :1], **EVERYTHING))]
    assert shapes == [(2, 0)] * 2 + [(2, 0, 128)] * 3 + [(2, 0, 8)] * 2


@pytest.mark.parametrize("bad", [0, -1.0, 1e-60, np.inf, np.nan, [1, 0], [1, 1, 1], [[1], [1]]])
def test_a_bad_temperature(narrow_model, bad):
    with pytest.raises(ValueError, match="temperature must be"):
        narrow_model.logprobs(IDS, temperature=bad)


def test_a_bad_temperature_under_jit_gives_nan(narrow_model):
    score = jax.jit(lambda model, temperature: model.logprobs(IDS[:, :2], temperature=temperature))
    assert np.isnan(score(narrow_model, np.float32([-1, 2]))).tolist() == [[True], [False]]
