"""A Jinja template as a `ChatFormat`."""

import dataclasses
import functools
import json
import secrets
from contextlib import suppress

from jax_moe.outputs import ToolCall
from jax_moe.sampling_params import SamplingParams, StructuredOutputsParams
from jax_moe.text.chat import ChatFormat, ChatRequest, Message, Tool
from jax_moe.text.reply import Reply
from jax_moe.text.template.compiled import CompiledTemplate, Rendered
from jax_moe.text.tokenizer import TOOL_TEMPLATE_FILE, Tokenizer
from jax_moe.textfile import JsonObject, JsonValue


class TemplateFormat(ChatFormat):
    """Chats through the checkpoint's templates, or through a given `source`. A reply is all content."""

    reasons_and_calls_tools = False

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._given_source = source
        self._compiled: dict[str, CompiledTemplate] = {}  # By source.

    @functools.cached_property
    def _sources(self) -> dict[str, str]:
        return {"default": self._given_source} if self._given_source else _checkpoint_templates(self._tokenizer)

    def load(self) -> None:
        if self._tokenizer.available:
            self._tokenizer.encode("")

    def render(self, request: ChatRequest) -> list[int]:
        self._tokenizer.require()
        rendered = self._continued(request) if request.continue_final_message else self._rendered(request)
        return self._tokenizer.encode_with_control_tokens(rendered.text, rendered.control_tokens)

    def grammar(self, request: ChatRequest) -> StructuredOutputsParams | None:
        if request.tool_choice.mode == "required" or request.tool_choice.names is not None:
            raise ValueError("a tool_choice other than auto and none needs GPT-OSS's harmony format")
        if any(tool.strict for tool in request.offered_tools):
            raise ValueError("a strict tool needs GPT-OSS's harmony format: leave out strict, or ask for a JSON schema")
        return request.answer_format.structured if request.answer_format else None

    def parser(self, request: ChatRequest, params: SamplingParams) -> Reply:
        return Reply(self._tokenizer, params)

    def _rendered(self, request: ChatRequest) -> Rendered:
        tokenizer = self._tokenizer
        source = self._source_for(request)
        try:
            if source not in self._compiled:
                self._compiled[source] = CompiledTemplate(source, _special_tokens(tokenizer), tokenizer)
            return self._compiled[source].render(_variables(request))
        except Exception as error:  # A template is a program, and can raise anything.
            name = "the given chat template" if self._given_source else f"the chat template of {tokenizer.folder}"
            raise ValueError(f"{name} failed: {error}") from None

    def _continued(self, request: ChatRequest) -> Rendered:
        """Render up to the end of the last message's content, which is found by a random mark appended to it."""
        mark = secrets.token_hex(16)
        *earlier, last = request.messages
        last = dataclasses.replace(last, content=f"{last.content}{mark} ")
        rendered = self._rendered(dataclasses.replace(request, messages=[*earlier, last]))

        text, found, after = rendered.text.rpartition(mark)
        if not found:
            raise ValueError("continue_final_message needs a chat template that shows the last message")
        if not after.startswith(" "):  # The template trims its messages.
            text = text.rstrip()
        return Rendered(text, [spelling for spelling in rendered.control_tokens if spelling.end <= len(text)])

    def _source_for(self, request: ChatRequest) -> str:
        if request.offered_tools and "tool_use" in self._sources:
            return self._sources["tool_use"]
        if "default" not in self._sources:
            raise ValueError(f"{self._tokenizer.folder} has no chat template, so it takes a prompt but no messages")
        return self._sources["default"]


def _checkpoint_templates(tokenizer: Tokenizer) -> dict[str, str]:
    """Return the checkpoint's templates by name. Files of their own replace what the tokenizer's config holds."""
    files = {"default": "chat_template.jinja", "tool_use": TOOL_TEMPLATE_FILE}
    if sources := {name: tokenizer.files[file] for name, file in files.items() if file in tokenizer.files}:
        return sources

    stored = tokenizer.settings("tokenizer_config.json").get("chat_template")
    stored = stored or tokenizer.settings("chat_template.json").get("chat_template")
    if isinstance(stored, str):
        return {"default": stored}

    for entry in stored if isinstance(stored, list) else ():
        if isinstance(entry, dict) and isinstance(entry.get("template"), str):
            sources[str(entry.get("name"))] = entry["template"]
    return sources


def _special_tokens(tokenizer: Tokenizer) -> dict[str, str]:
    """Return `bos_token` and the like, which a template gets as variables."""
    settings = tokenizer.settings("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # Only then does `transformers` read the older file.
        settings |= tokenizer.settings("special_tokens_map.json")
    if isinstance(settings.get("extra_special_tokens"), dict):
        settings |= settings["extra_special_tokens"]

    tokens = {}
    for name, token in settings.items():
        spelling = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(spelling, str):
            tokens[name] = spelling
    return tokens


def _variables(request: ChatRequest) -> dict[str, object]:
    return {
        "add_generation_prompt": request.begins_reply,
        "tools": list(map(_tool_fields, request.offered_tools)) or None,
        "documents": None,
        **({"reasoning_effort": request.effort} if request.effort else {}),
        **request.template_variables,
        "messages": list(map(_message_fields, request.messages)),
    }


def _tool_fields(tool: Tool) -> object:
    if tool.as_given is not None:
        return tool.as_given
    function = {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters or {}}
    return {"type": "function", "function": function}


def _message_fields(message: Message) -> JsonObject:
    fields: JsonObject
    if message.as_given is None:
        fields = message.fields()
    else:
        fields = {name: value for name, value in message.as_given.items() if value is not None}

    fields["content"] = message.content
    if message.reasoning:
        fields["reasoning_content"] = message.reasoning
        fields["thinking"] = message.reasoning
    if message.tool_calls:
        fields["tool_calls"] = list(map(_with_parsed_arguments, fields["tool_calls"]))
    else:  # Templates take a message that has the field for a call, even if the list is empty.
        fields.pop("tool_calls", None)
    return fields


def _with_parsed_arguments(call: JsonValue) -> JsonValue:
    """Parse a call's arguments, which OpenAI's API gives as JSON text. Templates would escape text again."""
    if isinstance(call, ToolCall):
        call = dataclasses.asdict(call)
    with suppress(TypeError, KeyError, ValueError, RecursionError):
        function = {**call["function"], "arguments": json.loads(call["function"]["arguments"])}
        return {**call, "function": function}
    return call
