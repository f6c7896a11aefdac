"""Each loss on packed rows, against its published definition on each example alone, in PyTorch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jax_moe.tinker import packing
from jax_moe.tinker.losses import LOSSES, Tokens, checked_settings
from jax_moe.tinker.wire.training import Example


def surrogate(ratio, advantages, low, high):
    return torch.where(advantages > 0, ratio.clamp(max=high), ratio.clamp(min=low)) @ advantages


def gspo(p, logprobs, advantages, sequence_ratio_mask, low, high):
    sequence_ratio = (p.detach() / logprobs.exp())[sequence_ratio_mask > 0].prod() ** (1 / sequence_ratio_mask.sum())
    return surrogate(sequence_ratio * p / p.detach(), advantages, low, high)


def cispo(p, logprobs, advantages, low, high):
    return ((p.detach() / logprobs.exp()).clamp(low, high) * p.log()) @ advantages


# The objectives, of the targets' probabilities p. A loss is the negative of its objective.
CLIPS = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}
CASES = [
    ("cross_entropy", {}, lambda p, weights: p.log() @ weights),
    ("importance_sampling", {}, lambda p, logprobs, advantages: (p / logprobs.exp()) @ advantages),
    ("ppo", {}, lambda p, logprobs, advantages: surrogate(p / logprobs.exp(), advantages, 0.8, 1.2)),
    ("ppo", CLIPS, lambda p, logprobs, advantages: surrogate(p / logprobs.exp(), advantages, 0.9, 1.1)),
    ("cispo", {}, lambda p, **inputs: cispo(p, **inputs, low=0, high=4)),
    ("cispo", CLIPS, lambda p, **inputs: cispo(p, **inputs, low=0.9, high=1.1)),
    (
        "dro",
        {"beta": 0.3},
        lambda p, logprobs, advantages: p.log() @ advantages - 0.15 * (p.log() - logprobs).norm() ** 2,
    ),
    ("gspo", {}, lambda p, **inputs: gspo(p, **inputs, low=0.9997, high=1.0004)),
    ("gspo", CLIPS, lambda p, **inputs: gspo(p, **inputs, low=0.9, high=1.1)),
]


@pytest.mark.parametrize(("name", "config", "objective"), CASES)
def test_a_loss_is_its_definition(name, config, objective):
    random = np.random.default_rng(0)
    logprobs, examples = [], []
    for length in (30, 1, 17, 9, 25, 12):
        own = np.float32(-random.uniform(0, 3, length))
        inputs = {
            "weights": random.normal(size=length),
            "advantages": random.normal(size=length),
            "logprobs": own + random.normal(size=length),
            "sequence_ratio_mask": np.arange(length) >= length // 2,
        }
        ids = np.zeros(length, int)
        logprobs.append(own)
        examples.append(Example(ids, ids, {each: np.float32(inputs[each]) for each in LOSSES[name].inputs}))

    ((row, starts),) = packing.pack(examples, 4096)
    packed = np.zeros(row.targets.shape, np.float32)
    for index, start in starts.items():
        packed[start : start + len(logprobs[index]), 0] = logprobs[index]

    @jax.jit
    @jax.value_and_grad
    def loss(values):
        tokens = Tokens(values, row.inputs, jnp.asarray(row.example_ids[:-1]))
        return LOSSES[name].per_token(tokens, checked_settings(name, config)).sum()

    got, gradients = loss(packed)
    want = 0
    for index, example in enumerate(examples):
        leaf = torch.tensor(logprobs[index], dtype=torch.float64, requires_grad=True)
        own = -objective(leaf.exp(), **{key: torch.tensor(each).double() for key, each in example.inputs.items()})
        own.backward()
        want += own.item()
        np.testing.assert_allclose(packing.unpack(gradients, example, starts[index]), leaf.grad, atol=1e-5, rtol=1e-5)
    assert got == pytest.approx(want, abs=1e-4)


def test_every_loss_has_a_case():
    assert {name for name, _, _ in CASES} == set(LOSSES)


@pytest.mark.parametrize(
    ("name", "config", "message"),
    [
        ("reinforce", {}, "loss_fn must be one of cross_entropy"),
        ("ppo", {"epsilon": 0.2}, "ppo has no setting 'epsilon'"),
        ("ppo", {"clip_low_threshold": 2}, "must not be above"),
        ("ppo", {"clip_low_threshold": "low"}, "must be a number"),
        ("dro", {}, "beta in the loss_fn_config of dro must be a number"),
    ],
)
def test_bad_settings_are_refused(name, config, message):
    with pytest.raises(ValueError, match=message):
        checked_settings(name, config)


@pytest.mark.parametrize("seed", range(5))
def test_packing_keeps_every_example_whole_in_few_shapes(seed):
    random = np.random.default_rng(seed)
    examples = []
    for length in [511, 512, 2999, *random.integers(1, 700, 40)]:
        targets = random.integers(1, 99, (length, 3) if random.random() < 0.2 else length)
        examples.append(Example(random.integers(1, 99, length), targets, {"weights": np.float32(targets)}))

    seen = []
    for row, starts in packing.pack(examples, context_length=3000):
        assert len(row.tokens) in (32, 128, 512, 1024, 3000)
        assert np.count_nonzero(row.inputs["weights"]) == sum(examples[index].targets.size for index in starts)
        for index, start in starts.items():
            tokens, targets, _ = examples[index]
            (own,) = np.nonzero(row.example_ids[: row.length] == row.example_ids[start])
            np.testing.assert_array_equal(row.tokens[own][:-1], tokens)
            np.testing.assert_array_equal(packing.unpack(row.targets, examples[index], start), targets)
            seen.append(index)
    assert sorted(seen) == list(range(len(examples)))
