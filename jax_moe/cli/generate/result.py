"""One input's result, as `--json` prints it and `--output` stores it."""

from typing import NamedTuple

from jax_moe.cli.generate.inputs import Input
from jax_moe.outputs import CompletionOutput
from jax_moe.sampling_params import SamplingParams
from jax_moe.text.harmony import HarmonyReply, speaks_harmony
from jax_moe.text.reply import ReplyMessage, message_of
from jax_moe.text.tokenizer import Tokenizer
from jax_moe.textfile import JsonObject

_FIELDS = ("id", "text", "token_ids", "finish_reason")
_MAX_TOKEN_ID = 2**31 - 1


class Result(NamedTuple):
    id: str | int | None
    text: str
    token_ids: list[int]
    finish_reason: str | None
    message: JsonObject  # The fields of a `ReplyMessage`, if the input is a conversation.
    error: str | None = None

    @classmethod
    def of(cls, given: Input, output: CompletionOutput) -> "Result":
        reply = ReplyMessage(output.content, output.reasoning, output.tool_calls)
        message = reply.fields() if "messages" in given.fields else {}
        return cls(given.fields.get("id"), output.text, output.token_ids, output.finish_reason, message, output.error)

    @classmethod
    def from_json(cls, record: JsonObject) -> "Result":
        message = {name: record[name] for name in ReplyMessage._fields if name in record}
        return cls(**{name: record[name] for name in _FIELDS}, message=message)

    def to_json(self) -> JsonObject:
        cause = {"error": self.error} if self.error else {}
        return {name: getattr(self, name) for name in _FIELDS} | self.message | cause


def is_result(record: JsonObject) -> bool:
    if not record.keys() >= set(_FIELDS) or not isinstance(record["token_ids"], list):
        return False
    return all(type(token) is int and 0 <= token <= _MAX_TOKEN_ID for token in record["token_ids"])


def from_version_1(record: JsonObject, given: Input, tokenizer: Tokenizer) -> JsonObject:
    """Return a stored result as version 2 has it.

    In version 1, the `text` of GPT-OSS's reply to a conversation ran its reasoning, calls and answer together.
    That text moves to `version_1_text`.
    """
    upgraded = record | {"version": 2}
    if "messages" not in given.fields:
        return upgraded

    if "content" not in record:  # The first release did not take a reply apart.
        upgraded |= _stored_reply(record, tokenizer).fields()
    upgraded["text"] = upgraded["content"] or ""
    if upgraded["text"] != record["text"]:
        upgraded["version_1_text"] = record["text"]
    return upgraded


def _stored_reply(record: JsonObject, tokenizer: Tokenizer) -> ReplyMessage:
    """Read a reply from its stored tokens. The release that left this undone took no tools."""
    if not speaks_harmony(tokenizer):
        return ReplyMessage(record["text"], None, [])

    reply = HarmonyReply(tokenizer, SamplingParams(), has_tools=False)
    return message_of(reply.read_whole(record["token_ids"], is_cut_off=record["finish_reason"] == "length"), 0)
