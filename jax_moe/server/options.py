"""The server's settings. Each one that has a help text is also a flag of `serve`."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from jax_moe.validation import flag_of

RUNTIME_LORA_VARIABLE = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"


def _flag(default: float, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    names: Sequence[str]  # The base model's names for clients.
    adapters: Mapping[str, str] = field(default_factory=dict)  # Paths by name. Each is served as a model.
    updates_adapters: bool = False  # Whether clients may load and unload them.
    api_keys: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    chat_template: str | None = None
    parse_special_tokens: bool = False

    max_queued_requests: int = _flag(4096, "completions that may wait for a slot; then 429")
    request_memory_bytes: int = _flag(
        min(16 << 30, psutil.virtual_memory().total // 4), "host memory for open requests and their replies"
    )
    response_store_bytes: int = _flag(256 << 20, "host memory for the stored responses of /v1/responses")
    stall_seconds: float = _flag(60, "a longer step fails /health")
    client_timeout_seconds: float = _flag(60, "drop a client that pauses longer in sending or in reading")

    def __post_init__(self) -> None:
        for name in ("max_queued_requests", "response_store_bytes"):
            if getattr(self, name) < 0:
                raise ValueError(f"{flag_of(name)} must be 0 or more")
        for name in ("request_memory_bytes", "stall_seconds", "client_timeout_seconds"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{flag_of(name)} must be above 0")


FLAG_FIELDS = [option for option in dataclasses.fields(ServerOptions) if option.metadata]
