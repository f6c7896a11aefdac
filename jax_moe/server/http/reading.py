"""Reading a request's body, within limits of size and time."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aiohttp import web

from jax_moe.server.errors import ApiError, as_bad_request
from jax_moe.server.memory import Account
from jax_moe.server.parsing.fields import MAX_BODY, Fields, parse_json, parsed_bytes

_LARGE_BODY = 64 << 10
_THREADS_FOR_LARGE_BODIES = 2  # Each busy thread takes turns at the GIL from the event loop.

Result = TypeVar("Result")


class BodyReader:
    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._closed = False
        self._waits: set[asyncio.Timeout] = set()
        self._large_parser = ThreadPoolExecutor(1, thread_name_prefix="large-parser")
        self._large_bodies = ThreadPoolExecutor(_THREADS_FOR_LARGE_BODIES, thread_name_prefix="large-body")

    async def parse(self, request: web.Request, account: Account, use: Callable[[Fields], Result]) -> Result:
        """Call `use` with the body's fields, on a thread. Large bodies have their own threads, and delay no others."""
        body = await self.read(request, account)
        with as_bad_request():
            if len(body) <= _LARGE_BODY:
                return await asyncio.to_thread(lambda: use(Fields(parse_json(body))))

            loop = asyncio.get_running_loop()
            fields = await loop.run_in_executor(self._large_parser, _parse_and_pause, body)
            return await loop.run_in_executor(self._large_bodies, use, fields)

    async def read(self, request: web.Request, account: Account) -> bytes:
        """Return the body. Charge the account for it as it arrives, and then for what parsing it will take."""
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


def _parse_and_pause(body: bytes) -> Fields:
    """Parse the body, then pause as long. The parser holds the GIL, so a queue of bodies would stall every stream."""
    start = time.thread_time()
    try:
        return Fields(parse_json(body))
    finally:
        time.sleep(time.thread_time() - start)
