"""A tool's parameters, as pydantic writes them, reach GPT-OSS as their types."""

import enum
import re
from typing import Literal

import pytest
from pydantic import BaseModel, Field, create_model


class Mode(enum.Enum):
    BUS = "bus"
    RAIL = "rail"


class Stop(BaseModel):
    town: str = Field(description="Its name")
    mode: Mode


class Tree(BaseModel):
    children: list["Tree"]


@pytest.fixture
def signature(harmony_llm):
    def of(schema):
        tools = [{"name": "f", "parameters": schema}]
        prompt = harmony_llm._encoder.encode({"messages": [{"role": "user", "content": "?"}]}, tools=tools).text
        return " ".join(re.search(r"type f = \(_: (.*)\) => any;", prompt, re.S)[1].split())

    return of


STOP = '{ // Its name town: string, mode: "bus" | "rail", }'


@pytest.mark.parametrize(
    ("annotation", "want"),
    [
        (int | None, "number | null"),
        (int | str, "number | string"),
        (Mode, '"bus" | "rail"'),
        (Mode | None, '"bus" | "rail" | null'),
        (Literal["only"], '"only"'),
        (Literal[1, 2], "1 | 2"),
        (list[int | None], "(number | null)[]"),
        (list[str] | None, "string[] | null"),
        (tuple[int, str], "[number, string]"),
        (dict[str, bool], "{ [key: string]: boolean, }"),
        (Stop, STOP),
        (list[Stop], f"{STOP}[]"),
        (Stop | None, f"| {STOP} | null"),
        (Tree, "{ children: object /* the enclosing Tree again */[], }"),
    ],
)
def test_types(signature, annotation, want):
    schema = create_model("Parameters", x=(annotation, ...)).model_json_schema()
    assert (
        re.sub(r"// (Parameters|X|Stop|Town|Mode|Tree|Children) (// )?(?=[\w/])", "", signature(schema)).replace(
            " ,", ","
        )
        == f"{{ x: {want}, }}"
    )


def test_a_reference_to_nothing_is_refused(signature):
    with pytest.raises(ValueError, match="'#/\\$defs/Gone', which is not a path inside them"):
        signature({"type": "object", "properties": {"x": {"$ref": "#/$defs/Gone"}}})


def test_references_that_multiply_are_refused(signature):
    levels = {f"l{at}": {"properties": {name: {"$ref": f"#/$defs/l{at + 1}"} for name in "ab"}} for at in range(20)}
    with pytest.raises(ValueError, match="characters once written out"):
        signature({"$ref": "#/$defs/l0", "$defs": levels | {"l20": {}}})
