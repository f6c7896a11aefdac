"""What a generation route is, and the parts of OpenAI's formats that several have."""

import abc
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from jax_moe.outputs import Logprob
from jax_moe.sampling_params import SamplingParams
from jax_moe.server.fields import ApiError, Fields
from jax_moe.server.service import Choice, Service, Usage
from jax_moe.text.reply import ReplyParser
from jax_moe.text.tokenizer import Tokenizer

Json = dict[str, Any]

# They label, store or schedule a request, and cannot change its answer.
IGNORED_FIELDS = (
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
)
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class Endpoint(abc.ABC):
    """One request. It is made off the event loop, and raises `ValueError` or `ApiError` for a bad one."""

    prompts: list[list[int]]
    params: SamplingParams

    def __init__(self, service: Service, fields: Fields, id_prefix: str) -> None:
        self.service, self.model, self.id = service, service.model_of(fields), new_id(id_prefix)
        self.created = int(time.time())
        self.streams: bool = fields.take("stream", bool, default=False)
        options = fields.section("stream_options")
        self.streams_usage: bool = options.take("include_usage", bool, default=False)
        options.finish("include_obfuscation", "continuous_usage_stats")

    def reply(self, params: SamplingParams) -> ReplyParser:
        return self.service.chat_format.parser(params)

    @abc.abstractmethod
    def full_response(self, choices: Sequence[Choice]) -> Json: ...

    def opening(self) -> Iterator[Json]:
        return iter(())

    @abc.abstractmethod
    def events(self, choice: Choice) -> Iterator[Json]:
        """For what the choice has gained."""

    @abc.abstractmethod
    def closing(self, choices: Sequence[Choice]) -> Iterator[Json | str]: ...

    def failure(self, error: ApiError) -> Json:
        return error.body


class ChunkedEndpoint(Endpoint):
    """Completions and chat completions, whose results and chunks have one frame."""

    whole_object: str
    chunk_object: str

    @abc.abstractmethod
    def result(self, choice: Choice) -> Json: ...

    def frame(self, kind: str, choices: list[Json], usage: Usage | None = None) -> Json:
        frame = {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": choices}
        if usage is None:
            return frame
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.completion,
            "total_tokens": usage.prompt + usage.completion,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
        return frame | {"usage": counts}

    def full_response(self, choices: Sequence[Choice]) -> Json:
        return self.frame(self.whole_object, list(map(self.result, choices)), Usage.of(choices))

    def closing(self, choices: Sequence[Choice]) -> Iterator[Json | str]:
        if self.streams_usage:
            yield self.frame(self.chunk_object, [], Usage.of(choices))
        yield "[DONE]"


def token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token) if tokenizer.available else b"token_id:%d" % token


def finite(logprob: Logprob) -> float:
    return max(_LEAST_LOGPROB, logprob.logprob)


def token_logprobs(tokenizer: Tokenizer, choice: Choice, positions: Sequence[int]) -> list[Json]:
    def entry(token: int, logprob: Logprob) -> Json:
        raw = token_bytes(tokenizer, token)
        return {"token": raw.decode(errors="replace"), "logprob": finite(logprob), "bytes": list(raw)}

    entries = []
    for position in positions:
        token, scores = choice.token_ids[position], choice.logprobs[position]
        top = sorted(scores.items(), key=lambda each: each[1].rank)[: choice.params.logprobs]
        entries.append(entry(token, scores[token]) | {"top_logprobs": [entry(*each) for each in top]})
    return entries
