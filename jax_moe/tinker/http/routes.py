"""The routes of Tinker's API that the SDK's training and sampling clients use."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

import msgspec
import pydantic
from aiohttp import web
from aiohttp.typedefs import Handler
from tinker import types
from tinker.proto import tinker_public_pb2 as proto

from jax_moe.frontend.completion import Completion
from jax_moe.sampling_params import MAX_CHOICES
from jax_moe.textfile import JsonObject
from jax_moe.tinker.http.results import Result, Results
from jax_moe.tinker.service import Service, model_id_of
from jax_moe.tinker.wire import descriptions, sampling, training
from jax_moe.tinker.worker import Worker

Value = TypeVar("Value")
Body = TypeVar("Body", bound=pydantic.BaseModel)
Creation = TypeVar("Creation", types.CreateModelRequest, types.LoadWeightsRequest)
Training = TypeVar(
    "Training",
    proto.ForwardBackwardRequest,
    types.OptimStepRequest,
    types.SaveWeightsRequest,
    types.SaveWeightsForSamplerRequest,
)

_CLIENT_CONFIG = {
    # A call is then one request, which succeeds or fails whole, and a client's requests arrive in their order.
    "fwdbwd_max_chunk_len": 1 << 40,
    "fwdbwd_max_chunk_bytes_count": 1 << 40,
    "parallel_fwdbwd_chunks": False,
}


class _Arrival(NamedTuple):
    seq_id: int
    time: datetime


class _PathBody(pydantic.BaseModel):
    tinker_path: str


class Routes:
    def __init__(self, service: Service, worker: Worker, results: Results) -> None:
        self._service = service
        self._clients = service.clients
        self._worker = worker
        self._results = results
        self._last_requests: dict[str, _Arrival] = {}  # By the training client's id.

    def table(self) -> list[web.RouteDef]:
        service, clients = self._service, self._clients
        capabilities = {"model_name": service.name, "max_context_length": service.model.config.context_length}
        gets = {
            "healthz": _constant({"status": "ok"}),
            "get_server_capabilities": _constant({"supported_models": [capabilities]}),
            "samplers/{id}": _by_id(self._get_sampler),
            "training_runs/{id}": _by_id(self._get_run),
            "training_runs/{id}/checkpoints": _by_id(self._list_checkpoints),
        }
        posts = {
            "client/config": _constant(_CLIENT_CONFIG),
            "client/dynamic_config": _constant({"sample_cancel_enabled": True}),
            "telemetry": _constant({"status": "accepted"}),  # It is not kept.
            "create_session": _by_body(types.CreateSessionRequest, lambda _: {"session_id": clients.add_session()}),
            "session_heartbeat": _by_body(types.SessionHeartbeatRequest, self._heartbeat),
            "sessions/{id}/finish": self._finish_session,
            "create_model": self._creating(types.CreateModelRequest, service.create_model),
            "load_weights": self._creating(types.LoadWeightsRequest, service.load_weights),
            "get_info": _by_body(types.GetInfoRequest, self._get_info),
            "weights_info": _by_body(_PathBody, self._weights_info),
            "forward_backward": self._training(training.parse_request, service.forward_backward),
            "optim_step": self._training(types.OptimStepRequest.model_validate_json, service.optim_step),
            "save_weights": self._training(types.SaveWeightsRequest.model_validate_json, service.save_weights),
            "save_weights_for_sampler": self._training(
                types.SaveWeightsForSamplerRequest.model_validate_json, service.save_weights_for_sampler
            ),
            "create_sampling_session": _by_body(types.CreateSamplingSessionRequest, self._create_sampling_client),
            "asample": _by_body(types.SampleRequest, self._sample),
            "retrieve_future": self._retrieve,
            "cancel_future": _by_body(types.FutureRetrieveRequest, self._cancel),
        }
        return [
            *(web.get(f"/api/v1/{path}", handler) for path, handler in gets.items()),
            *(web.post(f"/api/v1/{path}", handler) for path, handler in posts.items()),
            web.delete("/api/v1/training_runs/{id}/checkpoints/{kind}/{name}", self._delete_checkpoint),
        ]

    def _on_worker(self, task: Callable[[], Value]) -> Awaitable[Value]:
        return asyncio.wrap_future(self._worker.submit(task))

    def _creating(self, kind: type[Creation], create: Callable[[Creation], JsonObject]) -> Handler:
        """Return the handler of a request that makes a training client, and so counts as its request 0."""
        return _by_body(kind, lambda body: self._in_order(model_id_of(body), 0, lambda: create(body)))

    def _training(self, read: Callable[[bytes], Training], apply: Callable[[Training], Result]) -> Handler:
        """Return the handler of a training client's request, which answers with the id of its future result."""

        async def handler(request: web.Request) -> web.Response:
            body = read(await request.read())
            self._clients.run(body.model_id)
            if not body.seq_id:
                raise ValueError("seq_id must number a training client's requests from 1")
            return web.json_response(self._in_order(body.model_id, body.seq_id, lambda: apply(body)))

        return handler

    def _in_order(self, model_id: str, seq_id: int, task: Callable[[], Result]) -> JsonObject:
        """Queue a training client's request, unless it has arrived before.

        A gap in the numbers is no error: the SDK sends each request once the one before is accepted or has failed.
        """
        request_id = f"{model_id}/{seq_id}"
        if request_id not in self._results:
            if (last := self._last_requests.get(model_id)) and seq_id <= last.seq_id:
                raise ValueError(f"request {seq_id} has come after a later one, or a second time long after the first")
            self._last_requests[model_id] = _Arrival(seq_id, datetime.now(UTC))
            self._results.start_once(request_id, lambda: self._on_worker(task))
        return {"request_id": request_id, "model_id": model_id}

    def _sample(self, body: types.SampleRequest) -> JsonObject:
        async def sampled() -> Result:
            completions: Future[list[Completion]] = Future()
            try:
                await self._on_worker(lambda: self._service.start_sampling(body, completions))
                return sampling.write_response(body, await asyncio.wrap_future(completions))
            finally:
                completions.cancel()  # The client may cancel while the worker is still starting them.

        self._clients.sampling_client(body.sampling_session_id)
        request_id = f"{body.sampling_session_id}/{secrets.token_hex(8) if body.seq_id is None else body.seq_id}"
        self._results.start_once(request_id, sampled, is_sampling=True)
        sequence_ids = [f"{request_id}/{index}" for index in range(min(body.num_samples, MAX_CHOICES))]
        return {"request_id": request_id, "sample_sequence_ids": sequence_ids}

    async def _retrieve(self, request: web.Request) -> web.Response:
        body = types.FutureRetrieveRequest.model_validate_json(await request.read())
        return await self._results.response(body.request_id)

    def _cancel(self, body: types.FutureRetrieveRequest) -> JsonObject:
        self._results.cancel(body.request_id)
        return {}

    def _heartbeat(self, body: types.SessionHeartbeatRequest) -> JsonObject:
        self._clients.session(body.session_id)
        return {}

    async def _finish_session(self, request: web.Request) -> web.Response:
        await self._on_worker(lambda: self._service.finish_session(request.match_info["id"]))
        return web.json_response({})

    def _create_sampling_client(self, body: types.CreateSamplingSessionRequest) -> JsonObject:
        return {"sampling_session_id": self._service.create_sampling_client(body)}

    def _get_sampler(self, client_id: str) -> JsonObject:
        path = self._clients.sampling_client(client_id).model_path
        return {"sampler_id": client_id, "base_model": self._service.name, "model_path": path}

    def _get_info(self, body: types.GetInfoRequest) -> JsonObject:
        return descriptions.model_info(self._clients.run(body.model_id).info, self._service.model.config.model_type)

    def _weights_info(self, body: _PathBody) -> JsonObject:
        return descriptions.weights_info(self._service.checkpoints.find(body.tinker_path).record.run)

    def _get_run(self, run_id: str) -> JsonObject:
        run = self._service.run_info(run_id)
        saved = self._service.checkpoints.of_run(run.id)
        return descriptions.training_run(run, saved, (self._last_requests.get(run.id) or saved[-1]).time)

    def _list_checkpoints(self, run_id: str) -> JsonObject:
        saved = self._service.checkpoints.of_run(self._service.run_info(run_id).id)
        return {"checkpoints": [descriptions.checkpoint(record) for record in saved]}

    async def _delete_checkpoint(self, request: web.Request) -> web.Response:
        path = "tinker://{id}/{kind}/{name}".format_map(request.match_info)
        await self._on_worker(lambda: self._service.checkpoints.remove(path))
        return web.json_response({})


def _constant(body: JsonObject) -> Handler:
    async def handler(request: web.Request) -> web.Response:
        return web.json_response(body)

    return handler


def _by_body(kind: type[Body], answer: Callable[[Body], JsonObject]) -> Handler:
    async def handler(request: web.Request) -> web.Response:
        return web.json_response(answer(kind.model_validate_json(await request.read())))

    return handler


def _by_id(answer: Callable[[str], JsonObject]) -> Handler:
    async def handler(request: web.Request) -> web.Response:
        return web.json_response(body=msgspec.json.encode(answer(request.match_info["id"])))

    return handler
