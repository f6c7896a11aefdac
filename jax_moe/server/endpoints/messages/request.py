"""Reading a request in the form of Anthropic's Messages API."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from jax_moe.outputs import FunctionCall, ToolCall
from jax_moe.server.errors import ApiError
from jax_moe.server.parsing.answer_format import TextFormat, read_answer_format
from jax_moe.server.parsing.conversation import joined_items, skips_hosted_tool
from jax_moe.server.parsing.fields import Fields
from jax_moe.text.chat import ChatRequest, Effort, Message, Tool, ToolChoice, ToolMode
from jax_moe.text.openai_chat import OfferedFunction, Text, text_of
from jax_moe.text.records import LABELS, FieldError, Record, read
from jax_moe.textfile import JsonObject

_MODES: dict[str, ToolMode] = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
_EFFORTS: dict[str, Effort] = {"low": "low", "medium": "medium", "high": "high", "xhigh": "high", "max": "high"}
_LEAST_BUDGETS: dict[Effort, int] = {"high": 16_384, "medium": 4096}  # In tokens.


class _Block(Record):
    ignored = None  # Clients send blocks back with all the fields that they came with.


class _TextBlock(_Block, tag="text"):
    text: str


class _ThinkingBlock(_Block, tag="thinking"):
    thinking: str


class _RedactedBlock(_Block, tag="redacted_thinking"):
    """Another server's reasoning, which only that server can read."""


class _CallBlock(_Block, tag="tool_use"):
    id: str
    name: str
    input: JsonObject


class _ResultBlock(_Block, tag="tool_result"):
    tool_use_id: str
    content: Text | None = None
    is_error: bool | None = None


_AnyBlock = _TextBlock | _ThinkingBlock | _RedactedBlock | _CallBlock | _ResultBlock


class _Turn(Record):
    role: Literal["user", "assistant", "system"]
    content: str | list[_AnyBlock]

    def __post_init__(self) -> None:
        if self.content == [] and self.role != "assistant":  # An empty reply may come back as it was given.
            raise FieldError("content", "must have at least one block")
        for index, block in enumerate(() if isinstance(self.content, str) else self.content):
            role = "user" if isinstance(block, _ResultBlock) else "assistant"
            if self.role != role and not isinstance(block, _TextBlock):
                raise FieldError(f"content[{index}]", f"belongs in a message with the role {role}")

    def items(self) -> Iterator[Message]:
        blocks = [_TextBlock(self.content)] if isinstance(self.content, str) else self.content
        for is_text, run in itertools.groupby(blocks, lambda block: isinstance(block, _TextBlock)):
            if is_text:
                yield Message(self.role, "\n".join(block.text for block in run if isinstance(block, _TextBlock)))
            else:
                yield from map(_item_of, run)


def _item_of(block: _AnyBlock) -> Message:
    if isinstance(block, _ResultBlock):
        text = text_of(block.content)
        return Message("tool", f"Error: {text}" if block.is_error else text, tool_call_id=block.tool_use_id)
    if isinstance(block, _CallBlock):
        function = FunctionCall(block.name, json.dumps(block.input, ensure_ascii=False, separators=(",", ":")))
        return Message("assistant", tool_calls=(ToolCall(block.id, function),))
    return Message("assistant", reasoning=block.thinking if isinstance(block, _ThinkingBlock) else "")


class _Tool(OfferedFunction, kw_only=True):
    ignored = (*LABELS, "eager_input_streaming")

    type: Literal["custom"] | None = None
    name: str
    input_schema: JsonObject
    input_examples: list[JsonObject] | None = None

    def parsed(self) -> Tool:
        examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in self.input_examples or ()]
        description = "\n".join(filter(None, [self.description, *examples]))
        return Tool(self.name, description, self.input_schema, bool(self.strict))


class _ToolChoice(Record):
    ignored = ("disable_parallel_tool_use",)  # A reply ends at its first call, which suits both values.

    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None

    def __post_init__(self) -> None:
        if (self.type == "tool") != (self.name is not None):
            raise FieldError("name", 'must be given with the type "tool", and only with that')

    def parsed(self) -> ToolChoice:
        return ToolChoice(_MODES[self.type], None if self.name is None else (self.name,))


class _Thinking(Record):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] | None = None

    def __post_init__(self) -> None:
        if self.budget_tokens is not None and self.budget_tokens < 1:
            raise FieldError("budget_tokens", "must be at least 1")

    def effort(self) -> Effort | None:
        """Return the nearest of GPT-OSS's three efforts. The model always reasons, and knows no budget."""
        if self.type == "disabled":
            return "low"
        if self.budget_tokens is None:
            return None
        return next((effort for effort, least in _LEAST_BUDGETS.items() if self.budget_tokens >= least), "low")


class _OutputConfig(Record):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: TextFormat | None = None


class _PromptFields(Record):
    messages: list[_Turn]
    system: Text | None = None
    tools: list[JsonObject] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None

    # These choose among Anthropic's machines, and cannot change the answer.
    speed: str | None = None
    inference_geo: str | None = None


class MessagesRequest(NamedTuple):
    chat: ChatRequest
    has_thinking_blocks: bool
    shows_thinking: bool  # Whether those blocks have their text.


def read_request(fields: Fields, model_reasons: bool) -> MessagesRequest:
    if fields.has("thread"):  # The SDK's tool runner asks for one, and goes on without when it gets this code.
        message = "thread is not supported: send the whole conversation in messages"
        raise ApiError(message, param="thread", code="thread_unsupported_request")

    given = fields.read(_PromptFields)
    if not given.messages:
        raise FieldError("messages", "must be a list of at least one message")

    config = given.output_config or _OutputConfig()
    thinking = given.thinking
    thinks = thinking is not None and thinking.type != "disabled"
    effort = thinking.effort() if thinking and (thinks or model_reasons) else None

    system = [Message("system", text)] if (text := text_of(given.system)) else []
    messages = system + joined_items([item for turn in given.messages for item in turn.items()])
    chat = ChatRequest(
        messages=messages,
        tools=_read_tools(given.tools),
        tool_choice=given.tool_choice.parsed() if given.tool_choice else ToolChoice(),
        answer_format=read_answer_format(fields, config.format),
        effort=_EFFORTS[config.effort] if config.effort else effort,
        continue_final_message=bool(messages and messages[-1].is_answer and messages[-1].content),
    )
    return MessagesRequest(chat, thinks, shows_thinking=not thinking or thinking.display != "omitted")


def _read_tools(given: Sequence[JsonObject]) -> list[Tool]:
    kept = {index: tool for index, tool in enumerate(given) if not skips_hosted_tool(tool.get("type"))}
    return [read(tool, _Tool, f"tools[{index}]").parsed() for index, tool in kept.items()]
