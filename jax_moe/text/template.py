"""Chat messages to tokens, through the checkpoint's own Jinja template."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jax_moe.text.tokenizer import Tokenizer

_ROLES = ("system", "developer", "user", "assistant", "tool")
_MAX_DEPTH = 64
# Put into users' text wherever a control token could begin, and taken out after the template's own are found. It is
# half of a surrogate pair, so no valid text holds it.
_BREAK = "\udfff"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.lru_cache(maxsize=8)
def _template(tokenizer: Tokenizer) -> jinja2.Template:
    source = (
        tokenizer.files.get("chat_template.jinja")
        or tokenizer.settings("chat_template.json").get("chat_template")
        or tokenizer.settings("tokenizer_config.json").get("chat_template")
    )
    if isinstance(source, list):
        source = next((each.get("template") for each in source if each.get("name") == "default"), None)
    if not isinstance(source, str):
        raise ValueError(f"{tokenizer.folder} has no chat template, so it takes a prompt but no messages")

    # A template comes with the checkpoint, so it must not reach Python. The rest is what `transformers` gives it.
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))
    for name, token in tokenizer.settings("tokenizer_config.json").items():
        if name.endswith("_token") and isinstance(token, str | dict):
            sandbox.globals[name] = token if isinstance(token, str) else token.get("content")
    return sandbox.from_string(source)


def _map_text(change: Callable[[str], str], value: Any, depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise ValueError(f"the messages are nested more than {_MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {_map_text(change, key): _map_text(change, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(change, item, depth + 1) for item in value]
    return change(value) if isinstance(value, str) else value


def check_messages(messages: Any) -> list[dict[str, Any]]:
    """The messages with each content as one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError("messages must be a list of at least one message")
    checked = []
    for number, message in enumerate(messages, 1):
        if not isinstance(message, Mapping) or message.get("role") not in _ROLES:
            raise ValueError(f"message {number} needs a role, one of {', '.join(_ROLES)}")
        content = message.get("content")
        if not isinstance(message.get("tool_calls") or [], list | tuple):
            raise ValueError(f"the tool_calls of message {number} must be a list")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(
            isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
        ):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise ValueError(f"the content of message {number} must be text")
        checked.append({**message, "content": content})
    return checked


def _with_objects(message: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's API has a call's arguments as JSON text. Templates expect an object, and would escape text again."""
    calls = []
    for call in message.get("tool_calls") or ():
        with suppress(TypeError, KeyError, ValueError, RecursionError):
            call = {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
        calls.append(call)
    return message | {"tool_calls": calls} if calls else message


def encode(tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
    """The prompt for the next reply. Only the template's own text can become control tokens."""
    breaks = str.maketrans({spelling[0]: spelling[0] + _BREAK for spelling in tokenizer.control_tokens})

    def protect(text: str) -> str:
        if _BREAK in text:
            raise ValueError("the text has a lone surrogate")
        return text.translate(breaks)

    variables = {
        "add_generation_prompt": True,
        **variables,
        "messages": list(map(_with_objects, check_messages(messages))),
    }
    try:
        rendered = _template(tokenizer).render(_map_text(protect, variables))
    except (jinja2.TemplateError, TypeError) as error:
        raise ValueError(f"the chat template of {tokenizer.folder} failed: {error}") from None

    ids = []
    for index, piece in enumerate(tokenizer.control_pattern.split(rendered)):
        if index % 2:
            ids.append(tokenizer.control_tokens[piece])
        else:
            ids += tokenizer.encode(piece.replace(_BREAK, ""), whole_prompt=False)
    return ids
