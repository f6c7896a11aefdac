"""Times the hosts' side of a job, between real processes: agreeing on a step, and streaming every rank's tokens."""

import gc
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypedDict

import numpy as np
import psutil
from jax.sharding import Mesh

from jax_moe.distributed import groups, sockets
from jax_moe.distributed.ranks import group_of, ranks_of
from jax_moe.engine.scheduling.lockstep import Lockstep
from jax_moe.engine.scheduling.scheduler import Plan, Scheduler
from jax_moe.frontend.link import Link
from jax_moe.frontend.worker import Worker
from jax_moe.model import Model
from jax_moe.server import app, process
from jax_moe.server.options import ServerOptions
from jax_moe.textfile import JsonObject
from jax_moe.tools.bench.engine import structured
from jax_moe.tools.bench.engine.cases import Case
from jax_moe.tools.bench.rows import Row
from jax_moe.tools.bench.serving import stand_in

_AGREEMENTS = 1000
_SPEEDS = (10_000, 20_000, 40_000)  # Tokens a second from each rank.


class AgreementRow(TypedDict):
    case: str
    processes: int
    cores: int | None
    median_us: int
    p99_us: int


class StreamingRow(TypedDict):
    case: str
    ranks: int
    streams: int
    offered_tok_per_s: int
    steady_tok_per_s: int  # All streams at the median one's pace, from its first token to its last.
    tok_per_s: int  # Over the whole run, with the time that it takes to send the requests.
    front_end_cores: float  # Its CPU time over the run's time.
    front_end_us_per_token: float  # Its CPU time for each token that it streams.


def rows(model: Model, mesh: Mesh, each_rank: Case) -> Iterator[Row]:
    """Yield the rows on rank 0. Every rank must call this."""
    sizes = [2**power for power in range(1, mesh.size.bit_length())]
    for size in sizes:
        if mesh.size % size == 0:
            yield from _agreement(groups.in_groups(mesh.devices, size))
    yield from _streaming(model, each_rank)


def _agreement(mesh: Mesh) -> Iterator[AgreementRow]:
    """Time the first group as it agrees on empty steps, back to back, while any other groups wait."""
    everyone = ranks_of(mesh)
    group = group_of(mesh)
    limits = stand_in.gpu_limits(slots=1, context=1)
    scheduler = Scheduler(limits)
    lockstep = Lockstep(group, limits)

    times = []
    with everyone.synchronized():
        for _ in range(_AGREEMENTS if everyone.rank < group.size else 0):
            start = time.perf_counter()
            lockstep.agree(scheduler, Plan(), is_busy=False)
            times.append(time.perf_counter() - start)

    if everyone.rank == 0:
        median, p99 = (round(1e6 * seconds) for seconds in np.percentile(times, [50, 99]))
        yield AgreementRow(case="agreement", processes=group.size, cores=os.cpu_count(), median_us=median, p99_us=p99)


def _streaming(model: Model, each_rank: Case) -> Iterator[StreamingRow]:
    """Time the real front end, links and schedulers, while `bench load` reads every stream in one more process."""
    ranks = ranks_of(model.mesh)
    engine = stand_in.StandInEngine(model, stand_in.gpu_limits(each_rank.requests, each_rank.context), step_seconds=0)
    info = engine.info
    if ranks.rank == 0:
        info = info._replace(tokenizer=structured.seeded_tokenizer(stand_in.VOCABULARY.stop, model.tokenizer.stop_ids))
    gc.collect()
    gc.freeze()  # As a server does.

    case = each_rank._replace(requests=ranks.size * each_rank.requests)
    setup = process.Setup(ServerOptions(names=["bench"], max_queued_requests=case.requests), info)
    for speed in _SPEEDS:
        engine.step_seconds = each_rank.requests / speed
        peers = sockets.connect()
        if ranks.rank > 0:
            Worker(engine, Link(peers[0], process.PEER)).run()
            continue

        listener = socket.create_server(("127.0.0.1", 0))
        url = app.url_of(listener)
        with process.started(listener, list(peers.values())) as front_end, ThreadPoolExecutor(1) as pool:
            front_end.link.send(setup)
            test = pool.submit(_load_test, front_end, url, case)
            Worker(engine, front_end.link).run()
            load, cpu_seconds = test.result()
        tokens = case.requests * case.new_tokens

        yield StreamingRow(
            case="streaming",
            ranks=ranks.size,
            streams=case.requests,
            offered_tok_per_s=ranks.size * speed,
            steady_tok_per_s=round(1e3 * case.requests / load["per_token_p50_ms"]),
            tok_per_s=load["tok_per_s"],
            front_end_cores=round(cpu_seconds * load["tok_per_s"] / tokens, 2),
            front_end_us_per_token=round(1e6 * cpu_seconds / tokens, 1),
        )


def _load_test(front_end: process.FrontEnd, url: str, case: Case) -> tuple[JsonObject, float]:
    """Return the row of `bench load`, and the CPU time that the front end took for it. Then stop the front end."""
    command = [
        *(sys.executable, "-m", "jax_moe", "bench", "load", "--json"),
        f"--url={url}",
        f"--requests={case.requests}",
        f"--input-tokens={case.prompt}",
        f"--output-tokens={case.new_tokens}",
    ]
    try:
        with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.request("GET", "/health")
            connection.getresponse()  # It comes once the front end is ready.

        cpu_times = psutil.Process(front_end.process.pid).cpu_times
        before = cpu_times()
        client = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        after = cpu_times()
    finally:
        front_end.process.terminate()

    if client.returncode:
        raise RuntimeError("the load test failed")
    return json.loads(client.stdout), after.user + after.system - before.user - before.system
