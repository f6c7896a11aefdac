"""The server's connection to the engines, which run in the ranks' processes. Only the event loop may use it."""

import asyncio
import itertools
import socket
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from jax_moe.engine.intake import EngineInfo
from jax_moe.engine.messages import ServedAdapter, Update
from jax_moe.frontend.controller import Controller
from jax_moe.frontend.link import AsyncLink
from jax_moe.frontend.rank_messages import AdapterLoaded, Commands, FromRank, LoadAdapter, Report
from jax_moe.server.choices import Choice
from jax_moe.server.errors import ApiError


class Engines:
    def __init__(self, info: EngineInfo, links: Sequence[AsyncLink]) -> None:
        self.info = info
        self.ranks = len(links)
        self.controller = Controller(info, links)
        self.unfinished: dict[int, Choice] = {}  # By request id. A choice leaves with its last update, read or not.
        self.adapters: dict[str, ServedAdapter] = {}  # By name. Only the ranks have their matrices.
        self.lost: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # Gets why a rank was lost.

        self._links = links
        self._reported = asyncio.Event()
        self._adapter_numbers = itertools.count()
        self._loading: dict[bytes, list[AdapterLoaded]] = {}  # The ranks' answers so far.

    @classmethod
    @asynccontextmanager
    async def connected(cls, info: EngineInfo, connections: Sequence[socket.socket]) -> AsyncIterator["Engines"]:
        """Take over a connection to each rank. At the block's end, the ranks' workers return."""
        links = [await AsyncLink.open(each, f"the engine of rank {rank}") for rank, each in enumerate(connections)]
        engines = cls(info, links)
        listeners = [asyncio.create_task(engines._listen(rank)) for rank in range(len(links))]
        try:
            yield engines
            await engines.wait_until_idle()
            engines.controller.tell_all(Commands(shutdown=True))
        finally:
            for listener in listeners:
                listener.cancel()
            await asyncio.gather(*(link.close() for link in links))

    async def wait_until_idle(self) -> None:
        """Wait until every rank is ready and has no work."""
        while not self.controller.all_idle and not self.lost.done():
            await self._next_report()
        if self.lost.done():
            raise ConnectionError(self.lost.result())

    def health_error(self, stall_seconds: float) -> str | None:
        if self.lost.done():
            return self.lost.result()
        if stalled := self.controller.stalled_ranks(stall_seconds):
            return f"these ranks have been in one step for over {stall_seconds:g} s: {', '.join(map(str, stalled))}"
        return next((status.failure for status in self.controller.statuses if status.failure), None)

    def submit(self, choices: Sequence[Choice], adapter_name: str | None, cache_salt: str | None) -> None:
        """Start the choices. They keep the adapter that has this name now, whatever is loaded or unloaded later."""
        self._refuse_if_lost()
        adapter = self.adapters[adapter_name] if adapter_name else None
        for each in choices:
            request_id = self.controller.add(each.prompt, each.params, each.number, adapter, cache_salt, each.bad_words)
            each.request_id = request_id
            each.adapter_name = adapter_name
            each.rank = self.controller.balancer.rank_of(request_id)
            each.times.admitted = time.monotonic()
            self.unfinished[request_id] = each
        self._send_soon()

    def abort(self, choices: Sequence[Choice]) -> None:
        """Stop the choices. Any of them may have finished already."""
        for each in choices:
            self.unfinished.pop(each.request_id, None)
            self.controller.abort(each.request_id)
        self._send_soon()

    async def load_adapter(self, name: str, path: str) -> None:
        """Have every rank read the adapter. Only then does it replace any other of the same name."""
        adapter = ServedAdapter(b"%d" % next(self._adapter_numbers), {})
        answers = self._loading[adapter.key] = []
        for link in self._links:
            link.send(LoadAdapter(adapter.key, path))
        while len(answers) < self.ranks:
            self._refuse_if_lost()
            await self._next_report()
        del self._loading[adapter.key]

        if failed := next((answer for answer in answers if answer.error), None):
            self._unload(adapter)
            raise ApiError(str(failed.error), 404 if failed.is_missing else 400, param="lora_path")
        if name in self.adapters:
            self._unload(self.adapters[name])
        self.adapters = self.adapters | {name: adapter}  # A new dict, since other threads read the names.

    def unload_adapter(self, name: str) -> None:
        self._unload(self.adapters[name])
        self.adapters = {other: adapter for other, adapter in self.adapters.items() if other != name}

    def _unload(self, adapter: ServedAdapter) -> None:
        self.controller.unload(adapter)
        self._send_soon()

    def _send_soon(self) -> None:
        """Send after this turn of the loop, so that the turn's commands leave in one message."""
        asyncio.get_running_loop().call_soon(self.controller.send)

    def _refuse_if_lost(self) -> None:
        if self.lost.done():
            raise ApiError(self.lost.result(), 503)

    async def _next_report(self) -> None:
        self._reported.clear()
        await self._reported.wait()

    async def _listen(self, rank: int) -> None:
        try:
            while True:
                message = await self._links[rank].receive(FromRank)
                if isinstance(message, Report):
                    self._deliver(self.controller.take_report(rank, message))
                else:
                    self._loading[message.key].append(message)
                self._reported.set()
        except Exception as error:
            if not self.lost.done():
                self.lost.set_result(str(error) if isinstance(error, ConnectionError) else repr(error))
            self._deliver([Update(request_id, [], error=self.lost.result()) for request_id in self.unfinished])
            self._reported.set()

    def _deliver(self, updates: Sequence[Update]) -> None:
        for update in updates:
            choice = self.unfinished.get(update.request_id)
            if choice is None:  # It has failed already, since another rank was lost.
                continue
            choice.has_begun = True
            if not choice.inbox.put(choice, update):
                self.abort([choice])
            elif update.is_last:
                del self.unfinished[update.request_id]
