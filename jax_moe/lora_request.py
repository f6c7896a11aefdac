"""Which adapter a request is to use."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """Names an adapter, as in vLLM. The files alone tell adapters apart, so the name and the id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]  # A PEFT adapter's folder, hub id or URL.
