"""`/v1/chat/completions`"""

from collections.abc import Iterator
from typing import Any

from jax_moe.server import conversation
from jax_moe.server.endpoints.base import IGNORED_FIELDS, ChunkedEndpoint, Json, new_id, token_logprobs
from jax_moe.server.fields import REQUIRED, Fields, sampling_params
from jax_moe.server.service import Choice, Service
from jax_moe.text.harmony import EFFORTS


def _message(fields: Fields) -> dict[str, Any]:
    message: dict[str, Any] = {"role": conversation.role_of(fields)}
    optional = {
        "name": fields.take("name", str),
        "tool_call_id": fields.take("tool_call_id", str),
        "reasoning": fields.take("reasoning", str, default=fields.take("reasoning_content", str)),
        "tool_calls": [
            conversation.call_of(call.take("id", str, default=REQUIRED), call.section("function"))
            for call in fields.sections("tool_calls")
        ],
    }
    if message["role"] != "assistant" and not fields.has("content"):
        fields.refuse("content", "is missing")
    message["content"] = conversation.text_of(fields, "content")
    fields.finish("annotations", "parsed")
    return message | {name: value for name, value in optional.items() if value}


class ChatCompletions(ChunkedEndpoint):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__(service, fields, "chatcmpl-")
        scored, top = fields.take("logprobs", bool), fields.take("top_logprobs", int, default=0)
        if top and not scored:
            fields.refuse("top_logprobs", "needs logprobs to be true")
        max_tokens = fields.take("max_completion_tokens", int, default=fields.take("max_tokens", int))
        n, self._with_ids = fields.take("n", int, default=1), fields.take("return_token_ids", bool)
        self.params = sampling_params(fields, n=n, max_tokens=max_tokens, logprobs=top if scored else None)
        for name, neutral in (("response_format", {"type": "text"}), ("modalities", ["text"]), ("verbosity", "medium")):
            fields.choose(name, neutral)
        effort, tools = fields.choose("reasoning_effort", None, *EFFORTS), conversation.tools_of(fields, nested=True)
        messages = list(map(_message, fields.sections("messages")))
        fields.finish(*IGNORED_FIELDS)
        self.prompts = [service.chat_prompt(messages, tools, effort)]
        self._sent: dict[int, int] = {}  # Each choice's tokens.

    def _delta(self, choice: Choice) -> tuple[Json, Json]:
        """The message's fields, and the choice's, for what has not been sent yet."""
        message: Json = {} if choice.index in self._sent else {"role": "assistant"}
        positions, parts = [], choice.reply.parts
        for part, opens, text, new in choice.reply.deltas():
            earlier = 0
            if opens or part.kind == "call":
                earlier = [each is part for each in parts if each.kind == part.kind].index(True)
            if part.kind == "call" and (opens or text):
                call: Json = {"id": new_id("call_"), "type": "function"} if opens else {}
                call["function"] = {"name": part.name, "arguments": text} if opens else {"arguments": text}
                message.setdefault("tool_calls", []).append(call | {"index": earlier} if self.streams else call)
            elif part.kind != "call":
                message[part.kind] = message.get(part.kind, "") + "\n" * (earlier > 0) + text
                positions += new if part.kind == "content" else []
        if "reasoning" in message:  # Clients know it by either name.
            message["reasoning_content"] = message["reasoning"]

        called = choice.finish_reason == "stop" and any(part.kind == "call" for part in parts)
        rest: Json = {
            "index": choice.index,
            "logprobs": None,
            "finish_reason": "tool_calls" if called else choice.finish_reason,
        }
        if self.params.logprobs is not None:
            rest["logprobs"] = {"content": token_logprobs(self.service.tokenizer, choice, positions), "refusal": None}
        if self._with_ids:
            rest["token_ids"] = choice.token_ids[self._sent.get(choice.index, 0) :]
        self._sent[choice.index] = len(choice.token_ids)
        return message, rest

    def result(self, choice: Choice) -> Json:
        message, rest = self._delta(choice)
        return rest | {"message": {"content": None if "tool_calls" in message else "", "refusal": None} | message}

    def events(self, choice: Choice) -> Iterator[Json]:
        delta, rest = self._delta(choice)
        if delta or rest["finish_reason"] or self._with_ids:
            yield self.frame(self.chunk_object, [rest | {"delta": delta}])
