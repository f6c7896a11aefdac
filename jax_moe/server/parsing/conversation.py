"""Preparing the conversation that a chat route has read: its tools, its messages and their reasoning."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

from jax_moe.server.store import ResponseStore
from jax_moe.text.chat import ChatRequest, Message

logger = logging.getLogger(__name__)

# The tools that OpenAI and Anthropic run on their own servers. A type may go on with a version.
_HOSTED_TOOLS = (
    "web_search",
    "web_fetch",
    "file_search",
    "tool_search",
    "code_interpreter",
    "code_execution",
    "image_generation",
    "mcp",
)


def skips_hosted_tool(kind: object) -> bool:
    """Return whether a tool of this type is left out. Agents offer some by default, and work without them."""
    for name in _HOSTED_TOOLS:
        if isinstance(kind, str) and kind.startswith(name):
            _warn_once(name)
            return True
    return False


@functools.cache
def _warn_once(name: str) -> None:
    logger.warning("a client offers the hosted tool %s, which this server lacks, so the model is not told of it", name)


def joined_items(items: Sequence[Message]) -> list[Message]:
    """Join the assistant's items into messages, each with reasoning, then content, then calls. The order is kept."""
    groups: list[list[Message]] = []
    for item in _with_phases(items):
        if not groups or not groups[-1][-1].role == item.role == "assistant":
            groups.append([item])
        elif item.reasoning or not item.is_empty:
            last = groups[-1][-1]
            if last.is_empty or (item.tool_calls and not last.is_answer):
                groups[-1].append(item)
            else:
                groups.append([item])
    return list(map(_as_one_message, groups))


def _with_phases(items: Sequence[Message]) -> list[Message]:
    """Mark text that has no phase as a preamble if a call follows it, with at most reasoning between."""
    result = []
    call_follows = False
    for item in reversed(items):
        if item.role == "assistant" and item.content and not item.phase and call_follows:
            item = dataclasses.replace(item, phase="commentary")
        if item.role != "assistant" or not item.is_empty:
            call_follows = bool(item.tool_calls)
        result.append(item)
    return result[::-1]


def _as_one_message(items: Sequence[Message]) -> Message:
    if len(items) == 1:
        return items[0]
    spoken = next((item for item in items if item.content), items[-1])
    return dataclasses.replace(
        spoken,
        reasoning="\n".join(item.reasoning for item in items if item.reasoning),
        tool_calls=tuple(call for item in items for call in item.tool_calls),
    )


def with_kept_reasoning(request: ChatRequest, store: ResponseStore, owner: str) -> ChatRequest:
    """Restore the stored reasoning of each tool call that the client has sent back without it."""
    messages = list(request.messages)
    # The model is not shown the reasoning from before its last answer.
    finished = messages[:-1] if request.continue_final_message else messages
    start = max((index for index, each in enumerate(finished) if each.is_answer and each.content), default=0)

    has_reasoning = False  # Whether the reply so far has any. Some clients send it in a message of its own.
    for index, message in enumerate(messages[start:], start):
        has_reasoning = message.role == "assistant" and (has_reasoning or bool(message.reasoning))
        if message.tool_calls and not has_reasoning:
            reasoning = store.reasoning_before(owner, message.tool_calls[0].id)
            messages[index] = dataclasses.replace(message, reasoning=reasoning)
    return dataclasses.replace(request, messages=messages)
