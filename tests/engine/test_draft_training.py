"""A head that is really trained, on the hidden states of `transformers`, and then drafts in the engine."""

import jax
import numpy as np
import optax
import pytest
import torch
from safetensors.numpy import load_file, save_file

import jax_moe
from jax_moe.checkpoint.formats import draft_head
from jax_moe.model.eagle3 import Eagle3Head
from jax_moe.ops.attention.batch import Batch
from tests.support.checkpoints import copy, tokens, write_gpt_oss
from tests.support.drafts import eagle3, write_head
from tests.support.engines import GREEDY, engine_of, like, run

pytestmark = pytest.mark.slow
VOCAB = 32
TAPS = [1, 2, 3]
PROMPT = 4
NEW = 6
BATCH = 128
STEPS = 1000


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its next token depends on the last two, so a head needs the taps, and not only the token that it reads.

    As in a trained model, the states grow from layer to layer, so that no two layers' are alike.
    """
    sizes = {"vocab_size": VOCAB, "eos_token_id": 0, "hidden_size": 64, "num_hidden_layers": 5, "sliding_window": 2}
    layouts = write_gpt_oss(tmp_path_factory.mktemp("target"), **sizes)
    for depth, layer in enumerate(layouts.oracle.model.layers):
        layer.self_attn.o_proj.weight.data *= 0 if depth else 10
        layer.mlp.experts.down_proj.data *= 50 * 5**depth

    folder = tmp_path_factory.mktemp("grown")
    layouts.oracle.save_pretrained(folder)
    return layouts.oracle, jax_moe.load(folder)


@pytest.fixture(scope="module")
@torch.no_grad()
def text(target):
    """Greedy replies to random prompts, and the states at the taps."""
    oracle, _ = target
    prompts = torch.tensor(tokens(2048, PROMPT, seed=1, vocab=VOCAB)).long()
    ids = oracle.generate(prompts, max_new_tokens=NEW, do_sample=False, eos_token_id=None, pad_token_id=VOCAB)
    hidden = oracle(ids, output_hidden_states=True).hidden_states
    return ids.numpy(), np.stack([hidden[tap] for tap in TAPS], axis=1)


@pytest.fixture(scope="module")
def trained(target, text, tmp_path_factory):
    _, model = target
    folder = tmp_path_factory.mktemp("head")
    write_head(folder, model.config, VOCAB, eagle_aux_hidden_state_layer_ids=TAPS, fc_norm=True)
    seeded = draft_head.load_head(str(folder), None, model)
    tensors = load_file(folder / "model.safetensors")
    del tensors["d2t"]

    def loss(tensors, ids, taps):
        weights = draft_head._weights(tensors, np.arange(VOCAB), seeded.config.layer.norm_eps)
        head = Eagle3Head(seeded.config, weights)
        width = ids.shape[1] - 2
        batch = Batch.of_rows(width, jax.numpy.full(BATCH, width))
        inputs = {tap: taps[:, index, :width].reshape(BATCH * width, -1) for index, tap in enumerate(TAPS)}
        states, _ = head(head.first_states(inputs), ids[:, 1:-1].reshape(-1), batch)
        losses = optax.softmax_cross_entropy_with_integer_labels(head.logits(states), ids[:, 2:].reshape(-1))
        return losses.reshape(BATCH, width)[:, PROMPT - 2 :].mean()

    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))

    @jax.jit
    def train(tensors, state, ids, taps):
        updates, state = optimizer.update(jax.grad(loss)(tensors, ids, taps), state)
        return optax.apply_updates(tensors, updates), state

    ids, taps = text
    state = optimizer.init(tensors)
    for rows in np.random.default_rng(0).integers(len(ids), size=(STEPS, BATCH)):
        tensors, state = train(tensors, state, ids[rows], taps[rows])
    save_file(jax.device_get(tensors), folder / "model.safetensors")
    return folder


def first_drafts_accepted(model, folder, monkeypatch):
    """Their share, on prompts that training has not seen."""
    engine = engine_of(
        model,
        max_model_len=32,
        max_num_seqs=1,
        max_num_batched_tokens=8,
        block_size=8,
        speculative_config=eagle3(folder, drafts=1),
    )
    monkeypatch.setattr(type(engine.draft_policy), "wants_drafts", True)
    run(engine, tokens(100, PROMPT, seed=2, vocab=VOCAB).tolist(), like(GREEDY, max_tokens=NEW))
    return engine.status.accepted_tokens / engine.status.drafts


def test_it_is_accepted_only_with_the_right_taps(target, text, trained, tmp_path, monkeypatch):
    _, model = target
    right = first_drafts_accepted(model, trained, monkeypatch)
    shifted = []
    for shift in (-1, 1):
        taps = [tap + shift for tap in TAPS]
        folder = copy(trained, tmp_path / str(shift), eagle_aux_hidden_state_layer_ids=taps)
        shifted.append(first_drafts_accepted(model, folder, monkeypatch))

    # Whatever its taps, a head also reads the last token. This is the best that one can guess from that.
    ids, _ = text
    pairs = np.zeros((VOCAB, VOCAB))
    np.add.at(pairs, (ids[:, PROMPT:-1], ids[:, PROMPT + 1 :]), 1)
    without_taps = pairs.max(axis=1).sum() / pairs.sum()

    print(f"accepted {right}; with shifted taps {shifted}; by the last token {without_taps}; by chance {1 / VOCAB}")
    assert right > 0.9
    assert max(shifted) < without_taps < right / 2
