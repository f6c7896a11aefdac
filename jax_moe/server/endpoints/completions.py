"""OpenAI's `/v1/completions`."""

from collections.abc import Iterator, Sequence

from jax_moe.engine.messages import PositionLogprobs
from jax_moe.sampling_params import MAX_CHOICES
from jax_moe.server.choices import Choice, Usage
from jax_moe.server.endpoints import logprobs
from jax_moe.server.endpoints.base import ChunkedEndpoint
from jax_moe.server.http.writing import Event
from jax_moe.server.memory import BYTES_PER_PROMPT_TOKEN
from jax_moe.server.parsing.answer_format import ResponseFormat, read_answer_format
from jax_moe.server.parsing.fields import Fields
from jax_moe.server.parsing.sampling import read_sampling_params
from jax_moe.server.service import Client, Service
from jax_moe.text.detokenizer import TextOffsets
from jax_moe.text.encoder import Prompt
from jax_moe.text.records import FieldError, Record, check_supported
from jax_moe.textfile import JsonObject, JsonValue


class _CompletionFields(Record):
    prompt: str | list[JsonValue]  # A text, a list of token ids, or a list of several of those.
    n: int = 1
    best_of: int | None = None
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = None
    response_format: ResponseFormat | None = None
    add_special_tokens: bool = True
    skip_special_tokens: bool = True

    def prompts(self) -> list[JsonValue]:
        if isinstance(self.prompt, str) or not self.prompt or type(self.prompt[0]) is int:
            return [self.prompt]
        if len(self.prompt) > MAX_CHOICES:
            raise FieldError("prompt", f"can have up to {MAX_CHOICES} prompts")
        return self.prompt


class Completions(ChunkedEndpoint):
    full_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, service: Service, fields: Fields, client: Client) -> None:
        super().__init__(service, fields, client, "cmpl-")
        given = fields.read(_CompletionFields)
        check_supported("best_of", given.best_of, [given.n], "ask for that many with n, and choose by their logprobs")
        self._echoes = given.echo
        self._only_echoes = given.echo and given.max_tokens == 0  # The engine samples once, and that token is dropped.
        self._offsets: dict[int, TextOffsets] = {}  # By choice, for its new tokens.

        answer_format = read_answer_format(fields, given.response_format)
        counts_for_prompt = [self._prompt_logprobs, given.logprobs if given.echo else None]
        self.params = read_sampling_params(
            fields,
            n=given.n,
            max_tokens=1 if self._only_echoes else given.max_tokens,
            logprobs=given.logprobs,
            prompt_logprobs=max((count for count in counts_for_prompt if count is not None), default=None),
            skip_special_tokens=given.skip_special_tokens,
            structured_outputs=answer_format.structured if answer_format else None,
        )
        fields.finish()
        self.prompts = [self._encode(prompt, given.add_special_tokens) for prompt in given.prompts()]

    def _encode(self, prompt: JsonValue, add_special_tokens: bool) -> Prompt:
        if isinstance(prompt, str):
            return self.service.encoder.text(prompt, add_special_tokens)
        return self.service.encoder.encode({"prompt_token_ids": prompt})

    def prompt_bytes(self) -> int:
        """Count each completion's copy of its prompt too, if the response repeats it."""
        repeated = self.params.n * sum(len(prompt.token_ids) for prompt in self.prompts)
        size = super().prompt_bytes()
        if self._echoes or self._returns_token_ids:
            size += repeated * BYTES_PER_PROMPT_TOKEN
        return size

    def usage(self, choices: Sequence[Choice]) -> Usage:
        usage = Usage.of(choices)
        return usage._replace(completion=0) if self._only_echoes else usage

    def events(self, choice: Choice) -> Iterator[Event]:
        yield self.chunk(self.result(choice), choice)

    def result(self, choice: Choice) -> JsonObject:
        """Return the choice's entry, with all that has not been sent yet."""
        sent_tokens = self._sent_tokens.get(choice.index, 0)
        self._sent_tokens[choice.index] = len(choice.token_ids)
        echoed = choice.prompt if self._echoes and not sent_tokens else []
        new_tokens = [] if self._only_echoes else choice.token_ids[sent_tokens:]

        text = self._decode(echoed)
        if not self._only_echoes:
            text += "".join(delta.text for delta in choice.reply.deltas())

        result: JsonObject = {
            "index": choice.index,
            "text": text,
            "logprobs": None,
            "finish_reason": "length" if self._only_echoes else choice.finish_reason,
        }
        if self.params.logprobs is not None:
            scores: list[PositionLogprobs | None] = []
            if echoed:
                scores += [None, *logprobs.of_prompt(choice, self.params.logprobs)]
            scores += choice.logprobs[sent_tokens : sent_tokens + len(new_tokens)]
            offsets = self._text_offsets(choice, echoed, new_tokens)
            result["logprobs"] = self._logprobs.token_table([*echoed, *new_tokens], scores, offsets)
        if self._prompt_logprobs is not None:
            result["prompt_logprobs"] = self._logprobs.prompt_entries(choice, self._prompt_logprobs)
        if self._returns_token_ids:
            result["token_ids"] = new_tokens
            result["prompt_token_ids"] = None if sent_tokens else choice.prompt
        return result

    def _decode(self, prompt: Sequence[int]) -> str:
        tokenizer = self.service.tokenizer
        return tokenizer.decode(prompt, skip_special_tokens=False) if prompt and tokenizer.available else ""

    def _text_offsets(self, choice: Choice, echoed: Sequence[int], new_tokens: Sequence[int]) -> list[int]:
        """Return where each token begins in the text. A stop string's tokens count as if it had not been cut."""
        tokenizer = self.service.tokenizer
        if choice.index not in self._offsets:
            start = len(self._decode(echoed))
            self._offsets[choice.index] = TextOffsets(tokenizer, self.params.skip_special_tokens, start)

        in_prompt = TextOffsets(tokenizer, skip_special_tokens=False)
        in_completion = self._offsets[choice.index]
        return [*map(in_prompt.add, echoed), *map(in_completion.add, new_tokens)]
