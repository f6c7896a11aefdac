"""What `/metrics` reports."""

import jax
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from jax_moe.server.worker import Worker

_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]


class Metrics:
    def __init__(self, worker: Worker) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"jax_moe_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(f"jax_moe_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)

        self.responses = counter("http_responses", "Responses to /v1 routes", "status")
        self.completions = counter("completions", "Completions that ended", "finish_reason")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included")
        self.cached_tokens = counter("cached_prompt_tokens", "Prompt tokens that came from the prefix cache")
        self.generation_tokens = counter("generation_tokens", "New tokens")
        self.first_token = histogram("time_to_first_token", "From a request's admission to a completion's first token")
        self.latency = histogram("completion", "From a request's admission to a completion's end")

        device = jax.local_devices()[0]
        for name, meaning, read in (
            ("requests_running", "Completions that hold a slot", lambda: worker.status.running),
            ("requests_waiting", "Completions that wait for one", lambda: worker.status.waiting),
            ("kv_cache_usage", "Share of the pages in use", lambda: worker.status.used_pages / worker.status.pages),
            ("preemptions", "Times that a completion lost its pages", lambda: worker.status.preemptions),
            (
                "device_bytes",
                "What JAX uses of rank 0's GPU",
                lambda: (device.memory_stats() or {}).get("bytes_in_use", 0),
            ),
        ):
            Gauge(f"jax_moe_{name}", meaning, registry=registry).set_function(read)
