"""The HTTP side: routes, keys, errors, event streams, and starting and stopping."""

import asyncio
import functools
import hmac
import json
import logging
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing, asynccontextmanager, suppress

import prometheus_client
from aiohttp import web

from jax_moe.engine.engine import Engine
from jax_moe.server import fields
from jax_moe.server.endpoints.base import Endpoint, Json
from jax_moe.server.endpoints.chat_completions import ChatCompletions
from jax_moe.server.endpoints.completions import Completions
from jax_moe.server.endpoints.responses import Responses
from jax_moe.server.fields import MAX_BODY, ApiError, Fields
from jax_moe.server.service import Choice, ServerOptions, Service

logger = logging.getLogger(__name__)

_ROUTES: dict[str, Callable[[Service, Fields], Endpoint]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
}
_OPEN_PATHS = ("/health", "/metrics")
_BACKLOG = 4096
_DRAIN_SECONDS = 3600

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def _prepare(service: Service, make: Callable[[Service, Fields], Endpoint], body: bytes) -> Endpoint:
    try:
        endpoint = make(service, fields.parse(body))
        service.check(endpoint.prompts, endpoint.params)
    except ValueError as error:
        raise ApiError(str(error)) from None
    return endpoint


async def _write(response: web.StreamResponse, events: Iterable[Json | str]) -> None:
    def lines(event: Json | str) -> str:
        if isinstance(event, str):
            return f"data: {event}\n\n"
        return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"

    if text := "".join(map(lines, events)):
        await response.write(text.encode())


async def _stream(
    service: Service, endpoint: Endpoint, choices: list[Choice], request: web.Request
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    with suppress(ConnectionError):  # The client has hung up.
        await response.prepare(request)
        await _write(response, endpoint.opening())
        try:
            async with aclosing(service.updates(choices)) as updates:
                async for choice in updates:
                    await _write(response, endpoint.events(choice))
            await _write(response, endpoint.closing(choices))
        except ApiError as error:
            await _write(response, [endpoint.failure(error)])
    return response


async def _generate(
    service: Service, make: Callable[[Service, Fields], Endpoint], request: web.Request
) -> web.StreamResponse:
    if (request.content_length or 0) > MAX_BODY:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY, request.content_length or 0)
    endpoint = await asyncio.to_thread(_prepare, service, make, await request.read())
    with service.admit(endpoint.prompts, endpoint.params, endpoint.reply) as choices:
        if endpoint.streams:
            return await _stream(service, endpoint, choices, request)
        async for _ in service.updates(choices):
            pass
    # With logprobs it can be large.
    return web.json_response(text=await asyncio.to_thread(lambda: json.dumps(endpoint.full_response(choices))))


def _check_key(service: Service, request: web.Request) -> None:
    scheme, _, key = request.headers.get("Authorization", "").partition(" ")
    given = key.strip().encode(errors="surrogateescape") if scheme.lower() == "bearer" else b""
    if not any(hmac.compare_digest(given, each.encode()) for each in service.options.api_keys):
        raise ApiError("the API key is missing or wrong", 401, code="invalid_api_key")


async def _guarded(service: Service, request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        if service.options.api_keys and request.path not in _OPEN_PATHS:
            _check_key(service, request)
        return await handler(request)
    except ApiError as error:
        failure = error
    except web.HTTPRequestEntityTooLarge:
        failure = ApiError(f"the body is larger than the limit of {MAX_BODY >> 20} MiB", 413)
    except web.HTTPException as error:
        failure = ApiError(f"{error.reason}: {request.method} {request.path:.200}", error.status)
    except web.RequestPayloadError as error:
        failure = ApiError(f"the body cannot be read: {error}")
    except Exception:
        logger.exception("%s %r failed", request.method, request.path)
        failure = ApiError("the server failed; its log has the cause", 500)
    return web.json_response(
        failure.body, status=failure.status, headers={"Retry-After": "1"} if failure.status == 429 else None
    )


def _application(service: Service) -> web.Application:
    started = int(time.time())

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        response = await _guarded(service, request, handler)
        if request.path not in _OPEN_PATHS:
            service.metrics.responses.labels(response.status).inc()
        return response

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "jax-moe",
            "max_model_len": service.context,
        }

    async def models(request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": list(map(card, service.options.names))})

    async def model(request: web.Request) -> web.Response:
        return web.json_response(card(service.known(request.match_info["name"])))

    async def health(request: web.Request) -> web.Response:
        if health_error := service.worker.health_error(service.options.stall_seconds):
            raise ApiError(health_error, 503)
        return web.json_response({"status": "ok"})

    async def metrics(request: web.Request) -> web.Response:
        body = prometheus_client.generate_latest(service.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST})

    app = web.Application(middlewares=[guard], client_max_size=MAX_BODY)
    for path, make in _ROUTES.items():
        app.router.add_post(path, functools.partial(_generate, service, make))
    for path, handler in (
        ("/v1/models", models),
        ("/v1/models/{name:.+}", model),
        ("/health", health),
        ("/metrics", metrics),
    ):
        app.router.add_get(path, handler)
    return app


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


@asynccontextmanager
async def serving(engine: Engine, settings: ServerOptions, listener: socket.socket) -> AsyncIterator[Service]:
    """Serve while the block runs. At its end no request is taken, and those that are running finish."""
    service = Service(engine, settings)
    runner = web.AppRunner(
        _application(service), handler_cancellation=True, access_log=None, shutdown_timeout=_DRAIN_SECONDS
    )
    try:
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield service
    finally:
        await runner.cleanup()
        await asyncio.to_thread(service.worker.stop)
