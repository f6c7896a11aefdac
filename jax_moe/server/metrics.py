"""The server's Prometheus metrics. Those that vLLM has too take its names and labels; an `engine` is a rank."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jax_moe.engine.messages import Update
from jax_moe.frontend.rank_messages import RankStatus
from jax_moe.server.choices import Choice
from jax_moe.server.engines import Engines
from jax_moe.server.memory import MemoryBudget
from jax_moe.server.store import ResponseStore

_LABELS = ("model_name", "engine")
_FINISH_REASONS = ("stop", "length", "abort", "error")

# Alerts name a bucket by its bound, so these have all of vLLM's. The smallest are added for our shorter times.
_FIRST_TOKEN_SECONDS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80, 160, 640, 2560),
)
_TOKEN_SECONDS = (
    *(0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
_REQUEST_SECONDS = (
    *(0.01, 0.03, 0.1, 0.3, 0.5, 0.8),
    *(1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680),
)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))

# Each name follows `vllm:`.
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached ones included",
    "prompt_tokens_cached": "Prompt tokens that came from the prefix cache",
    "prefix_cache_queries": "Tokens that were looked up in the prefix cache",
    "prefix_cache_hits": "Tokens that were found in the prefix cache",
    "generation_tokens": "New tokens",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("From a completion's admission to its first token", _FIRST_TOKEN_SECONDS),
    "inter_token_latency_seconds": ("The mean time between the tokens of each chunk", _TOKEN_SECONDS),
    "request_time_per_output_token_seconds": ("The mean time between the tokens of each completion", _TOKEN_SECONDS),
    "e2e_request_latency_seconds": ("From a completion's admission to its end", _REQUEST_SECONDS),
    "request_queue_time_seconds": ("A completion's wait for its first step", _REQUEST_SECONDS),
    "request_prefill_time_seconds": ("From a completion's first step to its first token", _REQUEST_SECONDS),
    "request_decode_time_seconds": ("From a completion's first token to its end", _REQUEST_SECONDS),
    "request_inference_time_seconds": ("From a completion's first step to its end", _REQUEST_SECONDS),
    "request_prompt_tokens": ("The prompt tokens of each completion", _TOKENS),
    "request_generation_tokens": ("The new tokens of each completion", _TOKENS),
}
# The ranks count these themselves. A counter's name ends in `_total`.
_FROM_STATUS: dict[str, tuple[str, Callable[[RankStatus], float]]] = {
    "vllm:num_requests_running": ("Completions that hold a slot", lambda rank: rank.engine.running),
    "vllm:num_requests_waiting": ("Completions that wait for a slot", lambda rank: rank.engine.waiting),
    "vllm:kv_cache_usage_perc": ("Pages in use, from 0 to 1", lambda rank: rank.engine.used_pages / rank.engine.pages),
    "vllm:num_preemptions_total": ("Times that a completion lost its pages", lambda rank: rank.engine.preemptions),
    "vllm:spec_decode_num_drafts_total": ("Runs of draft tokens that were verified", lambda rank: rank.engine.drafts),
    "vllm:spec_decode_num_draft_tokens_total": ("Draft tokens", lambda rank: rank.engine.draft_tokens),
    "vllm:spec_decode_num_accepted_tokens_total": ("Accepted draft tokens", lambda rank: rank.engine.accepted_tokens),
}


class Metrics:
    def __init__(self, model: str, engines: Engines, store: ResponseStore, memory: MemoryBudget) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_EngineMetrics(model, engines))

        self.responses = Counter("jax_moe_http_responses", "Responses to /v1 routes", ["status"], registry=registry)
        for name, meaning, read in (
            ("device_bytes", "What JAX uses of rank 0's GPU", lambda: engines.controller.statuses[0].device_bytes),
            ("request_memory_bytes", "What open requests and their replies take", lambda: memory.bytes),
            ("response_store_bytes", "What the stored responses take", lambda: store.bytes),
        ):
            Gauge(f"jax_moe_{name}", meaning, registry=registry).set_function(read)

        # Every series is there from the start, and is looked up only once, since that costs more than counting.
        ranks = range(engines.ranks)
        self._counters: list[dict[str, Counter]] = [{} for _ in ranks]
        self._histograms: list[dict[str, Histogram]] = [{} for _ in ranks]
        for name, meaning in _COUNTERS.items():
            counter = Counter(f"vllm:{name}", meaning, _LABELS, registry=registry)
            for rank in ranks:
                self._counters[rank][name] = counter.labels(model, rank)
        for name, (meaning, buckets) in _HISTOGRAMS.items():
            histogram = Histogram(f"vllm:{name}", meaning, _LABELS, buckets=buckets, registry=registry)
            for rank in ranks:
                self._histograms[rank][name] = histogram.labels(model, rank)

        ended = Counter(
            "vllm:request_success", "Completions that ended", [*_LABELS, "finished_reason"], registry=registry
        )
        self._ended = [{reason: ended.labels(model, rank, reason) for reason in _FINISH_REASONS} for rank in ranks]
        self._caches_prefixes = engines.info.limits.caches_prefixes

    def note_update(self, choice: Choice, update: Update, new_tokens: int, arrived: float) -> None:
        """Count an update that reached the front end at the time `arrived`, of which the choice took `new_tokens`."""
        counters, histograms, times = self._counters[choice.rank], self._histograms[choice.rank], choice.times
        counters["generation_tokens"].inc(new_tokens)

        if len(choice.token_ids) == new_tokens:
            times.first_token = arrived
            times.scheduled = min(times.admitted + update.queued_seconds, arrived)
            histograms["time_to_first_token_seconds"].observe(arrived - times.admitted)
            counters["prompt_tokens"].inc(len(choice.prompt))
            counters["prompt_tokens_cached"].inc(choice.cached_tokens)
            counters["prefix_cache_queries"].inc(len(choice.prompt) if self._caches_prefixes else 0)
            counters["prefix_cache_hits"].inc(choice.cached_tokens)
        elif update.token_ids:
            histograms["inter_token_latency_seconds"].observe((arrived - times.last_token) / len(update.token_ids))
        times.last_token = arrived

        if choice.finish_reason:
            self.note_end(choice, choice.finish_reason)
            self._note_finished(choice, histograms)

    def note_end(self, choice: Choice, reason: str) -> None:
        self._ended[choice.rank][reason].inc()

    def _note_finished(self, choice: Choice, histograms: dict[str, Histogram]) -> None:
        times, tokens = choice.times, len(choice.token_ids)
        histograms["e2e_request_latency_seconds"].observe(times.last_token - times.admitted)
        histograms["request_queue_time_seconds"].observe(times.scheduled - times.admitted)
        histograms["request_prefill_time_seconds"].observe(times.first_token - times.scheduled)
        histograms["request_decode_time_seconds"].observe(times.last_token - times.first_token)
        histograms["request_inference_time_seconds"].observe(times.last_token - times.scheduled)
        histograms["request_prompt_tokens"].observe(len(choice.prompt))
        histograms["request_generation_tokens"].observe(tokens)
        if tokens > 1:
            seconds = (times.last_token - times.first_token) / (tokens - 1)
            histograms["request_time_per_output_token_seconds"].observe(seconds)


class _EngineMetrics(Collector):
    """Reads the metrics that the ranks count themselves from their latest reports."""

    def __init__(self, model: str, engines: Engines) -> None:
        self._model = model
        self._engines = engines

    def collect(self) -> Iterator[Metric]:
        info, statuses = self._engines.info, self._engines.controller.statuses
        labels = [(self._model, str(rank)) for rank in range(len(statuses))]
        for name, (meaning, read) in _FROM_STATUS.items():
            yield _family(name, meaning, _LABELS, dict(zip(labels, map(read, statuses), strict=True)))

        names = ("engine", "block_size", "num_gpu_blocks", "enable_prefix_caching")
        caches = [
            (rank, info.limits.page_size, status.engine.pages, info.limits.caches_prefixes)
            for rank, status in enumerate(statuses)
        ]
        yield _family("vllm:cache_config_info", "The cache's settings", names, dict.fromkeys(caches, 1))

        if info.limits.lora_slots:
            yield self._adapters_in_use()
        if info.group_size > 1:
            tokens = {(rank,): status.balance.tokens for rank, status in enumerate(statuses)}
            padding = {(rank,): status.balance.padding for rank, status in enumerate(statuses)}
            yield _family("jax_moe_rank_step_tokens_total", "A rank's own tokens in its steps", ["rank"], tokens)
            yield _family("jax_moe_rank_padding_tokens_total", "The rest of those steps", ["rank"], padding)

    def _adapters_in_use(self) -> Metric:
        """Name the adapters in use. The value is the time, since gateways take the latest series."""
        choices = self._engines.unfinished.values()
        in_use = {(each.adapter_name, each.has_begun) for each in choices if each.adapter_name}
        running = ",".join(sorted(name for name, has_begun in in_use if has_begun))
        waiting = ",".join(sorted(name for name, has_begun in in_use if not has_begun))

        names = ("max_lora", "running_lora_adapters", "waiting_lora_adapters")
        values = (self._engines.info.limits.lora_slots, running, waiting)
        return _family("vllm:lora_requests_info", "The adapters in use", names, {values: time.time()})


def _family(name: str, meaning: str, labels: Sequence[str], series: Mapping[Any, float]) -> Metric:
    """Return a counter or a gauge. `series` maps each tuple of the labels' values to a number."""
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning, labels=labels)
    for values, value in series.items():
        family.add_metric(list(map(str, values)), value)
    return family
