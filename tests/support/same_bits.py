"""Comparing what the engine reports with one pass of the trainer, with `==`."""

import numpy as np

from jax_moe import SamplingParams

_ROW_MULTIPLE = 1024  # So that passes share their programs.


def sampling(new_tokens, **changes):
    return SamplingParams(**{"max_tokens": new_tokens, "seed": new_tokens, "logprobs": 0, "ignore_eos": True} | changes)


def reported(result):
    """The logprobs of a result's last tokens: those of its reply, and before them its prompt's, if it has them."""
    choice = result.outputs[0]
    tops = [*(result.prompt_logprobs or [])[1:], *choice.logprobs]
    ids = (result.prompt_token_ids + choice.token_ids)[-len(tops) :]
    return np.float32([top[token].logprob for top, token in zip(tops, ids, strict=True)])


def packed(sequences):
    """The arguments of `logprobs` for one row of all these."""
    lengths = list(map(len, sequences))
    padding = (0, -sum(lengths) % _ROW_MULTIPLE)
    segment_ids = np.pad(np.repeat(np.arange(len(lengths)), lengths), padding, "edge")
    return np.int32([np.pad(np.concatenate(sequences), padding)]), np.int32([sum(lengths)]), np.int32([segment_ids])


def pairs_with_one_pass(logprobs, results):
    """Every reported logprob, and the trainer's for the same token."""
    sequences = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    tokens, lengths, segment_ids = packed(sequences)
    (row,) = np.asarray(logprobs(tokens, lengths, segment_ids=segment_ids))
    ours = [reported(result) for result in results]
    ends = np.cumsum(list(map(len, sequences))) - 1
    theirs = [row[end - len(each) : end] for each, end in zip(ours, ends, strict=True)]
    return np.concatenate(ours), np.concatenate(theirs)


def assert_equal_to_one_pass(logprobs, results):
    sampled, trained = pairs_with_one_pass(logprobs, results)
    assert np.isfinite(sampled).all() and len(np.unique(sampled)) > len(sampled) / 10
    np.testing.assert_array_equal(sampled, trained)
