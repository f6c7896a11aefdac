"""What generation returns. Names follow vLLM's."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token.
    decoded_token: str | None = None


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: str  # JSON.


@dataclass(frozen=True)
class ToolCall:
    id: str
    function: FunctionCall
    type: Literal["function"] = "function"


@dataclass
class CompletionOutput:
    index: int
    text: str  # In a chat, this is only the answer.
    token_ids: list[int]  # The new tokens, including any stop token.
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None  # "stop", "length" or "error".
    stop_reason: int | str | None  # Which of the request's own stop tokens or strings ended it.
    routed_experts: Any = None  # int32 [prompt and new tokens but the last, layers, top_k], if the LLM returns them.

    # In a chat, these hold the assistant's message, as the server would give it.
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    error: str | None = None  # Why the completion failed. The other fields hold what came before that.


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token.
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0  # How many of the prompt's tokens came from the prefix cache.
