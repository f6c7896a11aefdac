"""The fields that ask for structured output: OpenAI's `response_format` and `text.format`, and vLLM's own."""

from typing import Literal

from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.server.parsing.fields import Fields
from jax_moe.text.chat import AnswerFormat
from jax_moe.text.records import FieldError, Record, check_supported
from jax_moe.textfile import JsonObject

_NEUTRAL = {
    "disable_any_whitespace": 'put "x-guidance": {"whitespace_flexible": false} in the schema',
    "disable_additional_properties": 'put "additionalProperties": false in the schema',
    "disable_fallback": "there is only one backend",
}


class _Definition(Record):
    schema: JsonObject | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # The schema is enforced either way.


class TextFormat(_Definition):
    """The format as `/v1/responses` and `/v1/messages` take it."""

    type: Literal["text", "json_object", "json_schema"] | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and self.schema is None:
            raise FieldError("schema", "is missing")
        if self.type != "json_schema" and self.schema is not None:
            raise FieldError("schema", 'needs the type "json_schema"')


class ResponseFormat(Record):
    """The format as `/v1/completions` and `/v1/chat/completions` take it."""

    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: _Definition | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and (self.json_schema is None or self.json_schema.schema is None):
            raise FieldError("json_schema.schema", "is missing")
        if self.type != "json_schema" and self.json_schema is not None:
            raise FieldError("json_schema", 'needs the type "json_schema"')


class _StructuredOutputs(Record):
    json: JsonObject | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    disable_fallback: bool | None = None

    def __post_init__(self) -> None:
        for name, advice in _NEUTRAL.items():
            check_supported(name, getattr(self, name), [False], advice)

    def params(self) -> StructuredOutputsParams:
        names = [name for name in self.__struct_fields__ if name not in _NEUTRAL]
        return StructuredOutputsParams(**{name: getattr(self, name) for name in names})


def read_answer_format(fields: Fields, given: TextFormat | ResponseFormat | None) -> AnswerFormat | None:
    """Return the format that the route's own field has `given`, or else that of vLLM's `structured_outputs`."""
    structured = fields.take("structured_outputs", _StructuredOutputs)
    if given is None or given.type in (None, "text"):
        return AnswerFormat(structured.params()) if structured else None
    if structured:
        raise FieldError("structured_outputs", "cannot go with a response format: give one of the two")

    definition = given.json_schema if isinstance(given, ResponseFormat) else given
    if definition is None or definition.schema is None:
        return AnswerFormat(StructuredOutputsParams(json_object=True))
    name = definition.name or AnswerFormat.name
    return AnswerFormat(StructuredOutputsParams(json=definition.schema), name, definition.description)
