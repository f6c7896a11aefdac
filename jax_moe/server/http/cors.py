"""Lets web pages of other origins call the server."""

from collections.abc import Collection

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

_PREFLIGHT_HEADERS = (
    (hdrs.ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
    (hdrs.ACCESS_CONTROL_ALLOW_HEADERS, "Authorization, *"),  # The wildcard does not cover Authorization.
    (hdrs.ACCESS_CONTROL_MAX_AGE, "600"),
)


def allow_origins(app: web.Application, origins: Collection[str]) -> None:
    """`*` allows all."""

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

    app.middlewares.insert(0, answer_preflight)  # A browser sends no API key with it.
    app.on_response_prepare.append(add_headers)
