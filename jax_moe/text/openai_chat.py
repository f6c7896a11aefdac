"""Messages, tools and a `tool_choice` in OpenAI's form. `LLM`, training and the server all read them with these."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Literal

from jax_moe.outputs import FunctionCall, ToolCall
from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.text.chat import AnswerFormat, ChatRequest, Message, Role, Tool, ToolChoice, ToolMode
from jax_moe.text.records import LABELS, FieldError, Record, check_supported, read
from jax_moe.textfile import JsonObject, JsonValue

REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")  # Clients and templates know it by all of these.


class TextPart(Record):
    ignored = None

    type: Literal["text", "input_text", "output_text", "refusal"] | None = None
    text: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        name = "refusal" if self.type == "refusal" else "text"
        self.text = getattr(self, name)
        if self.text is None:
            raise FieldError(name, "is missing")


Text = str | list[TextPart]


def text_of(given: Text | None) -> str:
    return "\n".join(part.text or "" for part in given) if isinstance(given, list) else given or ""


class CalledFunction(Record):
    ignored = None

    name: str | None = None
    arguments: JsonValue = None  # JSON text, or the object itself as in `transformers`.


class ChatCall(CalledFunction):
    """A tool call. Its function's fields stand under `function`, or at the top."""

    id: str | None = None
    function: CalledFunction | None = None

    def __post_init__(self) -> None:
        if (self.function or self).name is None:
            raise FieldError("function.name", "is missing")

    def parsed(self) -> ToolCall:
        function = self.function or self
        arguments = {} if function.arguments is None else function.arguments
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return ToolCall(self.id or "", FunctionCall(function.name or "", arguments))


class ChatMessage(Record):
    ignored = (*LABELS, "id", "status", "annotations", "parsed")

    role: Role
    content: Text | None = None
    refusal: str | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: list[ChatCall] | None = None
    tool_call_id: str | None = None

    # Other forms of reasoning and of calls. They would be taken for the answer, or dropped, so they are refused.
    channel: JsonValue = None
    recipient: JsonValue = None
    function_call: JsonValue = None

    def __post_init__(self) -> None:
        if self.role != "assistant":
            if self.content is None:
                raise FieldError("content", "is missing")
            return

        if self.function_call or self.recipient not in (None, "all", "user"):
            name = "function_call" if self.function_call else "recipient"
            raise FieldError(name, "is not supported: put the call in tool_calls")

        is_preamble = self.tool_calls and self.channel == "commentary"
        if self.channel not in (None, "final") and text_of(self.content) and not is_preamble:
            raise FieldError(
                "channel",
                f"is {self.channel!r:.40}, but the content would be the answer: put reasoning in the field reasoning, "
                "and a preamble in the content of the message that has the tool_calls",
            )

    def parsed(self) -> Message:
        return Message(
            role=self.role,
            content="\n".join(filter(None, [text_of(self.content), self.refusal])),
            name=self.name,
            reasoning=self.reasoning or self.reasoning_content or self.thinking or "",
            tool_calls=tuple(call.parsed() for call in self.tool_calls or ()),
            tool_call_id=self.tool_call_id,
        )


class OfferedFunction(Record):
    """The fields that a function tool has in every API."""

    ignored = (*LABELS, "output_schema")  # That describes the results to programs, and not to the model.

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None
    allowed_callers: list[str] | None = None

    def __post_init__(self) -> None:
        check_supported("defer_loading", self.defer_loading, [False], "the model is told of every tool at once")
        if self.allowed_callers is not None and "direct" not in self.allowed_callers:
            raise FieldError("allowed_callers", 'must have "direct", since only the model itself calls tools')


class ChatFunction(OfferedFunction):
    parameters: JsonObject | None = None


class ChatTool(ChatFunction):
    """A tool that is offered. Its function's fields stand under `function`, or at the top."""

    type: Literal["function"] | None = None
    function: ChatFunction | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.function and (self.parameters or self.description):
            raise FieldError("parameters" if self.parameters else "description", "belongs under function")
        if self.type and (self.function or self).name is None:  # Without a type it may be in a template's own form.
            raise FieldError("function.name" if self.function else "name", "is missing")

    def parsed(self) -> Tool:
        function = self.function or self
        strict = self.strict if function.strict is None else function.strict  # Some clients put it beside `function`.
        return Tool(function.name or "", function.description, function.parameters, bool(strict))


class _ChosenFunction(Record, tag="function"):
    ignored = None  # Some clients repeat the whole tool.

    name: str | None = None
    function: JsonObject | None = None

    def __post_init__(self) -> None:
        self.name = self.function.get("name") if self.function else self.name
        if not isinstance(self.name, str):
            raise FieldError("name", "is missing")


class _ToolList(Record):
    mode: ToolMode | None = None
    tools: list[_ChosenFunction] | None = None


class _AllowedTools(_ToolList, tag="allowed_tools"):
    """Chat completions have the list under `allowed_tools`, and responses at the top."""

    allowed_tools: _ToolList | None = None


def read_tool_choice(given: object) -> ToolChoice:
    """Read a mode, a function that must be called, or `allowed_tools`, in the form of either of OpenAI's APIs."""
    choice = read(given, ToolMode | _ChosenFunction | _AllowedTools | None, "tool_choice")
    if isinstance(choice, _ChosenFunction):
        return ToolChoice("required", (choice.name or "",))
    if not isinstance(choice, _AllowedTools):
        return ToolChoice(choice or "auto")

    allowed = choice.allowed_tools or choice
    if allowed.mode is None or allowed.tools is None:
        raise FieldError("tool_choice", "needs a mode and a list of tools")
    return ToolChoice(allowed.mode, tuple(function.name or "" for function in allowed.tools))


def read_request(
    messages: object, tool_choice: object, structured: StructuredOutputsParams | None, /, **variables: JsonValue
) -> ChatRequest:
    """Read a chat that is given in Python. Those of a template's `variables` that every format knows become fields."""
    return ChatRequest(
        messages=read_messages(messages),
        tools=read_tools(variables.pop("tools", None)),
        tool_choice=read_tool_choice(tool_choice),
        answer_format=AnswerFormat(structured) if structured else None,
        effort=variables.pop("reasoning_effort", None),
        add_generation_prompt=variables.pop("add_generation_prompt", None),
        continue_final_message=variables.pop("continue_final_message", False),
        template_variables=variables,
    )


def read_messages(given: object) -> list[Message]:
    """Read a list of messages. Unknown fields, which the server refuses, are kept here for a chat template."""
    if not isinstance(given, list | tuple) or not given:
        raise ValueError("messages must be a list of at least one message")

    records = read(list(map(_with_plain_calls, given)), list[ChatMessage], "messages", allows_unknown=True)
    return [dataclasses.replace(record.parsed(), as_given=each) for record, each in zip(records, given, strict=True)]


def _with_plain_calls(message: object) -> object:
    """Turn the `ToolCall` objects that a message may have from an earlier result into dictionaries."""
    if not isinstance(message, Mapping) or not isinstance(calls := message.get("tool_calls"), list | tuple):
        return message
    return {**message, "tool_calls": [dataclasses.asdict(c) if isinstance(c, ToolCall) else c for c in calls]}


def read_tools(given: JsonValue) -> list[Tool]:
    """Read a list of tools. One in another form than OpenAI's gets no name, but a template may still read it."""
    records = read(given, list[ChatTool] | None, "tools", allows_unknown=True) or ()
    return [dataclasses.replace(record.parsed(), as_given=given[index]) for index, record in enumerate(records)]
