"""`/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from jax_moe.server import conversation
from jax_moe.server.endpoints.base import IGNORED_FIELDS, Endpoint, Json, new_id, token_logprobs
from jax_moe.server.fields import REQUIRED, ApiError, Fields, sampling_params
from jax_moe.server.service import Choice, Service, Usage
from jax_moe.text.harmony import EFFORTS
from jax_moe.text.reply import Part

_LOGPROBS = "message.output_text.logprobs"
_ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


def _messages(fields: Fields) -> list[dict[str, Any]]:
    """The input as chat messages. One reply's reasoning, text and calls are separate items, and make one message."""
    if fields.is_text("input"):
        return [{"role": "user", "content": fields.take("input", str)}]
    messages: list[dict[str, Any]] = []

    def reply(*later: str) -> dict[str, Any]:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, later)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for item in fields.sections("input"):
        kind = item.choose("type", "message", "reasoning", "function_call", "function_call_output")
        if kind == "reasoning":
            message, text = reply("content", "tool_calls"), conversation.text_of(item, "content")
            message["reasoning"] = "\n".join(filter(None, (message.get("reasoning"), text)))
        elif kind == "message":
            role, text = conversation.role_of(item), conversation.text_of(item, "content")
            if role == "assistant":
                reply("content", "tool_calls")["content"] = text
            else:
                messages.append({"role": role, "content": text})
        elif kind == "function_call":
            call = conversation.call_of(item.take("call_id", str, default=REQUIRED), item)
            reply().setdefault("tool_calls", []).append(call)
        else:
            call_id = item.take("call_id", str, default=REQUIRED)
            messages.append({"role": "tool", "tool_call_id": call_id, "content": conversation.text_of(item, "output")})
    if not messages:
        fields.refuse("input", "is missing")
    return messages


class Responses(Endpoint):
    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__(service, fields, "resp_")
        include, top = fields.take("include", list, default=[]), fields.take("top_logprobs", int)
        logprobs = top or 0 if _LOGPROBS in include or top else None
        self.params = sampling_params(fields, max_tokens=fields.take("max_output_tokens", int), logprobs=logprobs)
        reasoning, text = fields.section("reasoning"), fields.section("text")
        effort = reasoning.choose("effort", None, *EFFORTS)
        reasoning.finish("summary", "generate_summary")
        text.choose("format", {"type": "text"})
        text.choose("verbosity", "medium")
        text.finish()
        fields.choose("truncation", "disabled")
        fields.choose("background", False)
        tools, instructions = conversation.tools_of(fields, nested=False), fields.take("instructions", str)
        messages = [{"role": "system", "content": instructions}] * bool(instructions) + _messages(fields)
        self._settings = {
            "instructions": instructions,
            "max_output_tokens": self.params.max_tokens,
            "metadata": fields.take("metadata", dict, default={}),
            "parallel_tool_calls": False,
            "reasoning": {"effort": effort, "summary": None},
            "store": False,
            "temperature": self.params.temperature,
            "tool_choice": "auto",
            "tools": [{"type": "function", "strict": False, **tool} for tool in tools],
            "top_p": self.params.top_p,
        }
        fields.finish(*IGNORED_FIELDS)
        self.prompts = [service.chat_prompt(messages, tools, effort)]
        self._numbers = itertools.count()
        self._ids: list[tuple[str, str]] = []  # Of each item, and of its call.

    def _content(self, choice: Choice, part: Part) -> Json:
        if part.kind == "reasoning":
            return {"type": "reasoning_text", "text": part.text}
        return {
            "type": "output_text",
            "text": part.text,
            "annotations": [],
            "logprobs": self._scores(choice, part.positions),
        }

    def _scores(self, choice: Choice, positions: Sequence[int]) -> list[Json]:
        return [] if self.params.logprobs is None else token_logprobs(self.service.tokenizer, choice, positions)

    def _item(self, choice: Choice, index: int, done: bool = True) -> Json:
        part = choice.reply.parts[index]
        if index == len(self._ids):
            self._ids.append((new_id(_ID_PREFIXES[part.kind]), new_id("call_")))
        cut = choice.finish_reason == "length" and index == len(choice.reply.parts) - 1
        item = {
            "id": self._ids[index][0],
            "status": "in_progress" if not done else "incomplete" if cut else "completed",
        }
        if part.kind == "call":
            call = {"call_id": self._ids[index][1], "name": part.name, "arguments": part.text if done else ""}
            return item | {"type": "function_call"} | call
        kind = (
            {"type": "reasoning", "summary": []}
            if part.kind == "reasoning"
            else {"type": "message", "role": "assistant"}
        )
        return {**item, **kind, "content": [self._content(choice, part)] if done else []}

    def _response(self, status: str, **fields: Any) -> Json:
        frame = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model, "status": status}
        return frame | {"output": [], "error": None, "incomplete_details": None} | self._settings | fields

    def full_response(self, choices: Sequence[Choice]) -> Json:
        (choice,), usage = choices, Usage.of(choices)
        cut = choice.finish_reason == "length"
        return self._response(
            "incomplete" if cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if cut else None,
            output=[self._item(choice, index) for index in range(len(choice.reply.parts))],
            usage={
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.completion,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.completion,
            },
        )

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about(self, index: int, part: Part) -> Json:
        return {"item_id": self._ids[index][0], "output_index": index} | (
            {} if part.kind == "call" else {"content_index": 0}
        )

    def opening(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def events(self, choice: Choice) -> Iterator[Json]:
        for part, opens, text, positions in choice.reply.deltas():
            if opens:
                yield from self._close_item(choice)
                yield self._event(
                    "output_item.added", output_index=len(self._ids), item=self._item(choice, len(self._ids), False)
                )
            about = self._about(len(self._ids) - 1, part)
            if opens and part.kind != "call":
                yield self._event("content_part.added", **about, part=self._content(choice, Part(part.kind)))
            scores = {"logprobs": self._scores(choice, positions)} if part.kind == "content" else {}
            if text or scores.get("logprobs"):
                yield self._event(f"{_TEXT_EVENTS[part.kind]}.delta", **about, delta=text, **scores)

    def _close_item(self, choice: Choice) -> Iterator[Json]:
        if not self._ids:
            return
        index = len(self._ids) - 1
        part = choice.reply.parts[index]
        about, done = self._about(index, part), f"{_TEXT_EVENTS[part.kind]}.done"
        if part.kind == "call":
            yield self._event(done, **about, name=part.name, arguments=part.text)
        else:
            content = self._content(choice, part)
            yield self._event(
                done, **about, **{name: content[name] for name in ("text", "logprobs") if name in content}
            )
            yield self._event("content_part.done", **about, part=content)
        yield self._event("output_item.done", output_index=index, item=self._item(choice, index))

    def closing(self, choices: Sequence[Choice]) -> Iterator[Json | str]:
        yield from self._close_item(choices[0])
        response = self.full_response(choices)
        yield self._event(response["status"], response=response)

    def failure(self, error: ApiError) -> Json:
        return self._event(
            "failed", response=self._response("failed", error={"code": "server_error", "message": str(error)})
        )
