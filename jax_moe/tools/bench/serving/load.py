"""A load test of any OpenAI-compatible server, through streamed `/v1/completions`."""

import asyncio
import json
import logging
import random
import time
from typing import NamedTuple

import aiohttp
import numpy as np

from jax_moe.textfile import JsonObject
from jax_moe.tools.bench.engine.cases import Case

logger = logging.getLogger(__name__)

_PROMPT_IDS = range(256)  # Every vocabulary has them.
_CONNECT_SECONDS = 30
_SILENCE_SECONDS = 600
_PERCENTILES = (50, 90, 99)


class Timing(NamedTuple):
    first: float  # Seconds to the first token.
    last: float
    tokens: int


def measure(url: str, model: str | None, api_key: str | None, case: Case, concurrency: int) -> JsonObject:
    base_url = url.rstrip("/")
    if "/v1" not in url:
        base_url += "/v1"

    try:
        return asyncio.run(_run(base_url, model, api_key, case, concurrency))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise OSError(f"{url}: {error or type(error).__name__}") from None


async def _run(url: str, model: str | None, api_key: str | None, case: Case, concurrency: int) -> JsonObject:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS),
    ) as session:
        if model is None:
            model = await _first_model(session, url)
        settings = await _accepted_settings(session, url, model)

        # Not seeded, or a second run would come from the server's prefix cache.
        prompts = [random.choices(_PROMPT_IDS, k=case.prompt) for _ in range(case.requests)]
        slots = asyncio.Semaphore(concurrency)

        async def request(prompt: list[int]) -> Timing:
            async with slots:
                return await _stream(session, url, settings | {"prompt": prompt, "max_tokens": case.new_tokens})

        start = time.perf_counter()
        timings = await asyncio.gather(*map(request, prompts))
        seconds = time.perf_counter() - start

    first_token_seconds = [timing.first for timing in timings]
    per_token_seconds = [(timing.last - timing.first) / (timing.tokens - 1) for timing in timings if timing.tokens > 1]
    return {
        "requests": case.requests,
        "concurrency": concurrency,
        "tok_per_s": round(sum(timing.tokens for timing in timings) / seconds),
        **_percentiles("first_token", first_token_seconds),
        **_percentiles("per_token", per_token_seconds),
    }


async def _first_model(session: aiohttp.ClientSession, url: str) -> str:
    async with session.get(f"{url}/models") as response:
        await _check_status(response)
        models = await response.json()
    return models["data"][0]["id"]


async def _accepted_settings(session: aiohttp.ClientSession, url: str, model: str) -> JsonObject:
    """Return the fields that every request shares. A short trial shows whether the server takes `ignore_eos`."""
    settings = {"model": model, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    trial = {"prompt": [1], "max_tokens": 2}
    try:
        await _stream(session, url, settings | trial | {"ignore_eos": True})
    except ValueError:
        await _stream(session, url, settings | trial)
        logger.warning("The server does not take ignore_eos, so replies may be shorter than asked")
        return settings
    return settings | {"ignore_eos": True}


async def _stream(session: aiohttp.ClientSession, url: str, body: JsonObject) -> Timing:
    start = time.perf_counter()
    arrivals = []
    tokens = None

    async with session.post(f"{url}/completions", json=body) as response:
        await _check_status(response)
        async for line in response.content:
            data = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or data == b"[DONE]":
                continue

            chunk = json.loads(data)
            if "error" in chunk:
                raise ValueError(f"the server failed: {chunk['error']}")
            if chunk.get("choices"):
                arrivals.append(time.perf_counter() - start)
            if chunk.get("usage"):
                tokens = chunk["usage"].get("completion_tokens", tokens)

    if not arrivals or tokens is None:
        raise ValueError("the server's stream has no tokens, or no usage to count them by")
    return Timing(arrivals[0], arrivals[-1], tokens)


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = await response.text(errors="replace")
        raise ValueError(f"{response.url} answered {response.status}: {text:.300}")


def _percentiles(name: str, seconds: list[float]) -> dict[str, float | None]:
    columns: dict[str, float | None] = {}
    for percent in _PERCENTILES:
        milliseconds = round(1e3 * float(np.percentile(seconds, percent)), 2) if seconds else None
        columns[f"{name}_p{percent}_ms"] = milliseconds
    return columns
