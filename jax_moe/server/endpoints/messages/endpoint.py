"""Writing a reply as one of Anthropic's messages. Each part of the reply is a block of its content."""

import json
from collections.abc import Iterator, Sequence

from jax_moe.server.choices import Choice, Usage
from jax_moe.server.endpoints.base import Endpoint, new_id
from jax_moe.server.endpoints.messages.request import read_request
from jax_moe.server.endpoints.tokens import MAX_TOKENS
from jax_moe.server.errors import ApiError
from jax_moe.server.http.writing import Event
from jax_moe.server.parsing.fields import Fields, parse_json
from jax_moe.server.parsing.sampling import read_sampling_params
from jax_moe.server.service import Client, Service
from jax_moe.text.reply import Delta, Part
from jax_moe.textfile import JsonObject


def count_tokens(service: Service, fields: Fields, client: Client) -> JsonObject:
    service.served_name(fields.take("model", str))
    request = read_request(fields, service.encoder.chat_format.reasons_and_calls_tools)
    fields.finish()
    return {"input_tokens": len(service.chat_prompt(request.chat, client, MAX_TOKENS).token_ids)}


class Messages(Endpoint):
    def __init__(self, service: Service, fields: Fields, client: Client) -> None:
        super().__init__(service, fields, client, "msg_")
        params = read_sampling_params(fields, "stop_sequences", max_tokens=fields.require("max_tokens", int))
        self._request = read_request(fields, service.encoder.chat_format.reasons_and_calls_tools)
        fields.finish()
        self.set_chat(self._request.chat, params)

        self._has_started = False
        self._streamed: list[Part] = []  # The last one's block is open.

    def has_long_events(self, choice: Choice) -> bool:
        is_in_call = bool(self._streamed) and self._streamed[-1].kind == "call"
        return is_in_call and choice.reply.parts[-1] is not self._streamed[-1]  # It closes with all its input.

    def full_response(self, choices: Sequence[Choice]) -> JsonObject:
        (choice,) = choices
        content = [self._whole_block(choice, part) for part in choice.reply.parts if self._has_block(part)]
        return self._message(choice) | {"content": content, **self._ending(choice)}

    def events(self, choice: Choice) -> Iterator[Event]:
        if not self._has_started:  # Only now is the count of cached tokens known.
            self._has_started = True
            yield {"type": "message_start", "message": self._message(choice)}

        for delta in choice.reply.deltas():
            if self._has_block(delta.part) and (delta.opens or delta.text):
                yield from self._delta_events(choice, delta)
            elif delta.text:
                yield {"type": "ping"}

    def closing(self, choices: Sequence[Choice]) -> Iterator[Event]:
        (choice,) = choices
        yield from self._close_block(choice)
        yield {"type": "message_delta", "delta": self._ending(choice), "usage": _usage_fields(choice)}
        yield {"type": "message_stop"}

    def failure(self, error: ApiError) -> Event:
        return error.anthropic_body

    def _has_block(self, part: Part) -> bool:
        if part.kind == "reasoning":
            return self._request.has_thinking_blocks
        return part.kind == "call" or bool(part.text)

    def _empty_block(self, choice: Choice, part: Part) -> JsonObject:
        if part.kind == "call":
            return {"type": "tool_use", "id": self.new_call_id(choice, part, "toolu_"), "name": part.name, "input": {}}
        if part.kind == "reasoning":
            return {"type": "thinking", "thinking": "", "signature": ""}
        return {"type": "text", "text": ""}

    def _whole_block(self, choice: Choice, part: Part) -> JsonObject:
        block = self._empty_block(choice, part)
        if part.kind == "call":
            return block | {"input": _input_of(choice, part)}
        if part.kind == "reasoning":
            return block | {"thinking": part.text if self._request.shows_thinking else "", "signature": _signature()}
        return block | {"text": part.text}

    def _delta_events(self, choice: Choice, delta: Delta) -> Iterator[Event]:
        part = delta.part
        if not self._streamed or self._streamed[-1] is not part:
            yield from self._close_block(choice)
            self._streamed.append(part)
            yield self._block_event("start", content_block=self._empty_block(choice, part))

        if part.kind == "content":
            yield self._block_event("delta", delta={"type": "text_delta", "text": delta.text})
        elif part.kind == "reasoning" and self._request.shows_thinking:
            yield self._block_event("delta", delta={"type": "thinking_delta", "thinking": delta.text})
        else:
            yield {"type": "ping"}  # It keeps a proxy from closing a stream that has nothing to show yet.

    def _close_block(self, choice: Choice) -> Iterator[Event]:
        if not self._streamed:
            return

        part = self._streamed[-1]
        if part.kind == "call":  # Its input is sent whole, since only then is it known to be JSON.
            arguments = json.dumps(_input_of(choice, part), ensure_ascii=False)
            yield self._block_event("delta", delta={"type": "input_json_delta", "partial_json": arguments})
        elif part.kind == "reasoning":
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": _signature()})
        yield self._block_event("stop")

    def _block_event(self, kind: str, **fields: JsonObject) -> Event:
        return {"type": f"content_block_{kind}", "index": len(self._streamed) - 1, **fields}

    def _message(self, choice: Choice) -> JsonObject:
        """Return the message without its content."""
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage_fields(choice),
        }

    def _ending(self, choice: Choice) -> JsonObject:
        if choice.finish_reason == "length":
            has_all_tokens = len(choice.token_ids) == self.params.max_tokens
            reason = "max_tokens" if has_all_tokens else "model_context_window_exceeded"
        elif choice.reply.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if any(part.kind == "call" for part in choice.reply.parts) else "end_turn"
        return {"stop_reason": reason, "stop_sequence": choice.reply.stop_string}


def _signature() -> str:
    """Return a random signature, since clients drop a thinking block that has none. Nothing checks it."""
    return new_id("sig_")


def _input_of(choice: Choice, call: Part) -> JsonObject:
    """Return a call's arguments as an object. Any other text is wrapped in one, so that a client can report it."""
    try:
        arguments = parse_json(call.text)
    except ApiError:
        arguments = None

    if isinstance(arguments, dict):
        return arguments
    is_cut_off = choice.finish_reason == "length" and call is choice.reply.parts[-1]
    return {} if is_cut_off else {"INVALID_JSON": call.text}


def _usage_fields(choice: Choice) -> JsonObject:
    usage = Usage.of([choice])
    return {
        "input_tokens": usage.prompt - usage.cached,  # Unlike OpenAI's count, it leaves out the cached ones.
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }
