"""A conversation as GPT-OSS's tokens, through `openai-harmony`."""

import base64
import itertools
import json
import os
import re
import secrets
import tempfile
import threading
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

import openai_harmony as library
from openai_harmony import Author, DeveloperContent, Role, SystemContent, ToolDescription

from jax_moe.text.chat import ChatRequest, Message, Tool
from jax_moe.text.harmony.tokens import FIRST_CONTROL
from jax_moe.text.tokenizer import Tokenizer

_VOCABULARY_FOLDER = "TIKTOKEN_ENCODINGS_BASE"
_ENVIRONMENT_LOCK = threading.Lock()
_INSTRUCTING_ROLES = ("system", "developer")
_NAME = re.compile(r"[\w.-]{1,128}")
_WORD = re.compile(r"\S+|\s+")
_MAX_TOOL_WORD = 10_000  # The library's tokenizer takes time in the square of a word's length.


class Renderer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        try:
            with _ENVIRONMENT_LOCK:
                self._encoding = _load_encoding(tokenizer)
        except library.HarmonyError as error:
            raise ValueError(
                f"harmony cannot take its vocabulary from {tokenizer.folder} ({error}): "
                f"set {_VOCABULARY_FOLDER} to a folder that holds o200k_base.tiktoken"
            ) from None

    def render(self, request: ChatRequest) -> list[int]:
        placeholders = _Placeholders()
        conversation = library.Conversation.from_messages(list(_messages(request, placeholders)))

        keep_reasoning = library.RenderConversationConfig(auto_drop_analysis=False)
        rendered = self._encoding.render_conversation_for_completion(conversation, Role.ASSISTANT, keep_reasoning)

        ids: list[int] = []
        for is_control, run in itertools.groupby(rendered, lambda token: token >= FIRST_CONTROL):
            if is_control:
                ids += run
            else:
                text = placeholders.fill(self._encoding.decode(list(run)))
                ids += self._tokenizer.encode(text, whole_prompt=False)
        return ids


def _load_encoding(tokenizer: Tokenizer) -> library.HarmonyEncoding:
    """The library would download its vocabulary. The checkpoint holds the same one, so it is handed that.

    It takes a vocabulary through the environment alone, so the variable is set for as long as it loads.
    """
    if _VOCABULARY_FOLDER in os.environ:
        return library.load_harmony_encoding("HarmonyGptOss")

    lines = [b"%b %d\n" % (base64.b64encode(tokenizer.token_bytes(token)), token) for token in range(FIRST_CONTROL)]
    with tempfile.TemporaryDirectory(prefix="jax-moe-") as folder:
        (Path(folder) / "o200k_base.tiktoken").write_bytes(b"".join(lines))
        os.environ[_VOCABULARY_FOLDER] = folder
        try:
            return library.load_harmony_encoding("HarmonyGptOss")
        finally:
            del os.environ[_VOCABULARY_FOLDER]


class _Placeholders:
    """The library sees a placeholder for each text, and our tokenizer encodes the text itself.

    Ours takes linear time, and lets other threads run.
    """

    def __init__(self) -> None:
        self._mark = secrets.token_hex(16)
        self._texts: list[str] = []

    def add(self, text: str) -> str:
        self._texts.append(text)
        return f"{self._mark}{len(self._texts) - 1}{self._mark}"

    def fill(self, rendered: str) -> str:
        return re.sub(rf"{self._mark}(\d+){self._mark}", lambda found: self._texts[int(found[1])], rendered)


def _messages(request: ChatRequest, placeholders: _Placeholders) -> Iterator[library.Message]:
    instructions = list(itertools.takewhile(lambda message: message.role in _INSTRUCTING_ROLES, request.messages))

    yield _system_message(request)
    if instructions or request.offered_tools:
        yield _developer_message(instructions, request.offered_tools, placeholders)
    yield from _turns(request.messages[len(instructions) :], placeholders)


def _system_message(request: ChatRequest) -> library.Message:
    effort = library.ReasoningEffort((request.effort or "medium").title())
    content = SystemContent(reasoning_effort=effort, conversation_start_date=str(date.today()))
    return library.Message.from_role_and_content(Role.SYSTEM, content)


def _developer_message(
    instructions: Sequence[Message], tools: Sequence[Tool], placeholders: _Placeholders
) -> library.Message:
    content = DeveloperContent()
    if instructions:
        text = "\n\n".join(message.content for message in instructions)
        content = content.with_instructions(placeholders.add(text))
    if tools:
        content = content.with_function_tools([_tool_description(tool) for tool in tools])
    return library.Message.from_role_and_content(Role.DEVELOPER, content)


def _tool_description(tool: Tool) -> ToolDescription:
    definition = json.dumps([tool.description, tool.parameters], ensure_ascii=False)
    if max(map(len, _WORD.findall(definition))) > _MAX_TOOL_WORD:
        raise ValueError(f"a tool's definition has a word of more than {_MAX_TOOL_WORD} characters")
    return ToolDescription.new(_checked_name(tool.name, "a tool's name"), tool.description or "", tool.parameters)


def _turns(messages: Sequence[Message], placeholders: _Placeholders) -> Iterator[library.Message]:
    # The model is trained to see its reasoning only until it has answered.
    answers = [index for index, each in enumerate(messages) if each.role == "assistant" and not each.tool_calls]
    last_answer = max(answers, default=-1)

    recipients: dict[str | None, str] = {}  # Of the calls so far, by their ids.
    for index, message in enumerate(messages):
        text = placeholders.add(message.content)

        if message.role in _INSTRUCTING_ROLES:
            yield _developer_message([message], (), placeholders)

        elif message.role == "user":
            name = _checked_name(message.name, "a user's name") if message.name else None
            yield library.Message.from_author_and_content(Author(role=Role.USER, name=name), text)

        elif message.role == "tool":
            if message.tool_call_id not in recipients:
                raise ValueError(f"no earlier tool call has the id {message.tool_call_id!r:.80}")
            author = Author.new(Role.TOOL, recipients[message.tool_call_id])
            result = library.Message.from_author_and_content(author, text)
            yield result.with_channel("commentary").with_recipient("assistant")

        else:
            if message.reasoning and index > last_answer:
                yield _assistant_message(placeholders.add(message.reasoning), "analysis")
            if not message.tool_calls:
                yield _assistant_message(text, "final")
            elif message.content:
                yield _assistant_message(text, "commentary")
            for call in message.tool_calls:
                recipients[call.id] = "functions." + _checked_name(call.function.name, "a tool call's name")
                arguments = _assistant_message(placeholders.add(call.function.arguments), "commentary")
                yield arguments.with_recipient(recipients[call.id]).with_content_type("<|constrain|>json")


def _assistant_message(text: str, channel: str) -> library.Message:
    return library.Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


def _checked_name(name: str, what: str) -> str:
    """Names stand in a message's header, where other text could pass for a recipient or a channel."""
    if not _NAME.fullmatch(name):
        raise ValueError(f"{what} must be up to 128 letters, digits, '_', '-' and '.', not {name!r:.80}")
    return name
