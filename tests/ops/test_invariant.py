"""The batch-invariant kernels against NumPy. On a CPU they run in Triton's interpreter, in float32."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_moe
from bridge.spec import LowRank
from jax_moe.model import scoring
from jax_moe.ops import attention
from jax_moe.ops.dense import LinearWeights, NormWeights
from jax_moe.ops.kernels import Kernels
from jax_moe.ops.sampling import logprobs
from tests.support.checkpoints import by_name, gradients_of, logits_of, tokens
from tests.support.reference import relative_error, worst_row_error

pytest.importorskip("triton", reason="Triton exists only for Linux")
from jax_moe.ops.invariant import InvariantKernels
from tests.support import launchers
from tests.support.launchers import Interpreter, OnThisCard

ON_GPU = jax.default_backend() == "gpu"
DTYPE, TOLERANCE = (jnp.bfloat16, 0.006) if ON_GPU else (np.float32, 1e-5)


@pytest.fixture(params=["hopper", "ampere"] if ON_GPU else ["interpreter"])
def kernels(request):
    launchers = {"hopper": attention.launcher, "ampere": lambda: OnThisCard(80), "interpreter": lambda: Interpreter(90)}
    return InvariantKernels(launchers[request.param]())


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(DTYPE)


@pytest.mark.any_device
def test_values_at_sizes_that_fill_no_tile(kernels):
    x, weight, bias, residual = normal(19, 601), normal(37, 601), normal(37), normal(19, 37)
    a, b, scale = normal(601, 3), normal(3, 37), normal(601)
    mask = np.arange(3) != np.arange(19)[:, None]
    wide = np.float64(x)

    linear = wide @ np.float64(weight).T + np.float64(bias)
    assert worst_row_error(kernels.logits(x, LinearWeights(weight, bias)), linear) < 1e-5
    got = kernels.linear_residual(residual, x, LinearWeights(weight, bias))
    assert worst_row_error(got, np.float64(residual) + linear) < TOLERANCE

    adapted = np.float64(residual) + (wide @ np.float64(a) * mask) @ np.float64(b)
    assert worst_row_error(kernels.adapt(residual, x, LowRank(a, b), mask), adapted) < TOLERANCE
    normed = wide / np.sqrt((wide**2).mean(axis=1, keepdims=True) + 0.5) * np.float64(scale)
    assert worst_row_error(kernels.norm(x, NormWeights(scale, 0.5)), normed) < TOLERANCE


@pytest.mark.any_device
def test_routing_on_paper(kernels):
    logits = np.log(np.float32([[1, 6, 1, 2, 0.5], [3, 3, 3, 3, 3], [1, 2, np.nan, 4, 5], [1, 2, 3, 4, 5]]))
    valid = np.array([True, True, True, False])
    ids, gates = kernels.choose(logits, valid, 2)
    assert ids.tolist() == [[1, 3], [0, 1], [2, 4], [-1, -1]]
    np.testing.assert_allclose(gates[:3], [[0.75, 0.25], [0.5, 0.5], [np.nan, np.nan]], rtol=1e-5)

    np.testing.assert_array_equal(kernels.replay(logits, valid, ids).gates[:3], gates[:3])
    replayed = kernels.replay(logits, valid, np.int32([[0, 3], [5, 0], [0, 1], [9, 9]]))
    np.testing.assert_allclose(replayed.gates, [[1 / 3, 2 / 3], [np.nan] * 2, [1 / 3, 2 / 3], [0.5, 0.5]], rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs"), [(2880, 5120), (4096, 2880), (2880, 32), (64, 4096)])
def test_a_product_has_the_same_bits_with_every_tile(kernels, inputs, outputs):
    x, layer = (
        jnp.asarray(normal(4500, inputs)),
        jax.device_put(LinearWeights(normal(outputs, inputs), normal(outputs))),
    )
    whole = kernels.logits(x, layer)
    counts = (1, 17, 33, 65, 129, 300, 600, 1100)
    unequal = {count: int((kernels.logits(x[:count], layer) != whole[:count]).sum()) for count in counts}
    assert unequal == dict.fromkeys(counts, 0)


@pytest.mark.any_device
@pytest.mark.parametrize("vocab", [3, 1000, 201088])
def test_logprobs_are_right_and_do_not_depend_on_the_batch(vocab):
    """In the second row, what lies far below the peak adds up to more than float32's rounding."""
    generator = np.random.default_rng(0)
    logits = np.float32([3 * generator.standard_normal(vocab), np.r_[21, np.zeros(vocab - 1)], np.zeros(vocab)])
    got = jax.jit(logprobs.of_logits)(logits[:, :3], logits)
    want = logits[:, :3] - np.log(np.exp(np.float64(logits)).sum(axis=1, keepdims=True))
    np.testing.assert_allclose(got, want, atol=2e-7, rtol=2e-7)
    for rows in (logits[:1], logits[[0] * 70]):
        assert (jax.jit(logprobs.of_logits)(rows[:, :3], rows) == got[0]).all()


