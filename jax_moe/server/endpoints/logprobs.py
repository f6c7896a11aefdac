"""Log-probabilities in the two forms that OpenAI's routes have."""

from collections.abc import Sequence

from jax_moe.engine.messages import PositionLogprobs
from jax_moe.outputs import Logprob
from jax_moe.server.choices import Choice
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject

_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def token_entries(tokenizer: Tokenizer, choice: Choice, positions: Sequence[int]) -> list[JsonObject]:
    """For the chat routes: an object for each token."""
    entries = []
    for position in positions:
        token = choice.token_ids[position]
        scores = choice.logprobs[position]
        likeliest = _by_rank(scores)[: choice.params.logprobs]

        entry = _entry(tokenizer, token, scores[token])
        entry["top_logprobs"] = [_entry(tokenizer, other, scores[other]) for other in likeliest]
        entries.append(entry)
    return entries


def token_table(
    tokenizer: Tokenizer, tokens: Sequence[int], scores: Sequence[PositionLogprobs | None], offsets: Sequence[int]
) -> JsonObject:
    """For `/v1/completions`: a list for each column. A prompt's first token has no scores."""
    own_logprobs = []
    top_logprobs = []
    for token, position in zip(tokens, scores, strict=True):
        own_logprobs.append(_finite(position[token]) if position else None)
        top_logprobs.append(_by_spelling(tokenizer, position) if position else None)

    return {
        "tokens": [_spelling(tokenizer, token) for token in tokens],
        "token_logprobs": own_logprobs,
        "top_logprobs": top_logprobs,
        "text_offset": offsets,
    }


def _spelling(tokenizer: Tokenizer, token: int) -> str:
    return _token_bytes(tokenizer, token).decode(errors="replace")


def _token_bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.token_bytes(token) if tokenizer.available else b"token_id:%d" % token


def _entry(tokenizer: Tokenizer, token: int, logprob: Logprob) -> JsonObject:
    raw = _token_bytes(tokenizer, token)
    return {"token": raw.decode(errors="replace"), "logprob": _finite(logprob), "bytes": list(raw)}


def _by_spelling(tokenizer: Tokenizer, scores: PositionLogprobs) -> dict[str, float]:
    logprobs: dict[str, float] = {}
    for token in _by_rank(scores):
        logprobs.setdefault(_spelling(tokenizer, token), _finite(scores[token]))  # Parts of characters look alike.
    return logprobs


def _by_rank(scores: PositionLogprobs) -> list[int]:
    return sorted(scores, key=lambda token: scores[token].rank)


def _finite(logprob: Logprob) -> float:
    return max(_LEAST_LOGPROB, logprob.logprob)
