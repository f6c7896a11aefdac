"""Reading a request for a response."""

import dataclasses
from dataclasses import dataclass

from jax_moe.sampling_params import SamplingParams
from jax_moe.server import conversation
from jax_moe.server.endpoints.base import IGNORED_FIELDS
from jax_moe.server.fields import Fields
from jax_moe.server.sampling import read_sampling_params
from jax_moe.text.chat import ChatRequest, Message
from jax_moe.textfile import JsonObject

_INCLUDE_LOGPROBS = "message.output_text.logprobs"
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")


@dataclass(frozen=True, kw_only=True)
class ResponseRequest:
    instructions: str | None
    chat: ChatRequest  # Its messages are the input alone.
    params: SamplingParams
    metadata: JsonObject


def read_request(fields: Fields) -> ResponseRequest:
    params = _read_params(fields)

    reasoning = fields.section("reasoning")
    effort = conversation.read_effort(reasoning, "effort")
    reasoning.finish(ignored=["summary", "generate_summary"])

    text = fields.section("text")
    text.choose("format", [{"type": "text"}])
    text.choose("verbosity", ["medium"])
    text.finish()

    fields.choose("truncation", ["disabled"])
    fields.choose("background", [False])

    chat = ChatRequest(
        tools=conversation.read_tools(fields, nested=False),
        tool_choice=conversation.read_tool_choice(fields),
        effort=effort,
        messages=_read_input(fields),
    )
    request = ResponseRequest(
        instructions=fields.take("instructions", str),
        chat=chat,
        params=params,
        metadata=fields.take("metadata", dict, default={}),
    )
    fields.finish(IGNORED_FIELDS)
    return request


def _read_params(fields: Fields) -> SamplingParams:
    included = fields.take("include", list, default=[])
    top_logprobs = fields.take("top_logprobs", int, default=0)
    with_logprobs = top_logprobs or _INCLUDE_LOGPROBS in included
    return read_sampling_params(
        fields,
        max_tokens=fields.take("max_output_tokens", int),
        logprobs=top_logprobs if with_logprobs else None,
    )


def _read_input(fields: Fields) -> list[Message]:
    if fields.is_text("input"):
        return [Message("user", fields.take("input", str))]

    messages: list[Message] = []
    for item in fields.sections("input"):
        append_item(messages, _read_item(item))
    if not messages:
        fields.refuse("input", "is missing")
    return messages


def _read_item(item: Fields) -> Message:
    kind = item.choose("type", _ITEM_TYPES)
    if kind == "message":
        return Message(conversation.read_role(item), conversation.read_text(item, "content"))
    if kind == "reasoning":
        return Message("assistant", reasoning=conversation.read_text(item, "content"))

    call_id = item.require("call_id", str)
    if kind == "function_call":
        return Message("assistant", tool_calls=(conversation.read_call(call_id, item),))
    return Message("tool", conversation.read_text(item, "output"), tool_call_id=call_id)


def append_item(messages: list[Message], item: Message) -> None:
    """One reply's reasoning, text and calls are separate items, in that order. Together they are one message."""
    if not messages or not _continues(messages[-1], item):
        messages.append(item)
        return

    reply = messages[-1]
    messages[-1] = dataclasses.replace(
        reply,
        reasoning="\n".join(text for text in (reply.reasoning, item.reasoning) if text),
        content=reply.content or item.content,
        tool_calls=reply.tool_calls + item.tool_calls,
    )


def _continues(reply: Message, item: Message) -> bool:
    if reply.role != "assistant" or item.role != "assistant":
        return False
    has_only_reasoned = not reply.content and not reply.tool_calls
    return has_only_reasoned or bool(item.tool_calls)
