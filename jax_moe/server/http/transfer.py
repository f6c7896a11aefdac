"""Bytes from a client, and to it. No client is waited for without end."""

import asyncio
import io
import json
from collections.abc import Awaitable, Iterable

from aiohttp import web

from jax_moe.server.errors import ApiError
from jax_moe.server.memory import Account
from jax_moe.server.parsing.fields import parsed_bytes
from jax_moe.textfile import JsonObject

MAX_BODY = 8 << 20
_BYTES_AT_ONCE = 64 << 10

Event = JsonObject | str


class BodyReader:
    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._closed = False
        self._waits: set[asyncio.Timeout] = set()

    async def read(self, request: web.Request, account: Account) -> bytes:
        """Charge the account for the body as it arrives, and then for what parsing it will take."""
        too_large = ApiError(f"the body is larger than the limit of {MAX_BODY >> 20} MiB", 413)
        if (request.content_length or 0) > MAX_BODY:
            raise too_large

        body = bytearray()
        while piece := await self._next_piece(request):
            body += piece
            if len(body) > MAX_BODY:
                raise too_large
            account.charge_input(len(piece))

        whole = bytes(body)
        account.charge_input(parsed_bytes(whole))
        return whole

    def close(self) -> None:
        """Refuse the bodies that are still arriving: a server that shuts down reads no more from its sockets."""
        self._closed = True
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(asyncio.get_running_loop().time())

    async def _next_piece(self, request: web.Request) -> bytes:
        wait = asyncio.timeout(0 if self._closed else self._timeout_seconds)
        self._waits.add(wait)
        try:
            async with wait:
                return await request.content.readany()
        except TimeoutError:
            if self._closed:
                raise ApiError("the server is shutting down", 503) from None
            raise ApiError(f"no more of the body has come for {self._timeout_seconds:g} s", 408) from None
        except web.RequestPayloadError as error:
            raise ApiError(f"the body cannot be read: {error}") from None
        finally:
            self._waits.remove(wait)


class ResponseWriter:
    """Its methods raise `ConnectionError` once the client has hung up, or has been dropped for not reading."""

    def __init__(self, request: web.Request, response: web.StreamResponse, timeout_seconds: float) -> None:
        self._request = request
        self._response = response
        self._timeout_seconds = timeout_seconds

    async def open(self) -> None:
        await self._in_time(self._response.prepare(self._request))

    async def write(self, data: bytes) -> None:
        """In pieces, so that a slow client is not taken for one that has stopped."""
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
    """`json.dumps` lets no other thread run until it ends. `json.dump` does, but is several times slower."""
    if not is_large:
        return json.dumps(value)
    text = io.StringIO()
    json.dump(value, text)
    return text.getvalue()


def encode_events(events: Iterable[Event], is_large: bool = False) -> bytes:
    """Return them as server-sent events."""
    lines = []
    for event in events:
        if isinstance(event, dict) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else to_json(event, is_large)}\n\n")
    return "".join(lines).encode()
