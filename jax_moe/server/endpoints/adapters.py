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

# A name has no comma, which separates names in a label of the metrics, and no line break, since it is logged.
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


async def load(service: Service, request: web.Request) -> web.Response:
    body = await _read(service, request, _Load)
    await asyncio.shield(_load(service, body))  # The ranks read the adapter even if its client hangs up.
    return web.Response(text=f"Success: LoRA adapter '{body.lora_name}' added successfully.")


async def _load(service: Service, body: _Load) -> None:
    name = body.lora_name
    async with service.changing_adapters:
        if name in service.options.names:
            raise ApiError(f"{name!r} is the base model's name", param="lora_name")
        if name in service.engines.adapters and not body.load_inplace:
            message = f"the adapter {name!r} has already been loaded: set load_inplace to replace it"
            raise ApiError(message, param="lora_name")
        await service.engines.load_adapter(name, body.lora_path)
    logger.info("Loaded the adapter %r from %r", name, body.lora_path)


async def unload(service: Service, request: web.Request) -> web.Response:
    name = (await _read(service, request, _Unload)).lora_name
    async with service.changing_adapters:
        if name not in service.engines.adapters:
            raise ApiError(f"the adapter {name!r} cannot be found", 404, param="lora_name", code="model_not_found")
        service.engines.unload_adapter(name)
    logger.info("Unloaded the adapter %r", name)
    return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")


async def _read(service: Service, request: web.Request, kind: type[_Body]) -> _Body:
    if not service.options.updates_adapters:
        raise ApiError(f"this route is off: start the server with --enable-lora and {RUNTIME_LORA_VARIABLE}=1", 404)
    # A web page can send any other type to a server on its reader's machine, without the server's consent.
    if request.content_type != "application/json":
        raise ApiError("the Content-Type must be application/json", 415)

    body = await service.body_reader.read(request, CLIENT.get().account)
    try:
        return msgspec.json.decode(body, type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ApiError(f"the body is not valid: {error!s:.200}") from None
