"""Messages and tools, as the chat routes take them."""

from jax_moe.outputs import FunctionCall, ToolCall
from jax_moe.server.fields import Fields
from jax_moe.server.other_fields import LABELS
from jax_moe.text import chat
from jax_moe.text.chat import EFFORTS, ROLES, Role, Tool, ToolChoice

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")


def read_text(fields: Fields, name: str) -> str:
    """A string, or a list of text parts."""
    if fields.is_text(name):
        return fields.take(name, str)

    texts = []
    for part in fields.sections(name):
        part.choose("type", _TEXT_PARTS)
        texts.append(part.require("text", str))
    return "\n".join(texts)


def read_role(message: Fields) -> Role:
    role = message.require("role", str)
    if role not in ROLES:
        message.refuse("role", f"must be one of {', '.join(ROLES)}")
    return role


def read_call(call_id: str, function: Fields) -> ToolCall:
    return ToolCall(call_id, FunctionCall(function.require("name", str), function.require("arguments", str)))


def read_tools(fields: Fields, nested: bool) -> list[Tool]:
    """`nested` tools have their fields under `function`."""
    tools = []
    for tool in fields.sections("tools"):
        tool.choose("type", ["function"])
        function = tool.section("function") if nested else tool
        name = function.require("name", str)
        strict = function.take("strict", bool, default=False)
        tools.append(Tool(name, function.take("description", str), function.take("parameters", dict), strict))
        for level in (function, tool):
            level.choose("defer_loading", [False])
            level.finish(LABELS)

    fields.take("parallel_tool_calls", bool)  # A reply ends at its first call, which suits both values.
    return tools


def read_tool_choice(fields: Fields) -> ToolChoice:
    return chat.read_tool_choice(fields.take("tool_choice", str, dict))


def read_effort(fields: Fields, name: str) -> str | None:
    return fields.choose(name, [None, *EFFORTS])
