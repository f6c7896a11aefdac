import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import jax_moe
from jax_moe.ops import dense, rope, single_token
from jax_moe.tools.weights import seeded
from tests.support.checkpoints import copy, logits_of, tokens, write_gpt_oss, write_granite

IDS = tokens(2, 400)


def close(got, want):
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-4, equal_nan=False)


@pytest.fixture(scope="module")
def want(tiny):
    return logits_of(tiny.oracle, IDS)


@pytest.mark.parametrize("layout", ["dense", "mxfp4", "original"])
def test_logits_equal_transformers(tiny, want, layout):
    logits = jax_moe.load(getattr(tiny, layout), "float32")(IDS)
    assert logits.dtype == jnp.float32
    close(logits, want)


def test_the_sums_that_a_gpu_takes_for_one_token(model, want, monkeypatch):
    _, cache = model.step(IDS[:1, :5], model.init_cache(1, 7))
    taken = []
    monkeypatch.setattr(dense, "use_matvec", lambda x: taken.append(x.shape) or True)
    with jax.disable_jit():  # So that no earlier trace is reused, and this one is not kept.
        close(model.step(IDS[:1, 5:6], cache)[0], want[:1, 5:6])
    assert len(taken) == 2 * 4 + 1  # Each layer's qkv and out, and the head.


def test_transformers_reads_the_derived_mxfp4_checkpoint_alike(tiny, want):
    unpack = transformers.Mxfp4Config(dequantize=True)
    theirs = transformers.GptOssForCausalLM.from_pretrained(tiny.mxfp4, dtype=torch.float32, quantization_config=unpack)
    close(logits_of(theirs.float(), IDS), want)


def test_the_older_spelling_of_the_config(tiny, want, tmp_path):
    scaling = dict(tiny.oracle.config.rope_parameters)
    older = {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling, "experts_per_token": 4}
    folder = copy(tiny.dense, tmp_path / "old", ["rope_parameters", "num_experts_per_tok", "layer_types"], **older)
    close(jax_moe.load(folder)(IDS), want)


def test_a_missing_truncate_means_true_as_in_transformers(tiny, want, tmp_path):
    scaling = {key: value for key, value in tiny.oracle.config.rope_parameters.items() if key != "truncate"}
    folder = copy(tiny.dense, tmp_path / "truncated", rope_parameters=scaling)
    theirs = logits_of(transformers.GptOssForCausalLM.from_pretrained(folder), IDS)
    assert np.abs(theirs - want).max() > 1e-2
    close(jax_moe.load(folder)(IDS), theirs)


def test_yarn_with_the_published_config():
    config = seeded.config("20b")
    assert rope.yarn_ramp(config.yarn, config.rope_theta, 64) == pytest.approx((8.092779, 17.398025), abs=1e-6)
    np.testing.assert_allclose(np.hypot(*rope.rotation(config, jnp.arange(9))), 1.3465736, rtol=1e-6)


@pytest.mark.parametrize("tied", [True, False])
def test_granite_equals_transformers(tmp_path, tied):
    oracle = write_granite(tmp_path, tie_word_embeddings=tied)
    close(jax_moe.load(tmp_path)(IDS[:, :50]), logits_of(oracle, IDS[:, :50]))


def test_bfloat16_is_as_close_as_that_of_transformers(tiny, want):
    theirs = logits_of(transformers.GptOssForCausalLM.from_pretrained(tiny.dense, dtype=torch.bfloat16), IDS)
    ours = jax_moe.load(tiny.mxfp4, jnp.bfloat16)(IDS)
    assert 0 < np.linalg.norm(ours - want) < 1.5 * np.linalg.norm(theirs - want)


def test_padding_may_hold_anything(model, want):
    padded = IDS.copy()
    padded[1, 130:] = -100
    logits = model(padded, [400, 130])
    close(logits[0], want[0])
    close(logits[1, :130], want[1, :130])
    assert np.isfinite(logits).all()


def test_logprobs(model, want):
    expected = np.array(jnp.take_along_axis(jax.nn.log_softmax(want[:, :-1]), IDS[:, 1:, None], 2)[..., 0])
    expected[1, 129:] = 0
    close(model.logprobs(IDS, [400, 130]), expected)
    assert model.logprobs(IDS[:, :1]).shape == (2, 0)


@pytest.mark.parametrize("chunk", [1, 127, 128, 300])
def test_prefill_in_chunks_with_nan_in_the_cache(model, want, chunk):
    cache = jax.tree.map(lambda x: x * jnp.nan if x.dtype == jnp.float32 else x, model.init_cache(2, 400))
    assert [bool(jnp.isnan(x).all()) for x in jax.tree.leaves(cache)] == [True] * 4 + [False]
    step = jax.jit(lambda model, ids, cache, lengths: model.step(ids, cache, lengths), donate_argnums=2)
    padded, pieces = np.pad(IDS, ((0, 0), (0, chunk))), []
    for start in range(0, 400, chunk):
        logits, cache = step(model, padded[:, start : start + chunk], cache, np.full(2, min(chunk, 400 - start)))
        pieces.append(logits)
    close(np.concatenate(pieces, axis=1)[:, :400], want)


def test_decode_after_prompts_of_different_lengths(model, want):
    lengths = np.array([127, 128, 129, 257])
    ids = IDS[[0, 0, 1, 1]]
    _, cache = model.step(ids[:, :257], model.init_cache(4, 300), lengths - 1)
    for offset in range(-1, 2):
        logits, cache = model.step(ids[np.arange(4), lengths + offset, None], cache)
        close(logits[:, 0], want[[0, 0, 1, 1], lengths + offset])


