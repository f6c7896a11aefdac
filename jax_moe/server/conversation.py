"""Messages and tools, as both chat routes take them."""

from typing import Any

from jax_moe.server.fields import REQUIRED, Fields

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
ROLES = ("user", "assistant", "system", "developer", "tool")


def text_of(fields: Fields, name: str) -> str:
    """A string, or a list of text parts."""
    if fields.is_text(name):
        return fields.take(name, str)
    texts = []
    for part in fields.sections(name):
        part.choose("type", *_TEXT_PARTS)
        texts.append(part.take("text", str, default=REQUIRED))
    return "\n".join(texts)


def role_of(fields: Fields) -> str:
    role = fields.take("role", str, default=REQUIRED)
    return role if role in ROLES else fields.refuse("role", f"must be one of {', '.join(ROLES)}")


def call_of(call_id: str, function: Fields) -> dict[str, Any]:
    name, arguments = (function.take(key, str, default=REQUIRED) for key in ("name", "arguments"))
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tools_of(fields: Fields, nested: bool) -> list[dict[str, Any]]:
    """The functions that the model may call. Nothing constrains its tokens, so no call can be forced or made strict."""
    functions = []
    for tool in fields.sections("tools"):
        tool.choose("type", "function")
        function = tool.section("function") if nested else tool
        function.choose("strict", False)
        name, description = function.take("name", str, default=REQUIRED), function.take("description", str)
        functions.append({"name": name, "description": description, "parameters": function.take("parameters", dict)})
        function.finish()
        tool.finish()
    fields.take("parallel_tool_calls", bool)  # A reply ends at its first call, which suits both values.
    return functions if fields.choose("tool_choice", "auto", "none") == "auto" else []
