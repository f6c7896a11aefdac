"""The middleware that runs around every route."""

import asyncio
import hashlib
import hmac
import logging
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler, Middleware

from jax_moe.server.errors import ApiError
from jax_moe.server.http.writing import ResponseWriter
from jax_moe.server.service import Client, Service

logger = logging.getLogger(__name__)

_OPEN_PATHS = ("/health", "/metrics")
_CLIENT_LEFT = 499  # The status under which proxies count a client that hangs up.
_PREFLIGHT_HEADERS = (
    (hdrs.ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
    (hdrs.ACCESS_CONTROL_ALLOW_HEADERS, "Authorization, *"),  # The wildcard does not cover Authorization.
    (hdrs.ACCESS_CONTROL_MAX_AGE, "600"),
)

CLIENT: ContextVar[Client] = ContextVar("client")  # The sender of the request that this task handles.


def guard(service: Service) -> Middleware:
    """Return the middleware that checks the API key, counts the request's memory, and turns errors into responses."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_open = request.path in _OPEN_PATHS
        with service.memory.account() as account:
            try:
                if not is_open:
                    CLIENT.set(Client(_owner(request, service.options.api_keys), account))
                response = await handler(request)

                account.release(account.bytes)  # Only the response is left, until its client has read it.
                if isinstance(response, web.Response) and not is_open:
                    account.charge_reply(response.content_length or 0)
            except asyncio.CancelledError:
                if not is_open:
                    service.metrics.responses.labels(_CLIENT_LEFT).inc()
                raise
            except Exception as error:
                response = _error_response(as_api_error(error, request), request)

            if not is_open:
                service.metrics.responses.labels(response.status).inc()
            if isinstance(response, web.Response):  # A stream has been sent already.
                return await _send(request, response, service.options.client_timeout_seconds)
            return response

    return middleware


async def _send(request: web.Request, whole: web.Response, timeout_seconds: float) -> web.StreamResponse:
    """Send a whole response with a timeout, since aiohttp would wait for ever for a client that does not read."""
    assert isinstance(whole.body, bytes)
    response = web.StreamResponse(status=whole.status, headers=whole.headers)
    response.content_length = len(whole.body)

    writer = ResponseWriter(request, response, timeout_seconds)
    with suppress(ConnectionError):
        await writer.open()
        if request.method != "HEAD":
            await writer.write(whole.body)
        await writer.close()
    return response


def _owner(request: web.Request, api_keys: Sequence[str]) -> str:
    """Check the request's API key, and return a digest of it."""
    if not api_keys:
        return ""

    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    for key in (token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")):
        given = key.strip().encode(errors="surrogateescape")
        if any(hmac.compare_digest(given, api_key.encode()) for api_key in api_keys):
            return hashlib.sha256(given).hexdigest()
    raise ApiError("the API key is missing or wrong", 401, code="invalid_api_key")


def as_api_error(error: Exception, request: web.Request) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, web.HTTPException):
        return ApiError(f"{error.reason}: {request.method} {request.path:.200}", error.status)

    logger.error("%s %r failed", request.method, request.path, exc_info=error)
    return ApiError("the server failed; its log has the cause", 500)


def _error_response(error: ApiError, request: web.Request) -> web.Response:
    headers = {"Retry-After": "1"} if error.status == 429 else None
    body = error.anthropic_body if request.path.startswith("/v1/messages") else error.body
    return web.json_response(body, status=error.status, headers=headers)


def allow_origins(app: web.Application, origins: Sequence[str]) -> None:
    """Let web pages of these origins call the server (CORS). `*` stands for all origins."""

    def is_allowed(request: web.Request) -> bool:
        return "*" in origins or request.headers.get(hdrs.ORIGIN) in origins

    @web.middleware
    async def answer_preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == hdrs.METH_OPTIONS and is_allowed(request):
            return web.Response(status=204, headers=_PREFLIGHT_HEADERS)
        return await handler(request)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if is_allowed(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = "*" if "*" in origins else request.headers[hdrs.ORIGIN]

    app.middlewares.insert(0, answer_preflight)  # A browser sends no API key with a preflight.
    app.on_response_prepare.append(add_headers)
