"""The trained Granite model against `transformers`."""

import json

import pytest
import torch
import transformers

from jax_moe import LLM, SamplingParams, StructuredOutputsParams
from jax_moe.cli import main
from tests.support.processes import ROOT, python

pytestmark = pytest.mark.granite
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = [
    "What is the capital of France? Answer in one sentence.",
    "Write a Python function that reverses a string.",
    "Explain why the sky is blue.",
    "Übersetze ins Englische: Der frühe Vogel fängt den Wurm.",
    "Summarise this: " + "The committee met on Tuesday and agreed to postpone the vote until spring. " * 12,
]


@pytest.fixture(scope="module")
def want():
    """The prompt and the 32 greedy tokens for each question."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    pairs = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        # Left alone, it takes the end-of-text tokens inside the prompt for padding.
        everything = torch.ones((1, len(prompt)), dtype=torch.long)
        ids = model.generate(torch.tensor([prompt]), attention_mask=everything, max_new_tokens=32, do_sample=False)
        pairs.append((prompt, ids[0, len(prompt) :].tolist()))
    return pairs


def test_32_greedy_tokens(want):
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = LLM(GRANITE, dtype="float32").chat(
        conversations, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
    )
    assert [(result.prompt_token_ids, result.outputs[0].token_ids) for result in results] == want
    assert results[0].outputs[0].text.startswith("The capital of France is Paris.")


def test_two_ranks_give_the_same_tokens(want, tmp_path):
    lines = [json.dumps({"prompt_token_ids": prompt}) + "\n" for prompt, _ in want]
    (tmp_path / "in.jsonl").write_text("".join(lines))
    flags = ["--input", tmp_path / "in.jsonl", "--json", "--temperature=0", "--max-tokens=32", "--max-num-seqs=4"]
    result = python("-m", "jax_moe", "generate", "--model", GRANITE, *flags, "--data-parallel-size=2")
    for line, (_, ids) in zip(result.stdout.splitlines(), want, strict=True):
        assert json.loads(line)["token_ids"] == (ids[: ids.index(0) + 1] if 0 in ids else ids)


def test_an_answer_under_a_schema():
    properties = {"capital": {"type": "string"}, "is_in_europe": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    params = SamplingParams(temperature=0, max_tokens=40, structured_outputs=StructuredOutputsParams(json=schema))
    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    (result,) = LLM(GRANITE, dtype="float32").chat(question, params)
    assert json.loads(result.outputs[0].content) == {"capital": "Paris", "is_in_europe": True}


def test_parity():
    assert main(["parity", "--model", GRANITE]) == 0


def test_lora_lowers_the_held_out_loss(tmp_path):
    result = python(ROOT / "examples/lora.py", GRANITE, tmp_path / "tuned", 10)
    print(result.stdout, result.stderr[-2000:])
    printed = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert float(printed["held-out loss after"]) < float(printed["held-out loss before"]) / 2
    assert printed["before"] != printed["after"] == printed["restored"]
