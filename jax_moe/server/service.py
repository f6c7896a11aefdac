"""What the routes share: turning a request into prompts, admitting it, and following its completions."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_moe.engine.completion import Completion
from jax_moe.engine.engine import Engine
from jax_moe.engine.messages import Update
from jax_moe.sampling_params import MAX_CHOICES, SamplingParams
from jax_moe.server.fields import ApiError, Fields
from jax_moe.server.metrics import Metrics
from jax_moe.server.worker import Submission, Worker
from jax_moe.text.chat import ChatRequest, read_messages, read_tools
from jax_moe.text.formats import chat_format
from jax_moe.text.reply import ReplyParser

_COUNTED_AT_ONCE = 1 << 17  # Characters.


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    names: Sequence[str]  # Under which the model is served.
    api_keys: Sequence[str] = ()
    max_queued: int = 4096
    stall_seconds: float = 60


class Choice(Completion):
    """A completion, with its line to the engine's thread."""

    def __init__(self, index: int, submission: Submission, reply: ReplyParser) -> None:
        super().__init__(index, submission.prompt, submission.params, reply)
        self.submission = submission


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int
    reasoning: int

    @classmethod
    def of(cls, choices: Sequence[Choice]) -> "Usage":
        firsts = [choice for choice in choices if choice.submission.choice == 0]
        thoughts = [part for choice in choices for part in choice.reply.parts if part.kind == "reasoning"]
        return cls(
            sum(len(choice.prompt) for choice in firsts),
            sum(choice.cached_tokens for choice in firsts),
            sum(len(choice.token_ids) for choice in choices),
            sum(len(part.positions) for part in thoughts),
        )


class Service:
    """Made on the event loop. Its checks and encoders may run on any thread."""

    def __init__(self, engine: Engine, settings: ServerOptions) -> None:
        self.options, self.tokenizer, self.context = settings, engine.tokenizer, engine.limits.context
        self.chat_format = chat_format(self.tokenizer)
        self.chat_format.load()
        self.worker = Worker(engine)
        self.metrics = Metrics(self.worker)
        self._check, self._admitted = engine.check, 0
        self._capacity = engine.limits.slots * engine.ranks.size + settings.max_queued

    def model_of(self, fields: Fields) -> str:
        return self.known(fields.take("model", str) or self.options.names[0])

    def known(self, name: str) -> str:
        if name not in self.options.names:
            message = f"the model {name!r:.200} is not served here, only {', '.join(self.options.names)}"
            raise ApiError(message, 404, param="model", code="model_not_found")
        return name

    def check(self, prompts: Sequence[Sequence[int]], params: SamplingParams) -> None:
        if len(prompts) * params.n > (most := min(MAX_CHOICES, self._capacity)):
            raise ApiError(f"a request can ask for up to {most} completions, over all its prompts", param="n")
        if params.stop and not self.tokenizer.available:
            raise ApiError("stop strings need a tokenizer, and the checkpoint has none", param="stop")
        for prompt in prompts:
            if len(prompt) >= self.context:
                raise self._too_long(str(len(prompt)))
            self._check(prompt)

    def check_length(self, texts: Iterable[str]) -> None:
        """Refuse a text far past the context without tokenising all of it."""
        text, count = "\n".join(texts), 0
        for first in range(0, len(text) - _COUNTED_AT_ONCE, _COUNTED_AT_ONCE):
            count += len(self.tokenizer.encode(text[first : first + _COUNTED_AT_ONCE], whole_prompt=False))
            if count > 1.05 * self.context:
                raise self._too_long(f"more than {self.context}")

    def _too_long(self, count: str) -> ApiError:
        message = f"the prompt has {count} tokens, which leaves no room in the context of {self.context}"
        return ApiError(message, code="context_length_exceeded")

    def chat_prompt(
        self, messages: list[dict[str, Any]], tools: Sequence[Mapping[str, Any]], effort: str | None
    ) -> list[int]:
        calls = [call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ())]
        self.check_length([message["content"] for message in messages] + calls + [str(tool) for tool in tools])
        if (tools or effort) and not self.chat_format.reasons_and_calls_tools:
            raise ApiError(f"{'tools need' if tools else 'a reasoning effort needs'} GPT-OSS's harmony format")
        return self.chat_format.render(ChatRequest(read_messages(messages), read_tools(tools), effort=effort))

    @contextmanager
    def admit(
        self, prompts: Sequence[Sequence[int]], params: SamplingParams, reply: Callable[[SamplingParams], ReplyParser]
    ) -> Iterator[list[Choice]]:
        """Whatever has not finished when the block ends is aborted."""
        updates: asyncio.Queue[tuple[Submission, Update]] = asyncio.Queue()
        submissions = [Submission(prompt, params, choice, updates) for prompt in prompts for choice in range(params.n)]
        if self._admitted + len(submissions) > self._capacity:
            raise ApiError("the queue is full: try again shortly", 429, code="queue_full")
        choices = [Choice(index, submission, reply(params)) for index, submission in enumerate(submissions)]
        self._admitted += len(submissions)
        self.worker.submit(submissions)
        try:
            yield choices
        finally:
            self._admitted -= len(submissions)
            if unfinished := [choice.submission for choice in choices if not choice.finish_reason]:
                self.worker.abort(unfinished)
                self.metrics.completions.labels("abort").inc(len(unfinished))

    async def updates(self, choices: Sequence[Choice]) -> AsyncGenerator[Choice, None]:
        """Each choice whenever it has advanced, until all have finished."""
        live, metrics, start = {choice.submission: choice for choice in choices}, self.metrics, time.monotonic()
        while live:
            submission, update = await choices[0].submission.updates.get()
            if (choice := live.get(submission)) is None:
                continue
            if update.error:
                raise ApiError(update.error, 500)
            if not (known := len(choice.token_ids)):
                metrics.first_token.observe(time.monotonic() - start)
                metrics.prompt_tokens.inc(len(choice.prompt))
                metrics.cached_tokens.inc(update.cached_tokens)
            choice.add(update)
            metrics.generation_tokens.inc(len(choice.token_ids) - known)
            if choice.finish_reason:
                del live[choice.submission]
                metrics.completions.labels(choice.finish_reason).inc()
                metrics.latency.observe(time.monotonic() - start)
                if not update.finish_reason:
                    self.worker.abort([choice.submission])
            yield choice
