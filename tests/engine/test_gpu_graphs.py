"""The engine's CUDA graphs: they replay without Python, and change no result."""

import jax
import jax.numpy as jnp
import pytest
import torch

import jax_moe
from jax_moe import SamplingParams
from jax_moe.ops.attention import cudnn
from jax_moe.ops.attention.merge import merge
from tests.support.checkpoints import tokens
from tests.support.engines import engine_of

pytestmark = pytest.mark.gpu
GREEDY = SamplingParams(temperature=0, max_tokens=240, ignore_eos=True)


def page_by_page(q, pool, pages, lengths, paged=cudnn.paged):
    """Given several pages, cuDNN adds their results in whatever order they finish, so no two runs round alike."""
    size = pool.shape[2]
    parts = [paged(q, pool, pages[:, at, None], jnp.clip(lengths - at * size, 0, size)) for at in range(pages.shape[1])]
    return merge(parts)


def disturb():
    torch.cuda.empty_cache()
    [torch.full((size,), torch.nan, device="cuda") for size in (1 << 8, 1 << 14, 1 << 18, 1 << 22)]


@pytest.fixture
def decode(wide, entries):
    """Returns each prompt's new tokens, and how many layers ran Python in each step."""
    model = jax_moe.load(wide)

    def decode(lengths, between_steps=lambda: None, **options):
        engine = engine_of(model, max_model_len=640, max_num_seqs=4, **options)
        new = {engine.add(tokens(length, seed=length, vocab=201088).tolist(), GREEDY): [] for length in lengths}
        counts = []
        while not engine.idle:
            entries.clear()
            for update in engine.step():
                new[update.request_id] += update.token_ids
            counts.append(len(entries))
            between_steps()
        return list(new.values()), counts

    return decode


def test_steady_decode_replays_and_equals_the_uncaptured_path(decode, monkeypatch):
    assert decode([100, 300])[1][20:220] == [0] * 200

    monkeypatch.setattr(cudnn, "paged", page_by_page)
    jax.clear_caches()
    want, counts = decode([100, 300], enforce_eager=True)
    assert counts[20:220] == [4] * 200
    assert len(set(want[0])) > 100
    for got, counts in (decode([100, 300]), decode([100, 300], disturb)):
        assert counts[20:220] == [0] * 200
        assert got == want
    jax.clear_caches()


def test_multi_step_decoding_replays(decode):
    (new,), counts = decode([100])
    assert len(new) == 240 and len(counts) < 70
    assert counts[5:55] == [0] * 50
