"""What a request asks of the sampler.

A parameter that the device needs is declared once, here, with `_on_device`. The engine and the server find it in
`DEVICE_PARAMETERS`, and the sampler reads it by its name.
"""

import dataclasses
import enum
import json
import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from jax_moe.textfile import JsonObject, parse_object
from jax_moe.validation import check_integer, check_number

MAX_LOGPROBS = 20
MAX_CHOICES = 1024
MAX_BIASES = 1024
MAX_GRAMMAR_LENGTH = 1 << 18  # Characters.
_LARGEST_BIAS = 100
GREEDY_BELOW = 1e-5  # A smaller temperature would overflow the logits.


class SamplerTier(enum.IntEnum):
    """How much work the sampler does. A higher tier gives the same tokens as a lower one that is enough."""

    GREEDY = 0
    PLAIN = 1  # Draws at random.
    FILTERED = 2  # Leaves tokens out of the draw.
    FULL = 3  # Changes the logits first.


class LogprobsMode(enum.StrEnum):
    """Which values a result reports as logprobs: the model's raw ones, or those from which the token was drawn."""

    RAW_LOGPROBS = "raw_logprobs"
    RAW_LOGITS = "raw_logits"
    PROCESSED_LOGPROBS = "processed_logprobs"
    PROCESSED_LOGITS = "processed_logits"

    @property
    def is_processed(self) -> bool:
        return self in (self.PROCESSED_LOGPROBS, self.PROCESSED_LOGITS)

    @property
    def is_normalised(self) -> bool:
        return self in (self.RAW_LOGPROBS, self.PROCESSED_LOGPROBS)


class DeviceParameter(NamedTuple):
    """A sampling parameter that goes to the device, as one number for each request."""

    kind: type[int] | type[float]
    least: float
    most: float
    tier: SamplerTier  # The lowest tier that applies it.
    off: tuple[float, ...]  # The values with which it does nothing.


