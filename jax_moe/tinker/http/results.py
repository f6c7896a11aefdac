"""A slow request is answered with an id, under which its client then waits for the result."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from aiohttp import web
from google.protobuf.message import Message

from jax_moe.textfile import JsonObject

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 30  # The SDK gives up on a poll after 45.
_KEPT_SECONDS = 3600
_KEPT_ONCE_READ_SECONDS = 120  # The client asks again if the response is lost.

Result: TypeAlias = JsonObject | Message


class Results:
    """The results of slow requests, by id.

    An id is made from the client's own numbering, so a request that is sent again finds its first result.
    """

    def __init__(self) -> None:
        self._by_id: dict[str, asyncio.Future[Result]] = {}
        self._sampling: set[asyncio.Future[Result]] = set()

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._by_id

    def start_once(self, request_id: str, start: Callable[[], Awaitable[Result]], is_sampling: bool = False) -> None:
        if request_id in self._by_id:
            return
        result = self._by_id[request_id] = asyncio.ensure_future(_or_failure(start()))
        result.add_done_callback(lambda _: self._forget_later(request_id, _KEPT_SECONDS))
        if is_sampling:
            self._sampling.add(result)
            result.add_done_callback(self._sampling.discard)

    def cancel(self, request_id: str) -> None:
        """End a request for samples. Training is never cancelled, since later requests build on it."""
        if (result := self._by_id.get(request_id)) in self._sampling:
            result.cancel()

    def cancel_all_sampling(self) -> None:
        for result in self._sampling:
            result.cancel()

    async def response(self, request_id: str) -> web.Response:
        if (result := self._by_id.get(request_id)) is None:
            return web.json_response({"detail": "the result has expired, or the server has restarted"}, status=410)

        await asyncio.wait([result], timeout=_WAIT_SECONDS)
        if not result.done():
            return web.json_response({"type": "try_again", "queue_state": "active"}, status=408)

        self._forget_later(request_id, _KEPT_ONCE_READ_SECONDS)
        value = {"error": "the request was cancelled", "category": "user"} if result.cancelled() else result.result()
        if isinstance(value, Message):
            return web.Response(body=value.SerializeToString(), content_type="application/x-protobuf")
        return web.json_response(value)

    def _forget_later(self, request_id: str, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._by_id.pop, request_id, None)


async def _or_failure(work: Awaitable[Result]) -> Result:
    try:
        return await work
    except ValueError as error:
        return {"error": str(error), "category": "user"}
    except Exception as error:
        logger.exception("A request failed")
        return {"error": f"{type(error).__name__}: {error}", "category": "server"}
