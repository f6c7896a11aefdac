"""Reading a request for a response."""

from typing import Literal, NamedTuple

import msgspec

from jax_moe.outputs import FunctionCall, ToolCall
from jax_moe.sampling_params import SamplingParams
from jax_moe.server.endpoints.responses.history import History
from jax_moe.server.endpoints.responses.items import unwrapped_reasoning
from jax_moe.server.endpoints.responses.tools import Tools, qualified_name
from jax_moe.server.parsing.answer_format import TextFormat, read_answer_format
from jax_moe.server.parsing.conversation import joined_items
from jax_moe.server.parsing.fields import Fields
from jax_moe.server.parsing.sampling import read_sampling_params
from jax_moe.server.store import ResponseStore
from jax_moe.text.chat import ChatRequest, Effort, Message, Phase, Role
from jax_moe.text.openai_chat import Text, read_tool_choice, text_of
from jax_moe.text.records import FieldError, Record, check_supported, read
from jax_moe.textfile import JsonObject, JsonValue

_INCLUDE_LOGPROBS = "message.output_text.logprobs"
_INCLUDE_ENCRYPTED = "reasoning.encrypted_content"


class _Item(Record):
    ignored = None  # Clients send items back with all the fields that they came with, and add their own.


class _MessageItem(_Item, tag="message"):
    role: Role
    content: Text | None = None
    phase: Phase | None = None

    def parsed(self) -> Message:
        return Message(self.role, text_of(self.content), phase=self.phase)


class _Thought(_Item):
    text: str


class _ReasoningItem(_Item, tag="reasoning"):
    content: str | list[_Thought] | None = None
    encrypted_content: str | None = None
    summary: list[_Thought] | None = None

    def parsed(self) -> Message:
        parts = self.content or unwrapped_reasoning(self.encrypted_content) or self.summary or ""
        return Message("assistant", reasoning=parts if isinstance(parts, str) else "\n".join(p.text for p in parts))


class _CallItem(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None

    def parsed(self) -> Message:
        function = FunctionCall(qualified_name(self.namespace, self.name), self.arguments)
        return Message("assistant", tool_calls=(ToolCall(self.call_id, function),))


class _ResultItem(_Item, tag="function_call_output"):
    call_id: str
    output: Text | None = None

    def parsed(self) -> Message:
        return Message("tool", text_of(self.output), tool_call_id=self.call_id)


class _Reference(_Item):
    id: str


class _Reasoning(Record):
    ignored = ("summary", "generate_summary")  # The whole reasoning comes back.

    effort: Effort | None = None
    context: Literal["auto", "current_turn"] | None = None  # GPT-OSS sees its reasoning only until it has answered.
    mode: Literal["standard"] | None = None


class _TextOptions(Record):
    format: TextFormat | None = None
    verbosity: str | None = None

    def __post_init__(self) -> None:
        check_supported("verbosity", self.verbosity, ["medium"], "ask for a length in the instructions")


class _ResponseFields(Record):
    input: str | list[JsonObject] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[JsonObject] = msgspec.field(default_factory=list)
    tool_choice: JsonValue = None
    reasoning: _Reasoning | None = None
    include_reasoning: bool = True
    text: _TextOptions | None = None
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    include: list[str] = msgspec.field(default_factory=list)
    metadata: JsonObject = msgspec.field(default_factory=dict)


class ResponseRequest(NamedTuple):
    given: _ResponseFields
    items: list[Message]  # The conversation so far, without the instructions.
    history_bytes: int  # The memory that the items from the store take here.
    tools: Tools
    chat: ChatRequest
    params: SamplingParams

    @property
    def wraps_reasoning(self) -> bool:
        """Whether a reasoning item has `encrypted_content` too."""
        return _INCLUDE_ENCRYPTED in self.given.include


def read_request(fields: Fields, store: ResponseStore, owner: str) -> ResponseRequest:
    given = fields.read(_ResponseFields)
    with_logprobs = given.top_logprobs or _INCLUDE_LOGPROBS in given.include
    logprobs = given.top_logprobs if with_logprobs else None
    params = read_sampling_params(fields, max_tokens=given.max_output_tokens, logprobs=logprobs)
    answer_format = read_answer_format(fields, given.text.format if given.text else None)
    fields.finish()

    history = History(store, owner)
    items = [] if given.previous_response_id is None else history.conversation(given.previous_response_id)
    items += _read_input(given.input, history)
    if not items:
        raise FieldError("input", "is missing")

    tools = Tools(given.tools)
    instructions = [Message("system", given.instructions)] if given.instructions else []
    chat = ChatRequest(
        messages=instructions + joined_items(items),
        tools=tools.offered,
        tool_choice=read_tool_choice(given.tool_choice),
        answer_format=answer_format,
        effort=given.reasoning.effort if given.reasoning else None,
    )
    return ResponseRequest(given, items, history.memory_bytes, tools, chat, params)


def _read_input(given: str | list[JsonObject], history: History) -> list[Message]:
    if isinstance(given, str):
        return [Message("user", given)]

    items = []
    for index, item in enumerate(given):
        path = f"input[{index}]"
        # Only a message and a reference may leave out their type.
        kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
        if kind == "item_reference":
            items.append(history.item(read(item, _Reference, path).id, f"{path}.id"))
        else:
            items.append(read_item(item | {"type": kind}, path))
    return items


_AnyItem = _MessageItem | _ReasoningItem | _CallItem | _ResultItem


def read_item(item: JsonObject, path: str) -> Message:
    return read(item, _AnyItem, path).parsed()
