"""The fields that ask for structured output: OpenAI's `response_format` and `text.format`, and vLLM's own."""

from jax_moe.sampling_params import StructuredOutputsParams
from jax_moe.server.fields import Fields
from jax_moe.text.chat import AnswerFormat

_KINDS = {"json": (dict, str), "regex": (str,), "choice": (list,), "grammar": (str,), "json_object": (bool,)}
_NEUTRAL = {
    "disable_any_whitespace": 'put "x-guidance": {"whitespace_flexible": false} in the schema',
    "disable_additional_properties": 'put "additionalProperties": false in the schema',
    "disable_fallback": "there is only one backend",
}


def read_answer_format(fields: Fields, given: Fields, nested: bool) -> AnswerFormat | None:
    """`given` is OpenAI's field. A `nested` one has its schema under `json_schema`."""
    answer_format = _read_openai_format(given, nested)
    if not fields.has("structured_outputs"):
        return answer_format

    if answer_format:
        fields.refuse("structured_outputs", "cannot go with a response format: give one of the two")
    return AnswerFormat(_read_structured_outputs(fields.section("structured_outputs")))


def _read_openai_format(given: Fields, nested: bool) -> AnswerFormat | None:
    kind = given.choose("type", ["text", "json_object", "json_schema"])
    if kind != "json_schema":
        given.finish()
        return AnswerFormat(StructuredOutputsParams(json_object=True)) if kind == "json_object" else None

    definition = given.section("json_schema") if nested else given
    definition.take("strict", bool)  # The schema is enforced either way.
    answer_format = AnswerFormat(
        structured=StructuredOutputsParams(json=definition.require("schema", dict)),
        name=definition.take("name", str, default=AnswerFormat.name),
        description=definition.take("description", str),
    )
    definition.finish()
    given.finish()
    return answer_format


def _read_structured_outputs(given: Fields) -> StructuredOutputsParams:
    values = {name: given.take(name, *kinds) for name, kinds in _KINDS.items()}
    for name, advice in _NEUTRAL.items():
        given.choose(name, [False], advice)
    given.finish()
    return StructuredOutputsParams(**values)
