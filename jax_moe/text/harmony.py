"""Chat messages to GPT-OSS's tokens, through `openai-harmony`."""

import base64
import itertools
import json
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import openai_harmony as library
from openai_harmony import Author, DeveloperContent, Message, Role, SystemContent, ToolDescription

from jax_moe.text import template
from jax_moe.text.reply import FIRST_CONTROL
from jax_moe.text.tokenizer import Tokenizer

EFFORTS = ("low", "medium", "high")
_VOCABULARY_FOLDER = "TIKTOKEN_ENCODINGS_BASE"
_NAME = re.compile(r"[\w.-]{1,128}")
_MAX_TOOL_WORD = 10_000  # The library's tokenizer takes time in the square of a word's length.


def _load(tokenizer: Tokenizer) -> library.HarmonyEncoding:
    """The library would download its vocabulary. The checkpoint holds the same one, so it is handed that."""
    if _VOCABULARY_FOLDER in os.environ:
        return library.load_harmony_encoding("HarmonyGptOss")
    with tempfile.TemporaryDirectory(prefix="jax-moe-") as folder:
        lines = (b"%b %d\n" % (base64.b64encode(tokenizer.token_bytes(i)), i) for i in range(FIRST_CONTROL))
        (Path(folder) / "o200k_base.tiktoken").write_bytes(b"".join(lines))
        os.environ[_VOCABULARY_FOLDER] = folder
        try:
            return library.load_harmony_encoding("HarmonyGptOss")
        finally:
            del os.environ[_VOCABULARY_FOLDER]


def _name(name: Any, what: str) -> str:
    """Names stand in a message's header, where other text could pass for a recipient or a channel."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"{what} must be up to 128 letters, digits, '_', '-' and '.', not {name!r:.80}")
    return name


def _tool(function: Mapping[str, Any]) -> ToolDescription:
    if max(map(len, re.findall(r"\S+|\s+", json.dumps(function, ensure_ascii=False)))) > _MAX_TOOL_WORD:
        raise ValueError(f"a tool's definition has a word of more than {_MAX_TOOL_WORD} characters")
    name = _name(function.get("name"), "a tool's name")
    return ToolDescription.new(name, function.get("description") or "", function.get("parameters"))


def _turns(messages: Sequence[Mapping[str, Any]], hide: Callable[[str], str]) -> Iterator[Message]:
    # The model is trained to see its reasoning only until it has answered.
    answered = max(
        (i for i, m in enumerate(messages) if m["role"] == "assistant" and not m.get("tool_calls")), default=-1
    )
    tool_of: dict[Any, str] = {}
    for index, message in enumerate(messages):
        role, text, calls = message["role"], hide(message["content"]), message.get("tool_calls") or []
        if role in ("system", "developer"):
            yield Message.from_role_and_content(Role.DEVELOPER, DeveloperContent(instructions=text))
        elif role == "user":
            name = message.get("name") and _name(message["name"], "a user's name")
            yield Message.from_author_and_content(Author(role=Role.USER, name=name or None), text)
        elif role == "tool":
            if message.get("tool_call_id") not in tool_of:
                raise ValueError(f"no earlier tool call has the id {message.get('tool_call_id')!r:.80}")
            result = Message.from_author_and_content(Author.new(Role.TOOL, tool_of[message["tool_call_id"]]), text)
            yield result.with_channel("commentary").with_recipient("assistant")
        else:
            if message.get("reasoning") and index > answered:
                yield _said(hide(message["reasoning"]), "analysis")
            if message["content"] or not calls:
                yield _said(text, "commentary" if calls else "final")
            for call in calls:
                tool = tool_of[call["id"]] = "functions." + _name(call["function"]["name"], "a tool call's name")
                said = _said(hide(call["function"]["arguments"]), "commentary")
                yield said.with_recipient(tool).with_content_type("<|constrain|>json")


def _said(text: str, channel: str) -> Message:
    return Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)


class Harmony:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        try:
            self._encoding = _load(tokenizer)
        except library.HarmonyError as error:
            raise ValueError(
                f"harmony cannot take its vocabulary from {tokenizer.folder} ({error}): "
                f"set {_VOCABULARY_FOLDER} to a folder that holds o200k_base.tiktoken"
            ) from None

    def encode(
        self, messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]] = (), effort: str = "medium"
    ) -> list[int]:
        """The prompt for the next reply. `messages` are as in OpenAI's chat API, and `tools` are its functions."""
        # The library sees a mark for each text. Our tokenizer fills them in: it is linear, and lets other threads run.
        mark, texts = secrets.token_hex(16), []

        def hide(text: str) -> str:
            texts.append(text)
            return f"{mark}{len(texts) - 1}{mark}"

        checked = template.check_messages(messages)
        leading = list(itertools.takewhile(lambda each: each["role"] in ("system", "developer"), checked))
        system = SystemContent(reasoning_effort=library.ReasoningEffort(effort.title()))
        opening = [Message.from_role_and_content(Role.SYSTEM, system.with_conversation_start_date(str(date.today())))]
        if leading or tools:
            developer = DeveloperContent(
                instructions=hide("\n\n".join(m["content"] for m in leading)) if leading else None
            )
            developer = developer.with_function_tools(list(map(_tool, tools))) if tools else developer
            opening.append(Message.from_role_and_content(Role.DEVELOPER, developer))
        conversation = library.Conversation.from_messages([*opening, *_turns(checked[len(leading) :], hide)])
        keep_all = library.RenderConversationConfig(auto_drop_analysis=False)
        rendered = self._encoding.render_conversation_for_completion(conversation, Role.ASSISTANT, keep_all)

        ids: list[int] = []
        for control, run in itertools.groupby(rendered, lambda token: token >= FIRST_CONTROL):
            if control:
                ids += run
                continue
            text = re.sub(rf"{mark}(\d+){mark}", lambda found: texts[int(found[1])], self._encoding.decode(list(run)))
            ids += self._tokenizer.encode(text, whole_prompt=False)
        return ids
