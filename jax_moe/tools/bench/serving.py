"""The engine as a server runs it: behind HTTP, and under mixed traffic."""

import asyncio
import json
import random
import socket
import sys
import time
from typing import Any

import jax

from bridge.exchange.base import Delivery, Exchange
from jax_moe.engine.engine import Engine
from jax_moe.model import Model
from jax_moe.sampling_params import SamplingParams
from jax_moe.tools.bench.shapes import Case

_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {},
    {"top_p": 0.9},
    {"logprobs": 2},
    {"presence_penalty": 0.5},
]
_BURST = 24  # The most requests that arrive at once.


class Counted:
    """Stands in for the model's exchange, whose `dispatch` runs whenever a layer runs Python."""

    def __init__(self, model: Model) -> None:
        backend = model.blocks[0].moe.backend
        self._exchange: Exchange = backend.exchange
        self.ranks, self.capturable, self.combine = (
            backend.exchange.ranks,
            backend.exchange.capturable,
            backend.exchange.combine,
        )
        self.calls = 0
        for block in model.blocks:
            block.moe.backend = backend._replace(exchange=self)

    def dispatch(self, *args: Any, **kwargs: Any) -> Delivery:
        self.calls += 1
        return self._exchange.dispatch(*args, **kwargs)


def stalls(engine: Engine, counted: Counted, case: Case) -> dict[str, Any]:
    """Bursts of requests of every length up to the case's, and of every kind, on an engine that has warmed up."""
    generator, left = random.Random(0), case.requests
    shared = generator.choices(range(engine.config.vocab_size), k=case.prompt)
    compiles: list[str] = []
    steps: list[tuple[float, bool]] = []

    def listener(event: str, duration_secs: float, **_: Any) -> None:
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    while True:
        for _ in range(min(left, generator.randint(1, _BURST)) if generator.random() < 1 / 30 else 0):
            length, left = max(1, round(case.prompt * generator.random() ** 2)), left - 1
            prompt = shared[: generator.choice((0, length // 2))]
            prompt += generator.choices(range(engine.config.vocab_size), k=length - len(prompt))
            settings = generator.choice(_SETTINGS)
            engine.add(
                prompt, SamplingParams(max_tokens=generator.randint(1, case.new_tokens), ignore_eos=True, **settings)
            )
        calls, start = counted.calls, time.perf_counter()
        engine.step()
        if not engine.idle:
            steps.append((time.perf_counter() - start, counted.calls > calls))
        elif not left:
            break
    jax.monitoring.unregister_event_duration_listener(listener)
    return {
        "steps": len(steps),
        "steps_with_python": sum(entered for _, entered in steps),
        "compiles": len(compiles),
        "longest_step_ms": round(1e3 * max(steps)[0], 1),
    }


def over_http(engine: Engine, case: Case) -> dict[str, Any]:
    """The load test against this very engine, from another process."""
    from jax_moe.server import app
    from jax_moe.server.service import ServerOptions

    async def run() -> bytes:
        listener = socket.create_server(("127.0.0.1", 0))
        async with app.serving(engine, ServerOptions(names=["bench"], max_queued=case.requests), listener):
            sizes = f"--requests={case.requests} --input-tokens={case.prompt} --output-tokens={case.new_tokens}"
            command = "-m", "jax_moe", "bench", "load", f"--url={app.url_of(listener)}", "--json", *sizes.split()
            client = await asyncio.create_subprocess_exec(sys.executable, *command, stdout=asyncio.subprocess.PIPE)
            output, _ = await client.communicate()
            if client.returncode:
                raise RuntimeError("the load test failed")
            return output

    return json.loads(asyncio.run(run()))
