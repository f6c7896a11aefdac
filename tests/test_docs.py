"""The manual against the code: its examples run, its links resolve, and what it names exists."""

import argparse
import ast
import dataclasses
import functools
import inspect
import json
import math
import re
import shlex

import jax
import numpy as np
import pytest
from flax import nnx

import bridge
import jax_moe
from jax_moe import cli, outputs
from jax_moe.engine.options import USER_OPTIONS, EngineOptions
from jax_moe.tools.doctor import machine
from tests.support.adapters import read_adapter
from tests.support.checkpoints import logits_of
from tests.support.processes import ROOT, forked_job, free_port, slurm
from tests.support.reference import Layer, relative_error, tensor
from tests.support.servers import running

pytestmark = pytest.mark.usefixtures("few_shapes")
MODEL = "openai/gpt-oss-20b"
PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
ABOUT_OTHER_PROGRAMS = {"vllm.md", "CHANGELOG.md"}  # They name flags and arguments in order to say that we lack them.
NAMES_OF_CLIENTS = {  # The manual names these, but they belong to LangChain, OpenAI's client and Tinker's SDK.
    "ProviderStrategy",
    "create_agent",
    "extra_body",
    "forward_backward_custom",
    "save_weights_and_get_sampling_client",
    "save_weights_external",
}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")


def blocks(page, language):
    return [code for kind, code in FENCED.findall(PAGES[page].read_text()) if kind == language]


def prose(path):
    return FENCED.sub("", path.read_text())


def spans(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(PAGES[page]))]