def _on_device(default: float, least: float, most: float, tier: SamplerTier, off: tuple[float, ...] = ()) -> Any:
    return dataclasses.field(
        default=default, metadata={"least": least, "most": most, "tier": tier, "off": off or (default,)}
    )


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The form that an answer must have. Give exactly one.

    Attributes:
        json: A JSON schema, or its text.
        regex: A regular expression, which the whole answer matches.
        choice: The answers to choose from.
        grammar: In Lark or in GBNF.
        json_object: Any JSON object.
    """

    json: str | JsonObject | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    _composed: str | None = dataclasses.field(default=None, repr=False)  # A chat format's grammar of a whole reply.

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None and value is not False]
        if len(given) != 1:
            raise ValueError("structured_outputs needs exactly one of json, regex, choice, grammar, json_object")
        (name,) = given
        value = getattr(self, name)

        # As text or a tuple, it cannot change after it was checked, and it is the key of its compiled grammar.
        if name == "json":
            value = _schema_text(value)
        elif name == "choice":
            if not isinstance(value, list | tuple) or not value or not all(isinstance(each, str) for each in value):
                raise ValueError(f"choice must be a list of at least one string, not {value!r:.80}")
            value = tuple(value)
        elif not isinstance(value, bool if name == "json_object" else str):
            raise ValueError(f"{name} cannot be {value!r:.80}")
        object.__setattr__(self, name, value)

        if (length := len(str(value))) > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"the schema or grammar has {length} characters, over the limit of {MAX_GRAMMAR_LENGTH}")

    @property
    def schema(self) -> JsonObject | None:
        """The JSON schema, or None if the answer need not be JSON."""
        if self.json_object:
            return {"type": "object"}
        return json.loads(self.json) if isinstance(self.json, str) else None


def _schema_text(schema: object) -> str:
    if isinstance(schema, str):
        schema = parse_object(schema, "the JSON schema")
    if not isinstance(schema, dict):
        raise ValueError(f"json must be a JSON schema, as a dict or as text, not {schema!r:.80}")
    try:
        return json.dumps(schema, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the JSON schema is not JSON: {error}") from None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The settings for a prompt's completions. Names and defaults follow vLLM's.

    Attributes:
        n: Completions for each prompt.
        temperature: Zero is greedy.
        presence_penalty: Subtracted once from the logit of each token that occurs in the completion.
        frequency_penalty: Subtracted from a token's logit for each of its occurrences in the completion.
        repetition_penalty: Divides the positive logit, and multiplies the negative one, of each token that occurs in
            the prompt or the completion.
        logit_bias: Added to the logits of these tokens, from -100 to 100 each.
        top_p: Keep the fewest likeliest tokens whose probability adds up to this, after `min_p` and `top_k`.
        top_k: Keep this many likeliest tokens, and any that tie with the last. 0 and -1 keep all.
        min_p: Keep the tokens that are at least this fraction as likely as the likeliest.
        seed: Makes the tokens independent of what else runs. Completion i uses `seed + i`.
        stop: Strings that end the completion, and are cut from its text.
        stop_token_ids: Tokens that end the completion, beside the model's own.
        ignore_eos: Go on past the model's own stop tokens.
        max_tokens: None runs to the context length.
        min_tokens: Until the completion has this many tokens, no stop token is drawn and no stop string counts.
        logprobs: Return each token's log-probability, and this many likeliest tokens'.
        prompt_logprobs: The same for the prompt's tokens.
        skip_special_tokens: Leave control tokens out of the text.
        include_stop_str_in_output: Keep the stop string, or the stop token, in the text.
        detokenize: Off, the result has tokens but no text.
        structured_outputs: The form that the answer must have. In a chat, GPT-OSS's reasoning stays free.
    """

    n: int = 1
    temperature: float = _on_device(1.0, 0, sys.float_info.max, SamplerTier.PLAIN, off=(0,))
    presence_penalty: float = _on_device(0.0, -2, 2, SamplerTier.FULL)
    frequency_penalty: float = _on_device(0.0, -2, 2, SamplerTier.FULL)
    repetition_penalty: float = _on_device(1.0, 1e-6, 1e6, SamplerTier.FULL)
    logit_bias: Mapping[int, float] | None = None
    top_p: float = _on_device(1.0, math.ulp(0), 1, SamplerTier.FILTERED)
    top_k: int = _on_device(0, -1, 2**31 - 1, SamplerTier.FILTERED, off=(0, -1))
    min_p: float = _on_device(0.0, 0, 1, SamplerTier.FILTERED)
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = _on_device(0, 0, 2**31 - 1, SamplerTier.FULL)
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        for name, parameter in DEVICE_PARAMETERS.items():
            if parameter.kind is int:
                check_integer(name, getattr(self, name), int(parameter.least), int(parameter.most))
            else:
                check_number(name, getattr(self, name), parameter.least, parameter.most)

        check_integer("n", self.n, 1, MAX_CHOICES)
        if self.seed is not None:
            check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_tokens is not None:
            check_integer("max_tokens", self.max_tokens, 1)
            if self.min_tokens > self.max_tokens:
                raise ValueError(f"min_tokens must be at most max_tokens ({self.max_tokens}), not {self.min_tokens}")
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, 0, MAX_LOGPROBS)
        if self.prompt_logprobs is not None:
            check_integer("prompt_logprobs", self.prompt_logprobs, 0, MAX_LOGPROBS)

        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())
        if not all(isinstance(text, str) and text for text in stop):
            raise ValueError(f"stop must be strings that are not empty, not {self.stop!r:.80}")
        if stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True")
        object.__setattr__(self, "stop", stop)

        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        for token in self.stop_token_ids or ():
            check_integer("a stop token id", token, 0)

        if self.logit_bias is not None:
            object.__setattr__(self, "logit_bias", _checked_biases(self.logit_bias) or None)

        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise ValueError(f"structured_outputs must be StructuredOutputsParams, not {self.structured_outputs!r:.80}")
        if self.structured_outputs and self.min_tokens:
            raise ValueError(
                "min_tokens cannot go with structured output, strict tools or a tool_choice: "
                "the grammar decides where the completion may end"
            )

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def _checked_biases(given: object) -> dict[int, float]:
    """Return the biases by token id. An id may come as a string, since JSON has no other keys."""
    if not isinstance(given, Mapping) or len(given) > MAX_BIASES:
        raise ValueError(f"logit_bias must map at most {MAX_BIASES} token ids to numbers, not {given!r:.80}")

    biases = {}
    for key, bias in given.items():
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 10 else key
        check_integer("a token id of logit_bias", token, 0)
        check_number("a value of logit_bias", bias, -_LARGEST_BIAS, _LARGEST_BIAS)
        biases[int(token)] = float(bias)
    return biases


DEVICE_PARAMETERS: dict[str, DeviceParameter] = {
    field.name: DeviceParameter(int if field.type is int else float, **field.metadata)
    for field in dataclasses.fields(SamplingParams)
    if field.metadata
}


class SamplerVariant(NamedTuple):
    """What a sampler is compiled for."""

    tier: SamplerTier = SamplerTier.GREEDY
    logprobs: bool = False

    @classmethod
    def of(cls, params: SamplingParams) -> "SamplerVariant":
        tiers = {
            parameter.tier
            for name, parameter in DEVICE_PARAMETERS.items()
            if getattr(params, name) not in parameter.off
        }
        if params.logit_bias or params.structured_outputs:
            tiers.add(SamplerTier.FULL)
        if params.temperature < GREEDY_BELOW:  # No filter changes the likeliest token.
            tiers -= {SamplerTier.PLAIN, SamplerTier.FILTERED}
        return cls(max(tiers, default=SamplerTier.GREEDY), params.logprobs is not None)

    @classmethod
    def covering(cls, variants: Sequence["SamplerVariant"]) -> "SamplerVariant":
        """Return the cheapest variant that can do the work of them all."""
        tier = max((variant.tier for variant in variants), default=SamplerTier.GREEDY)
        return cls(tier, any(variant.logprobs for variant in variants))

    def covers(self, other: "SamplerVariant") -> bool:
        return self.tier >= other.tier and self.logprobs >= other.logprobs
