"""Whatever a file holds, our readers take it or raise an error that the command line prints as one line."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_moe import SamplingParams
from jax_moe.checkpoint.reader import Checkpoint
from jax_moe.cli.generate import inputs
from jax_moe.cli.generate.output_file import ResultFile
from jax_moe.text.encoder import PromptEncoder
from tests.support.checkpoints import copy, write_granite

EXAMPLES = 150
LINE = {
    "id": 1,
    "seed": 2,
    "messages": [
        {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "user", "content": [{"text": "a"}]},
    ],
}

values = st.recursive(
    st.sampled_from(
        [None, True, 0, -1, 1, 3, 2**31, 10**400, 0.5, 1e308, float("nan"), "", "yarn", "../x", "\ud800", "\0"]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "name", "content"]), inner),
    max_leaves=3,
)


@st.composite
def changed(draw, value):
    """`value` with one part, at any depth, replaced."""
    if not isinstance(value, dict | list) or not value or draw(st.integers(0, 7)) == 0:
        return draw(values)
    key, copied = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))), value.copy()
    copied[key] = draw(changed(value[key]))
    return copied


def damaged(data):
    cuts = st.tuples(st.integers(0, len(data)), st.binary(max_size=4), st.integers(0, 9))
    spliced = cuts.map(lambda cut: data[: cut[0]] + cut[1] + data[cut[0] + cut[2] :])
    as_json = changed(json.loads(data)).map(lambda value: json.dumps(value).encode())
    return st.one_of(as_json, as_json.map(lambda text: text + b"\n"), spliced)


def survives(path, contents, read):
    @settings(max_examples=EXAMPLES)
    @given(contents)
    def check(data):
        path.write_bytes(data)
        with suppress(ValueError, OSError):
            read()

    read()
    check()


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        *((layout, "config.json") for layout in ("mxfp4", "original", "granite")),
        *(
            ("dense", name)
            for name in ("generation_config.json", "tokenizer_config.json", "model.safetensors.index.json")
        ),
    ],
)
def test_a_checkpoints_settings(narrow, tmp_path, layout, name):
    folder = tmp_path / "m"
    write_granite(folder) if layout == "granite" else copy(getattr(narrow, layout), folder)

    def read():
        checkpoint = Checkpoint(folder)
        checkpoint.weights()
        if checkpoint.tokenizer.available:
            PromptEncoder(checkpoint.tokenizer, 4096).encode({"messages": [{"role": "user", "content": "a"}]})

    survives(folder / name, damaged((folder / name).read_bytes()), read)


def test_a_safetensors_header(narrow, tmp_path):
    path = copy(narrow.mxfp4, tmp_path / "m") / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    files = damaged(data[8:end]).map(lambda header: len(header).to_bytes(8, "little") + header + data[end:])

    def read():
        weights = Checkpoint(path.parent).weights()
        weights.as_stored(next(spec for spec in weights.specs if spec.name == "norm"))

    survives(path, files, read)


def test_input_lines(narrow, tmp_path):
    path, tokenizer = tmp_path / "in.jsonl", Checkpoint(narrow.dense).tokenizer
    path.write_text(json.dumps(LINE))

    def read():
        encoder = PromptEncoder(tokenizer, 4096)
        return [(item.digest, encoder.encode(item.fields).token_ids) for item in inputs.read(path, SamplingParams())]

    survives(path, damaged(path.read_bytes()), read)


def test_a_file_of_results(narrow, tmp_path):
    tokenizer = Checkpoint(narrow.dense).tokenizer
    path, items = tmp_path / "out.jsonl", [inputs.checked("line", LINE, SamplingParams())]
    result = {"id": 1, "text": "a", "token_ids": [64], "finish_reason": "length", "settings": {"top_k": 0}}
    path.write_text(json.dumps({"version": 1, "index": 0, "input_digest": items[0].digest} | result))

    def read():
        ResultFile(path, items, resume=True, settings=lambda: {"top_k": 0}, tokenizer=tokenizer).close()

    survives(path, damaged(path.read_bytes()), read)
