"""The life of a generation request: read it, hand its choices to the ranks, and send the response or its events."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress

from aiohttp import web

from jax_moe.server.choices import Choice, Inbox
from jax_moe.server.endpoints.base import Endpoint
from jax_moe.server.errors import ApiError, as_bad_request
from jax_moe.server.http.middleware import CLIENT, as_api_error
from jax_moe.server.http.writing import Event, ResponseWriter, encode_events, to_json
from jax_moe.server.parsing.fields import Fields
from jax_moe.server.service import Client, Service

_LARGE_REQUEST = 1 << 20  # In bytes of its account. Such a request's long events are encoded off the event loop.

NewEndpoint = Callable[[Service, Fields, Client], Endpoint]


async def generate(new_endpoint: NewEndpoint, service: Service, request: web.Request) -> web.StreamResponse:
    client = CLIENT.get()
    generation = await service.body_reader.parse(
        request, client.account, lambda fields: _Generation(service, new_endpoint(service, fields, client))
    )
    return await generation.respond(request)


class _Generation:
    """Runs one request. It is made on a thread, and then used on the event loop."""

    def __init__(self, service: Service, endpoint: Endpoint) -> None:
        prompts, params = endpoint.prompts, endpoint.params
        service.check(prompts, params)

        self._service = service
        self._endpoint = endpoint
        self._account = endpoint.client.account
        self._inbox = Inbox(self._account)
        self._choices: Sequence[Choice] = [
            Choice(index, prompts[index // params.n], params, service.tokenizer, self._inbox)
            for index in range(len(prompts) * params.n)
        ]

    async def respond(self, request: web.Request) -> web.StreamResponse:
        endpoint = self._endpoint
        self._account.charge_input(endpoint.prompt_bytes())
        with as_bad_request():
            await self._service.check_grammar(endpoint.params)

        with self._submitted():
            if endpoint.streams:
                return await self._stream(request)
            async for _ in self._advancing():
                pass

        text = await asyncio.to_thread(lambda: to_json(endpoint.full_response(self._choices), endpoint.is_large))
        return web.json_response(text=text)

    @contextmanager
    def _submitted(self) -> Iterator[None]:
        """Hand the choices to the ranks. Abort those that have not finished when the block ends."""
        service = self._service
        model = service.served_name(self._endpoint.model)  # An adapter may have been unloaded meanwhile.
        if len(service.engines.unfinished) + len(self._choices) > service.capacity:
            raise ApiError("the queue is full: try again shortly", 429, code="queue_full")

        adapter_name = None if model in service.options.names else model
        service.engines.submit(self._choices, adapter_name, self._endpoint.cache_salt)
        try:
            yield
        finally:
            self._inbox.close()
            if unfinished := [choice for choice in self._choices if not choice.finish_reason]:
                service.engines.abort(unfinished)
            for choice in unfinished:
                service.metrics.note_end(choice, "error" if choice.error else "abort")

    async def _advancing(self) -> AsyncGenerator[Choice, None]:
        """Yield each choice whenever it has taken an update, until all have finished."""
        unfinished = len(self._choices)
        while unfinished:
            choice, update, arrived = await self._inbox.get()
            if choice.finish_reason:  # The engine had run ahead of a stop string.
                continue
            if update.error:
                choice.error = update.error
                raise ApiError(update.error, 400 if update.is_bad_request else 500)

            earlier_tokens = len(choice.token_ids)
            choice.add(update)
            self._service.metrics.note_update(choice, update, len(choice.token_ids) - earlier_tokens, arrived)
            if choice.finish_reason:
                unfinished -= 1
                if not update.finish_reason:  # A stop string has ended it, which the engine does not see.
                    self._service.engines.abort([choice])
            yield choice

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        writer = ResponseWriter(request, response, self._service.options.client_timeout_seconds)

        with suppress(ConnectionError):
            await writer.open()
            try:
                await self._write_events(writer)
            except ConnectionError:
                raise
            except Exception as error:  # The status has been sent, so the error must be an event.
                await writer.write(encode_events([self._endpoint.failure(as_api_error(error, request))]))
            await writer.close()
        return response

    async def _write_events(self, writer: ResponseWriter) -> None:
        endpoint = self._endpoint
        await self._write_long(writer, endpoint.opening())
        async with aclosing(self._advancing()) as advancing:
            async for choice in advancing:
                if endpoint.has_long_events(choice):
                    await self._write_long(writer, endpoint.events(choice))
                else:
                    await writer.write(encode_events(endpoint.events(choice)))
        await self._write_long(writer, endpoint.closing(self._choices))

    async def _write_long(self, writer: ResponseWriter, events: Iterable[Event]) -> None:
        """Write events that can repeat the whole request, or the whole reply."""
        if self._account.bytes > _LARGE_REQUEST:
            await writer.write(await asyncio.to_thread(encode_events, events, self._endpoint.is_large))
        else:
            await writer.write(encode_events(events))
