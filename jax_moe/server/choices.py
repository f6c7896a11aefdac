"""The completions of an HTTP request, which OpenAI calls choices, and the inbox in which their updates wait."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jax_moe.engine.messages import Update
from jax_moe.frontend.completion import Completion
from jax_moe.sampling_params import SamplingParams
from jax_moe.server.errors import ApiError
from jax_moe.server.memory import BYTES_PER_UPDATE, Account, reply_bytes
from jax_moe.text.encoder import Prompt
from jax_moe.text.tokenizer import Tokenizer

_UPDATES_IN_A_TURN = 64  # A reader with a backlog then lets other requests run.


@dataclass
class Times:
    """When a completion reached each stage, on the front end's monotonic clock."""

    admitted: float = 0.0
    scheduled: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0


class Choice(Completion):
    def __init__(
        self, index: int, prompt: Prompt, params: SamplingParams, tokenizer: Tokenizer, inbox: "Inbox"
    ) -> None:
        super().__init__(index, prompt.token_ids, params, prompt.parser(tokenizer, params))
        self.number = index % params.n  # Among the completions of its own prompt.
        self.bad_words = prompt.bad_words
        self.inbox = inbox
        self.times = Times()

        # `Engines` sets these.
        self.adapter_name: str | None = None
        self.request_id = -1
        self.rank = 0
        self.has_begun = False


class Arrival(NamedTuple):
    choice: Choice
    update: Update
    time: float


class Inbox:
    """Holds the unread updates of one request's choices.

    Each is charged to the request's memory as it arrives, since the engine does not wait for a slow client.
    """

    def __init__(self, account: Account) -> None:
        self._account = account
        self._arrivals: deque[Arrival] = deque()
        self._arrived = asyncio.Event()
        self._overflow: ApiError | None = None
        self._taken = 0

    def put(self, choice: Choice, update: Update) -> bool:
        """Queue the update. Return False if the request has outgrown its memory: the caller must abort the choice."""
        if self._overflow is None:
            try:
                self._account.charge_reply(BYTES_PER_UPDATE + reply_bytes(update, choice.params.logprobs or 0))
                self._arrivals.append(Arrival(choice, update, time.monotonic()))
            except ApiError as error:
                self._overflow = error
        self._arrived.set()
        return self._overflow is None

    async def get(self) -> Arrival:
        self._taken += 1
        if self._taken % _UPDATES_IN_A_TURN == 0:
            await asyncio.sleep(0)

        while not self._arrivals and not self._overflow:
            self._arrived.clear()
            await self._arrived.wait()
        if self._overflow:
            raise self._overflow

        self._account.release(BYTES_PER_UPDATE)
        return self._arrivals.popleft()

    def close(self) -> None:
        """Break the reference cycles through the choices, so that the request's memory is freed at once."""
        self._arrivals.clear()
        self._overflow = None


class Usage(NamedTuple):
    """A request's token counts."""

    prompt: int
    cached: int
    completion: int
    reasoning: int

    @classmethod
    def of(cls, choices: Sequence[Choice]) -> "Usage":
        firsts = [choice for choice in choices if choice.number == 0]  # Each prompt counts once.
        parts = [part for choice in choices for part in choice.reply.parts]
        return cls(
            prompt=sum(len(choice.prompt) for choice in firsts),
            cached=sum(choice.cached_tokens for choice in firsts),
            completion=sum(len(choice.token_ids) for choice in choices),
            reasoning=sum(len(part.positions) for part in parts if part.kind == "reasoning"),
        )
