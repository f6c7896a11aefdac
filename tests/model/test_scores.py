"""`model.score` and temperatures, against `transformers`."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

from tests.support.checkpoints import OUR_NAMES, by_name, logits_of, tokens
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


def test_targets_and_their_gradient(narrow, narrow_model):
    targets, weights = tokens(2, 269, 3, seed=1), np.float32([1, -2, 3])
    targets[0, :, 1] = targets[0, :, 0]  # An id that is given twice counts twice.
    targets[1, 30:] = -100

    def loss(model):
        logprobs = model.logprobs(IDS, LENGTHS, temperature=TEMPERATURES, targets=targets)
        return (logprobs * weights).sum(), logprobs

    gradients, logprobs = nnx.jit(nnx.grad(loss, has_aux=True))(narrow_model)

    narrow.oracle.zero_grad()
    want = np.zeros(targets.shape)
    for row, length in enumerate(LENGTHS):
        logits = narrow.oracle(torch.tensor(IDS[None, row, : length - 1]).long()).logits[0] / TEMPERATURES[row]
        theirs = logits.log_softmax(-1).gather(1, torch.tensor(targets[row, : length - 1]).long())
        (theirs * torch.tensor(weights)).sum().backward()
        want[row, : length - 1] = theirs.detach()
    np.testing.assert_allclose(logprobs, want, atol=2e-4)
    assert relative_error(gradients.head.weight[...], narrow.oracle.lm_head.weight.grad) < 1e-4
    assert relative_error(gradients.embedding[...], narrow.oracle.model.embed_tokens.weight.grad) < 1e-4


def test_one_target_at_each_position_of_packed_examples(narrow, narrow_model):
    ids, targets = IDS[:1, :9], tokens(1, 8, seed=1)
    targets[0, 3] = -100  # The first example's last token predicts nothing.
    scores = narrow_model.score(ids, segment_ids=[[0] * 4 + [1] * 5], targets=targets)

    logits = np.concatenate([logits_of(narrow.oracle, part)[0] for part in (ids[:, :4], ids[:, 4:8])])
    want = np.asarray(jax.nn.log_softmax(logits))[np.arange(8), targets[0]] * (targets[0] >= 0)
    np.testing.assert_allclose(scores.logprobs[0], want, atol=1e-4)


@pytest.mark.parametrize(
    ("bad", "refusal"),
    [
        (np.full((2, 2), 261), "target id 261 is outside the vocabulary of 261"),
        (np.full((2, 2, 4), -1), "target id -1 is outside"),
        *((np.zeros(shape, int), "targets must be") for shape in [(2,), (2, 3), (2, 2, 0), (2, 2, 1, 1)]),
        (np.zeros((2, 2)), r"targets must be integers \[2, 2\] or \[2, 2, k\], not float32"),
    ],
)
def test_bad_targets(narrow_model, bad, refusal):
    with pytest.raises(ValueError, match=refusal):
        narrow_model.logprobs(IDS[:, :3], targets=bad)


def test_a_bad_target_under_jit_gives_nan(narrow_model):
    score = jax.jit(lambda model, targets: model.logprobs(IDS[:1, :2], targets=targets))
    assert np.isnan(score(narrow_model, np.int32([[[-1, 260, 261]]]))).tolist() == [[[True, False, True]]]


def test_a_lone_token_has_no_scores(narrow_model):
    assert narrow_model.logprobs(IDS[:, :1], targets=np.zeros((2, 0, 3), int)).shape == (2, 0, 3)
    shapes = [x.shape for x in jax.tree.leaves(narrow_model.score(IDS[:, :1], **EVERYTHING))]
    assert shapes == [(2, 0)] * 2 + [(2, 0, 128)] * 3 + [(2, 0, 8)] * 2


@pytest.mark.parametrize("bad", [0, -1.0, 1e-60, np.inf, np.nan, [1, 0], [1, 1, 1], [[1], [1]]])
def test_a_bad_temperature(narrow_model, bad):
    with pytest.raises(ValueError, match="temperature must be"):
        narrow_model.logprobs(IDS, temperature=bad)


def test_a_bad_temperature_under_jit_gives_nan(narrow_model):
    score = jax.jit(lambda model, temperature: model.logprobs(IDS[:, :2], temperature=temperature))
    assert np.isnan(score(narrow_model, np.float32([-1, 2]))).tolist() == [[True], [False]]


def test_scoring_holds_no_full_logits_where_they_would_pass_2_to_the_31(harmony_model):
    scoring = jax.jit(lambda model, ids: model.logprobs(ids)).lower(harmony_model, tokens(1, 12_000)).compile()
    assert scoring.memory_analysis().temp_size_in_bytes < 2**31 < 12_000 * harmony_model.config.vocab_size
