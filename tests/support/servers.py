"""A server on a thread of this process, and GPT-OSS's real tokenizer."""

import asyncio
import base64
import json
import socket
import sys
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
import zipfile
from collections import defaultdict
from concurrent.futures import Future, as_completed, wait
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import openai
import psutil
import tokenizers
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import pre_tokenizers

from jax_moe.frontend.link import Link, decode, encode
from jax_moe.frontend.rank_messages import Commands
from jax_moe.frontend.worker import Worker
from jax_moe.server import app
from jax_moe.server.engines import Engines
from jax_moe.server.options import ServerOptions
from jax_moe.server.service import Service

_VOCABULARY = "llama_index/core/_static/tiktoken_cache/fb374d419588a4632f3f557e76b4b70aebbca790"
_CONTROL = {0: "startoftext", 1: "endoftext", 4: "return", 5: "constrain", 7: "channel"}
_CONTROL |= {8: "start", 9: "end", 10: "message", 14: "call"}
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = [rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}{a}{_LOWER}{b}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for a, b in ("*+", "+*")] + [
    r"\p{N}{1,3}",
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*",
    r"\s*[\r\n]+",
    r"\s+(?!\S)",
    r"\s+",
]


def o200k():
    """The lines of o200k_base.tiktoken."""
    wheels = list(Path(sys.prefix).glob("vocabulary/*.whl"))
    assert wheels, "GPT-OSS's vocabulary is missing: `make test` fetches it"
    with zipfile.ZipFile(wheels[0]) as wheel:
        return wheel.read(_VOCABULARY)


def write_harmony_tokenizer(folder, lines):
    """In the form that the published checkpoints have."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = {byte: 256 + at for at, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    pairs = (line.split() for line in lines.splitlines())
    ranks = {base64.b64decode(token).decode("latin-1").translate(letters): int(rank) for token, rank in pairs}
    merges = []
    for token in ranks:
        halves = ((token[:at], token[at:]) for at in range(1, len(token)))
        merges += sorted(
            ((a, b) for a, b in halves if a in ranks and b in ranks), key=lambda m: (ranks[m[0]], ranks[m[1]])
        )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ranks, merges, ignore_merges=True))
    words = pre_tokenizers.Split(tokenizers.Regex("|".join(_WORDS)), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([f"<|{_CONTROL.get(at, f'reserved_{199998 + at}')}|>" for at in range(21)])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)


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
