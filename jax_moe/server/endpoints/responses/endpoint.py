"""Writing a reply as a response object or as its events, and storing it."""

import itertools
from collections.abc import Iterator, Sequence

from jax_moe.server.choices import Choice, Usage
from jax_moe.server.endpoints.base import Endpoint
from jax_moe.server.endpoints.logprobs import LogprobWriter
from jax_moe.server.endpoints.responses import history
from jax_moe.server.endpoints.responses.items import OutputItem
from jax_moe.server.endpoints.responses.request import read_item, read_request
from jax_moe.server.errors import ApiError
from jax_moe.server.http.writing import Event, to_json
from jax_moe.server.parsing.fields import Fields
from jax_moe.server.service import Client, Service
from jax_moe.server.store import ResponseKey, StoredResponse
from jax_moe.text.chat import AnswerFormat, ToolChoice
from jax_moe.text.reply import Part
from jax_moe.textfile import JsonObject, JsonValue


class Responses(Endpoint):
    def __init__(self, service: Service, fields: Fields, client: Client) -> None:
        super().__init__(service, fields, client, "resp_")
        self._key = ResponseKey(client.owner, self.id)
        self._request = read_request(fields, service.store, client.owner)
        self._items: list[OutputItem] = []
        self._parts_seen = 0
        self._sequence_numbers = itertools.count()
        self.set_chat(self._request.chat, self._request.params)

    def prompt_bytes(self) -> int:
        return super().prompt_bytes() + self._request.history_bytes

    def has_long_events(self, choice: Choice) -> bool:
        return len(choice.reply.parts) > self._parts_seen  # The last item closes, with all its text and logprobs.

    def full_response(self, choices: Sequence[Choice]) -> JsonObject:
        (choice,) = choices
        for part in filter(self._is_shown, choice.reply.parts):
            self._add_item(part, choice)

        response = self._finished_response(choice)
        self._store(response)
        return response

    def opening(self) -> Iterator[Event]:
        self.service.store.leave_out(self._key, "it is still running, or it failed, or its client hung up")
        yield self._response_event("created", self._response("in_progress"))
        yield self._response_event("in_progress", self._response("in_progress"))

    def events(self, choice: Choice) -> Iterator[Event]:
        self._parts_seen = len(choice.reply.parts)
        for delta in choice.reply.deltas():
            if not self._is_shown(delta.part):
                continue
            if delta.opens:
                yield from self._close_last_item()
                self._add_item(delta.part, choice)
                yield from map(self._numbered, self._items[-1].opening_events())
            yield from map(self._numbered, self._items[-1].delta_events(delta))

    def closing(self, choices: Sequence[Choice]) -> Iterator[Event]:
        (choice,) = choices
        yield from self._close_last_item()
        response = self._finished_response(choice)
        self._store(response)
        yield self._response_event(response["status"], response)

    def failure(self, error: ApiError) -> Event:
        response = self._response("failed")
        response["error"] = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._response_event("failed", response)

    def _store(self, response: JsonObject) -> None:
        """Store the response before its client sees it finish. Its `store` field then says whether it fitted."""
        store = self.service.store
        if not self.stores:
            store.leave_out(self._key, "its request set store to false")
            return

        items = {item["id"]: read_item(item, "output") for item in response["output"]}  # As if they were sent back.
        stored = StoredResponse(
            response=to_json(response, self.is_large).encode(),
            conversation=history.to_json([*self._request.items, *items.values()]),
            items={item_id: history.to_json([item]) for item_id, item in items.items()},
        )
        response["store"] = store.put(self._key, stored)

    def _is_shown(self, part: Part) -> bool:
        return part.kind != "reasoning" or self._request.given.include_reasoning

    def _add_item(self, part: Part, choice: Choice) -> None:
        index = len(self._items)
        names = {"id": history.item_id(self.id, part.kind, index)}
        if part.name:
            names |= {"call_id": self.new_call_id(choice, part), **self._request.tools.called(part.name)}
        logprobs = LogprobWriter(self.service.tokenizer)
        self._items.append(OutputItem(index, part, choice, names, logprobs, self._request.wraps_reasoning))

    def _close_last_item(self) -> Iterator[Event]:
        if self._items:
            yield from map(self._numbered, self._items[-1].closing_events())

    def _numbered(self, event: JsonObject) -> Event:
        event["sequence_number"] = next(self._sequence_numbers)
        return event

    def _response_event(self, kind: str, response: JsonObject) -> Event:
        return self._numbered({"type": f"response.{kind}", "response": response})

    def _response(self, status: str) -> JsonObject:
        """Return the response without its output."""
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
            "instructions": request.given.instructions,
            "max_output_tokens": self.params.max_tokens,
            "metadata": request.given.metadata,
            "parallel_tool_calls": False,
            "previous_response_id": request.given.previous_response_id,
            "reasoning": {"effort": request.chat.effort, "summary": None},
            "store": self.stores,
            "temperature": self.params.temperature,
            "text": {"format": _format_fields(request.chat.answer_format)},
            "tool_choice": _tool_choice_fields(request.chat.tool_choice),
            "tools": request.tools.described,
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


def _tool_choice_fields(choice: ToolChoice) -> JsonValue:
    if choice.names is None:
        return choice.mode

    functions = [{"type": "function", "name": name} for name in choice.names]
    if choice.mode == "required" and len(functions) == 1:
        return functions[0]
    return {"type": "allowed_tools", "mode": choice.mode, "tools": functions}


def _format_fields(answer_format: AnswerFormat | None) -> JsonObject:
    if answer_format is None or answer_format.structured.schema is None:
        return {"type": "text"}
    if answer_format.structured.json_object:
        return {"type": "json_object"}
    return {
        "type": "json_schema",
        "name": answer_format.name,
        "description": answer_format.description,
        "schema": answer_format.structured.schema,
        "strict": True,
    }


def _usage_fields(usage: Usage) -> JsonObject:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.completion,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.prompt + usage.completion,
    }
