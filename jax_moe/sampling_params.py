"""What a request asks of the sampler."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from jax_moe.validation import check_integer, is_number

MAX_LOGPROBS = 20
MAX_CHOICES = 1024
_MAX_TEMPERATURE = sys.float_info.max  # An integer can be larger, and then no float holds it.


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Names and defaults follow vLLM's.

    Attributes:
        n: Completions for each prompt.
        temperature: Zero is greedy.
        presence_penalty: Taken from the logit of each token that the completion has had.
        frequency_penalty: The same, for each time that it has had it.
        top_p: Keep the fewest likeliest tokens whose probability adds up to this, after `top_k`.
        top_k: Keep this many likeliest tokens, and any that tie with the last. 0 and -1 keep all.
        seed: Makes the tokens independent of what else runs. Completion i uses `seed + i`.
        stop: Strings that end the completion, and are cut from its text.
        stop_token_ids: Tokens that end the completion, beside the model's own.
        ignore_eos: Go on past the model's own stop tokens.
        max_tokens: None runs to the context length.
        logprobs: Return each token's log-probability, as the model gives it, and this many likeliest tokens'.
        prompt_logprobs: The same for the prompt's tokens.
        skip_special_tokens: Leave control tokens out of the text.
    """

    n: int = 1
    temperature: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        check_integer("n", self.n, 1, MAX_CHOICES)
        check_integer("top_k", self.top_k, -1)
        for name, *bounds in (
            ("seed", -(2**63), 2**64 - 1),
            ("max_tokens", 1),
            ("logprobs", 0, MAX_LOGPROBS),
            ("prompt_logprobs", 0, MAX_LOGPROBS),
        ):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, *bounds)
        if not is_number(self.temperature) or not 0 <= self.temperature <= _MAX_TEMPERATURE:
            raise ValueError(f"temperature must be a number, zero or more, not {self.temperature!r:.80}")
        if not is_number(self.top_p) or not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r:.80}")
        for name in ("presence_penalty", "frequency_penalty"):
            if not is_number(value := getattr(self, name)) or not -2 <= value <= 2:
                raise ValueError(f"{name} must be from -2 to 2, not {value!r:.80}")

        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must be strings that are not empty, not {self.stop!r:.80}")
        object.__setattr__(self, "stop", stop)
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        for token in self.stop_token_ids or ():
            check_integer("a stop token id", token, 0)

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)
