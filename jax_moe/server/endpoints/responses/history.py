"""A conversation that grows item by item, and from one stored response to the next."""

import dataclasses
import json
from collections.abc import Sequence

from jax_moe.server.errors import ApiError
from jax_moe.server.store import ResponseStore
from jax_moe.server.transfer import MAX_BODY
from jax_moe.text.chat import Message, read_messages


def append_item(messages: list[Message], item: Message) -> None:
    """One reply's reasoning, text and calls are separate items. Together they are one message."""
    if not messages or not _continues(messages[-1], item):
        messages.append(item)
        return

    reply = messages[-1]
    messages[-1] = dataclasses.replace(
        reply,
        reasoning="\n".join(filter(None, [reply.reasoning, item.reasoning])),
        content="\n".join(filter(None, [reply.content, item.content])),
        tool_calls=reply.tool_calls + item.tool_calls,
    )


def _continues(reply: Message, item: Message) -> bool:
    if reply.role != "assistant" or item.role != "assistant":
        return False
    has_only_reasoned = not reply.content and not reply.tool_calls
    return has_only_reasoned or not item.content


def to_json(messages: Sequence[Message]) -> bytes:
    return json.dumps([message.fields() for message in messages], ensure_ascii=False).encode()


def conversation_of(store: ResponseStore, response_id: str) -> list[Message]:
    """Up to the end of that response, and without its instructions."""
    stored = store.get(response_id, param="previous_response_id")
    if len(stored.conversation) > MAX_BODY:
        message = f"the conversation has grown past the limit of {MAX_BODY >> 20} MiB: send a shorter one as input"
        raise ApiError(message, param="previous_response_id")

    messages = read_messages(json.loads(stored.conversation))
    return [dataclasses.replace(message, as_given=None) for message in messages]
