"""The tools of a request for a response: functions, and namespaces of functions."""

import dataclasses
from collections.abc import Sequence

from jax_moe.server.parsing.conversation import skips_hosted_tool
from jax_moe.text.chat import Tool
from jax_moe.text.openai_chat import ChatTool
from jax_moe.text.records import Record, check_supported, read
from jax_moe.textfile import JsonObject


class _Namespace(Record, tag="namespace"):
    name: str
    tools: list[ChatTool]
    description: str | None = None


def qualified_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a function. GPT-OSS expects all of a user's tools in one namespace."""
    return f"{namespace}__{name}" if namespace else name


class Tools:
    def __init__(self, given: Sequence[JsonObject]) -> None:
        self.offered: list[Tool] = []  # To the model.
        self.described: list[JsonObject] = []  # In the response.
        self._called: dict[str, dict[str, str]] = {}  # By qualified name.

        for index, fields in enumerate(given):
            path = f"tools[{index}]"
            kind = fields.get("type")
            if kind == "namespace":
                self._add_namespace(read(fields, _Namespace, path))
            elif not skips_hosted_tool(kind):
                check_supported(f"{path}.type", kind, ["function", "namespace"], "offer it as a function")
                tool = read(fields, ChatTool, path).parsed()
                self._offer(tool, {"name": tool.name})
                self.described.append(_tool_fields(tool))

    def called(self, name: str) -> dict[str, str]:
        """Return the fields that tell a client which function the model has called."""
        return self._called.get(name, {"name": name})

    def _add_namespace(self, namespace: _Namespace) -> None:
        tools = [function.parsed() for function in namespace.tools]
        for index, tool in enumerate(tools):
            # The model reads the namespace's description once, ahead of its first function.
            descriptions = [None if index else namespace.description, tool.description]
            name = qualified_name(namespace.name, tool.name)
            offered = dataclasses.replace(tool, name=name, description="\n".join(filter(None, descriptions)))
            self._offer(offered, {"name": tool.name, "namespace": namespace.name})

        fields = {"type": "namespace", "name": namespace.name, "description": namespace.description or ""}
        self.described.append({**fields, "tools": list(map(_tool_fields, tools))})

    def _offer(self, tool: Tool, called: dict[str, str]) -> None:
        self._called[tool.name] = called
        self.offered.append(tool)


def _tool_fields(tool: Tool) -> JsonObject:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict,
    }
