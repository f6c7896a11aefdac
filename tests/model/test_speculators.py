"""The draft head against the `speculators` package. It is no dependency of ours, so these run only where it is."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from jax_moe.checkpoint.speculators import load_head
from jax_moe.ops.kv_cache import CacheSpec
from jax_moe.ops.step import StepInputs
from tests.support.checkpoints import tokens

speculators = pytest.importorskip("speculators")
PAGE = 8
PROMPT = 14  # So that the drafts cross a page's edge.
STEPS = 4
TAPS = [1, 3, 2]
YARN = {"rope_type": "yarn", "rope_theta": 150000.0, "factor": 32.0, "original_max_position_embeddings": 4096}


def seeded_head(target, draft_vocab, rope=None, **settings):
    from speculators.models.eagle3 import Eagle3DraftModel

    sizes = {"vocab_size": 261, "hidden_size": 128, "intermediate_size": 96, "max_position_embeddings": 131072}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    layer = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=1, rope_parameters=rope)

    torch.manual_seed(0)
    is_drafted = torch.randperm(261) < draft_vocab
    head = Eagle3DraftModel.from_training_args(
        layer,
        t2d=is_drafted,
        d2t=is_drafted.nonzero()[:, 0] - torch.arange(draft_vocab),
        draft_vocab_size=draft_vocab,
        verifier_name_or_path=str(target),
        target_layer_ids=TAPS,
        ttt_steps=STEPS,
        draft_attn_impl="eager",
        **{"norm_before_residual": False} | settings,
    )
    for parameter in head.parameters():
        parameter.data.normal_(*((1, 0.2) if parameter.ndim == 1 else (0, parameter.shape[1] ** -0.5)))
    return head.eval(), is_drafted.nonzero()[:, 0].numpy()


@pytest.mark.parametrize(
    ("draft_vocab", "settings"),
    [
        (200, {"norm_before_fc": True, "norm_before_residual": True, "rope": YARN}),
        (200, {"fc_norm": True, "norm_output": True}),
        (261, {}),
    ],
)
@torch.no_grad()
def test_logits_over_several_drafts(tiny, model, tmp_path, draft_vocab, settings):
    theirs, drafted_ids = seeded_head(tiny.dense, draft_vocab, **settings)
    theirs.save_pretrained(tmp_path)
    ids = tokens(PROMPT + STEPS)

    want = []
    theirs.lm_head.register_forward_hook(lambda module, inputs, logits: want.append(logits[0, PROMPT - 1].numpy()))
    hidden = tiny.oracle(torch.tensor(ids[None, :-1]).long(), output_hidden_states=True).hidden_states
    following = torch.tensor(ids[None, 1:]).long()
    theirs(torch.cat([hidden[tap] for tap in TAPS], dim=-1), following, torch.zeros_like(following), ttt_steps=STEPS)

    ours = load_head(str(tmp_path), None, model)
    (cache,) = CacheSpec(ours.config.layer, ours.dtype, PAGE).allocate(3, 0)
    block_inputs = model.score(ids[None, : PROMPT + 1], output_hidden_states=True).hidden_states
    states = ours.first_states([each[0] for each in block_inputs])

    assert len(want) == STEPS
    start = 0
    for logits in want:
        count = len(states)
        step = StepInputs.of_sequences(count, jnp.array([start]), jnp.array([count]), pages_each=3)
        states, cache = ours(states, ids[start + 1 :][:count], step, cache)
        states = states[-1:]
        start += count

        print("largest error of a logit", np.abs(ours.logits(states)[0] - logits).max())
        np.testing.assert_allclose(ours.logits(states)[0], logits, atol=1e-4)
        assert ours.likeliest(states)[0] == drafted_ids[logits.argmax()]
