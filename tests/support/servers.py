"""A server on a thread of this process, and a client for it."""

import asyncio
import json
import socket
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections import defaultdict
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager
from typing import NamedTuple

import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from jax_moe.frontend.link import Link, decode, encode
from jax_moe.frontend.rank_messages import Commands
from jax_moe.frontend.worker import Worker
from jax_moe.server import app
from jax_moe.server.engines import Engines
from jax_moe.server.options import ServerOptions
from jax_moe.server.service import Service


class Remote(NamedTuple):
    url: str

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0)

    def send(self, path, body=None, **headers):
        """The status and the body, which is parsed if it is JSON."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            response = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            text = response.read().decode()
            return response.status, json.loads(text) if "json" in response.headers["Content-Type"] else text

    @contextmanager
    def connected(self):
        """A socket whose buffer is small, so that the server soon notices a client that does not read."""
        with socket.socket() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            connection.settimeout(60)
            connection.connect(("127.0.0.1", urllib.parse.urlsplit(self.url).port))
            with connection.makefile("rwb", buffering=0) as file:
                yield file

    @contextmanager
    def unread(self, path, body):
        data = json.dumps(body)
        with self.connected() as file:
            file.write(f"POST {path} HTTP/1.1\r\nHost: m\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode())
            yield file

    @contextmanager
    def half_sent(self, path):
        """A request whose body the server is waiting for."""
        with self.connected() as file:
            head = f"POST {path} HTTP/1.1\r\nHost: m\r\nContent-Length: 99\r\nExpect: 100-continue\r\n\r\n"
            file.write(head.encode() + b'{"prompt": ')
            assert b"100 Continue" in file.readline() + file.readline()
            yield file

    def metrics(self):
        """By name, without its prefix, and labels. Each engine's value is there too, after an `@`, beside their sum."""
        values = defaultdict(float)
        for family in text_string_to_metric_families(self.send("/metrics")[1]):
            for name, labels, value, *_ in family.samples:
                others = [text for label, text in labels.items() if label not in ("model_name", "engine")]
                key = ":".join([name.removeprefix("jax_moe_").removeprefix("vllm:"), *others])
                values[key] += value
                if "engine" in labels:
                    values[f"{key}@{labels['engine']}"] = value
        return dict(values)


def sent(new):
    """A request as a rank receives it."""
    commands = Commands()
    commands.add(new)
    (added,) = decode(encode(commands), Commands).added
    (received,) = added.requests(None)
    return received


def started(function):
    """Its future. Unlike a pool's, a thread that hangs does not keep the tests from ending."""
    future = Future()

    def run():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def following(engines, new_link=Link):
    """A worker for each engine, on a thread. Yields the controller's ends of their connections."""
    near, far = zip(*(socket.socketpair() for _ in engines), strict=True)
    links = [new_link(end, "the front end") for end in far]
    workers = [started(Worker(engine, link).run) for engine, link in zip(engines, links, strict=True)]
    try:
        yield near
    finally:
        wait(workers, 60)
    assert [worker.result(0) for worker in workers] == [None] * len(engines)


@contextmanager
def front_end(info, connections, **settings):
    listener, ready = socket.create_server(("127.0.0.1", 0)), Future()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)  # Else it can hold megabytes that nobody reads.

    async def serve():
        stop = asyncio.Event()
        async with (
            Engines.connected(info, connections) as engines,
            app.serving(Service(engines, ServerOptions(names=["m"], **settings)), listener),
        ):
            ready.set_result((asyncio.get_running_loop(), stop))
            await stop.wait()

    served = started(lambda: asyncio.run(serve()))
    loop, stop = next(as_completed([ready, served], 60)).result()
    try:
        yield Remote(app.url_of(listener))
    finally:
        loop.call_soon_threadsafe(stop.set)
        served.result(60)


@contextmanager
def running(engine, **settings):
    """As `jax-moe serve`, with threads for its two processes."""
    with following([engine]) as connections, front_end(engine.info, connections, **settings) as remote:
        yield remote


def front_end_of(process):
    """Of a `jax-moe serve`."""
    children = psutil.Process(process.pid).children(recursive=True)
    return next(child for child in children if "jax_moe.server" in child.cmdline())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
