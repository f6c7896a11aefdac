"""One forward pass of `transformers`, layer by layer, as NumPy arrays: what `jax-moe parity` compares against."""

import gc
import importlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class Trace(NamedTuple):
    hidden: list[np.ndarray]  # [tokens, hidden]: each layer's input, then the last layer's output.
    router_logits: list[np.ndarray]  # [tokens, experts] for each layer.
    logits: np.ndarray  # [tokens, vocab]


def trace(folder: Path, tokens: list[int], dtype: str | None) -> Trace:
    """Runs on the GPU if there is one, and frees it afterwards. By default, in bfloat16 there and float32 on a CPU."""
    result = _run(_load(folder, dtype), tokens)
    gc.collect()
    torch.cuda.empty_cache()
    return result


def _load(folder: Path, dtype: str | None) -> "PreTrainedModel":
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError('parity needs transformers: pip install ".[parity]" in the checkout') from error

    on_gpu = torch.cuda.is_available()
    dtype = dtype or ("bfloat16" if on_gpu else "float32")
    options = {}
    if "quantization_config" in json.loads((folder / "config.json").read_bytes()):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=getattr(torch, dtype),
        device_map="auto" if on_gpu else None,
        attn_implementation="eager",
        experts_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
        **options,
    )
    if dtype == "float32":  # It unpacks MXFP4 to bfloat16, whatever the dtype.
        torch.nn.Module.float(model)
    return model


def _run(model: "PreTrainedModel", tokens: list[int]) -> Trace:
    hidden = []
    router_logits = []

    def record_input(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        hidden.append(_as_rows(inputs[0]))

    def record_router(router: torch.nn.Module, inputs: tuple[torch.Tensor, ...], outputs: object) -> None:
        # Releases differ in what a router returns, but not in what it computes.
        weight_and_bias = sorted(router.parameters(), key=lambda parameter: -parameter.ndim)
        router_logits.append(_as_rows(torch.nn.functional.linear(inputs[0], *weight_and_bias)))

    for layer in model.get_submodule("model.layers").children():
        layer.register_forward_pre_hook(record_input)
        router = next(module for name, module in layer.named_modules() if name.endswith("router"))
        router.register_forward_hook(record_router)
    model.get_submodule("model.norm").register_forward_pre_hook(record_input)

    with torch.no_grad():
        output = model(torch.tensor([tokens], device=model.device), use_cache=False)
    return Trace(hidden, router_logits, _as_rows(output.logits))


def _as_rows(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().reshape(-1, tensor.shape[-1]).cpu().numpy()
