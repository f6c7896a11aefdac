"""A conversation as GPT-OSS's tokens, through `openai-harmony`."""

import base64
import functools
import itertools
import json
import os
import re
import tempfile
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import NamedTuple

import openai_harmony as library
from openai_harmony import Author, DeveloperContent, Role, SystemContent, ToolDescription

from jax_moe.text.chat import EFFORTS, AnswerFormat, ChatRequest, Message, Tool
from jax_moe.text.harmony.header import builtin_tools, checked_name
from jax_moe.text.harmony.placeholders import Placeholders
from jax_moe.text.harmony.schemas import SchemaSimplifier
from jax_moe.text.harmony.tokens import END, FIRST_CONTROL, MESSAGE, assistant_opening
from jax_moe.text.records import FieldError
from jax_moe.text.tokenizer import Tokenizer

_VOCABULARY_FOLDER = "TIKTOKEN_ENCODINGS_BASE"
_ENVIRONMENT_LOCK = threading.Lock()
_INSTRUCTING_ROLES = ("system", "developer")
_TEMPLATE_VARIABLES = ("model_identity", "builtin_tools", "strftime_now")  # As in the published template.
_LINE_END = re.compile(r"\r?\n")


class _Header(NamedTuple):
    role: Role
    name: str | None = None
    channel: str | None = None
    recipient: str | None = None
    content_type: str | None = None


class _Frame(NamedTuple):
    """What the library writes around the text of a message."""

    header_ids: list[int]
    heading: str  # The beginning of the body.
    end_id: int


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
        instructions = list(itertools.takewhile(lambda message: message.role in _INSTRUCTING_ROLES, request.messages))
        ids = self._opening(request, instructions)

        # One call of the library for all the turns would hold the GIL for seconds, if there were thousands.
        frame_for = functools.cache(self._frame)
        for header, text in _turns(request, len(instructions)):
            frame = frame_for(header)
            ids += [*frame.header_ids, *self._tokenizer.encode(frame.heading + text), frame.end_id]

        if request.begins_reply:
            return ids + assistant_opening(self._tokenizer)
        if not request.continue_final_message:
            return ids
        if request.messages[-1].role != "assistant" or ids[-1] != END:
            raise ValueError("continue_final_message needs a last message from the assistant, with no tool call")
        return ids[:-1]

    def _opening(self, request: ChatRequest, instructions: Sequence[Message]) -> list[int]:
        """Render the system's message and the developer's."""
        placeholders = Placeholders()
        conversation = library.Conversation.from_messages(list(_opening_messages(request, instructions, placeholders)))
        rendered = self._encoding.render_conversation(conversation)

        ids: list[int] = []
        for is_control, run in itertools.groupby(rendered, lambda token: token >= FIRST_CONTROL):
            tokens = list(run)
            ids += tokens if is_control else self._tokenizer.encode(placeholders.fill(self._encoding.decode(tokens)))
        return ids

    def _frame(self, header: _Header) -> _Frame:
        is_instruction = header.role == Role.DEVELOPER
        message = library.Message(
            author=Author(role=header.role, name=header.name),
            content=[DeveloperContent().with_instructions("") if is_instruction else library.TextContent(text="")],
            channel=header.channel,
            recipient=header.recipient,
            content_type=header.content_type,
        )
        ids = self._encoding.render(message)
        body = ids.index(MESSAGE) + 1
        return _Frame(ids[:body], self._encoding.decode(ids[body:-1]), ids[-1])


def _load_encoding(tokenizer: Tokenizer) -> library.HarmonyEncoding:
    """Load the library's encoding from the checkpoint's vocabulary, which the library would otherwise download.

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


def _opening_messages(
    request: ChatRequest, instructions: Sequence[Message], placeholders: Placeholders
) -> Iterator[library.Message]:
    yield _system_message(request, placeholders)
    formats = _response_formats(request.answer_format)
    if instructions or request.offered_tools:
        developer = _developer_message(instructions, request.offered_tools, placeholders)
        yield developer.adding_content(placeholders.add(f"\n\n{formats}")) if formats else developer
    elif formats:
        yield library.Message.from_role_and_content(Role.DEVELOPER, placeholders.add(formats))


def _system_message(request: ChatRequest, placeholders: Placeholders) -> library.Message:
    if unknown := request.template_variables.keys() - _TEMPLATE_VARIABLES:
        raise FieldError("chat_template_kwargs", f"has {min(unknown)!r:.80}, which harmony lacks: leave it out")

    effort = request.effort or "medium"
    if effort not in EFFORTS:
        raise ValueError(f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.80}")

    strftime_now = request.template_variables.get("strftime_now", date.today().strftime)
    if not callable(strftime_now):
        raise ValueError("strftime_now must be a function, such as the strftime of a date")
    content = SystemContent(
        reasoning_effort=library.ReasoningEffort(effort.title()), conversation_start_date=strftime_now("%Y-%m-%d")
    )

    if "model_identity" in request.template_variables:
        content = content.with_model_identity(placeholders.add(str(request.template_variables["model_identity"])))
    if "browser" in builtin_tools(request):
        content = content.with_browser_tool()
    if "python" in builtin_tools(request):
        content = content.with_python_tool()
    return library.Message.from_role_and_content(Role.SYSTEM, content)


def _developer_message(
    instructions: Sequence[Message], tools: Sequence[Tool], placeholders: Placeholders
) -> library.Message:
    content = DeveloperContent()
    if instructions:
        text = "\n\n".join(message.content for message in instructions)
        content = content.with_instructions(placeholders.add(text))
    if tools:
        simplifier = SchemaSimplifier()
        content = content.with_function_tools([_tool_description(tool, simplifier, placeholders) for tool in tools])
    return library.Message.from_role_and_content(Role.DEVELOPER, content)


def _response_formats(answer_format: AnswerFormat | None) -> str:
    """Return the section that ends the developer's message. The library has no field for it."""
    if answer_format is None or answer_format.structured.schema is None:
        return ""

    name = " ".join(answer_format.name.split())
    comments = "".join(f"// {line}\n" for line in (answer_format.description or "").splitlines())
    schema = json.dumps(answer_format.structured.schema, ensure_ascii=False, separators=(",", ":"))
    return f"# Response Formats\n\n## {name}\n\n{comments}{schema}"


