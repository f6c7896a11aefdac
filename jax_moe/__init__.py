"""GPT-OSS from JAX: a Flax model whose experts run in `matmul_ogs`, inside XLA's CUDA graph."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax_moe import distributed
    from jax_moe.chat_encoder import ChatEncoder
    from jax_moe.checkpoint.loading import load
    from jax_moe.checkpoint.saving import save, save_adapter
    from jax_moe.llm import LLM
    from jax_moe.lora_request import LoRARequest
    from jax_moe.model.lora import add_lora
    from jax_moe.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "ChatEncoder",
    "LoRARequest",
    "SamplingParams",
    "StructuredOutputsParams",
    "add_lora",
    "distributed",
    "load",
    "save",
    "save_adapter",
]

_HOMES = {
    "ChatEncoder": "chat_encoder",
    "LLM": "llm",
    "LoRARequest": "lora_request",
    "SamplingParams": "sampling_params",
    "StructuredOutputsParams": "sampling_params",
    "add_lora": "model.lora",
    "load": "checkpoint.loading",
    "save": "checkpoint.saving",
    "save_adapter": "checkpoint.saving",
}


def __getattr__(name: str) -> Any:
    # JAX and torch take seconds to import, which `jax-moe --help` and a check of the input should not wait for.
    if name == "distributed":
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
