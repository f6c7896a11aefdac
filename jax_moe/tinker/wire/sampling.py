"""Reads a request for samples into the engine's settings, and writes its completions as the SDK's protobuf."""

from collections.abc import Sequence

import numpy as np
from tinker.proto import tinker_public_pb2 as proto
from tinker.types import EncodedTextChunk, SampleRequest

from jax_moe.engine.messages import PositionLogprobs
from jax_moe.frontend.completion import Completion
from jax_moe.sampling_params import MAX_CHOICES, MAX_LOGPROBS, SamplingParams
from jax_moe.tinker.losses import NO_STABLE_REINFORCE
from jax_moe.validation import check_integer

_EMPTY_CELL = -99999.0  # The logprob by which the SDK knows a position that has no top k.


def read_request(request: SampleRequest) -> tuple[list[int], SamplingParams]:
    """Return the prompt's tokens, and the settings."""
    if request.record_stability_info:
        raise ValueError(f"record_stability_info serves only one loss, and {NO_STABLE_REINFORCE}")
    for name in ("target_prompt_logprobs", "prompt_alt_tokens_k"):
        if getattr(request, name):
            raise ValueError(f"{name} is not supported")
    if not all(isinstance(chunk, EncodedTextChunk) for chunk in request.prompt.chunks):
        raise ValueError("a prompt can hold only tokens, and no images or audio")
    prompt = request.prompt.to_ints()

    check_integer("num_samples", request.num_samples, 1, MAX_CHOICES)
    for name in ("topk_prompt_logprobs", "topk_sample_logprobs"):
        check_integer(name, getattr(request, name), 0, MAX_LOGPROBS)
    if request.prompt_logprobs_last_n is not None:
        check_integer("prompt_logprobs_last_n", request.prompt_logprobs_last_n, 1, len(prompt) - 1)

    given = request.sampling_params
    stop = [given.stop] if isinstance(given.stop, str) else given.stop
    texts = [each for each in stop or () if isinstance(each, str)]
    scores_prompt = request.prompt_logprobs or request.topk_prompt_logprobs
    return prompt, SamplingParams(
        n=request.num_samples,
        max_tokens=given.max_tokens,
        temperature=given.temperature,
        top_k=given.top_k,
        top_p=given.top_p,
        seed=given.seed,
        stop=texts,
        stop_token_ids=[each for each in stop or () if isinstance(each, int)],
        ignore_eos=stop is not None and not stop,
        logprobs=request.topk_sample_logprobs,
        prompt_logprobs=request.topk_prompt_logprobs if scores_prompt else None,
        # A renderer's stop string may spell a control token.
        skip_special_tokens=False,
        detokenize=bool(texts),
    )


def write_response(request: SampleRequest, completions: Sequence[Completion]) -> proto.SampleResponse:
    first = completions[0]
    response = proto.SampleResponse(prompt_cache_hit_tokens=first.cached_tokens)
    for completion in completions:
        sequence = response.sequences.add(
            stop_reason=proto.STOP_REASON_STOP if completion.finish_reason == "stop" else proto.STOP_REASON_LENGTH,
            tokens=np.array(completion.token_ids, np.int32).tobytes(),
            logprobs=_logprobs(completion.token_ids, completion.logprobs),
        )
        if request.topk_sample_logprobs:
            sequence.topk_sampled_logprobs.CopyFrom(_top_k(completion.logprobs, request.topk_sample_logprobs))

    scored = first.prompt_logprobs[-(request.prompt_logprobs_last_n or 0) :]
    positions: list[PositionLogprobs] = [{}] * (len(first.prompt) - len(scored)) + scored
    if request.prompt_logprobs:
        response.prompt_logprobs = _logprobs(first.prompt, positions)
    if request.topk_prompt_logprobs:
        response.topk_prompt_logprobs.CopyFrom(_top_k(positions, request.topk_prompt_logprobs))
    return response


def _logprobs(tokens: Sequence[int], positions: Sequence[PositionLogprobs]) -> bytes:
    values = [known[token].logprob if known else np.nan for token, known in zip(tokens, positions, strict=True)]
    return np.array(values, np.float32).tobytes()


def _top_k(positions: Sequence[PositionLogprobs], k: int) -> proto.TopkLogprobs:
    token_ids = np.zeros((len(positions), k), np.int32)
    logprobs = np.full((len(positions), k), _EMPTY_CELL, np.float32)
    for row, known in enumerate(positions):
        possible = [(token, each.logprob) for token, each in known.items() if each.logprob > _EMPTY_CELL]
        for column, (token, logprob) in enumerate(sorted(possible, key=lambda pair: -pair[1])[:k]):
            token_ids[row, column], logprobs[row, column] = token, logprob
    return proto.TopkLogprobs(token_ids=token_ids.tobytes(), logprobs=logprobs.tobytes(), k=k, length=len(positions))
