"""vLLM's routes that load and unload adapters while the server runs."""

import asyncio
import logging
from typing import Annotated, TypeVar

import msgspec
from aiohttp import web

from jax_moe.server.errors import ApiError
from jax_moe.server.http.middleware import CLIENT
from jax_moe.server.options import RUNTIME_LORA_VARIABLE
from jax_moe.server.service import Service

logger = logging.getLogger(__name__)

# Commas part the names in a label of the metrics, and the log has a line for each name.
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256, pattern=r"\A[^,\x00-\x1f]*\Z")]
_Path = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class _Load(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: _Name
    lora_path: _Path
    load_inplace: bool = False
    is_3d_lora_weight: bool = False  # The files themselves show how the experts' matrices are laid out.


class _Unload(msgspec.Struct, forbid_unknown_fields=True):
    lora_name: _Name
    lora_int_id: int | None = None  # The name alone tells adapters apart.


_Body = TypeVar("_Body", _Load, _Unload)


class AdapterRoutes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._engines = service.engines
        self._changing = asyncio.Lock()

    def table(self) -> list[web.RouteDef]:
        return [web.post("/v1/load_lora_adapter", self._load), web.post("/v1/unload_lora_adapter", self._unload)]

    async def _load(self, request: web.Request) -> web.Response:
        body = await self._read(request, _Load)
        await asyncio.shield(self._load_in_turn(body))  # The ranks read the adapter even if its client hangs up.
        return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    async def _load_in_turn(self, body: _Load) -> None:
        name = body.lora_name
        async with self._changing:
            if name in self._service.options.names:
                raise ApiError(f"{name!r} is the base model's name", param="lora_name")
            if name in self._engines.adapters and not body.load_inplace:
                message = f"the adapter {name!r} has already been loaded: set load_inplace to replace it"
                raise ApiError(message, param="lora_name")
            await self._engines.load_adapter(name, body.lora_path)
        logger.info("Loaded the adapter %r from %r", name, body.lora_path)

    async def _unload(self, request: web.Request) -> web.Response:
        name = (await self._read(request, _Unload)).lora_name
        async with self._changing:
            if name not in self._engines.adapters:
                raise ApiError(f"the adapter {name!r} cannot be found", 404, param="lora_name", code="model_not_found")
            self._engines.unload_adapter(name)
        logger.info("Unloaded the adapter %r", name)
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _read(self, request: web.Request, kind: type[_Body]) -> _Body:
        if not self._service.options.updates_adapters:
            raise ApiError(f"this route is off: start the server with --enable-lora and {RUNTIME_LORA_VARIABLE}=1", 404)
        # A web page can send any other type to a server on its reader's machine, without the server's consent.
        if request.content_type != "application/json":
            raise ApiError("the Content-Type must be application/json", 415)

        body = await self._service.body_reader.read(request, CLIENT.get().account)
        try:
            return msgspec.json.decode(body, type=kind)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise ApiError(f"the body is not valid: {error!s:.200}") from None
