"""Chat through the checkpoint's own Jinja template."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jax_moe.sampling_params import SamplingParams
from jax_moe.text.chat import ChatRequest, Message
from jax_moe.text.reply import Reply
from jax_moe.text.tokenizer import Tokenizer

_MAX_DEPTH = 64
# Put into users' text wherever a control token could begin, and taken out after the template's own are found. It is
# half of a surrogate pair, so no valid text holds it.
_BREAK = "\udfff"


class TemplateFormat:
    reasons_and_calls_tools = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def load(self) -> None:
        if self._tokenizer.available:
            self._tokenizer.encode("", whole_prompt=False)

    def render(self, request: ChatRequest) -> list[int]:
        tokenizer = self._tokenizer
        breaks = str.maketrans({spelling[0]: spelling[0] + _BREAK for spelling in tokenizer.control_tokens})

        def protect(text: str) -> str:
            if _BREAK in text:
                raise ValueError("the text has a lone surrogate")
            return text.translate(breaks)

        try:
            rendered = _template(tokenizer).render(_map_text(protect, _variables(request)))
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template of {tokenizer.folder} failed: {error}") from None

        ids = []
        for index, piece in enumerate(tokenizer.control_pattern.split(rendered)):
            if index % 2:
                ids.append(tokenizer.control_tokens[piece])
            else:
                ids += tokenizer.encode(piece.replace(_BREAK, ""), whole_prompt=False)
        return ids

    def parser(self, params: SamplingParams) -> Reply:
        return Reply(self._tokenizer, params.stop or ())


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


def _variables(request: ChatRequest) -> dict[str, object]:
    variables: dict[str, object] = {"add_generation_prompt": True}
    variables["tools"] = [tool.as_given for tool in request.offered_tools] or None
    variables.update(request.template_variables)
    variables["messages"] = list(map(_message_fields, request.messages))
    return variables


def _message_fields(message: Message) -> dict[str, Any]:
    fields: dict[str, Any]
    if message.as_given is None:
        fields = {name: value for name, value in dataclasses.asdict(message).items() if value}
    else:
        fields = dict(message.as_given)

    fields["content"] = message.content
    if message.tool_calls:
        fields["tool_calls"] = list(map(_with_parsed_arguments, fields["tool_calls"]))
    return fields


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's API has a call's arguments as JSON text. Templates expect an object, and would escape text again."""
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        function = {**call["function"], "arguments": json.loads(call["function"]["arguments"])}
        return {**call, "function": function}
    return call
