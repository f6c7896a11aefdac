"""The state that all routes share, and the checks that a request must pass."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jax_moe.sampling_params import MAX_CHOICES, SamplingParams
from jax_moe.server.engines import Engines
from jax_moe.server.errors import ApiError
from jax_moe.server.http.reading import BodyReader
from jax_moe.server.memory import Account, MemoryBudget
from jax_moe.server.metrics import Metrics
from jax_moe.server.options import ServerOptions
from jax_moe.server.parsing.conversation import with_kept_reasoning
from jax_moe.server.store import ResponseStore
from jax_moe.text.chat import ChatRequest
from jax_moe.text.encoder import Prompt, PromptEncoder
from jax_moe.text.grammar.matcher import Grammars, check_compiled


class Client(NamedTuple):
    """The sender of one HTTP request."""

    owner: str  # A digest of its API key. It is empty if the server has no keys.
    account: Account


class Service:
    """Make this on the event loop. Its plain methods may then run on any thread."""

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
        self.capacity = info.limits.slots * engines.ranks + options.max_queued_requests  # In completions.
        self.changing_adapters = asyncio.Lock()
        self.started = int(time.time())

    @property
    def model_names(self) -> list[str]:
        return [*self.options.names, *self.engines.adapters]

    def served_name(self, name: str | None) -> str:
        """Return the name of the model that a request asks for, or refuse one that is not served."""
        if not name:
            return self.options.names[0]
        if name not in self.model_names:
            message = f"the model {name!r:.200} is not served here, only {', '.join(self.model_names)}"
            raise ApiError(message, 404, param="model", code="model_not_found")
        return name

    def chat_prompt(self, request: ChatRequest, client: Client, max_tokens: int = 0) -> Prompt:
        """Render a conversation in the model's format. `max_tokens` lets a prompt pass that exceeds the context."""
        if not request.messages:
            raise ApiError("messages must be a list of at least one message", param="messages")
        for name, count in Counter(tool.name for tool in request.tools if tool.name).items():
            if count > 1:
                message = f"tools has {count} functions that the model would know as {name!r:.80}: rename all but one"
                raise ApiError(message, param="tools")

        if not self.encoder.chat_format.reasons_and_calls_tools:
            if request.offered_tools:
                raise ApiError("tools need GPT-OSS's harmony format: serve that model, or ask for a JSON schema")
            if request.effort:
                raise ApiError("a reasoning effort, or thinking, needs GPT-OSS's harmony format")
        return self.encoder.chat(with_kept_reasoning(request, self.store, client.owner), max_tokens)

    def check(self, prompts: Sequence[Prompt], params: SamplingParams) -> None:
        most = min(MAX_CHOICES, self.capacity)
        if len(prompts) * params.n > most:
            raise ApiError(f"a request can ask for up to {most} completions, over all its prompts", param="n")

        for prompt in prompts:
            self.engines.controller.check(prompt.token_ids, params)

    async def check_grammar(self, params: SamplingParams) -> None:
        """Refuse a grammar that does not compile. Waiting on the event loop leaves the threads to other requests."""
        if not params.structured_outputs:
            return
        compiling = self.grammars.compile(params.structured_outputs)
        # Other requests may share it, so a client that hangs up must not cancel it.
        await asyncio.shield(asyncio.gather(asyncio.wrap_future(compiling), return_exceptions=True))
        check_compiled(compiling)
