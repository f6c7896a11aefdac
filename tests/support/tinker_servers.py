"""Tinker's SDK, and our server of its API on a thread of this process."""

import asyncio
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np
import tinker

from jax_moe.engine.options import EngineOptions
from jax_moe.server.app import url_of
from jax_moe.tinker.checkpoints import Checkpoints
from jax_moe.tinker.http.app import serving
from jax_moe.tinker.service import Service
from tests.support.processes import environment, free_port
from tests.support.servers import eventually

KEY = "tml-test"
NAME = "tiny"
SIZES = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 128, "block_size": 8}


class Server(NamedTuple):
    url: str
    service: Service

    def client(self):
        return tinker.ServiceClient(base_url=self.url, api_key=KEY)

    def rest(self):
        return tinker.RestClient(base_url=self.url, api_key=KEY)


@contextmanager
def running(model, folder, **options):
    started = Future()

    async def serve(service, listener):
        stop = asyncio.Event()
        async with serving(service, listener, KEY):
            started.set_result((asyncio.get_running_loop(), stop))
            await stop.wait()

    with socket.create_server(("127.0.0.1", 0)) as listener, closing(Checkpoints(folder)) as checkpoints:
        service = Service(
            model, NAME, EngineOptions(**SIZES, **options, logprobs_mode="processed_logprobs"), checkpoints
        )
        thread = threading.Thread(target=asyncio.run, args=[serve(service, listener)], daemon=True)
        thread.start()
        loop, stop = started.result(60)
        try:
            yield Server(url_of(listener), service)
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


def _hear_hangups():
    """The tests themselves may run under nohup."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


class Command:
    """`jax-moe tinker` as a process. It keeps its port when it is started again."""

    def __init__(self, model, folder, *flags):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.log = folder / "server.log"
        self.checkpoints = folder / "checkpoints"
        self._words = ["tinker", str(model), f"--port={port}", f"--checkpoint-dir={self.checkpoints}", *flags]

    def __enter__(self):
        with self.log.open("w") as log:
            command = [sys.executable, "-m", "jax_moe", *self._words]
            self.process = subprocess.Popen(command, stderr=log, env=environment(), preexec_fn=_hear_hangups)
        eventually(lambda: "export" in self.log.read_text() or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()

    def kill_and_restart(self):
        self.__exit__()
        self.__enter__()


def datum(ids, **inputs):
    """An example that predicts each of its tokens after the first, unless `inputs` say otherwise."""
    inputs = {"target_tokens": ids[1:]} | (inputs or {"weights": np.ones(len(ids) - 1, np.float32)})
    return tinker.Datum(tinker.ModelInput.from_ints(list(map(int, ids[:-1]))), inputs)


def logprobs_in(output):
    return [each["logprobs"].to_numpy() for each in output.loss_fn_outputs]