def _tool_description(tool: Tool, simplifier: SchemaSimplifier, placeholders: Placeholders) -> ToolDescription:
    name = checked_name(tool.name, "a tool's name")
    tool.check_parameters()
    parameters = None if tool.parameters is None else placeholders.add_schema(simplifier.simplify(tool.parameters))

    # The library makes a comment of each line, but cannot see the lines behind a placeholder.
    description = tool.description or ""
    lines = _LINE_END.split(description)
    comment = "\n// ".join(lines if lines[-1] else lines[:-1])
    simplifier.count(len(comment))
    shown = placeholders.add(comment)
    return ToolDescription.new(name, description if shown == comment else shown, parameters)


def _turns(request: ChatRequest, start: int) -> Iterator[tuple[_Header, str]]:
    """Yield the header and the text of each of harmony's messages, from the conversation's message `start` on."""
    # The model is trained to see its reasoning only until it has answered.
    finished = request.messages[:-1] if request.continue_final_message else request.messages
    answers = [index for index, each in enumerate(finished) if each.is_answer]
    last_answer = max(answers, default=-1)

    calls = _Calls(builtin_tools(request))
    for index, message in enumerate(request.messages[start:], start):
        if message.role in _INSTRUCTING_ROLES:
            yield _Header(Role.DEVELOPER), message.content

        elif message.role == "user":
            name = checked_name(message.name, "a user's name") if message.name else None
            yield _Header(Role.USER, name), message.content

        elif message.role == "tool":
            tool = calls.answered_by(message)
            yield _Header(Role.TOOL, tool, _channel_for(tool), recipient="assistant"), message.content

        else:
            if message.reasoning and index > last_answer:
                yield _Header(Role.ASSISTANT, channel="analysis"), message.reasoning
            if message.is_answer:
                yield _Header(Role.ASSISTANT, channel="final"), message.content
            elif message.content:
                yield _Header(Role.ASSISTANT, channel="commentary"), message.content
            for call, tool in zip(message.tool_calls, calls.made_by(message), strict=True):
                content_type = None if tool == "python" else "<|constrain|>json"
                yield _Header(Role.ASSISTANT, None, _channel_for(tool), tool, content_type), call.function.arguments


class _Calls:
    """Tells which tool a result comes from."""

    def __init__(self, builtin_tools: Sequence[str]) -> None:
        self._builtin_tools = builtin_tools
        self._recipients: dict[str, str] = {}  # By the id of the call.
        self._unanswered: dict[int, str] = {}  # Recipients of the latest message's calls, by their index in it.
        self._indices: defaultdict[str, deque[int]] = defaultdict(deque)  # The same indices, by recipient.

    def made_by(self, message: Message) -> list[str]:
        """Note a message's calls, and return the recipient of each."""
        recipients = [self._recipient(call.function.name) for call in message.tool_calls]
        self._recipients.update(zip((call.id for call in message.tool_calls), recipients, strict=True))
        self._unanswered = OrderedDict(enumerate(recipients))
        self._indices.clear()
        for index, recipient in enumerate(recipients):
            self._indices[recipient].append(index)
        return recipients

    def answered_by(self, result: Message) -> str:
        """Return the tool that gave a result: by the call's id, or else, as in `transformers`, by name or by order."""
        if result.tool_call_id:
            recipient = self._recipients.get(result.tool_call_id)
        elif result.name and self._indices[self._recipient(result.name)]:
            recipient = self._recipient(result.name)
        else:
            recipient = next(iter(self._unanswered.values()), None)

        if recipient is None:
            raise ValueError(f"no earlier tool call has the id {result.tool_call_id!r:.80}")
        if self._indices[recipient]:
            del self._unanswered[self._indices[recipient].popleft()]
        return recipient

    def _recipient(self, name: str) -> str:
        checked_name(name, "a tool call's name")
        return name if name.partition(".")[0] in self._builtin_tools else f"functions.{name}"


def _channel_for(recipient: str) -> str:
    return "commentary" if recipient.startswith("functions.") else "analysis"
