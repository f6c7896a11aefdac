"""A load test of any OpenAI-compatible server, through streamed `/v1/completions`."""

import asyncio
import json
import logging
import random
import time
from typing import Any, NamedTuple

import aiohttp
import numpy as np

from jax_moe.tools.bench.shapes import Case

logger = logging.getLogger(__name__)

_PROMPT_IDS = range(256)  # Every vocabulary has them.
_SILENCE_SECONDS = 600


class Timing(NamedTuple):
    first: float  # Seconds to the first token.
    last: float
    tokens: int


async def _checked(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if response.status != 200:
        raise ValueError(f"{response.url} answered {response.status}: {await response.text(errors='replace'):.300}")
    return response


async def _stream(session: aiohttp.ClientSession, url: str, body: dict[str, Any]) -> Timing:
    start, times, tokens = time.perf_counter(), [], None
    async with session.post(f"{url}/completions", json=body) as response:
        async for line in (await _checked(response)).content:
            if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                chunk = json.loads(data)
                if "error" in chunk:
                    raise ValueError(f"the server failed: {chunk['error']}")
                times += [time.perf_counter() - start] * bool(chunk.get("choices"))
                tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
    if not times or tokens is None:
        raise ValueError("the server's stream has no tokens, or no usage to count them by")
    return Timing(times[0], times[-1], tokens)


def _percentiles(name: str, seconds: list[float]) -> dict[str, float | None]:
    return {
        f"{name}_p{p}_ms": round(1e3 * float(np.percentile(seconds, p)), 2) if seconds else None for p in (50, 90, 99)
    }


async def _run(url: str, model: str | None, api_key: str | None, case: Case, concurrency: int) -> dict[str, Any]:
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE_SECONDS),
    ) as session:
        if model is None:
            async with session.get(f"{url}/models") as response:
                model = (await (await _checked(response)).json())["data"][0]["id"]
        body = {"model": model, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        try:
            await _stream(session, url, body | {"prompt": [1], "max_tokens": 2, "ignore_eos": True})
            body["ignore_eos"] = True
        except ValueError:
            await _stream(session, url, body | {"prompt": [1], "max_tokens": 2})
            logger.warning("The server does not take ignore_eos, so replies may be shorter than asked")

        # Not seeded, or a second run would come from the server's prefix cache.
        prompts, slots = (
            [random.choices(_PROMPT_IDS, k=case.prompt) for _ in range(case.requests)],
            asyncio.Semaphore(concurrency),
        )

        async def request(prompt: list[int]) -> Timing:
            async with slots:
                return await _stream(session, url, body | {"prompt": prompt, "max_tokens": case.new_tokens})

        start = time.perf_counter()
        timings = await asyncio.gather(*map(request, prompts))
        seconds = time.perf_counter() - start
    return {
        "requests": case.requests,
        "concurrency": concurrency,
        "tok_per_s": round(sum(each.tokens for each in timings) / seconds),
        **_percentiles("first_token", [each.first for each in timings]),
        **_percentiles(
            "per_token", [(each.last - each.first) / (each.tokens - 1) for each in timings if each.tokens > 1]
        ),
    }


def measure(url: str, model: str | None, api_key: str | None, case: Case, concurrency: int) -> dict[str, Any]:
    base = url.rstrip("/") if "/v1" in url else f"{url.rstrip('/')}/v1"
    try:
        return asyncio.run(_run(base, model, api_key, case, concurrency))
    except (aiohttp.ClientError, TimeoutError) as error:
        raise OSError(f"{url}: {error or type(error).__name__}") from None
