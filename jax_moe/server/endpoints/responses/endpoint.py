"""One request for a response. Nothing is stored, so it brings its whole conversation."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from jax_moe.server.choices import Choice, Usage
from jax_moe.server.endpoints.base import Endpoint
from jax_moe.server.endpoints.responses.items import ItemEvent, OutputItem
from jax_moe.server.endpoints.responses.request import read_request
from jax_moe.server.errors import ApiError
from jax_moe.server.fields import Fields
from jax_moe.server.service import Service
from jax_moe.server.transfer import Event
from jax_moe.text.chat import Message, Tool
from jax_moe.text.reply import Part
from jax_moe.textfile import JsonObject


class Responses(Endpoint):
    def __init__(self, service: Service, fields: Fields) -> None:
        super().__init__(service, fields, "resp_")
        self._request = read_request(fields)
        self._items: list[OutputItem] = []
        self._sequence_numbers = itertools.count()

        messages = list(self._request.chat.messages)
        if self._request.instructions:
            messages.insert(0, Message("system", self._request.instructions))
        self.params = self._request.params
        self.prompts = [service.chat_prompt(dataclasses.replace(self._request.chat, messages=messages))]

    def full_response(self, choices: Sequence[Choice]) -> JsonObject:
        (choice,) = choices
        for part in choice.reply.parts:
            self._add_item(part, choice)
        return self._finished_response(choice)

    def opening(self) -> Iterator[Event]:
        yield self._event("created", {"response": self._response("in_progress")})
        yield self._event("in_progress", {"response": self._response("in_progress")})

    def events(self, choice: Choice) -> Iterator[Event]:
        for delta in choice.reply.deltas():
            if delta.opens:
                yield from self._close_last_item()
                self._add_item(delta.part, choice)
                yield from self._numbered(self._items[-1].opening_events())
            yield from self._numbered(self._items[-1].delta_events(delta))

    def closing(self, choices: Sequence[Choice]) -> Iterator[Event]:
        (choice,) = choices
        yield from self._close_last_item()
        response = self._finished_response(choice)
        yield self._event(response["status"], {"response": response})

    def failure(self, error: ApiError) -> Event:
        response = self._response("failed")
        response["error"] = {"code": "server_error", "message": str(error)}
        return self._event("failed", {"response": response})

    def _add_item(self, part: Part, choice: Choice) -> None:
        self._items.append(OutputItem(len(self._items), part, choice, self.service.tokenizer))

    def _close_last_item(self) -> Iterator[Event]:
        if self._items:
            yield from self._numbered(self._items[-1].closing_events())

    def _numbered(self, events: Iterable[ItemEvent]) -> Iterator[Event]:
        for event in events:
            yield self._event(event.kind, event.fields)

    def _event(self, kind: str, fields: JsonObject) -> Event:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}

    def _response(self, status: str) -> JsonObject:
        """With no output yet."""
        request = self._request
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "instructions": request.instructions,
            "max_output_tokens": self.params.max_tokens,
            "metadata": request.metadata,
            "parallel_tool_calls": False,
            "reasoning": {"effort": request.chat.effort, "summary": None},
            "store": False,
            "temperature": self.params.temperature,
            "tool_choice": "auto",
            "tools": [_tool_fields(tool) for tool in request.chat.offered_tools],
            "top_p": self.params.top_p,
        }

    def _finished_response(self, choice: Choice) -> JsonObject:
        if choice.finish_reason == "length":
            response = self._response("incomplete")
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response = self._response("completed")

        response["output"] = [item.finished() for item in self._items]
        response["usage"] = _usage_fields(Usage.of([choice]))
        return response


def _tool_fields(tool: Tool) -> JsonObject:
    return {
        "type": "function",
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": False,
    }


def _usage_fields(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }
