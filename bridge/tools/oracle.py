"""One forward pass of `transformers`, layer by layer, as NumPy arrays: what `jax-moe parity` compares against."""

import gc
import importlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch


class Trace(NamedTuple):
    hidden: list[np.ndarray]  # [tokens, hidden]: each layer's input, then the last layer's output.
    router_logits: list[np.ndarray]  # [tokens, experts] for each layer.
    logits: np.ndarray  # [tokens, vocab]


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().reshape(-1, tensor.shape[-1]).cpu().numpy()


def trace(folder: Path, tokens: list[int], dtype: str | None) -> Trace:
    """Runs on the GPU if there is one, and frees it afterwards. By default, in bfloat16 there and float32 on a CPU."""
    try:
        transformers = importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError('parity needs transformers: pip install ".[parity]" in the checkout') from error

    on_gpu = torch.cuda.is_available()
    options: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
    options["dtype"] = getattr(torch, dtype or ("bfloat16" if on_gpu else "float32"))
    if "quantization_config" in json.loads((folder / "config.json").read_bytes()):
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map="auto" if on_gpu else None, use_safetensors=True, trust_remote_code=False, **options
    )
    if options["dtype"] == torch.float32:  # It unpacks MXFP4 to bfloat16, whatever the dtype.
        torch.nn.Module.float(model)

    hidden, routers = [], []

    def record_router(router: torch.nn.Module, inputs: tuple[torch.Tensor, ...], outputs: Any) -> None:
        # Releases differ in what a router returns, but not in what it computes.
        weights = sorted(router.parameters(), key=lambda weight: -weight.ndim)
        routers.append(_array(torch.nn.functional.linear(inputs[0], *weights)))

    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, inputs: hidden.append(_array(inputs[0])))
        next(part for name, part in layer.named_modules() if name.endswith("router")).register_forward_hook(
            record_router
        )
    model.model.norm.register_forward_pre_hook(lambda _, inputs: hidden.append(_array(inputs[0])))
    with torch.no_grad():
        logits = _array(model(torch.tensor([tokens], device=model.device), use_cache=False).logits)
    del model, layer
    gc.collect()
    torch.cuda.empty_cache()
    return Trace(hidden, routers, logits)
