"""Starts and stops the server. Its middleware checks the API key, and turns errors into responses."""

import asyncio
import hmac
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from jax_moe.tinker.checkpoints import NotFoundError
from jax_moe.tinker.http.results import Results
from jax_moe.tinker.http.routes import Routes
from jax_moe.tinker.service import Service
from jax_moe.tinker.worker import Worker

_MAX_BODY_BYTES = 1 << 30
_BACKLOG = 4096


@asynccontextmanager
async def serving(service: Service, listener: socket.socket, api_key: str) -> AsyncIterator[None]:
    """Serve until the block ends. Then cancel sampling, finish the accepted training, and save unsaved steps."""
    worker = Worker(service.sampler)
    results = Results()
    app = web.Application(middlewares=[_guard(api_key)], client_max_size=_MAX_BODY_BYTES)
    app.add_routes(Routes(service, worker, results).table())

    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    try:
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()
        results.cancel_all_sampling()
        closed = worker.submit(service.close)
        await asyncio.to_thread(worker.stop)
        closed.result()


def _guard(api_key: str) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        given = request.headers.get("X-API-Key", "").encode(errors="surrogateescape")
        if not hmac.compare_digest(given, api_key.encode()):
            return _error("the API key is missing or wrong", 401)
        try:
            return await handler(request)
        except ValueError as error:
            return _error(f"{error!s:.2000}", 404 if isinstance(error, NotFoundError) else 400)
        except web.HTTPRequestEntityTooLarge:
            return _error(f"a request can have {_MAX_BODY_BYTES:,} bytes: send its data in several calls", 413)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
            return _error(f"jax-moe does not have {request.method} {request.path:.200} of Tinker's API", 404)

    return middleware


def _error(message: str, status: int) -> web.Response:
    return web.json_response({"detail": message}, status=status)
