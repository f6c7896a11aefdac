"""What answers each path."""

import asyncio
import importlib.metadata
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from datetime import UTC, datetime
from typing import TypeVar

import prometheus_client
from aiohttp import web

from jax_moe.server.choices import Choice
from jax_moe.server.endpoints import messages, tokens
from jax_moe.server.endpoints.base import Endpoint
from jax_moe.server.endpoints.chat_completions import ChatCompletions
from jax_moe.server.endpoints.completions import Completions
from jax_moe.server.endpoints.responses import Responses
from jax_moe.server.errors import ApiError
from jax_moe.server.http.middleware import CLIENT, as_api_error
from jax_moe.server.http.transfer import Event, ResponseWriter, encode_events, to_json
from jax_moe.server.parsing.fields import Fields, parse_body
from jax_moe.server.service import Client, Service
from jax_moe.server.store import ResponseKey
from jax_moe.text.prompts import PromptTooLongError
from jax_moe.text.records import FieldError
from jax_moe.textfile import JsonObject

_LARGE_BODY = 64 << 10
_THREADS_FOR_LARGE_BODIES = 2  # Each busy thread takes turns at the GIL from the event loop.
_LARGE_REQUEST = 1 << 20  # Of an account, in bytes. Its longer events are written off the event loop.

Result = TypeVar("Result")
NewEndpoint = Callable[[Service, Fields, Client], Endpoint]
TokenRoute = Callable[[Service, Fields, Client], JsonObject]


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = int(time.time())
        self._large_parser = ThreadPoolExecutor(1, thread_name_prefix="large-parser")
        self._large_bodies = ThreadPoolExecutor(_THREADS_FOR_LARGE_BODIES, thread_name_prefix="large-body")

    def table(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self._chat_completions),
            web.post("/v1/completions", self._completions),
            web.post("/v1/responses", self._responses),
            web.get("/v1/responses/{id}", self._stored_response),
            web.delete("/v1/responses/{id}", self._delete_response),
            web.post("/v1/messages", self._messages),
            web.post("/v1/messages/count_tokens", self._count_tokens),
            web.post("/tokenize", self._tokenize),
            web.post("/detokenize", self._detokenize),
            web.get("/tokenizer_info", self._tokenizer_info),
            web.get("/version", self._version),
            web.get("/v1/models", self._models),
            web.get("/v1/models/{name:.+}", self._model),
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
        ]

    async def _chat_completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatCompletions)

    async def _completions(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, Completions)

    async def _responses(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, Responses)

    async def _messages(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, messages.Messages)

    async def _generate(self, request: web.Request, new_endpoint: NewEndpoint) -> web.StreamResponse:
        client = CLIENT.get()
        endpoint, choices = await self._read(request, lambda fields: self._prepare(new_endpoint, fields, client))
        client.account.charge_input(endpoint.prompt_bytes())
        with _as_bad_request():
            await self._service.check_grammar(endpoint.params)

        with self._service.admit(choices):
            if endpoint.streams:
                return await self._stream(request, endpoint, choices)
            async for _ in self._service.updates(choices):
                pass

        text = await asyncio.to_thread(lambda: to_json(endpoint.full_response(choices), endpoint.is_large))
        return web.json_response(text=text)

    async def _read(self, request: web.Request, use: Callable[[Fields], Result]) -> Result:
        """Read the body, and `use` it on a thread. Large bodies queue for their own threads, and hold up no others."""
        body = await self._service.body_reader.read(request, CLIENT.get().account)
        with _as_bad_request():
            if len(body) <= _LARGE_BODY:
                return await asyncio.to_thread(lambda: use(parse_body(body)))

            loop = asyncio.get_running_loop()
            fields = await loop.run_in_executor(self._large_parser, _parse_and_rest, body)
            return await loop.run_in_executor(self._large_bodies, use, fields)

    def _prepare(self, new_endpoint: NewEndpoint, fields: Fields, client: Client) -> tuple[Endpoint, list[Choice]]:
        endpoint = new_endpoint(self._service, fields, client)
        prompts, params = endpoint.prompts, endpoint.params
        self._service.check(prompts, params)
        return endpoint, self._service.new_choices(prompts, params, endpoint.model, endpoint.cache_salt, client.account)

    async def _stream(self, request: web.Request, endpoint: Endpoint, choices: Sequence[Choice]) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        writer = ResponseWriter(request, response, self._service.options.client_timeout_seconds)

        with suppress(ConnectionError):
            await writer.open()
            try:
                await self._write_events(writer, endpoint, choices)
            except ConnectionError:
                raise
            except Exception as error:  # The status has been sent, so the error must be an event.
                await writer.write(encode_events([endpoint.failure(as_api_error(error, request))]))
            await writer.close()
        return response

    async def _write_events(self, writer: ResponseWriter, endpoint: Endpoint, choices: Sequence[Choice]) -> None:
        async def write_long(events: Iterable[Event]) -> None:
            """These events can repeat the whole request, or the whole reply."""
            if endpoint.client.account.bytes > _LARGE_REQUEST:
                await writer.write(await asyncio.to_thread(encode_events, events, endpoint.is_large))
            else:
                await writer.write(encode_events(events))

        await write_long(endpoint.opening())
        async with aclosing(self._service.updates(choices)) as updates:
            async for choice in updates:
                if endpoint.has_long_events(choice):
                    await write_long(endpoint.events(choice))
                else:
                    await writer.write(encode_events(endpoint.events(choice)))
        await write_long(endpoint.closing(choices))

    async def _stored_response(self, request: web.Request) -> web.Response:
        if request.query.get("stream", "false") != "false":
            raise ApiError("stream is not supported for a stored response: fetch it whole", param="stream")
        stored = self._service.store.get(ResponseKey(CLIENT.get().owner, request.match_info["id"]))
        return web.json_response(body=stored.response)

    async def _delete_response(self, request: web.Request) -> web.Response:
        response_id = request.match_info["id"]
        self._service.store.delete(ResponseKey(CLIENT.get().owner, response_id))
        return web.json_response({"id": response_id, "object": "response", "deleted": True})

    async def _count_tokens(self, request: web.Request) -> web.Response:
        return await self._convert(request, messages.count_tokens)

    async def _tokenize(self, request: web.Request) -> web.Response:
        return await self._convert(request, tokens.tokenize)

    async def _detokenize(self, request: web.Request) -> web.Response:
        return await self._convert(request, tokens.detokenize)

    async def _convert(self, request: web.Request, route: TokenRoute) -> web.Response:
        client = CLIENT.get()
        text = await self._read(request, lambda fields: json.dumps(route(self._service, fields, client)))
        return web.json_response(text=text)

    async def _tokenizer_info(self, request: web.Request) -> web.Response:
        return web.json_response(text=await asyncio.to_thread(lambda: json.dumps(tokens.tokenizer_info(self._service))))

    async def _version(self, request: web.Request) -> web.Response:
        return web.json_response({"version": importlib.metadata.version("jax-moe")})

    async def _models(self, request: web.Request) -> web.Response:
        cards = [self._model_card(name) for name in self._service.names]
        return web.json_response({"object": "list", "data": cards})

    async def _model(self, request: web.Request) -> web.Response:
        name = self._service.served_name(request.match_info["name"])
        return web.json_response(self._model_card(name))

    def _model_card(self, name: str) -> JsonObject:
        base_names = self._service.options.names
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "jax-moe",
            "max_model_len": self._service.context,
            "parent": None if name in base_names else base_names[0],
            # Anthropic's clients read these.
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(self._started, UTC).isoformat(),
        }

    async def _health(self, request: web.Request) -> web.Response:
        if error := self._service.engines.health_error(self._service.options.stall_seconds):
            raise ApiError(error, 503)
        return web.json_response({"status": "ok"})

    async def _metrics(self, request: web.Request) -> web.Response:
        body = prometheus_client.generate_latest(self._service.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST})


def _parse_and_rest(body: bytes) -> Fields:
    """The parser holds the GIL. Without a rest as long, a queue of large bodies would hold up every stream."""
    start = time.thread_time()
    try:
        return parse_body(body)
    finally:
        time.sleep(time.thread_time() - start)


@contextmanager
def _as_bad_request() -> Iterator[None]:
    try:
        yield
    except PromptTooLongError as error:
        raise ApiError(str(error), code="context_length_exceeded") from None
    except FieldError as error:
        raise ApiError(str(error), param=error.field) from None
    except ValueError as error:
        raise ApiError(str(error)) from None
