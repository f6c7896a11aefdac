"""Writing a response, or a stream of events, without waiting for ever for a client that does not read."""

import asyncio
import io
import json
from collections.abc import Awaitable, Iterable

from aiohttp import web

from jax_moe.textfile import JsonObject

_BYTES_AT_ONCE = 64 << 10

Event = JsonObject | str


class ResponseWriter:
    """Sends one response. Each method raises `ConnectionError` once the client has hung up, or has been dropped."""

    def __init__(self, request: web.Request, response: web.StreamResponse, timeout_seconds: float) -> None:
        self._request = request
        self._response = response
        self._timeout_seconds = timeout_seconds

    async def open(self) -> None:
        await self._in_time(self._response.prepare(self._request))

    async def write(self, data: bytes) -> None:
        """Write in pieces, so that a slow client is not taken for one that has stopped."""
        transport = self._request.transport
        if 0 < len(data) < _BYTES_AT_ONCE // 2 and transport and not transport.get_write_buffer_size():
            await self._response.write(data)  # This cannot wait, and a timer would cost more than the write.
            return
        for start in range(0, len(data), _BYTES_AT_ONCE):
            await self._in_time(self._response.write(data[start : start + _BYTES_AT_ONCE]))

    async def close(self) -> None:
        await self._in_time(self._response.write_eof())

    async def _in_time(self, sending: Awaitable[object]) -> None:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                await sending
        except TimeoutError:
            if self._request.transport:
                self._request.transport.abort()
            raise ConnectionAbortedError("the client has stopped reading") from None


def to_json(value: JsonObject, is_large: bool) -> str:
    """Encode the value. A large one goes through `json.dump`, which is slower but lets other threads run."""
    if not is_large:
        return json.dumps(value)
    text = io.StringIO()
    json.dump(value, text)
    return text.getvalue()


def encode_events(events: Iterable[Event], is_large: bool = False) -> bytes:
    """Encode the events in the server-sent events format."""
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else to_json(event, is_large)}\n\n")
    return "".join(lines).encode()
