"""The screened head against the whole one. On a CPU its kernels run in Triton's interpreter, on a small head."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bridge.tools.compile_check import TARGETS
from jax_moe.ops import attention
from jax_moe.ops.dense import LinearWeights
from jax_moe.ops.sampling import draws
from jax_moe.ops.sampling.draws import SamplingArrays
from jax_moe.sampling_params import SamplerTier

pytest.importorskip("triton", reason="Triton exists only for Linux")
from jax_moe.ops import screen
from jax_moe.ops.invariant import InvariantKernels
from jax_moe.ops.screen import bounds, quantize, tuning
from jax_moe.tools.doctor.jax_kernels import _CompileOnly
from tests.support.launchers import Interpreter, OnThisCard

ON_GPU = jax.default_backend() == "gpu"
VOCAB, HIDDEN, DTYPE = (201088, 2880, jnp.bfloat16) if ON_GPU else (1100, 72, jnp.float32)
TIERS = (SamplerTier.GREEDY, SamplerTier.PLAIN)
SPREAD = np.linspace(3, VOCAB - 1, 12).astype(int)  # Tokens from all over the vocabulary.

sample = jax.jit(screen.Screen.sample, static_argnames="tier")


@pytest.fixture(scope="module")
def launch():
    return attention.launcher() if ON_GPU else Interpreter(90)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def normal(rows, columns=HIDDEN, deviation=1):
    """On a CPU the values have few bits. Then float32's sums are exact, in whatever order NumPy takes them."""
    values = jax.random.normal(jax.random.key(rows), (rows, columns))
    return (deviation * (values if ON_GPU else jnp.round(32 * values) / 32)).astype(DTYPE)


def gaussian_head(vocab=VOCAB, hidden=HIDDEN):
    return normal(vocab, hidden, 1 / 32 if ON_GPU else 1 / 4)


def arrays_for(rows):
    temperatures = np.resize(np.float32([1, 0.7, 0, 1e-4, 30]), rows)
    return SamplingArrays({"temperature": temperatures}, np.full((rows, 2), 7, np.uint32), np.arange(rows))


def whole_logits(launch, weight, x):
    if ON_GPU:
        return InvariantKernels(launch).logits(x, LinearWeights(weight, None))
    with np.errstate(invalid="ignore"):
        return np.float32(np.float64(x) @ np.float64(weight).T)


def draw_both_ways(launch, weight, x):
    """Check that the screen gives the whole head's tokens and logits. Return the greedy ones."""
    made, arrays, logits = screen.make(weight, launch), arrays_for(len(x)), whole_logits(launch, weight, x)
    for tier in reversed(TIERS):
        token_ids, chosen = jax.device_get(sample(made, weight, x, arrays, tier))
        np.testing.assert_array_equal(token_ids, jax.jit(draws.sample, static_argnums=2)(logits, arrays, tier))
        np.testing.assert_array_equal(chosen, np.asarray(logits)[np.arange(len(x)), token_ids])
    return token_ids, chosen


def survivor_count(launch, weight, x, noise=None):
    logits = jax.jit(screen.surviving_logits)(screen.make(weight, launch), weight, x, noise)
    survives = np.asarray(logits != -np.inf)
    np.testing.assert_array_equal(np.asarray(logits)[survives], np.asarray(whole_logits(launch, weight, x))[survives])
    return survives.any(axis=0).sum()


@pytest.mark.any_device
@pytest.mark.parametrize("rows", [1, 19, tuning.MAX_ROWS])
def test_tokens_and_logits_are_the_whole_heads(launch, rows):
    draw_both_ways(launch, gaussian_head(), normal(rows))


@pytest.mark.any_device
@pytest.mark.parametrize(("vocab", "hidden"), [(49155, 1024), (256, 1024), (5001, 603)] if ON_GPU else [(301, 203)])
def test_other_sizes_with_an_older_cards_kernels(vocab, hidden):
    draw_both_ways(OnThisCard(80) if ON_GPU else Interpreter(80), gaussian_head(vocab, hidden), normal(5, hidden))


@pytest.mark.any_device
def test_few_tokens_survive(launch):
    arrays = arrays_for(5)
    for noise in (None, bounds.Noise(draws.noise(arrays, VOCAB), draws.temperatures(arrays))):
        assert 5 <= survivor_count(launch, gaussian_head(), normal(5), noise) < VOCAB / 50


@pytest.mark.any_device
def test_a_tie_goes_to_the_lowest_id_and_a_near_tie_to_the_larger_logit(launch):
    x = normal(5).at[:, 0].set(1)
    tied = gaussian_head().at[SPREAD].set((x[0] / 4).at[0].set(0))
    assert draw_both_ways(launch, tied, x)[0][0] == SPREAD[0]

    nearly_tied = tied.at[SPREAD[7], 0].set(2**-10)
    assert len(np.unique(screen.make(nearly_tied, launch).head.codes[SPREAD], axis=0)) == 1
    assert draw_both_ways(launch, nearly_tied, x)[0][0] == SPREAD[7]


