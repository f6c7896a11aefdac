"""Starting the server, and stopping it."""

import asyncio
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from jax_moe.server import routes
from jax_moe.server.http.middleware import allow_origins, guard
from jax_moe.server.service import Service

_BACKLOG = 4096
_DRAIN_SECONDS = 3600


@asynccontextmanager
async def serving(service: Service, listener: socket.socket) -> AsyncIterator[None]:
    """Wait for the engines, then serve. At the block's end, take no more requests and let the running ones finish."""
    options = service.options
    await service.engines.wait_until_idle()
    for name, path in options.adapters.items():
        await service.engines.load_adapter(name, path)

    app = web.Application(middlewares=[guard(service)])
    app.add_routes(routes.table(service))
    if options.allowed_origins:
        allow_origins(app, options.allowed_origins)

    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_DRAIN_SECONDS)
    try:
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield
    finally:
        service.body_reader.close()
        await runner.cleanup()


def stop_on(*signals: signal.Signals) -> asyncio.Event:
    """Return an event that any of these signals sets.

    The loop's own `add_signal_handler` loses a signal that comes while many threads have results for it.
    """
    stop = asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in signals:
        signal.signal(number, lambda *_: loop.is_closed() or loop.call_soon_threadsafe(stop.set))
    return stop


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{port}"
