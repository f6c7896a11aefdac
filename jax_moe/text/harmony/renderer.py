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

from jax_moe.text.chat import EFFORTS, AnswerFormat, ChatRequest, Message, Tool
from jax_moe.text.harmony.names import builtin_tools, checked_name
from jax_moe.text.harmony.schemas import SchemaSimplifier
from jax_moe.text.harmony.tokens import END, FIRST_CONTROL, START
from jax_moe.text.tokenizer import Tokenizer

_VOCABULARY_FOLDER = "TIKTOKEN_ENCODINGS_BASE"
_ENVIRONMENT_LOCK = threading.Lock()
_INSTRUCTING_ROLES = ("system", "developer")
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
        return ids if request.begins_reply else _without_new_reply(ids, request)


def _without_new_reply(ids: list[int], request: ChatRequest) -> list[int]:
    last_start = len(ids) - 1 - ids[::-1].index(START)
    ids = ids[:last_start]
    if not request.continue_final_message:
        return ids

    if request.messages[-1].role != "assistant" or ids[-1] != END:
        raise ValueError("continue_final_message needs a last message from the assistant, with no tool call")
    return ids[:-1]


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

    yield _system_message(request, placeholders)
    formats = _response_formats(request.answer_format)
    if instructions or request.offered_tools:
        developer = _developer_message(instructions, request.offered_tools, placeholders)
        yield developer.adding_content(placeholders.add(f"\n\n{formats}")) if formats else developer
    elif formats:
        yield library.Message.from_role_and_content(Role.DEVELOPER, placeholders.add(formats))
    yield from _turns(request, len(instructions), placeholders)


def _system_message(request: ChatRequest, placeholders: _Placeholders) -> library.Message:
    effort = request.effort or "medium"
    if effort not in EFFORTS:
        raise ValueError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.80}")
    content = SystemContent(
        reasoning_effort=library.ReasoningEffort(effort.title()), conversation_start_date=str(date.today())
    )

    if "model_identity" in request.template_variables:
        content = content.with_model_identity(placeholders.add(str(request.template_variables["model_identity"])))
    if "browser" in builtin_tools(request):
        content = content.with_browser_tool()
    if "python" in builtin_tools(request):
        content = content.with_python_tool()
    return library.Message.from_role_and_content(Role.SYSTEM, content)


def _developer_message(
    instructions: Sequence[Message], tools: Sequence[Tool], placeholders: _Placeholders
) -> library.Message:
    content = DeveloperContent()
    if instructions:
        text = "\n\n".join(message.content for message in instructions)
        content = content.with_instructions(placeholders.add(text))
    if tools:
        simplifier = SchemaSimplifier()
        content = content.with_function_tools([_tool_description(tool, simplifier) for tool in tools])
    return library.Message.from_role_and_content(Role.DEVELOPER, content)


def _response_formats(answer_format: AnswerFormat | None) -> str:
    """The section that ends the developer's message. The library has no field for it."""
    if answer_format is None or answer_format.structured.schema is None:
        return ""

    name = " ".join(answer_format.name.split())
    comments = "".join(f"// {line}\n" for line in (answer_format.description or "").splitlines())
    schema = json.dumps(answer_format.structured.schema, ensure_ascii=False, separators=(",", ":"))
    return f"# Response Formats\n\n## {name}\n\n{comments}{schema}"


def _tool_description(tool: Tool, simplifier: SchemaSimplifier) -> ToolDescription:
    parameters = None if tool.parameters is None else simplifier.simplify(tool.parameters)
    definition = json.dumps([tool.description, parameters], ensure_ascii=False)
    if max(map(len, _WORD.findall(definition))) > _MAX_TOOL_WORD:
        raise ValueError(f"a tool's definition has a word of more than {_MAX_TOOL_WORD} characters")
    return ToolDescription.new(checked_name(tool.name, "a tool's name"), tool.description or "", parameters)


def _turns(request: ChatRequest, start: int, placeholders: _Placeholders) -> Iterator[library.Message]:
    # The model is trained to see its reasoning only until it has answered.
    finished = request.messages[:-1] if request.continue_final_message else request.messages
    answers = [index for index, each in enumerate(finished) if each.role == "assistant" and not each.tool_calls]
    last_answer = max(answers, default=-1)

    calls = _Calls(builtin_tools(request))
    for index, message in enumerate(request.messages[start:], start):
        text = placeholders.add(message.content)

        if message.role in _INSTRUCTING_ROLES:
            yield _developer_message([message], (), placeholders)

        elif message.role == "user":
            name = checked_name(message.name, "a user's name") if message.name else None
            yield library.Message.from_author_and_content(Author(role=Role.USER, name=name), text)

        elif message.role == "tool":
            recipient = calls.answered_by(message)
            result = library.Message.from_author_and_content(Author.new(Role.TOOL, recipient), text)
            yield result.with_channel(_channel_for(recipient)).with_recipient("assistant")

        else:
            if message.reasoning and index > last_answer:
                yield _assistant_message(placeholders.add(message.reasoning), "analysis")
            if not message.tool_calls:
                yield _assistant_message(text, "final")
            elif message.content:
                yield _assistant_message(text, "commentary")
            for call, recipient in zip(message.tool_calls, calls.made_by(message), strict=True):
                yield _call_message(placeholders.add(call.function.arguments), recipient)


class _Calls:
    """Tells which tool a result comes from."""

    def __init__(self, builtin_tools: Sequence[str]) -> None:
        self._builtin_tools = builtin_tools
        self._recipients: dict[str, str] = {}  # By the id of the call.
        self._unanswered: list[str] = []  # Recipients of the latest message's calls.

    def made_by(self, message: Message) -> list[str]:
        """The recipient of each of its calls."""
        recipients = [self._recipient(call.function.name) for call in message.tool_calls]
        self._recipients.update(zip((call.id for call in message.tool_calls), recipients, strict=True))
        self._unanswered = list(recipients)
        return recipients

    def answered_by(self, result: Message) -> str:
        """Conversations in the form of `transformers` have no ids. Their results go by name, or else by order."""
        if result.tool_call_id:
            recipient = self._recipients.get(result.tool_call_id)
        elif result.name and self._recipient(result.name) in self._unanswered:
            recipient = self._recipient(result.name)
        else:
            recipient = next(iter(self._unanswered), None)

        if recipient is None:
            raise ValueError(f"no earlier tool call has the id {result.tool_call_id!r:.80}")
        if recipient in self._unanswered:
            self._unanswered.remove(recipient)
        return recipient

    def _recipient(self, name: str) -> str:
        checked_name(name, "a tool call's name")
        return name if name.partition(".")[0] in self._builtin_tools else f"functions.{name}"


def _channel_for(recipient: str) -> str:
    return "commentary" if recipient.startswith("functions.") else "analysis"


def _call_message(arguments: str, recipient: str) -> library.Message:
    message = _assistant_message(arguments, _channel_for(recipient)).with_recipient(recipient)
    return message if recipient == "python" else message.with_content_type("<|constrain|>json")


def _assistant_message(text: str, channel: str) -> library.Message:
    return library.Message.from_role_and_content(Role.ASSISTANT, text).with_channel(channel)
