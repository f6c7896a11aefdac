"""The arguments of `LLM`, and the flags of `generate` and `serve`, that shape the engine."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jax_moe.engine.speculation.config import SpeculativeConfig
from jax_moe.sampling_params import LogprobsMode
from jax_moe.validation import check_integer, check_number

logger = logging.getLogger(__name__)

_USUAL_LORA_WIDTH = 64  # The ranks of all LoRA slots together. Every step pays for them all.
_FP8_NAMES = ("fp8", "fp8_e4m3")
_CACHE_DTYPES = ("auto", "bfloat16", "float32", *_FP8_NAMES)


def _option(default: float | str | None, meaning: str) -> Any:
    return dataclasses.field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """Each option that has a help text is also a flag."""

    max_model_len: int | None = _option(None, "most tokens in a request, prompt included; default: what fits")
    max_num_seqs: int | None = _option(None, "requests that run at once; default: up to 1024 on a GPU, 16 on a CPU")
    max_num_batched_tokens: int | None = _option(
        None, "tokens in a step; default: up to 16384 on a GPU, 4096 in a server or a group; 512 on a CPU"
    )
    kv_cache_bytes: int | None = _option(None, "default: what JAX has free on a GPU, up to 1 GiB on a CPU")
    kv_cache_dtype: str = _option("auto", "auto, which is the model's dtype; or fp8, which is smaller and lossy")
    moe_activation_dtype: str = _option(
        "auto", "auto, which is the model's dtype; or fp8, which is lossy, for the experts of large steps on Hopper"
    )
    gpu_memory_utilization: float | None = _option(
        None, "JAX's share of a GPU; default: up to 0.97, or 0.9 for each of several"
    )
    block_size: int = _option(128, "tokens in a page of the cache; default: 128")
    enforce_eager: bool = _option(False, "run without CUDA graphs, many times slower")
    enable_prefix_caching: bool = _option(True, "reuse the cache of a prompt's beginning; default: on")
    enable_return_routed_experts: bool = False  # Give each completion its `routed_experts`, to be replayed.
    logprobs_mode: str = _option(
        "raw_logprobs", "raw_logprobs, raw_logits, processed_logprobs or processed_logits; default: %(default)s"
    )
    speculative_config: SpeculativeConfig | None = _option(  # noqa: RUF009
        None, 'verify drafts, as in {"method": "ngram", "num_speculative_tokens": 4}'
    )
    enable_lora: bool = False  # Let each request choose an adapter, by its `lora_request`.
    max_loras: int | None = None  # Adapters that run at once. By default, 64 divided by `max_lora_rank`.
    max_lora_rank: int = 16
    lora_targets: tuple[str, ...] | None = None  # What requests' adapters can adapt, as for `add_lora`. None is all.
    favours_latency: bool = False  # A server's: a long prefill step would hold up every reply that is being streamed.

    def __post_init__(self) -> None:
        for name in ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_bytes", "max_loras"):
            if (value := getattr(self, name)) is not None:
                check_integer(name, value, 1, 2**62)

        if self.gpu_memory_utilization is not None:
            check_number("gpu_memory_utilization", self.gpu_memory_utilization, 0.001, 0.999)

        check_integer("max_lora_rank", self.max_lora_rank, 1)
        check_integer("block_size", self.block_size, 2)
        if self.block_size & (self.block_size - 1):
            raise ValueError(f"block_size must be a power of two, not {self.block_size}")

        if self.kv_cache_dtype not in _CACHE_DTYPES:
            raise ValueError(f"kv_cache_dtype (--kv-cache-dtype) must be auto or fp8, not {self.kv_cache_dtype!r:.80}")
        if (dtype := self.moe_activation_dtype) not in ("auto", "fp8"):
            raise ValueError(f"moe_activation_dtype (--moe-activation-dtype) must be auto or fp8, not {dtype!r:.80}")

        if self.logprobs_mode not in list(LogprobsMode):
            raise ValueError(f"logprobs_mode must be one of {', '.join(LogprobsMode)}, not {self.logprobs_mode!r}")

        if not isinstance(self.speculative_config, SpeculativeConfig | None):  # As the user has given it.
            object.__setattr__(self, "speculative_config", SpeculativeConfig.of(self.speculative_config))

    @property
    def has_fp8_cache(self) -> bool:
        return self.kv_cache_dtype in _FP8_NAMES

    @property
    def has_fp8_activations(self) -> bool:
        return self.moe_activation_dtype == "fp8"

    def invariance_for(self, asked: bool | None) -> bool | None:
        """Return the `batch_invariant` to load a model with. None asks for it where it can hold."""
        if self.has_fp8_cache:
            option, rounded = "kv_cache_dtype", "keys"
        elif self.has_fp8_activations:
            option, rounded = "moe_activation_dtype", "experts' inputs"
        else:
            return asked

        if asked:
            raise ValueError(f"{option} fp8 cannot go with batch_invariant: the trainer does not round its {rounded}")
        if asked is None:
            logger.warning("%s fp8 turns batch invariance off, so sampled logprobs differ from the trainer's", option)
        return False

    @property
    def lora_slots(self) -> int:
        """Return how many adapters one step can use."""
        if not self.enable_lora:
            return 0
        return self.max_loras or max(1, _USUAL_LORA_WIDTH // self.max_lora_rank)

    @classmethod
    def among(cls, arguments: Mapping[str, Any]) -> "EngineOptions":
        """Pick the engine's options out of a function's or a command's arguments."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in arguments.items() if name in names})


USER_OPTIONS = frozenset(field.name for field in dataclasses.fields(EngineOptions)) - {
    "favours_latency",
    "lora_targets",
}
