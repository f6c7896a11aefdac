"""The base classes of the generation endpoints."""

import abc
import hashlib
import itertools
import secrets
import time
from collections.abc import Iterator, Sequence

from jax_moe.sampling_params import MAX_LOGPROBS, SamplingParams
from jax_moe.server.choices import Choice, Usage
from jax_moe.server.endpoints.logprobs import LogprobWriter
from jax_moe.server.errors import ApiError
from jax_moe.server.http.writing import Event
from jax_moe.server.memory import BYTES_PER_COMPLETION, BYTES_PER_PROMPT_TOKEN, logprob_bytes
from jax_moe.server.parsing.fields import Fields
from jax_moe.server.service import Client, Service
from jax_moe.text.chat import ChatRequest
from jax_moe.text.encoder import Prompt
from jax_moe.text.records import FieldError, Record
from jax_moe.text.reply import Part
from jax_moe.textfile import JsonObject
from jax_moe.validation import check_integer

_LARGE_REPLY = 64 << 20  # In bytes of the request's account.


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class _StreamOptions(Record):
    ignored = ("include_obfuscation",)

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _SharedFields(Record):
    model: str | None = None
    cache_salt: str | None = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
    store: bool = True

    def __post_init__(self) -> None:
        if self.cache_salt == "":
            raise FieldError("cache_salt", "must not be empty")


class _TokenFields(Record):
    """vLLM's fields for clients that work with tokens."""

    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: int | None = None


def _cache_salt(owner: str, given: str | None) -> str | None:
    """Return a salt with which requests share cached prefixes only if their API key and `cache_salt` are the same."""
    return hashlib.sha256(f"{owner}/{given or ''}".encode()).hexdigest() if owner or given else None


class Endpoint(abc.ABC):
    """Reads one request in an API's format, and writes its response in that format.

    The constructor runs off the event loop, and raises `ValueError` or `ApiError` for a bad request.
    """

    prompts: list[Prompt]
    params: SamplingParams

    def __init__(self, service: Service, fields: Fields, client: Client, id_prefix: str) -> None:
        shared = fields.read(_SharedFields)
        self.service = service
        self.client = client
        self.cache_salt = _cache_salt(client.owner, shared.cache_salt)
        self.model = service.served_name(shared.model)
        self.id = new_id(id_prefix)
        self.created = int(time.time())
        self.stores = shared.store
        self.streams = shared.stream
        self.stream_options = shared.stream_options or _StreamOptions()

    def set_chat(self, request: ChatRequest, params: SamplingParams) -> None:
        """Make the request's one prompt from a conversation."""
        self.prompts = [self.service.chat_prompt(request, self.client)]
        self.params = self.prompts[0].constrained(params)

    def new_call_id(self, choice: Choice, call: Part, prefix: str = "call_") -> str:
        """Return a new id for a call. Store the reasoning that led to it, which some clients do not send back."""
        call_id = new_id(prefix)
        thoughts: list[str] = []
        for part in itertools.takewhile(lambda part: part is not call, choice.reply.parts):
            if part.kind == "call":
                thoughts.clear()
            elif part.kind == "reasoning":
                thoughts.append(part.text)

        if thoughts and self.stores:
            self.service.store.keep_reasoning(self.client.owner, call_id, "\n".join(thoughts))
        return call_id

    @property
    def is_large(self) -> bool:
        """Whether writing its JSON in one call could hold up other requests."""
        return self.client.account.bytes > _LARGE_REPLY

    def prompt_bytes(self) -> int:
        """Estimate the memory that the request takes before it has any new token."""
        tokens = sum(len(prompt.token_ids) for prompt in self.prompts)
        size = tokens * BYTES_PER_PROMPT_TOKEN + len(self.prompts) * self.params.n * BYTES_PER_COMPLETION
        if self.params.prompt_logprobs is not None:  # Each completion gets its own.
            size += logprob_bytes(self.params.n * tokens, self.params.prompt_logprobs)
        return size

    @abc.abstractmethod
    def has_long_events(self, choice: Choice) -> bool:
        """Return whether the choice's next events may repeat a whole prompt or a whole part of the reply."""

    @abc.abstractmethod
    def full_response(self, choices: Sequence[Choice]) -> JsonObject:
        """Return the response to a request that does not stream."""

    def opening(self) -> Iterator[Event]:
        """Yield the events that begin a stream."""
        return iter(())

    @abc.abstractmethod
    def events(self, choice: Choice) -> Iterator[Event]:
        """Yield the events for what the choice has gained since the last call."""

    @abc.abstractmethod
    def closing(self, choices: Sequence[Choice]) -> Iterator[Event]:
        """Yield the events that end a stream."""

    def failure(self, error: ApiError) -> Event:
        """Return the event that ends a stream with an error."""
        return error.body


class ChunkedEndpoint(Endpoint):
    """The base of completions and chat completions, whose responses and chunks have the same outer fields."""

    full_object: str
    chunk_object: str

    def __init__(self, service: Service, fields: Fields, client: Client, id_prefix: str) -> None:
        super().__init__(service, fields, client, id_prefix)
        given = fields.read(_TokenFields)
        if given.prompt_logprobs is not None:
            check_integer("prompt_logprobs", given.prompt_logprobs, 0, MAX_LOGPROBS)
            if self.streams:
                raise FieldError("prompt_logprobs", "cannot go with stream: ask for the whole response")

        self._prompt_logprobs = given.prompt_logprobs
        self._returns_token_ids = given.return_token_ids
        self._logprobs = LogprobWriter(service.tokenizer, given.return_tokens_as_token_ids)
        self._sent_tokens: dict[int, int] = {}  # By choice.

    def has_long_events(self, choice: Choice) -> bool:
        return choice.index not in self._sent_tokens

    @abc.abstractmethod
    def result(self, choice: Choice) -> JsonObject:
        """Return a finished choice's entry in a full response."""

    def usage(self, choices: Sequence[Choice]) -> Usage:
        return Usage.of(choices)

    def chunk(self, result: JsonObject, choice: Choice) -> JsonObject:
        chunk = self._frame(self.chunk_object, [result])
        if self.stream_options.continuous_usage_stats:
            so_far = self.usage([choice])._replace(prompt=len(choice.prompt), cached=choice.cached_tokens)
            return chunk | _usage_fields(so_far)
        if self.stream_options.include_usage:
            chunk["usage"] = None  # Only the last chunk has the counts.
        return chunk

    def full_response(self, choices: Sequence[Choice]) -> JsonObject:
        results = [self.result(choice) for choice in choices]
        return self._frame(self.full_object, results) | _usage_fields(self.usage(choices))

    def closing(self, choices: Sequence[Choice]) -> Iterator[Event]:
        if self.stream_options.include_usage:
            yield self._frame(self.chunk_object, []) | _usage_fields(self.usage(choices))
        yield "[DONE]"

    def _frame(self, kind: str, results: list[JsonObject]) -> JsonObject:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model, "choices": results}


def _usage_fields(usage: Usage) -> JsonObject:
    counts = {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
    return {"usage": counts}