def test_a_model_equals_transformers_and_refuses_a_wrapped_layer(narrow):
    model, ids = jax_moe.load(narrow.dense), tokens(1, 9)
    model.kernels = InvariantKernels(Interpreter(90))
    np.testing.assert_allclose(model(ids), logits_of(narrow.oracle, ids), atol=1e-4)

    model.head.weight.set_value(model.head.weight[...].astype(jnp.bfloat16))
    with pytest.raises(ValueError, match="needs every matrix in float32, but one is in bfloat16"):
        model(ids)

    model.head = nnx.LoRA(model.head.in_features, 2, model.head.out_features, base_module=model.head, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="batch_invariant cannot hold for a layer that is wrapped in LoRA"):
        model(ids)


def test_known_positions_get_their_sines_from_the_device(narrow_model):
    """XLA would compute them on the host as it compiles, and a GPU's sines have other last bits."""

    def has_sines(function):
        return " sine(" in jax.jit(function).lower(narrow_model).compile().as_text()

    assert has_sines(lambda model: model(tokens(1, 1)))
    assert has_sines(lambda model: model.step(tokens(1, 1), model.init_cache(1, 8)))


def test_gradients_equal_transformers_and_a_long_row_keeps_full_attention_if_there_is_room(narrow, monkeypatch):
    model, ids = jax_moe.load(narrow.dense), tokens(1, 9)
    model.kernels = InvariantKernels(Interpreter(90))
    want = gradients_of(narrow.oracle, ids, [9])
    monkeypatch.setattr("jax_moe.model.transformer._LONG_ROW", 8)

    def attends(free_bytes):
        monkeypatch.setattr("jax_moe.distributed.memory.free_bytes", lambda: free_bytes)
        scoring.score.clear_cache()
        with mock.patch.object(launchers, "interpret", wraps=launchers.interpret) as interpret:
            ours = jax.device_get(by_name(nnx.jit(nnx.grad(lambda model: model.logprobs(ids).sum()))(model)))
        assert all(relative_error(ours[name], each) < 1e-4 for name, each in want.items())
        return [each.args[0].kernel.__name__ for each in interpret.call_args_list].count("attend_tiles")

    assert (attends(1000), attends(10**9)) == (4, 3)  # Of two layers, one has a window.


def test_where_the_promise_cannot_hold_it_is_refused(narrow, narrow_model, monkeypatch):
    for load in (jax_moe.load, jax_moe.LLM):
        with pytest.raises(ValueError, match=r"batch_invariant \(--batch-invariant\) needs an NVIDIA GPU"):
            load(narrow.dense, batch_invariant=True)
    with pytest.raises(ValueError, match="loaded without batch_invariant"):
        jax_moe.LLM(narrow_model, batch_invariant=True)
    assert jax_moe.load(narrow.dense, batch_invariant=None).kernels == Kernels()

    monkeypatch.setattr("jax_moe.ops.select.on_gpu", lambda: True)
    for dtype, cause in {"float32": "needs bfloat16, not float32", "bfloat16": "needs the ogs backend"}.items():
        with pytest.raises(ValueError, match=cause):
            jax_moe.load(narrow.dense, dtype, batch_invariant=True)
