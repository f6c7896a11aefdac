"""The items of a response's output, whole and as the events of a stream. Each is one part of the reply."""

from collections.abc import Iterator, Sequence

from jax_moe.server.choices import Choice
from jax_moe.server.endpoints.logprobs import LogprobWriter
from jax_moe.text.reply import Delta, Part
from jax_moe.textfile import JsonObject

_TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}
_WRAPPED = "jax-moe:"  # It marks our own `encrypted_content`, which is plain, since the client gets the text anyway.


def unwrapped_reasoning(encrypted_content: str | None) -> str:
    """Return the reasoning in our own `encrypted_content`, or an empty string for another server's."""
    return encrypted_content[len(_WRAPPED) :] if encrypted_content and encrypted_content.startswith(_WRAPPED) else ""


class OutputItem:
    """Writes one item. `names` has its `id`, and for a call its `call_id`, its `name` and any `namespace`."""

    def __init__(
        self, index: int, part: Part, choice: Choice, names: JsonObject, logprobs: LogprobWriter, wraps_reasoning: bool
    ) -> None:
        self._index = index
        self._part = part
        self._choice = choice
        self._names = names
        self._writer = logprobs
        self._is_wrapped = wraps_reasoning and part.kind == "reasoning"

    def finished(self) -> JsonObject:
        is_cut_off = self._choice.finish_reason == "length" and self._part is self._choice.reply.parts[-1]
        item = self._empty("incomplete" if is_cut_off else "completed")
        if self._part.kind == "call":
            item["arguments"] = self._part.text
        else:
            item["content"] = [self._content(self._part.text, self._part.positions)]
        if self._is_wrapped:
            item["encrypted_content"] = _WRAPPED + self._part.text
        return item

    def opening_events(self) -> Iterator[JsonObject]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": self._empty("in_progress")}
        if self._part.kind != "call":
            yield self._event("content_part.added", {"part": self._content("", [])})

    def delta_events(self, delta: Delta) -> Iterator[JsonObject]:
        fields: JsonObject = {"delta": delta.text}
        if self._part.kind == "content":
            fields["logprobs"] = self._logprobs(delta.positions)
        if delta.text or fields.get("logprobs"):
            yield self._event(f"{_TEXT_EVENTS[self._part.kind]}.delta", fields)

    def closing_events(self) -> Iterator[JsonObject]:
        part = self._part
        text_done = f"{_TEXT_EVENTS[part.kind]}.done"
        if part.kind == "call":
            yield self._event(text_done, {"name": self._names["name"], "arguments": part.text})
        else:
            content = self._content(part.text, part.positions)
            yield self._event(text_done, {name: content[name] for name in ("text", "logprobs") if name in content})
            yield self._event("content_part.done", {"part": content})
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.finished()}

    def _empty(self, status: str) -> JsonObject:
        item = {**self._names, "status": status}
        if self._part.kind == "call":
            return {**item, "type": "function_call", "arguments": ""}
        if self._part.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": []}
        phase = "commentary" if self._part.is_preamble else "final_answer"
        return {**item, "type": "message", "role": "assistant", "phase": phase, "content": []}

    def _content(self, text: str, positions: Sequence[int]) -> JsonObject:
        if self._part.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self._logprobs(positions)}

    def _logprobs(self, positions: Sequence[int]) -> list[JsonObject]:
        if self._choice.params.logprobs is None:
            return []
        return self._writer.token_entries(self._choice, positions)

    def _event(self, kind: str, fields: JsonObject) -> JsonObject:
        event = {"type": f"response.{kind}", "item_id": self._names["id"], "output_index": self._index, **fields}
        if self._part.kind != "call":
            event["content_index"] = 0
        return event
