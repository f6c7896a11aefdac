"""LoRA steps in `transformers` and `peft`: what `jax-moe bench lora` compares against."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils
from transformers.utils.quantization_config import Mxfp4Config

OutOfMemoryError = torch.OutOfMemoryError

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
_NO_LABEL = -100
_LOSS_CHUNK = 2048  # Positions whose logits are held at once.


class Savings(NamedTuple):
    """What trades time for memory."""

    checkpointing: bool
    chunked_loss: bool  # The library's own loss holds the logits of all positions, in float32.


SAVINGS = (Savings(False, False), Savings(True, False), Savings(True, True))  # The fastest first.


class Batch(NamedTuple):
    tokens: torch.Tensor  # [1, time], as are the next two.
    positions: torch.Tensor
    labels: torch.Tensor
    masks: Mapping[str, object]  # For each type of layer.


def load(source: str, dtype: str | None, arguments: Mapping[str, Any]) -> "PeftTrainer | None":
    """None if the weights do not fit the GPU. By default, they are bfloat16 there and float32 on a CPU."""
    on_gpu = torch.cuda.is_available()
    torch_dtype = getattr(torch, dtype or ("bfloat16" if on_gpu else "float32"))
    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    # The library would go on to unpack into the host's memory, until that was full too.
    if on_gpu and _parameters(config) * torch_dtype.itemsize > torch.cuda.mem_get_info()[0]:
        return None

    options = {
        "dtype": torch_dtype,
        "device_map": "cuda" if on_gpu else None,
        # SDPA has no sinks, and FlashAttention with sinks comes from the hub. On a CPU, only eager attention has them.
        "attn_implementation": "flex_attention" if on_gpu else "eager",
        "experts_implementation": "grouped_mm",
        "use_safetensors": True,
        "trust_remote_code": False,
    }
    if hasattr(config, "quantization_config"):  # Its MXFP4 kernels have no backward pass.
        options["quantization_config"] = Mxfp4Config(dequantize=True)

    model = transformers.AutoModelForCausalLM.from_pretrained(source, **options | dict(arguments))
    if model.dtype == torch.float32:  # It unpacks MXFP4 to bfloat16, whatever the dtype.
        torch.nn.Module.float(model)
    return PeftTrainer(model.train())


def _parameters(config: transformers.PreTrainedConfig) -> int:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).num_parameters()


class PeftTrainer:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._on_gpu = model.device.type == "cuda"
        self.vocab_size: int = model.config.vocab_size

    def describe(self, savings: Savings) -> str:
        config = self._model.config
        settings = [
            str(self._model.dtype).removeprefix("torch."),
            config._attn_implementation,
            config._experts_implementation,
            *(name for name, is_on in savings._asdict().items() if is_on),
        ]
        return ", ".join(settings)

    def forget_compiled_kernels(self) -> None:
        """Before a new length. FlexAttention would otherwise compile a slower kernel, which takes any length."""
        torch.compiler.reset()

    def batch(self, token_ids: np.ndarray, positions: np.ndarray) -> Batch:
        """One row of examples, each of which begins where `positions` is zero."""
        tokens = torch.tensor(token_ids, device=self._model.device).long()
        position_ids = torch.tensor(positions, device=self._model.device).long()[None]

        # Not every release of GPT-OSS's model keeps packed examples apart by itself.
        like_embeddings = tokens[..., None].to(self._model.dtype)
        makers = {
            "full_attention": masking_utils.create_causal_mask,
            "sliding_attention": masking_utils.create_sliding_window_causal_mask,
        }
        masks = {
            kind: make(self._model.config, like_embeddings, None, None, position_ids=position_ids)
            for kind, make in makers.items()
        }
        return Batch(tokens, position_ids, tokens.masked_fill(position_ids == 0, _NO_LABEL), masks)

    @contextmanager
    def training(
        self, batch: Batch, targets: Sequence[str], rank: int, alpha: int, learning_rate: float, savings: Savings
    ) -> Iterator[Callable[[], float]]:
        """New adapters, and a function that takes a step of gradient descent on them and returns its loss."""
        self._start_afresh(savings)
        config = peft.LoraConfig(
            r=rank,
            lora_alpha=alpha,
            target_modules=_ATTENTION if "attention" in targets else [],
            target_parameters=_EXPERTS if "experts" in targets else None,
        )
        # Adapters in the model's dtype are faster than PEFT's usual float32.
        adapted = peft.get_peft_model(self._model, config, autocast_adapter_dtype=False)
        optimizer = torch.optim.SGD([each for each in adapted.parameters() if each.requires_grad], learning_rate)

        def step() -> float:
            loss = self._chunked_loss(batch) if savings.chunked_loss else self._loss(batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        try:
            yield step
        finally:
            adapted.unload()

    def peak_gigabytes(self) -> float | None:
        """Since the latest adapters were made."""
        return round(torch.cuda.max_memory_allocated() / 1e9, 1) if self._on_gpu else None

    def _start_afresh(self, savings: Savings) -> None:
        gc.collect()
        if self._on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

        if savings.checkpointing:
            self._model.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            self._model.gradient_checkpointing_disable()

    def _loss(self, batch: Batch) -> torch.Tensor:
        return self._model(**_inputs(batch), labels=batch.labels).loss

    def _chunked_loss(self, batch: Batch) -> torch.Tensor:
        hidden = self._model.model(**_inputs(batch)).last_hidden_state[0, :-1]
        labels = batch.labels[0, 1:]

        def summed(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return cross_entropy(self._model.lm_head(hidden).float(), labels, ignore_index=_NO_LABEL, reduction="sum")

        chunks = zip(hidden.split(_LOSS_CHUNK), labels.split(_LOSS_CHUNK), strict=True)
        sums = [checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.stack(sums).sum() / (labels != _NO_LABEL).sum()


def _inputs(batch: Batch) -> dict[str, object]:
    return {
        "input_ids": batch.tokens,
        "position_ids": batch.positions,
        "attention_mask": batch.masks,
        "use_cache": False,
    }
