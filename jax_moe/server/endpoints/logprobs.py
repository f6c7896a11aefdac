"""Log-probabilities in the two forms that OpenAI's routes have, and in vLLM's for a prompt."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_moe.engine.messages import PositionLogprobs
from jax_moe.outputs import Logprob
from jax_moe.server.choices import Choice
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


class LogprobWriter(NamedTuple):
    tokenizer: Tokenizer
    spells_ids: bool = False  # Write a token as `token_id:N`, since different tokens can have the same text.

    def token_entries(self, choice: Choice, positions: Sequence[int]) -> list[JsonObject]:
        """Return an object for each of these tokens, as the chat routes have them."""
        entries = []
        for position in positions:
            token = choice.token_ids[position]
            scores = choice.logprobs[position]
            likeliest = _by_rank(scores)[: choice.params.logprobs]

            entry = self._entry(token, scores[token])
            entry["top_logprobs"] = [self._entry(other, scores[other]) for other in likeliest]
            entries.append(entry)
        return entries

    def token_table(
        self, tokens: Sequence[int], scores: Sequence[PositionLogprobs | None], offsets: Sequence[int]
    ) -> JsonObject:
        """Return the parallel lists of `/v1/completions`. A prompt's first token has no scores."""
        own_logprobs = []
        top_logprobs = []
        for token, position in zip(tokens, scores, strict=True):
            own_logprobs.append(_finite(position[token]) if position else None)
            top_logprobs.append(self._by_spelling(position) if position else None)

        return {
            "tokens": list(map(self._spelling, tokens)),
            "token_logprobs": own_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": offsets,
        }

    def prompt_entries(self, choice: Choice, count: int) -> list[JsonObject | None]:
        """Return vLLM's `prompt_logprobs`: for each position but the first, an object whose keys are token ids."""
        entries: list[JsonObject | None] = [None]
        for scores in of_prompt(choice, count):
            entries.append({str(token): self._ranked_entry(token, logprob) for token, logprob in scores.items()})
        return entries

    def _bytes(self, token: int) -> bytes:
        return self.tokenizer.token_bytes(token) if self.tokenizer.available else b"token_id:%d" % token

    def _spelling(self, token: int) -> str:
        return f"token_id:{token}" if self.spells_ids else self._bytes(token).decode(errors="replace")

    def _entry(self, token: int, logprob: Logprob) -> JsonObject:
        return {"token": self._spelling(token), "logprob": _finite(logprob), "bytes": list(self._bytes(token))}

    def _ranked_entry(self, token: int, logprob: Logprob) -> JsonObject:
        text = self._bytes(token).decode(errors="replace")
        return {"logprob": _finite(logprob), "rank": logprob.rank, "decoded_token": text}

    def _by_spelling(self, scores: PositionLogprobs) -> dict[str, float]:
        logprobs: dict[str, float] = {}
        for token in _by_rank(scores):
            logprobs.setdefault(self._spelling(token), _finite(scores[token]))  # Parts of characters look alike.
        return logprobs


def of_prompt(choice: Choice, count: int) -> Iterator[PositionLogprobs]:
    """Yield the scores of each token after the first, with its `count` likeliest. The engine may have given more."""
    for own, scores in zip(choice.prompt[1:], choice.prompt_logprobs, strict=True):
        yield {token: scores[token] for token in (own, *_by_rank(scores)[:count])}


def _by_rank(scores: PositionLogprobs) -> list[int]:
    return sorted(scores, key=lambda token: scores[token].rank)


def _finite(logprob: Logprob) -> float:
    return max(_LEAST_LOGPROB, logprob.logprob)
