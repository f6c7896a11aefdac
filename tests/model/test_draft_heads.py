"""The draft head against stored logits of three trainers, and those against each trainer where it is installed."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jax_moe.checkpoint.formats.draft_head import load_head
from jax_moe.ops.attention.batch import Batch, PageTables
from jax_moe.ops.attention.cache import empty_pool
from tests.support.draft_heads import (
    CASES,
    PROMPT,
    drafted_ids,
    embedding,
    inputs,
    read_record,
    run_trainer,
    write_head,
)

PAGE = 8
PAGES = 3


def states_of_each_draft(head, residuals, following):
    """Yield the head's last state after the prompt, and then after each further token, through its cache."""
    cache = empty_pool(head.config.layer, head.dtype, PAGES, PAGE)
    pages = PageTables(jnp.arange(PAGES)[None], jnp.arange(PAGES)[None], jnp.array([0]))
    states = head.first_states(list(residuals[:, :PROMPT]))

    start = 0
    while start < len(following):
        count = len(states)
        batch = Batch.of_rows(count, jnp.array([count]), jnp.array([start]), pages)
        states, cache = head(states, following[start : start + count], batch, cache)
        states = states[-1:]
        start += count
        yield states


@pytest.mark.parametrize("case", CASES)
def test_logits_over_several_drafts(model, tmp_path, case):
    record = read_record(case)
    write_head(case, record, tmp_path)
    model = nnx.clone(model)
    model.embedding = nnx.Param(jnp.asarray(embedding(case)))
    head = load_head(str(tmp_path), None, model)

    for states, want in zip(states_of_each_draft(head, *inputs(case)), record.logits, strict=True):
        logits = head.logits(states)[0]
        print("largest error of a logit", np.abs(logits - want).max())
        np.testing.assert_allclose(logits, want, atol=2e-5)
        assert head.likeliest(states)[0] == drafted_ids(case)[want.argmax()]


@pytest.mark.parametrize("case", CASES)
def test_the_fixture_is_what_the_package_saves_and_computes(tiny, tmp_path, case):
    pytest.importorskip(CASES[case].trainer)
    stored = read_record(case)
    fresh = run_trainer(case, tiny.dense, tmp_path / "theirs")
    np.testing.assert_allclose(fresh.logits, stored.logits, atol=1e-5)

    def settings(config):
        return {name: value for name, value in config.items() if not name.endswith("_version")}

    assert settings(fresh.config) == settings(stored.config)
    write_head(case, stored, tmp_path)
    np.testing.assert_equal(load_file(tmp_path / "model.safetensors"), load_file(tmp_path / "theirs/model.safetensors"))
