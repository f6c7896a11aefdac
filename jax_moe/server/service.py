"""What the routes share: turning a request into prompts, admitting it, and following its completions."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from jax_moe.sampling_params import MAX_CHOICES, SamplingParams
from jax_moe.server.choices import Choice
from jax_moe.server.engines import Engines
from jax_moe.server.errors import ApiError
from jax_moe.server.http.transfer import BodyReader
from jax_moe.server.inbox import Inbox, Submission
from jax_moe.server.memory import Account, MemoryBudget
from jax_moe.server.metrics import Metrics
from jax_moe.server.options import ServerOptions
from jax_moe.server.store import ResponseStore
from jax_moe.text.chat import ChatRequest
from jax_moe.text.encoder import Prompt, PromptEncoder
from jax_moe.text.grammar.matcher import Grammars, check_compiled
from jax_moe.text.reply import Reply


class Client(NamedTuple):
    """Who has sent one HTTP request."""

    owner: str  # A digest of its API key. It is empty if the server has no keys.
    account: Account


class Service:
    """Made on the event loop. Its checks and encoders may run on any thread."""

    def __init__(self, engines: Engines, options: ServerOptions) -> None:
        info = engines.info
        self.engines = engines
        self.options = options
        self.tokenizer = info.tokenizer
        self.context = info.limits.context
        self.vocab_size = info.config.vocab_size
        self.encoder = PromptEncoder(self.tokenizer, self.context, options.chat_template, options.parse_special_tokens)
        self.encoder.chat_format.load()
        self.grammars = Grammars(self.tokenizer, self.vocab_size)  # Only to refuse a bad one before a stream begins.

        self.body_reader = BodyReader(options.client_timeout_seconds)
        self.store = ResponseStore(options.response_store_bytes)
        self.memory = MemoryBudget(options.request_memory_bytes)
        self.metrics = Metrics(options.names[0], engines, self.store, self.memory)
        self._capacity = info.limits.slots * engines.ranks + options.max_queued_requests

    @property
    def names(self) -> list[str]:
        """Of the models that are served now."""
        return [*self.options.names, *self.engines.adapters]

    def served_name(self, name: str | None) -> str:
        if not name:
            return self.options.names[0]
        if name not in self.names:
            message = f"the model {name!r:.200} is not served here, only {', '.join(self.names)}"
            raise ApiError(message, 404, param="model", code="model_not_found")
        return name

    def chat_prompt(self, request: ChatRequest, max_tokens: int = 0) -> Prompt:
        """Where every chat request meets the model's format. `max_tokens` is as for `PromptEncoder.chat`."""
        if not request.messages:
            raise ApiError("messages must be a list of at least one message", param="messages")

        chat_format = self.encoder.chat_format
        if not chat_format.reasons_and_calls_tools:
            if request.offered_tools:
                raise ApiError("tools need GPT-OSS's harmony format: serve that model, or ask for a JSON schema")
            if request.effort:
                raise ApiError("a reasoning effort, or thinking, needs GPT-OSS's harmony format")
        if unknown := chat_format.unknown_variables(request):
            message = f"harmony has no variable {min(unknown)!r:.80}: leave it out of chat_template_kwargs"
            raise ApiError(message, param="chat_template_kwargs")
        return self.encoder.chat(request, max_tokens)

    def check(self, prompts: Sequence[Prompt], params: SamplingParams) -> None:
        most = min(MAX_CHOICES, self._capacity)
        if len(prompts) * params.n > most:
            raise ApiError(f"a request can ask for up to {most} completions, over all its prompts", param="n")

        for prompt in prompts:
            self.engines.controller.check(prompt.token_ids, params)

    async def check_grammar(self, params: SamplingParams) -> None:
        """It waits on the event loop, so that slow grammars take none of the threads that other requests need."""
        if not params.structured_outputs:
            return
        compiling = self.grammars.compile(params.structured_outputs)
        # Other requests may share it, so a client that hangs up must not cancel it.
        await asyncio.shield(asyncio.gather(asyncio.wrap_future(compiling), return_exceptions=True))
        check_compiled(compiling)

    def new_choices(
        self, prompts: Sequence[Prompt], params: SamplingParams, model: str, cache_salt: str | None, account: Account
    ) -> list[Choice]:
        """Return the completions of a request. Those of one prompt share its list of tokens."""
        inbox = Inbox(account)
        adapter = None if model in self.options.names else model
        choices: list[Choice] = []
        for prompt in prompts:
            bad_words = prompt.bad_words
            for number in range(params.n):
                reply = prompt.chat.parser(params) if prompt.chat else Reply(self.tokenizer, params)
                submission = Submission(prompt.token_ids, params, number, inbox, adapter, cache_salt, bad_words)
                choices.append(Choice(len(choices), submission, reply))
        return choices

    @contextmanager
    def admit(self, choices: Sequence[Choice]) -> Iterator[None]:
        """Whatever has not finished when the block ends is aborted."""
        self.served_name(choices[0].submission.adapter)  # It may have been unloaded since the request was read.
        if len(self.engines.unfinished) + len(choices) > self._capacity:
            raise ApiError("the queue is full: try again shortly", 429, code="queue_full")

        self.engines.submit([choice.submission for choice in choices])
        try:
            yield
        finally:
            choices[0].submission.inbox.close()
            if unfinished := [choice for choice in choices if not choice.finish_reason]:
                self.engines.abort([choice.submission for choice in unfinished])
            for choice in unfinished:
                self.metrics.note_end(choice, "error" if choice.error else "abort")

    async def updates(self, choices: Sequence[Choice]) -> AsyncGenerator[Choice, None]:
        """Each choice whenever it has advanced, until all have finished."""
        inbox = choices[0].submission.inbox
        unfinished = {choice.submission: choice for choice in choices}

        while unfinished:
            submission, update, arrived = await inbox.get()
            choice = unfinished.get(submission)
            if choice is None:  # The engine had run ahead of a stop string.
                continue
            if update.error:
                choice.error = update.error
                raise ApiError(update.error, 400 if update.is_bad_request else 500)

            earlier_tokens = len(choice.token_ids)
            choice.add(update)
            self.metrics.note_update(choice, update, len(choice.token_ids) - earlier_tokens, arrived)
            if choice.finish_reason:
                del unfinished[submission]
                if not update.finish_reason:
                    self.engines.abort([submission])
            yield choice
