"""The forms in which a prompt can be given, and their checks."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_moe.config import ModelConfig
from jax_moe.text.chat import ChatRequest, read_messages, read_tools
from jax_moe.text.template import TemplateFormat
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.validation import is_integer

logger = logging.getLogger(__name__)

FORMS = ("prompt", "prompt_token_ids", "messages")
MAX_CHARACTERS = 8 << 20  # Several times what the longest context holds; tokenising more would only waste time.
_COUNTED_AT_ONCE = 1 << 17  # Characters.
_COUNTING_SLACK = 1.05  # A text in pieces can have a few more tokens than the whole.


class PromptTooLongError(ValueError):
    pass


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]


def check_form(fields: Mapping[str, Any]) -> None:
    """What can be checked without a checkpoint."""
    if sum(form in fields for form in FORMS) != 1:
        raise ValueError(f"give exactly one of {', '.join(FORMS)}")

    characters = 0
    if "messages" in fields:
        characters = sum(len(message.content) for message in read_messages(fields["messages"]))
    elif "prompt" in fields:
        _check_text(fields["prompt"])
        characters = len(fields["prompt"])
    else:
        _check_integers(fields["prompt_token_ids"])

    if characters > MAX_CHARACTERS:
        raise ValueError(f"the prompt has {characters} characters, more than the limit of {MAX_CHARACTERS}")


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise ValueError(f"prompt must be a string, not {type(text).__name__}")
    if not text:
        raise ValueError("the prompt is empty")


def _check_integers(ids: object) -> None:
    # The test of the type alone is far quicker, and settles nearly every token.
    if not isinstance(ids, list | tuple) or not all(type(token) is int or is_integer(token) for token in ids):
        raise ValueError("prompt_token_ids must be a list of integers")
    if not ids:
        raise ValueError("the prompt is empty")


def check_token_ids(ids: Sequence[int], config: ModelConfig, context: int | None = None) -> None:
    """`context` is an engine's, which can be shorter than the model's."""
    if not ids:
        raise ValueError("the prompt is empty")

    context = context or config.context_length
    if len(ids) >= context:
        limit = f"{context} that max_model_len and the KV cache allow" if context < config.context_length else context
        raise PromptTooLongError(f"the prompt has {len(ids)} tokens, which leaves no room in the context of {limit}")

    for token in (min(ids), max(ids)):
        if not 0 <= token < config.vocab_size:
            raise ValueError(f"token id {token} is outside the vocabulary of {config.vocab_size}")


def refuse_far_too_long(text: str, tokenizer: Tokenizer, context: int) -> None:
    """Without tokenising all of it. A text that is only a little too long passes, and `check_token_ids` refuses it."""
    count = 0
    for start in range(0, len(text) - _COUNTED_AT_ONCE, _COUNTED_AT_ONCE):
        count += len(tokenizer.encode(text[start : start + _COUNTED_AT_ONCE], whole_prompt=False))
        if count > _COUNTING_SLACK * context:
            raise PromptTooLongError(f"the prompt has more than {context} tokens, and so does not fit the context")


@functools.lru_cache(maxsize=8)
def _template_format(tokenizer: Tokenizer) -> TemplateFormat:
    return TemplateFormat(tokenizer)


def encode(fields: Mapping[str, Any], tokenizer: Tokenizer, tools: object = None, **template_variables: Any) -> Prompt:
    check_form(fields)

    if "messages" in fields:
        messages = read_messages(fields["messages"])
        request = ChatRequest(messages, read_tools(tools), template_variables=template_variables)
        ids = _template_format(tokenizer).render(request)
        return Prompt(tokenizer.decode(ids, skip_special_tokens=False), ids)

    if "prompt_token_ids" in fields:
        return Prompt(None, [int(token) for token in fields["prompt_token_ids"]])

    text = fields["prompt"]
    if control := tokenizer.control_pattern.search(text):
        logger.warning("%s in a prompt is plain text; for control tokens use messages or prompt_token_ids", control[0])
    return Prompt(text, tokenizer.encode(text, whole_prompt=True))
