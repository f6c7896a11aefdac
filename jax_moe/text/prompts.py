"""The forms in which a prompt can be given, and their checks."""

from collections.abc import Mapping, Sequence

from jax_moe.config import ModelConfig
from jax_moe.text.chat import ChatRequest
from jax_moe.text.openai_chat import read_messages, read_tools
from jax_moe.textfile import JsonValue
from jax_moe.validation import is_integer

FORMS = ("prompt", "prompt_token_ids", "messages")
CHAT_FIELDS = ("tools", "reasoning_effort")  # These can stand only beside messages.
FIELDS = (*FORMS, *CHAT_FIELDS, "cache_salt")
MAX_CHARACTERS = 8 << 20  # Several times what the longest context holds; tokenising more would only waste time.
MAX_TOOL_CHARACTERS = 750_000  # Of the tools' definitions. Real ones would overfill the longest context.
MAX_ITEMS = 16_384  # Messages, calls and tools together. Each takes time to render, even if it is empty.


class PromptTooLongError(ValueError):
    pass


def check_form(fields: Mapping[str, JsonValue]) -> None:
    """Check all of a prompt that can be checked without a checkpoint."""
    if sum(form in fields for form in FORMS) != 1:
        raise ValueError(f"give exactly one of {', '.join(FORMS)}")

    for name in CHAT_FIELDS:
        if name in fields and "messages" not in fields:
            raise ValueError(f"{name} needs messages")

    salt = fields.get("cache_salt")
    if salt is not None and not (isinstance(salt, str) and salt):
        raise ValueError("cache_salt must be a string that is not empty")

    if "messages" in fields:
        if isinstance(fields["messages"], list | tuple):  # Before they are read, which takes time too.
            _check_items(len(fields["messages"]))
        checked_text(ChatRequest(read_messages(fields["messages"]), read_tools(fields.get("tools"))))
    elif "prompt" in fields:
        if not isinstance(text := fields["prompt"], str):
            raise ValueError(f"prompt must be a string, not {type(text).__name__}")
        _check_not_empty(text)
        _check_characters("the prompt has", len(text), MAX_CHARACTERS)
    else:
        if not is_integer_list(fields["prompt_token_ids"]):
            raise ValueError("prompt_token_ids must be a list of integers")
        _check_not_empty(fields["prompt_token_ids"])


def checked_text(request: ChatRequest) -> str:
    """Refuse a conversation that is too large to render. Return the text that any prompt for it will hold."""
    calls = [call for message in request.messages for call in message.tool_calls]
    _check_items(len(request.messages) + len(calls) + len(request.tools))

    tools = [f"{tool.description} {tool.parameters}" for tool in request.offered_tools]
    _check_characters("the tools have", sum(map(len, tools)), MAX_TOOL_CHARACTERS)

    texts = [*(message.content for message in request.messages), *(call.function.arguments for call in calls), *tools]
    reasoning = sum(len(message.reasoning) for message in request.messages)  # The prompt may leave it out.
    _check_characters("the prompt has", sum(map(len, texts)) + reasoning, MAX_CHARACTERS)
    return "\n".join(texts)


def _check_items(count: int) -> None:
    if count > MAX_ITEMS:
        raise PromptTooLongError(
            f"the conversation has {count} messages, calls and tools, more than the limit of {MAX_ITEMS}"
        )


def _check_characters(subject: str, count: int, limit: int) -> None:
    if count > limit:
        raise PromptTooLongError(f"{subject} {count} characters, more than the limit of {limit}")


def _check_not_empty(prompt: Sequence[object]) -> None:
    if not prompt:
        raise ValueError("the prompt is empty")


def is_integer_list(ids: object) -> bool:
    # Testing only the types is far quicker, and settles nearly every list.
    return isinstance(ids, list | tuple) and (set(map(type, ids)) == {int} or all(map(is_integer, ids)))


def check_token_ids(ids: Sequence[int], config: ModelConfig, context: int | None = None) -> None:
    """Refuse ids that the model cannot take. `context` is an engine's, which can be shorter than the model's."""
    _check_not_empty(ids)

    context = context or config.context_length
    if len(ids) >= context:
        limit = f"{context} that max_model_len and the KV cache allow" if context < config.context_length else context
        raise PromptTooLongError(f"the prompt has {len(ids)} tokens, which leaves no room in the context of {limit}")

    for token in (min(ids), max(ids)):
        if not 0 <= token < config.vocab_size:
            raise ValueError(f"token id {token} is outside the vocabulary of {config.vocab_size}")
