"""OpenAI's `/v1/chat/completions`."""

from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from jax_moe.server.choices import Choice
from jax_moe.server.endpoints.base import ChunkedEndpoint
from jax_moe.server.http.writing import Event
from jax_moe.server.parsing.answer_format import ResponseFormat, read_answer_format
from jax_moe.server.parsing.fields import Fields
from jax_moe.server.parsing.sampling import read_sampling_params
from jax_moe.server.service import Client, Service
from jax_moe.text.chat import EFFORTS, ChatRequest, Effort
from jax_moe.text.openai_chat import ChatMessage, ChatTool, read_tool_choice
from jax_moe.text.records import FieldError, Record, check_supported
from jax_moe.text.reply import Delta, Kind
from jax_moe.textfile import JsonObject, JsonValue


class _PromptFields(Record):
    messages: list[ChatMessage] = msgspec.field(default_factory=list)
    tools: list[ChatTool] = msgspec.field(default_factory=list)
    tool_choice: JsonValue = None
    response_format: ResponseFormat | None = None
    reasoning_effort: Effort | None = None
    chat_template_kwargs: JsonObject = msgspec.field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False


class _ReplyFields(Record):
    n: int = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    skip_special_tokens: bool = True
    include_reasoning: bool = True


def read_chat_request(fields: Fields) -> ChatRequest:
    given = fields.read(_PromptFields)
    check_supported("add_special_tokens", given.add_special_tokens, [False], "the chat format writes them")
    effort_variable = given.chat_template_kwargs.pop("reasoning_effort", None)
    check_supported("chat_template_kwargs.reasoning_effort", effort_variable, EFFORTS)

    return ChatRequest(
        messages=[message.parsed() for message in given.messages],
        tools=[tool.parsed() for tool in given.tools],
        tool_choice=read_tool_choice(given.tool_choice),
        answer_format=read_answer_format(fields, given.response_format),
        effort=given.reasoning_effort or effort_variable,
        add_generation_prompt=given.add_generation_prompt,
        continue_final_message=given.continue_final_message,
        template_variables=given.chat_template_kwargs,
    )


class ChatCompletions(ChunkedEndpoint):
    full_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, fields: Fields, client: Client) -> None:
        super().__init__(service, fields, client, "chatcmpl-")
        self._opened: Counter[tuple[int, Kind]] = Counter()  # Parts, by choice and kind.

        given = fields.read(_ReplyFields)
        if given.top_logprobs and not given.logprobs:
            raise FieldError("top_logprobs", "needs logprobs to be true")
        self._shows_reasoning = given.include_reasoning

        params = read_sampling_params(
            fields,
            n=given.n,
            max_tokens=given.max_tokens if given.max_completion_tokens is None else given.max_completion_tokens,
            logprobs=given.top_logprobs if given.logprobs else None,
            prompt_logprobs=self._prompt_logprobs,
            skip_special_tokens=given.skip_special_tokens,
        )
        request = read_chat_request(fields)
        fields.finish()
        self.set_chat(request, params)

    def full_response(self, choices: Sequence[Choice]) -> JsonObject:
        response = super().full_response(choices) | self._prompt_fields()
        if self._prompt_logprobs is not None:
            response["prompt_logprobs"] = self._logprobs.prompt_entries(choices[0], self._prompt_logprobs)
        return response

    def result(self, choice: Choice) -> JsonObject:
        deltas = choice.reply.deltas()
        message = self._message_fields(choice, deltas)
        message.setdefault("content", None if "tool_calls" in message else "")
        message["refusal"] = None
        return self._choice_fields(choice, deltas) | {"message": message}

    def events(self, choice: Choice) -> Iterator[Event]:
        deltas = choice.reply.deltas()
        message = self._message_fields(choice, deltas)
        result = self._choice_fields(choice, deltas) | {"delta": message}

        is_first = choice.index not in self._sent_tokens
        self._sent_tokens[choice.index] = len(choice.token_ids)
        if message or choice.finish_reason or self._returns_token_ids:
            yield self.chunk(result, choice) | (self._prompt_fields() if is_first else {})

    def _prompt_fields(self) -> JsonObject:
        return {"prompt_token_ids": self.prompts[0].token_ids} if self._returns_token_ids else {}

    def _message_fields(self, choice: Choice, deltas: Sequence[Delta]) -> JsonObject:
        message: JsonObject = {}
        if choice.index not in self._sent_tokens:
            message["role"] = "assistant"

        for delta in deltas:
            kind = delta.part.kind
            if kind == "reasoning" and not self._shows_reasoning:
                continue
            self._opened[choice.index, kind] += delta.opens
            number = self._opened[choice.index, kind] - 1  # Among the parts of its kind.
            if kind != "call":
                separator = "\n" if delta.opens and number else ""
                message[kind] = message.get(kind, "") + separator + delta.text
            elif delta.opens or delta.text:
                message.setdefault("tool_calls", []).append(self._call_fields(choice, delta, number))

        if "reasoning" in message:  # Clients know it by either name.
            message["reasoning_content"] = message["reasoning"]
        return message

    def _call_fields(self, choice: Choice, delta: Delta, number: int) -> JsonObject:
        call: JsonObject = {"function": {"arguments": delta.text}}
        if delta.opens:
            call["id"] = self.new_call_id(choice, delta.part)
            call["type"] = "function"
            call["function"]["name"] = delta.part.name
        if self.streams:
            call["index"] = number
        return call

    def _choice_fields(self, choice: Choice, deltas: Sequence[Delta]) -> JsonObject:
        result: JsonObject = {"index": choice.index, "logprobs": None, "finish_reason": choice.finish_reason}
        if choice.finish_reason == "stop" and any(part.kind == "call" for part in choice.reply.parts):
            result["finish_reason"] = "tool_calls"

        if self.params.logprobs is not None:
            positions = [position for delta in deltas if delta.part.kind == "content" for position in delta.positions]
            entries = self._logprobs.token_entries(choice, positions)
            result["logprobs"] = {"content": entries, "refusal": None}

        if self._returns_token_ids:
            result["token_ids"] = choice.token_ids[self._sent_tokens.get(choice.index, 0) :]
        return result
