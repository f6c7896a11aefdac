"""`/v1/completions`"""

from collections.abc import Iterator, Sequence
from typing import Any

from jax_moe.outputs import Logprob
from jax_moe.sampling_params import MAX_CHOICES, SamplingParams
from jax_moe.server.endpoints.base import IGNORED_FIELDS, ChunkedEndpoint, Json, finite, token_bytes
from jax_moe.server.fields import REQUIRED, Fields, sampling_params
from jax_moe.server.service import Choice, Service, Usage
from jax_moe.text import prompts
from jax_moe.text.reply import Reply


class Completions(ChunkedEndpoint):
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__(service, fields, "cmpl-")
        self._echo, self._with_ids = fields.take("echo", bool), fields.take("return_token_ids", bool)
        max_tokens, logprobs, n = (
            fields.take("max_tokens", int, default=16),
            fields.take("logprobs", int),
            fields.take("n", int, default=1),
        )
        self._only_echo = bool(self._echo and max_tokens == 0)  # The engine samples once, and that token is dropped.
        fields.choose("best_of", n)
        fields.choose("suffix", "")
        self.params = sampling_params(
            fields,
            n=n,
            max_tokens=1 if self._only_echo else max_tokens,
            logprobs=logprobs,
            prompt_logprobs=logprobs if self._echo else None,
            skip_special_tokens=fields.take("skip_special_tokens", bool, default=True),
        )
        given = fields.take("prompt", str, list, default=REQUIRED)
        given = [given] if isinstance(given, str) or not given or type(given[0]) is int else given
        if len(given) > MAX_CHOICES:
            fields.refuse("prompt", f"can have up to {MAX_CHOICES} prompts")
        fields.finish(*IGNORED_FIELDS)
        self.prompts = list(map(self._encode, given))
        self._sent: dict[int, tuple[int, int]] = {}  # Each choice's tokens, and the characters of their spellings.

    def _encode(self, prompt: Any) -> list[int]:
        if not isinstance(prompt, str):
            return prompts.encode({"prompt_token_ids": prompt}, self.service.tokenizer).token_ids
        self.service.check_length([prompt])
        return prompts.encode({"prompt": prompt}, self.service.tokenizer).token_ids

    def reply(self, params: SamplingParams) -> Reply:
        return Reply(self.service.tokenizer, params.stop or (), params.skip_special_tokens)

    def frame(self, kind: str, choices: list[Json], usage: Usage | None = None) -> Json:
        return super().frame(kind, choices, usage._replace(completion=0) if usage and self._only_echo else usage)

    def result(self, choice: Choice) -> Json:
        """What has not been sent yet."""
        tokenizer, prompt = self.service.tokenizer, choice.prompt
        first, offset = self._sent.get(choice.index, (0, 0))
        new = [] if self._only_echo else choice.token_ids[first:]
        text = "" if self._only_echo else "".join(delta.text for delta in choice.reply.deltas())
        tokens, scores = new, list[dict[int, Logprob] | None](choice.logprobs[first : first + len(new)])
        if self._echo and not first:
            text = (tokenizer.decode(prompt, skip_special_tokens=False) if tokenizer.available else "") + text
            tokens, scores = [*prompt, *new], [None, *choice.prompt_logprobs, *scores]
        logprobs = None
        if self.params.logprobs is not None:
            logprobs, offset = self._logprobs(tokens, scores, offset)
        self._sent[choice.index] = len(choice.token_ids), offset
        reason = "length" if self._only_echo else choice.finish_reason
        result = {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": reason}
        return result | {"token_ids": new} if self._with_ids else result

    def _logprobs(
        self, tokens: Sequence[int], scores: Sequence[dict[int, Logprob] | None], offset: int
    ) -> tuple[Json, int]:
        def spelt(token: int) -> str:
            return token_bytes(self.service.tokenizer, token).decode(errors="replace")

        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, score in zip(tokens, scores, strict=True):
            top: dict[str, float] = {}
            for other, logprob in sorted((score or {}).items(), key=lambda each: each[1].rank):
                top.setdefault(spelt(other), finite(logprob))  # Pieces of characters share one spelling.
            for column, value in zip(
                table.values(), (spelt(token), score and finite(score[token]), top or None, offset), strict=True
            ):
                column.append(value)
            offset += len(spelt(token))
        return table, offset

    def events(self, choice: Choice) -> Iterator[Json]:
        yield self.frame(self.chunk_object, [self.result(choice)])
