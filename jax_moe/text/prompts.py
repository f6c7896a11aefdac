"""The forms in which a prompt can be given, and their checks."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax_moe.config import ModelConfig
from jax_moe.text import template
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.validation import is_integer

logger = logging.getLogger(__name__)

FORMS = ("prompt", "prompt_token_ids", "messages")
MAX_CHARACTERS = 8 << 20  # Several times what the longest context holds; tokenising more would only waste time.


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]


def check_form(fields: Mapping[str, Any]) -> None:
    """What can be checked without a checkpoint."""
    if sum(form in fields for form in FORMS) != 1:
        raise ValueError(f"give exactly one of {', '.join(FORMS)}")
    if "messages" in fields:
        characters = sum(len(message["content"]) for message in template.check_messages(fields["messages"]))
    elif "prompt" in fields:
        if not isinstance(fields["prompt"], str):
            raise ValueError(f"prompt must be a string, not {type(fields['prompt']).__name__}")
        if not (characters := len(fields["prompt"])):
            raise ValueError("the prompt is empty")
    else:
        ids, characters = fields["prompt_token_ids"], 0
        if not isinstance(ids, list | tuple) or not all(type(token) is int or is_integer(token) for token in ids):
            raise ValueError("prompt_token_ids must be a list of integers")
        if not ids:
            raise ValueError("the prompt is empty")
    if characters > MAX_CHARACTERS:
        raise ValueError(f"the prompt has {characters} characters, more than the limit of {MAX_CHARACTERS}")


def check_token_ids(ids: Sequence[int], config: ModelConfig) -> None:
    if not ids:
        raise ValueError("the prompt is empty")
    if len(ids) >= config.context_length:
        raise ValueError(
            f"the prompt has {len(ids)} tokens, which leaves no room in the context length of {config.context_length}"
        )
    for token in (min(ids), max(ids)):
        if not 0 <= token < config.vocab_size:
            raise ValueError(f"token id {token} is outside the vocabulary of {config.vocab_size}")


def encode(fields: Mapping[str, Any], tokenizer: Tokenizer, **template_variables: Any) -> Prompt:
    check_form(fields)
    if "messages" in fields:
        ids = template.encode(tokenizer, fields["messages"], **template_variables)
        return Prompt(tokenizer.decode(ids, skip_special_tokens=False), ids)
    if "prompt_token_ids" in fields:
        return Prompt(None, [int(token) for token in fields["prompt_token_ids"]])
    if control := tokenizer.control_pattern.search(fields["prompt"]):
        logger.warning("%s in a prompt is plain text; for control tokens use messages or prompt_token_ids", control[0])
    return Prompt(fields["prompt"], tokenizer.encode(fields["prompt"], whole_prompt=True))