@pytest.mark.any_device
def test_outliers_change_no_token_and_leave_few_survivors(launch):
    """Some tokens are large, tiny or zero, one has a single huge weight, and x has a huge input."""
    token_scales = jnp.ones((VOCAB, 1), DTYPE).at[SPREAD[:3], 0].set(jnp.array([4, 2.0**-80, 0], DTYPE))
    weight = (gaussian_head() * token_scales).at[SPREAD[3], 5].set(8)
    x = normal(5).at[:, 1].set(64)
    draw_both_ways(launch, weight, x)
    assert survivor_count(launch, weight, x) < VOCAB / 50


@pytest.mark.any_device
def test_the_bounds_hold_and_are_tight_where_x_lies_along_a_tokens_rounding_error(launch):
    weight = gaussian_head()
    head = screen.make(weight, launch).head
    lost = weight[SPREAD] - head.codes[SPREAD, :HIDDEN] * head.factors[0, SPREAD, None]
    x = (1024 * lost).astype(DTYPE)

    states = quantize.states(launch, x)
    ceilings, floors = launch(bounds.call(head, states, None, tuning.for_rows(launch.capability, len(x)).bounds))
    logits = whole_logits(launch, weight, x)
    assert (ceilings >= logits).all() and (floors <= logits.max(axis=1)).all()
    room = np.asarray(ceilings - logits)
    assert (room[np.arange(len(x)), SPREAD] < 0.3 * np.median(room, axis=1)).all()


@pytest.mark.any_device
def test_where_nothing_can_be_ruled_out_every_logit_is_computed(launch):
    x = normal(5).at[2].set(0)
    assert survivor_count(launch, gaussian_head(), x) == VOCAB
    assert draw_both_ways(launch, gaussian_head(), x)[0][2] == 0


@pytest.mark.any_device
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_the_chosen_logit(launch, value):
    x = normal(5).at[:, 9].set(1)
    _, chosen = draw_both_ways(launch, gaussian_head(), x.at[1, 9].set(value))
    assert np.isfinite(chosen).tolist() == [True, False, True, True, True]

    token_ids, chosen = draw_both_ways(launch, gaussian_head().at[SPREAD[5], 9].set(value), x)
    assert (token_ids == SPREAD[5]).all() and not np.isfinite(chosen).any()


@pytest.mark.any_device
def test_a_refreshed_screen_follows_the_weight_at_the_old_addresses(launch):
    def addresses(made):
        return [each.unsafe_buffer_pointer() for each in made.head]

    weight, x = gaussian_head(), normal(5)
    old = screen.make(-2 * weight, launch)
    before = addresses(old)
    new = screen.refresh(old, weight)
    assert addresses(new) == before
    assert screen.size_in_bytes(weight) == sum(each.nbytes for each in new.head)
    token_ids, _ = sample(new, weight, x, arrays_for(5), SamplerTier.GREEDY)
    np.testing.assert_array_equal(token_ids, whole_logits(launch, weight, x).argmax(axis=1))


@pytest.mark.gpu
def test_making_a_screen_needs_little_memory(launch):
    compiled = screen.make.lower(jax.ShapeDtypeStruct((VOCAB, HIDDEN), DTYPE), launch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**25


def test_what_cannot_be_screened_is_refused(launch):
    heads = [((201088, 2880), "bfloat16"), ((49155, 1024), "bfloat16"), ((256, 1024), "bfloat16")]
    heads += [((201088, 2880), "float32"), ((201088, 20000), "bfloat16")]
    assert [screen.applies(jax.ShapeDtypeStruct(*each)) for each in heads] == [True, True, False, False, False]

    weight, x = gaussian_head(), normal(5)
    made = screen.make(weight, launch)
    for cause, own_weight, own_x, tier in [
        ("filters and edits need every logit", weight, x, SamplerTier.FILTERED),
        ("at most 32 rows, not 33", weight, normal(33), SamplerTier.GREEDY),
        ("made for a head of shape", weight[1:], x, SamplerTier.GREEDY),
        ("needs hidden states of that type", weight, x.astype(jnp.bfloat16), SamplerTier.GREEDY),
    ]:
        with pytest.raises(ValueError, match=cause):
            sample(made, own_weight, own_x, arrays_for(len(own_x)), tier)


@pytest.mark.slow
@pytest.mark.parametrize("capability", TARGETS)
@pytest.mark.parametrize(("vocab", "hidden"), [(201088, 2880), (49155, 1024)], ids=["gpt-oss", "granite"])
def test_every_kernel_compiles_and_fits(capability, vocab, hidden):
    launcher = _CompileOnly(round(10 * float(capability)))

    def every_kernel():
        weight = jnp.zeros((vocab, hidden), jnp.bfloat16)
        made = screen.Screen(quantize.head(launcher, weight), launcher)
        for rows in (1, 16, 32, tuning.MAX_ROWS):
            for tier in TIERS:
                made.sample(weight, weight[:rows], arrays_for(rows), tier)

    jax.eval_shape(every_kernel)
    assert 0 < max(launcher.shared_bytes.values()) <= TARGETS[capability].shared_bytes
