"""`jax-moe serve`, under a cap on its memory, gets large and odd requests while another client reads a stream."""

import json
import re
import resource
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import pytest

from tests.support.odd_requests import odd_requests
from tests.support.processes import environment
from tests.support.requests import GOOD, IDS, TEXT
from tests.support.servers import Remote, eventually, front_end_of

FLAGS = ["--port=0", "--max-num-batched-tokens=32", "--block-size=32", "--no-enable-prefix-caching"]
SPARE_MEMORY = 1 << 30  # Beyond what each of the server's processes has once it is ready.
SECONDS_FOR_A_REQUEST = 300  # Against a hang.


class Pause(NamedTuple):
    """Between two chunks of the stream."""

    wall_seconds: float
    server_seconds: float  # Of the processor. A busy machine does not add to them.


class Listener(threading.Thread):
    """The other client. It reads a stream that does not end."""

    def __init__(self, server, processes):
        super().__init__(daemon=True)
        body = {"prompt": [1], "max_tokens": 130_000, "temperature": 0, "stream": True} | IDS
        self._stream = urllib.request.urlopen(server.url + TEXT, json.dumps(body).encode(), SECONDS_FOR_A_REQUEST)
        self._processes = processes
        self._pauses = []
        self._taken = 0
        self.start()

    def run(self):
        before = None
        for line in self._stream:
            if b"token_ids" in line:
                now = Pause(time.monotonic(), sum(sum(each.cpu_times()[:2]) for each in self._processes))
                before = before or now
                self._pauses.append(Pause(*(later - earlier for later, earlier in zip(now, before, strict=True))))
                before = now

    def take_pauses(self):
        """Wait for some more chunks, and return the pauses since the last call."""
        enough = len(self._pauses) + 3
        eventually(lambda: len(self._pauses) >= enough or not self.is_alive(), SECONDS_FOR_A_REQUEST)
        assert self.is_alive(), "the stream has ended"
        pauses = self._pauses[self._taken :]
        self._taken += len(pauses)
        return pauses


@contextmanager
def capped_server(folder, log, slots):
    command = [sys.executable, "-m", "jax_moe", "serve", folder, f"--max-num-seqs={slots}", *FLAGS]
    with (
        log.open("w") as file,
        psutil.Popen(command, stderr=file, env=environment(), stdin=subprocess.DEVNULL) as process,
    ):
        try:
            eventually(lambda: "Serving" in log.read_text() or process.poll() is not None, 600)
            assert process.poll() is None, log.read_text()
            processes = [process, front_end_of(process)]
            for each in processes:
                cap = each.memory_info().data + SPARE_MEMORY
                each.rlimit(resource.RLIMIT_DATA, (cap, cap))
                each.rlimit(resource.RLIMIT_CORE, (0, 0))
            yield processes, Remote(re.search(r"(http://127\.0\.0\.1:\d+)/v1", log.read_text())[1])
        finally:
            process.kill()


@contextmanager
def answer_to(server, path, data):
    try:
        response = urllib.request.urlopen(server.url + path, data, SECONDS_FOR_A_REQUEST)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        yield response


def check_each_is_answered_or_refused(folder, log, seeds, slots, seconds_of):
    """`seconds_of` judges a pause, which must be shorter than a second."""
    # Encoded beforehand, so that this process never keeps its own listener waiting.
    requests = [
        (name, path, json.dumps(body).encode()) for seed in seeds for name, path, body in odd_requests(seed, slots - 1)
    ]
    statuses = set()

    with capped_server(folder, log, slots) as (processes, server):
        listener = Listener(server, processes)
        listener.take_pauses()
        for name, path, data in requests:
            # A stream is accepted with its status. Its client then hangs up, since a long prompt takes a CPU minutes.
            with answer_to(server, path, data) as response:
                assert response.status in (200, 400), (name, response.read())
                assert response.status == 200 or json.load(response)["error"]["message"]
                pauses = listener.take_pauses()

            longest = max(map(seconds_of, pauses + listener.take_pauses()))
            print(f"{name}: {response.status}, the longest pause {longest:.2f} s")
            assert longest < 1, name
            statuses.add(response.status)

        assert statuses == {200, 400} and server.send(TEXT, GOOD[TEXT])[0] == 200
    assert "Traceback" not in log.read_text()


def test_with_a_vocabulary_of_bytes_by_the_processors_time(small_heads, tmp_path):
    check_each_is_answered_or_refused(small_heads.dense, tmp_path / "log", seeds=[0], slots=2, seconds_of=min)


@pytest.mark.slow
def test_with_harmony_and_its_tools_by_the_clock(harmony_model, tmp_path):
    """Run it on a machine that is not crowded."""
    folder = harmony_model.tokenizer.folder
    check_each_is_answered_or_refused(folder, tmp_path / "log", range(3), slots=8, seconds_of=lambda p: p.wall_seconds)
