"""Examples that share a row, against each of them alone in float64 PyTorch."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jax_moe.ops.attention import attend_uncached, cudnn
from jax_moe.ops.pool import KV
from jax_moe.ops.step import StepInputs
from tests.support.reference import relative_error

HEADS, KV_HEADS, DIM = 4, 2, 64
# The lengths of each row's examples. On Hopper the long rows make four spans, of which the second leaves some unused.
ROWS = {
    "short": [[1, 140, 7, 1, 200, 181], [3] * 10 + [480, 20]],
    "long": [[300, 1, 1, 400, 129, 500, 128, 591], [3] * 100 + [1700, 50]],
}


def alone(q, k, v, sinks, window):
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    distance = torch.arange(len(q))[:, None] - torch.arange(len(q))
    logits = torch.einsum("qhd,khd->hqk", q, k) / DIM**0.5
    logits = logits.masked_fill((distance < 0) | (distance >= (window or len(q))), -torch.inf)
    weights = torch.cat([logits, sinks[:, None, None].expand(-1, len(q), 1)], 2).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], v)


def check(attend, rows, window):
    lengths = list(itertools.chain(*rows))
    generator = np.random.default_rng(0)
    shapes = [(sum(lengths), heads, DIM) for heads in (HEADS, KV_HEADS, KV_HEADS, HEADS)]
    q, k, v, d_out = (generator.standard_normal(shape).astype(jnp.bfloat16) for shape in shapes)
    sinks = generator.normal(2.5, 1, HEADS).astype(np.float32)

    leaves = [torch.tensor(np.float64(x), requires_grad=True) for x in (q, k, v, sinks)]
    examples = zip(*(x.split(lengths) for x in leaves[:3]), strict=True)
    want = torch.cat([alone(*example, leaves[3], window) for example in examples])
    wanted_gradients = torch.autograd.grad(want, leaves, torch.tensor(np.float64(d_out)))

    segment_ids = np.array([np.repeat(np.arange(len(row)), row) for row in rows])
    step = StepInputs.of_examples(segment_ids, np.ones_like(segment_ids, bool))
    got, pull_back = jax.vjp(lambda q, k, v, sinks: attend(q, KV(k, v), sinks, step, window), q, k, v, sinks)
    *gradients, d_sinks = pull_back(d_out)

    for ours, theirs in zip([got, *gradients], [want.detach(), *wanted_gradients[:3]], strict=True):
        pairs = zip(np.split(np.float32(ours), np.cumsum(lengths)[:-1]), theirs.split(lengths), strict=True)
        assert max(relative_error(mine, other.numpy()) for mine, other in pairs) < 0.03
    assert relative_error(d_sinks, wanted_gradients[3].numpy()) < 0.03


@pytest.mark.any_device
@pytest.mark.parametrize("window", [None, 128])
def test_each_example_gets_what_it_gets_alone(window):
    check(attend_uncached, ROWS["long" if jax.default_backend() == "gpu" else "short"], window)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 6])
def test_rows_too_short_for_cudnns_packing(window):
    check(attend_uncached, ROWS["short"], window)


class PlainCudnn:
    """What cuDNN's two calls compute, one sequence at a time. What cuDNN would leave unwritten is NaN."""

    def __init__(self):
        self.sequence_counts = []

    def sequences(self, q, lengths, offsets):
        """The flat tokens of each."""
        rows, width = q.shape[:2]
        if not offsets.size:
            return [slice(row * width, (row + 1) * width) for row in range(rows)]
        lengths, _, offsets, _ = cudnn.fused._fix_seqlen_offsets(lengths, lengths, offsets, offsets, q, q)
        firsts = np.ravel(offsets) // (HEADS * q.shape[3])
        return [slice(first, first + length) for first, length in zip(firsts, np.ravel(lengths), strict=False)]

    def parts(self, q, k, v, lengths, offsets, scale, sliding_window_length, **settings):
        flat = [np.float32(x).repeat(HEADS // x.shape[2], 2).reshape(-1, *q.shape[2:]) for x in (q, k, v)]
        for index, tokens in enumerate(self.sequences(q, lengths, offsets)):
            own = [x[tokens].swapaxes(0, 1) for x in flat]
            if count := own[0].shape[1]:
                distance = np.arange(count)[:, None] - np.arange(count)
                is_seen = (distance >= 0) & (distance < (sliding_window_length or count))
                yield index, tokens, *own, np.where(is_seen, own[0] @ own[1].mT * scale, -np.inf)

    def forward(self, q, k, v, bias, lengths, _, offsets, *rest, **settings):
        out = np.full((q.size // (HEADS * q.shape[3]), *q.shape[2:]), np.nan, np.float32)
        lse = np.full((lengths.size or len(q), HEADS, q.shape[1]), np.nan, np.float32)
        self.sequence_counts.append(len(lse))
        for index, tokens, _, _, values, logits in self.parts(q, k, v, lengths, offsets, **settings):
            total = lse[index, :, : logits.shape[1]] = torch.tensor(logits).logsumexp(2).numpy()
            out[tokens] = (np.exp(logits - total[..., None]) @ values).swapaxes(0, 1)
        return jnp.asarray(out.reshape(q.shape), q.dtype), jnp.asarray(lse)

    def backward(self, res, grad_output, **settings):
        q, k, v, _, lengths, _, offsets, *_, lse, out = res
        out, d_out = (np.float32(x).reshape(-1, *q.shape[2:]) for x in (out, grad_output))
        results = np.full((3, *out.shape), np.nan, np.float32)
        for index, tokens, queries, keys, values, logits in self.parts(q, k, v, lengths, offsets, **settings):
            weights = np.exp(logits - np.asarray(lse)[index, :, : logits.shape[1], None])
            own, own_d = (x[tokens].swapaxes(0, 1) for x in (out, d_out))
            d_logits = weights * (own_d @ values.mT - (own * own_d).sum(2, keepdims=True)) * settings["scale"]
            results[:, tokens] = np.stack([d_logits @ keys, d_logits.mT @ queries, weights.mT @ own_d]).swapaxes(1, 2)
        summed = [d.reshape(*x.shape[:3], -1, x.shape[3]).sum(3) for d, x in zip(results, (q, k, v), strict=True)]
        return [jnp.asarray(d, q.dtype) for d in summed]


@pytest.mark.parametrize(("window", "sequences"), [(6, 2), (None, 8)])
def test_the_code_around_cudnn(window, sequences, monkeypatch):
    plain = PlainCudnn()
    monkeypatch.setattr(cudnn, "_MIN_SPAN_WIDTH", 128)
    monkeypatch.setattr(cudnn, "_can_pack", lambda: True)
    monkeypatch.setattr(cudnn.fused, "check_cudnn_version", lambda: 0)
    monkeypatch.setattr(cudnn.fused, "_dot_product_attention", plain.forward)
    monkeypatch.setattr(cudnn.fused, "_dot_product_attention_bwd_rule", plain.backward)
    monkeypatch.setattr("jax_moe.ops.attention.kernels_for", lambda dtype: cudnn)

    check(attend_uncached.__wrapped__, ROWS["short"], window)
    assert plain.sequence_counts == [sequences]