def links(page):
    """The text, the file and the anchor of each link within the repository."""
    for text, target in re.findall(r"\[([^][]*)\]\((?!https?:)([^)]+)\)", prose(PAGES[page])):
        file, _, anchor = target.partition("#")
        yield text, (PAGES[page].parent / (file or page)).resolve(), anchor


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def definitions(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from definitions(child, f"{child.name}.")
        if isinstance(child, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + child.name
        elif isinstance(child, ast.AnnAssign):
            yield prefix + ast.unparse(child.target)
        elif isinstance(child, ast.Assign):
            yield prefix + ast.unparse(child.targets[0])


def subcommands(parser):
    return next((each.choices for each in parser._actions if isinstance(each, argparse._SubParsersAction)), {})


@functools.cache
def options():
    """Each subcommand's options, with those of its suites, as the set of the spellings of each."""

    def spellings(parser):
        own = [set(action.option_strings) for action in parser._actions if action.option_strings]
        return own + [each for suite in subcommands(parser).values() for each in spellings(suite)]

    return {command: spellings(parser) for command, parser in subcommands(cli.build_parser()).items()}


def flags_of(*commands):
    return {flag for command in commands for spellings in options()[command] for flag in spellings}


def flags_in(text):
    return {flag.replace("_", "-") for flag in FLAG.findall(text)}


def test_the_readme_leads_to_every_page():
    assert set(PAGES.values()) - {file for _, file, _ in links("README.md")} == {PAGES["README.md"]}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_resolve(page):
    for text, file, anchor in links(page):
        assert file.exists()
        if anchor:
            assert anchor in anchors(file)
        if file.suffix == ".py" and re.fullmatch(r"`[\w.]+`", text) and not text.endswith(".py`"):
            assert text.strip("`") in set(definitions(ast.parse(file.read_text()))), file


@pytest.mark.parametrize("page", sorted(PAGES))
def test_paths_exist(page):
    words = " ".join(spans(page) + blocks(page, "sh")).split()
    paths = [word for word in words if re.match(r"(jax_moe|bridge|tests|examples|docs|\.ci)/", word)]
    assert not [path for path in paths if not (ROOT / path).exists()]


@pytest.mark.parametrize("page", sorted(PAGES))
def test_commands_and_flags_exist(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    for text in spans(page) + lines:
        for command, rest in re.findall(r"(?<![\w-])jax-moe (\w+)([^#|&]*)", text):
            assert command in options()
            assert not flags_in(" ".join(word for word in shlex.split(rest) if " " not in word)) - flags_of(command)

        if text.startswith("--") and page not in ABOUT_OTHER_PROGRAMS:
            assert not flags_in(text) - flags_of(*options())
        if target := re.match(r"make (\w+)", text):
            assert f"\n{target[1]}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", sorted(PAGES))
def test_commands_parse(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        command = re.search(r"(?<![\w-])jax-moe ([^>|&]*)", line)
        if command and "--help" not in line:
            cli.build_parser().parse_args(shlex.split(command[1], comments=True))


@pytest.fixture(scope="module")
def words_of_the_source():
    files = [path for package in ("jax_moe", "bridge") for path in (ROOT / package).rglob("*.py")]
    return {word for path in files for word in re.findall(r"\w+", path.read_text())}


@pytest.mark.parametrize("page", sorted(PAGES.keys() - ABOUT_OTHER_PROGRAMS))
def test_names_exist(page, narrow_model, words_of_the_source):
    owners = {
        "jax_moe": jax_moe,
        "bridge": bridge,
        "Experts": bridge.Experts,
        "LLM": jax_moe.LLM,
        "llm": jax_moe.LLM,
        "model": narrow_model,
        "block": narrow_model.blocks[0],
    }
    added_by_the_page = set(re.findall(r"^ *```py\n *(\w+):", PAGES[page].read_text(), re.M))
    for span in spans(page):
        name = re.match(r"[\w.]*", span)[0]
        owner, *attributes = name.split(".")
        is_file = name.endswith((".json", ".safetensors"))
        if owner in owners and not is_file:
            functools.reduce(getattr, attributes, owners[owner])
        elif re.fullmatch(r"[a-z]+(_[a-z]+)+|([A-Z][a-z]+){2,}", span):
            assert span in words_of_the_source | NAMES_OF_CLIENTS | added_by_the_page


def test_every_option_and_result_field_of_generation_is_documented():
    records = (jax_moe.SamplingParams, outputs.RequestOutput, outputs.CompletionOutput, outputs.Logprob)
    names = {field.name for record in records for field in dataclasses.fields(record)}
    names |= inspect.signature(jax_moe.LLM).parameters.keys() - {"model", "options"} | USER_OPTIONS
    names |= inspect.signature(jax_moe.load).parameters.keys() - {"source"}
    assert not names - set(spans("options.md"))


@pytest.mark.parametrize("command", ["generate", "serve", "tinker", "convert", "doctor", "parity"])
def test_help_explains_every_flag(command):
    """The manual leaves the lists of flags to `--help`."""
    assert not [action.dest for action in subcommands(cli.build_parser())[command]._actions if not action.help]


def test_the_documented_defaults_are_the_real_ones():
    defaults = {field.name: field.default for field in dataclasses.fields(jax_moe.SamplingParams)}
    defaults |= {name: getattr(EngineOptions, name) for name in USER_OPTIONS}
    rows = re.findall(r"^\| (`[a-z].*?`) \| `?([\w.]+)`? \| .* \|$", prose(PAGES["options.md"]), re.M)
    stated = {name: default for names, default in rows for name in re.findall(r"\w+", names)}
    assert {"max_tokens", "top_p", "block_size", "logprobs_mode"} <= stated.keys()

    for name, default in stated.items():
        if default in ("On", "Off"):
            is_on = bool(defaults[name]) and (name, defaults[name]) != ("top_p", 1)
            assert is_on == (default == "On"), name
        else:
            assert default == str(defaults[name]).removesuffix(".0"), name


def test_the_install_page_asks_for_what_the_machine_is_checked_for():
    page = PAGES["install.md"].read_text()
    (kernels,) = re.findall(r'"git\+\S+triton_kernels"', page)
    assert kernels in (ROOT / "Makefile").read_text()
    assert re.findall(r"driver (\d+) or newer", page) == [str(machine._OLDEST_DRIVER)]


def code_of(page, model):
    """With a small model, and a small cache: filling gigabytes with zeros takes seconds."""
    code = "\n".join(blocks(page, "python")).replace(MODEL, str(model))
    code = code.replace("batch_invariant=True", "batch_invariant=None")  # A CPU would refuse it.
    return code.replace("kv_cache_bytes=4 << 30", "kv_cache_bytes=64 << 20")


def check_readme(oracle, result, **_):
    assert "Why is the sky blue?" in result[0].prompt
    assert result[0].outputs[0].token_ids


def check_model(oracle, logits, next_logits, **_):
    np.testing.assert_allclose(logits[0], logits_of(oracle, [[11, 22, 33]])[0], atol=1e-4)
    np.testing.assert_allclose(next_logits[1, 0], logits_of(oracle, [[44, 55, 77]])[0, -1], atol=1e-4)


def logprobs_of(oracle, ids):
    return jax.nn.log_softmax(logits_of(oracle, [ids])[0])[np.arange(len(ids) - 1), np.array(ids[1:])]


def check_generating(oracle, results, **_):
    choice = results[1].outputs[0]
    want = logprobs_of(oracle, [39, 72, *choice.token_ids])[1:].sum()
    assert choice.cumulative_logprob == pytest.approx(float(want), abs=1e-2)


def check_structured_output(oracle, result, **_):
    assert json.loads(result.outputs[0].content) in ({"mood": "glad"}, {"mood": "sad"})


def check_speculation(oracle, result, **_):
    prompt, reply = result[0].prompt_token_ids, result[0].outputs[0].token_ids
    assert reply == logits_of(oracle, [prompt + reply])[0, len(prompt) - 1 : -1].argmax(-1).tolist()


def check_vllm(oracle, outputs, **_):
    assert outputs[0].prompt == "Once upon" and outputs[0].outputs[0].token_ids


def check_training(oracle, scores, prompt_ids, choice, **_):
    np.testing.assert_allclose(scores[0], logprobs_of(oracle, prompt_ids + choice.token_ids), atol=1e-4)


def check_same_bits(oracle, sampled, trained, prompt, choice, **_):
    want = logprobs_of(oracle, prompt + choice.token_ids)[len(prompt) - 1 :]
    np.testing.assert_allclose([sampled, trained], [want, want], atol=1e-4)


CHECKS = {
    "same-bits.md": check_same_bits,
    "README.md": check_readme,
    "model.md": check_model,
    "generating.md": check_generating,
    "structured-output.md": check_structured_output,
    "speculation.md": check_speculation,
    "training.md": check_training,
    "vllm.md": check_vllm,
}
WITH_PYTHON = {page for page in PAGES if blocks(page, "python")}
TESTED_APART = {"adapters.md", "bridge.md", "serving.md", "several-gpus.md", "tinker.md"}


@pytest.mark.parametrize("page", sorted((WITH_PYTHON | CHECKS.keys()) - TESTED_APART))
def test_a_pages_python_runs(narrow, page, tmp_path, monkeypatch):
    """Block after block, with a small model in place of the published one."""
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code_of(page, narrow.mxfp4), names)
    CHECKS[page](narrow.oracle, **names)


def test_adapters(narrow, tmp_path, monkeypatch):
    """New adapters change nothing, so they get seeded values where the page says to train them."""
    add_lora, ids, random = jax_moe.add_lora, [[11, 22, 33]], np.random.default_rng(0)
    trained = []

    def add_and_train(model, **options):
        add_lora(model, **options)
        state = nnx.state(model, nnx.LoRAParam)
        nnx.update(model, jax.tree.map(lambda each: each + np.float32(random.normal(0, 0.05, each.shape)), state))
        trained.append(model)

    monkeypatch.setattr(jax_moe, "add_lora", add_and_train)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(code_of("adapters.md", narrow.mxfp4), names)

    want = logits_of(read_adapter(narrow.dense, "my-adapter"), ids)
    assert np.abs(want - logits_of(narrow.oracle, ids)).max() > 0.1
    for model in (*trained, names["model"], jax_moe.load("merged")):
        np.testing.assert_allclose(model(ids), want, atol=1e-4)


def test_bridge():
    """The page fills its arrays with ones and zeros, which would hide most faults. Here they get seeded values."""
    random = np.random.default_rng(0)
    names = {
        "seeded_floats": lambda shape, dtype: random.normal(0, 0.3, shape).astype(dtype),
        "seeded_bytes": lambda shape, dtype: random.integers(0, 256, shape, dtype),
    }
    dense, packed, torch_function = (
        code.replace("np.ones(", "seeded_floats(").replace("np.zeros(", "seeded_bytes(")
        for code in blocks("bridge.md", "python")
    )

    exec(dense, names)
    x, ids, gates = names["x"], np.array(names["expert_ids"]), np.float32(names["gates"])
    biases = [np.zeros(names[name].shape[::2], np.float32) for name in ("gate_up", "down")]
    exec(packed.replace("y = ", "packed_y = "), names)
    layer = Layer([names[f"{name}_{part}"] for name in ("gate_up", "down") for part in ("blocks", "scales")], biases)

    want = layer.forward(*map(tensor, (x, ids, gates, names["gate_up"], names["down"], *biases)))
    assert relative_error(names["y"], want.cpu()) < 1e-5
    assert relative_error(names["packed_y"], layer(x.astype("bfloat16"), ids, gates)) < 2e-2
    assert names["packed_y"].any()

    exec(torch_function, names)
    np.testing.assert_allclose(names["lgamma"](x)[0], [math.lgamma(value) for value in x[0]], atol=1e-5)


def test_serving(narrow):
    names = {}
    with running(jax_moe.LLM(narrow.mxfp4)._engine) as server:
        exec(code_of("serving.md", "m").replace("http://127.0.0.1:8000", server.url), names)
    assert names["reply"].output_text and names["message"].usage.output_tokens


def test_several_gpus(narrow):
    code = code_of("several-gpus.md", narrow.mxfp4)
    port = free_port()
    codes, logs = forked_job(2, lambda rank: ["-c", code], lambda rank: slurm(port, rank))
    assert codes == [0, 0], logs