def test_a_whole_decode_loop_inside_the_users_jit(model, want):
    @nnx.jit
    def decode(model, ids):
        def step(cache, token):
            logits, cache = model.step(token[:, None], cache)
            return cache, logits[:, 0]

        _, cache = model.step(ids[:, :120], model.init_cache(2, 140))
        return jax.lax.scan(step, cache, ids[:, 120:140].T)[1]

    close(decode(model, IDS).swapaxes(0, 1), want[:, 120:140])


def test_only_dense_experts_are_parameters(tiny, model):
    def size(model):
        return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))

    counts = {name: parameter.numel() for name, parameter in tiny.oracle.named_parameters()}
    assert size(model) == sum(counts.values())
    assert size(jax_moe.load(tiny.mxfp4)) == sum(count for name, count in counts.items() if not name.endswith("_proj"))


def test_two_loads_share_compiled_functions(tiny, model):
    assert jax.tree.structure(jax_moe.load(tiny.dense)) == jax.tree.structure(model)


def test_checkpoints_of_one_architecture_share_the_models_programs(narrow, narrow_model, tmp_path, caplog):
    other = jax_moe.load(copy(narrow.dense, tmp_path / "other"))
    narrow_model(IDS[:, :4])
    with jax.log_compiles():
        other(IDS[:, :4])
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("family", ["granite", "gpt_oss without attention biases"])
def test_weight_decay_changes_only_what_the_family_has(tmp_path, family):
    if family == "granite":
        folder, oracle = tmp_path, write_granite(tmp_path)
    else:
        folder, *_, oracle = write_gpt_oss(tmp_path, attention_bias=False, num_hidden_layers=1)
    with torch.no_grad():
        for parameter in oracle.parameters():
            parameter *= 0.8

    decayed = jax.tree.map(lambda weight: 0.8 * weight, jax_moe.load(folder))
    close(decayed(IDS[:, :50]), logits_of(oracle, IDS[:, :50]))

    jax_moe.save(decayed, tmp_path / "saved")
    parameters = jax.tree.leaves(nnx.state(jax_moe.load(tmp_path / "saved"), nnx.Param))
    assert sum(each.size for each in parameters) == sum(each.numel() for each in oracle.parameters())


def test_qwix_is_refused_when_it_marks_the_model(narrow_model):
    with pytest.raises(TypeError, match=r"Qwix cannot adapt .* use jax_moe\.add_lora"):
        nnx.clone(narrow_model).qwix_path = ()


@pytest.mark.parametrize(
    ("ids", "lengths", "message"),
    [
        ([[1, 261]], None, "token id 261 is outside the vocabulary of 261"),
        ([[1, -1]], None, "token id -1"),
        ([1, 2], None, r"integers \[batch, time\]"),
        ([[1.5]], None, "integers"),
        ([[1, 2]], [3], "lengths must be from 0 to 2"),
        ([[1, 2]], [1, 1], "lengths must be 1 integers"),
        (np.zeros((1, 131073), int), None, "more than the context length"),
    ],
)
def test_bad_input(model, ids, lengths, message):
    with pytest.raises(ValueError, match=message):
        model(ids, lengths)


def test_bad_input_under_jit_gives_nan(narrow_model):
    logits = jax.jit(lambda model, ids: model(ids))(narrow_model, np.array([[1, 2], [1, -1], [1, 261]]))
    assert np.isnan(logits[:, 1]).all(axis=1).tolist() == [False, True, True]

    cache = narrow_model.init_cache(2, 3)
    with pytest.raises(ValueError, match="the cache is full"):
        narrow_model.step(IDS[:, :4], cache)
    logits, _ = jax.jit(lambda model, cache: model.step(IDS[:, :4], cache, [3, 4]))(narrow_model, cache)
    assert np.isnan(logits).any(axis=(1, 2)).tolist() == [False, True]


def test_lengths_and_temperatures_out_of_range_give_nan_under_jit(narrow_model):
    @jax.jit
    def run(model, lengths, temperatures):
        ids = tokens(4, 4)
        logits, cache = model.step(ids, model.init_cache(4, 16), lengths)
        return logits, model(ids, lengths), model.logprobs(ids, lengths, temperature=temperatures), cache.lengths

    *logits, logprobs, counts = run(narrow_model, np.array([4, 9, -1, 4]), np.array([1, 1, 1, np.inf]))
    for each in logits:
        assert np.isnan(each).all(axis=(1, 2)).tolist() == [False, True, True, False]
        close(each[0], narrow_model(tokens(4, 4))[0])
    assert np.isnan(logprobs).all(axis=1).tolist() == [False, True, True, True]
    assert counts.tolist() == [4, 4, 4, 4]


@pytest.mark.any_device
def test_the_products_of_a_single_token_against_numpy():
    generator = np.random.default_rng(0)
    x, row, scale, weight, bias = (
        generator.standard_normal(shape).astype(jnp.bfloat16) for shape in ((1, 320), (1, 320), 320, (320, 320), 320)
    )
    got = (
        jax.jit(single_token.norm_matvec)(x[0], scale, 0.5, weight, bias)[None],
        jax.jit(single_token.matvec_residual)(x[0], row[0], weight, bias)[None],
    )
    x, row, scale, weight, bias = map(np.float64, (x, row, scale, weight, bias))
    np.testing.assert_allclose(got[0], x * scale / np.sqrt(np.mean(x**2) + 0.5) @ weight.T + bias, atol=1e-3)
    np.testing.assert_allclose(np.float32(got[1]), x + row @ weight.T + bias, rtol=2**-8, atol=1e-3)
