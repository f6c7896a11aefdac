"""Bytes from a client, and to it."""

import json
from collections.abc import Iterable

from aiohttp import web

from jax_moe.server.errors import ApiError
from jax_moe.textfile import JsonObject

MAX_BODY = 8 << 20

Event = JsonObject | str


async def read_body(request: web.Request) -> bytes:
    too_large = ApiError(f"the body is larger than the limit of {MAX_BODY >> 20} MiB", 413)
    if (request.content_length or 0) > MAX_BODY:
        raise too_large

    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError as error:
        raise ApiError(f"the body cannot be read: {error}") from None


class EventStream:
    """Server-sent events."""

    def __init__(self, request: web.Request) -> None:
        self.response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        self._request = request

    async def open(self) -> None:
        await self.response.prepare(self._request)

    async def send(self, events: Iterable[Event]) -> None:
        text = "".join(map(_event_lines, events))
        if text:
            await self.response.write(text.encode())


def _event_lines(event: Event) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name_line = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name_line}data: {json.dumps(event)}\n\n"
