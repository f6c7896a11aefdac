"""The table of the server's paths, and the handlers that generate nothing."""

import asyncio
import json
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

import prometheus_client
from aiohttp import web

from jax_moe.server.endpoints import adapters, tokens
from jax_moe.server.endpoints.chat_completions import ChatCompletions
from jax_moe.server.endpoints.completions import Completions
from jax_moe.server.endpoints.messages.endpoint import Messages, count_tokens
from jax_moe.server.endpoints.responses.endpoint import Responses
from jax_moe.server.errors import ApiError
from jax_moe.server.generation import generate
from jax_moe.server.http.middleware import CLIENT
from jax_moe.server.parsing.fields import Fields
from jax_moe.server.service import Client, Service
from jax_moe.server.store import ResponseKey
from jax_moe.textfile import JsonObject
from jax_moe.version import VERSION

JsonRoute = Callable[[Service, Fields, Client], JsonObject]


def table(service: Service) -> list[web.RouteDef]:
    return [
        web.post("/v1/chat/completions", partial(generate, ChatCompletions, service)),
        web.post("/v1/completions", partial(generate, Completions, service)),
        web.post("/v1/responses", partial(generate, Responses, service)),
        web.get("/v1/responses/{id}", partial(_stored_response, service)),
        web.delete("/v1/responses/{id}", partial(_delete_response, service)),
        web.post("/v1/messages", partial(generate, Messages, service)),
        web.post("/v1/messages/count_tokens", partial(_on_a_thread, count_tokens, service)),
        web.post("/tokenize", partial(_on_a_thread, tokens.tokenize, service)),
        web.post("/detokenize", partial(_on_a_thread, tokens.detokenize, service)),
        web.get("/tokenizer_info", partial(_tokenizer_info, service)),
        web.post("/v1/load_lora_adapter", partial(adapters.load, service)),
        web.post("/v1/unload_lora_adapter", partial(adapters.unload, service)),
        web.get("/v1/models", partial(_models, service)),
        web.get("/v1/models/{name:.+}", partial(_model, service)),
        web.get("/version", _version),
        web.get("/health", partial(_health, service)),
        web.get("/metrics", partial(_metrics, service)),
    ]


async def _stored_response(service: Service, request: web.Request) -> web.Response:
    if request.query.get("stream", "false") != "false":
        raise ApiError("stream is not supported for a stored response: fetch it whole", param="stream")
    stored = service.store.get(ResponseKey(CLIENT.get().owner, request.match_info["id"]))
    return web.json_response(body=stored.response)


async def _delete_response(service: Service, request: web.Request) -> web.Response:
    response_id = request.match_info["id"]
    service.store.delete(ResponseKey(CLIENT.get().owner, response_id))
    return web.json_response({"id": response_id, "object": "response", "deleted": True})


async def _on_a_thread(route: JsonRoute, service: Service, request: web.Request) -> web.Response:
    client = CLIENT.get()
    parse = service.body_reader.parse
    text = await parse(request, client.account, lambda fields: json.dumps(route(service, fields, client)))
    return web.json_response(text=text)


async def _tokenizer_info(service: Service, request: web.Request) -> web.Response:
    return web.json_response(text=await asyncio.to_thread(lambda: json.dumps(tokens.tokenizer_info(service))))


async def _models(service: Service, request: web.Request) -> web.Response:
    return web.json_response({"object": "list", "data": [_model_card(service, name) for name in service.model_names]})


async def _model(service: Service, request: web.Request) -> web.Response:
    return web.json_response(_model_card(service, service.served_name(request.match_info["name"])))


def _model_card(service: Service, name: str) -> JsonObject:
    base_names = service.options.names
    return {
        "id": name,
        "object": "model",
        "created": service.started,
        "owned_by": "jax-moe",
        "max_model_len": service.context,
        "parent": None if name in base_names else base_names[0],
        # Anthropic's clients read these.
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(service.started, UTC).isoformat(),
    }


async def _version(request: web.Request) -> web.Response:
    return web.json_response({"version": VERSION})


async def _health(service: Service, request: web.Request) -> web.Response:
    if error := service.engines.health_error(service.options.stall_seconds):
        raise ApiError(error, 503)
    return web.json_response({"status": "ok"})


async def _metrics(service: Service, request: web.Request) -> web.Response:
    body = prometheus_client.generate_latest(service.metrics.registry)
    return web.Response(body=body, headers={"Content-Type": prometheus_client.CONTENT_TYPE_LATEST})
