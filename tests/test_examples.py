import dataclasses
import itertools
import json
import re
import runpy
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import jax_moe
from jax_moe import LLM, StructuredOutputsParams
from tests.support.adapters import read_adapter
from tests.support.checkpoints import TEMPLATE, copy, greedy_of, logits_of
from tests.support.harmony import CALLING
from tests.support.processes import ROOT

pytestmark = pytest.mark.usefixtures("few_shapes")
ORDERS = ROOT / "examples/orders.jsonl"


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_agent(example, harmony_server, script, library):
    prompts = script(CALLING, '<|channel|>final<|message|>{"city": "Zürich", "take_umbrella": false}<|return|>')
    assert example("agent.py", f"{harmony_server.url}/v1") == "Advice(city='Zürich', take_umbrella=False)\n"
    assert library.decode(prompts[1]).endswith("<|message|>clear<|end|><|start|>assistant")


def test_chat(example, narrow):
    assert "Q: Name three prime numbers.\nA: " in example("chat.py", narrow.dense)


def test_decode_loop(example, narrow):
    want = [greedy_of(narrow.oracle, prompt, 8) for prompt in ([11, 22, 33, 44], [55, 66])]
    assert json.loads(example("decode_loop.py", narrow.mxfp4)) == want


def test_lora(example, narrow, tmp_path):
    printed = dict(line.split(": ", 1) for line in example("lora.py", narrow.mxfp4, tmp_path / "out").splitlines())
    assert float(printed["held-out loss after"]) < 0.8 * float(printed["held-out loss before"])
    assert printed["before"] != printed["after"] == printed["restored"]


def fields_of(printed):
    return dict(line.split(": ", 1) for line in printed.splitlines())


def held_out_loss(oracle, tokenizer):
    """Of the assistant's tokens, with each chat alone, as the small models' template writes it."""
    losses = []
    for line in np.random.default_rng(0).permutation(ORDERS.read_text().splitlines())[:8]:
        ids, is_reply = [], []
        for message in json.loads(line)["messages"]:
            header = tokenizer.encode(f"<|start|>{message['role']}")
            end = "<|return|>" if message["role"] == "assistant" else "<|end|>"
            body = tokenizer.encode(f"<|message|>{message['content']}{end}")
            ids += header + body
            is_reply += [False] * len(header) + [message["role"] == "assistant"] * len(body)
        logprobs = torch.tensor(logits_of(oracle, [ids])[0]).log_softmax(1).numpy()
        losses.extend(-logprobs[np.arange(len(ids) - 1), ids[1:]][is_reply[1:]])
    return np.mean(losses)


def test_sft(example, narrow, tmp_path, capsys):
    model = copy(narrow.mxfp4, tmp_path / "model")
    template = model / "chat_template.jinja"  # It shows no date, but fails on any other than the run's.
    template.write_text("{{ raise_exception('another day') if strftime_now('%F') != '2001-02-03' }}" + TEMPLATE)
    chats = tmp_path / "chats.jsonl"  # As an editor on Windows may leave it.
    chats.write_text(ORDERS.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    command = ("sft.py", model, chats, tmp_path, "--rows", 2, "--steps", 8, "--save-every", 4)
    unbroken = fields_of(example(*command, "--date", "2001-02-03"))
    before, after = (float(unbroken[f"held-out loss {when}"]) for when in ("before", "after"))
    assert after < 0.8 * before

    tokenizer = transformers.AutoTokenizer.from_pretrained(narrow.dense)
    assert before == pytest.approx(held_out_loss(narrow.oracle, tokenizer), rel=1e-4)
    tuned = read_adapter(narrow.dense, tmp_path / "adapter-8")
    assert after == pytest.approx(held_out_loss(tuned, tokenizer), rel=1e-4)

    for folder in ("state/8", "adapter-8"):  # As if it had been killed.
        shutil.rmtree(tmp_path / folder)
    resumed = fields_of(example(*command))
    assert "step 4" not in resumed
    for name in ("step 5", "step 8", "held-out loss after"):
        assert resumed[name] == unbroken[name]

    chats.write_text(ORDERS.read_text().replace("1", "2", 1))
    with pytest.raises(SystemExit):
        example(*command, "--steps", 12, "--learning-rate", 0.5)
    assert re.search("holds another run .chats was .*; learning_rate was 0.001 and is now 0.5", capsys.readouterr().err)
    assert not (tmp_path / "state/12").exists()


class BeforeTheWeights(Exception):
    pass


@pytest.fixture
def sft_examples(example, tmp_path, monkeypatch):
    """Runs `sft.py` until it would load the weights, and returns the examples of each chat that it has kept."""

    def load(*args, **options):
        raise BeforeTheWeights(sys._getframe(1).f_globals["chats"])

    def run(model, chats, *options):
        monkeypatch.setattr(jax_moe, "load", load)
        (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
        with pytest.raises(BeforeTheWeights) as stopped:
            example("sft.py", model, tmp_path / "chats.jsonl", tmp_path / "out", *options)
        return stopped.value.args[0]

    return run


def test_sft_trains_on_every_turns_reasoning_at_each_chats_effort(sft_examples, harmony_model, library, monkeypatch):
    monkeypatch.setattr("jax_moe.text.tokenizer.Tokenizer.read", lambda *args: harmony_model.tokenizer)  # For speed.
    call = {"reasoning": "A", "tool_calls": [{"name": "f", "arguments": {}}]}
    replies = [{"reasoning": "B", "content": "1"}, {"content": "2", "weight": 0}, {"reasoning": "C", "content": "3"}]
    messages = [each for reply in replies for each in ({"role": "user", "content": "?"}, {"role": "assistant"} | reply)]
    messages[1:1] = [{"role": "assistant"} | call, {"role": "tool", "content": "!"}]
    efforts = [{"reasoning_effort": "low"}, {"chat_template_kwargs": {"reasoning_effort": "high"}}, *[{}] * 8]

    seen = []
    for examples in sft_examples(harmony_model.tokenizer.folder, [{"messages": messages} | each for each in efforts]):
        trained = [re.findall(r"<\|message\|>([^<]*)", library.decode(ids[mask].tolist())) for ids, mask in examples]
        assert trained == [["A", "{}", "B", "1"], ["C", "3"]]
        seen += [re.search(r"Reasoning: (\w+)", library.decode(ids.tolist()))[1] for ids, _ in examples]
    assert Counter(seen) == {"low": 2, "high": 2, "medium": 16}


@pytest.mark.parametrize(
    ("options", "report", "lengths"),
    [([], "0 cut, 2 dropped", {21: 9, 40: 1}), (["--long", "cut"], "1 cut, 1 dropped", {21: 9, 40: 2})],
    ids=["drop", "cut"],
)
def test_sft_counts_long_examples(sft_examples, narrow, capsys, options, report, lengths):
    pairs = [("a", "b")] * 9 + [("a", "b" * 20), ("a", "b" * 21), ("a" * 30, "b")]
    chats = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in pairs]
    kept = sft_examples(narrow.mxfp4, chats, "--length", 40, *options)
    assert capsys.readouterr().out == f"over --length: 2 of 12 examples, up to 50 tokens; {report}\n"
    assert Counter(len(ids) for ((ids, mask),) in kept if len(mask) == len(ids)) == lengths


@pytest.mark.parametrize(
    ("text", "options", "error"),
    [
        ("{}", [], "line 1 of"),
        (ORDERS.read_text(), ["--length", 9], "must fit --length, not 0"),
        ("", [], "at least 10"),
    ],
    ids=["no messages", "too long", "too few"],
)
def test_sft_refuses_bad_chats(example, narrow, tmp_path, capsys, text, options, error):
    (tmp_path / "chats.jsonl").write_text(text)
    with pytest.raises(SystemExit):
        example("sft.py", narrow.mxfp4, tmp_path / "chats.jsonl", tmp_path / "out", *options)
    assert error in capsys.readouterr().err


def test_grpo(example, small_heads, tmp_path, monkeypatch):
    chat = LLM.chat
    calls = itertools.count()

    def at_first_under_a_grammar(llm, chats, params, **options):
        """The first step's replies are masked, as a strict tool would have them."""
        digits = StructuredOutputsParams(regex="[0-9]{3}") if next(calls) == 1 else None
        return chat(llm, chats, dataclasses.replace(params, structured_outputs=digits), **options)

    monkeypatch.setattr(LLM, "chat", at_first_under_a_grammar)
    options = ("--steps", 15, "--group", 16, "--max-tokens", 3, "--learning-rate", 3e-3)
    printed = fields_of(example("grpo.py", small_heads.mxfp4, tmp_path / "out", *options))
    assert float(printed["held-out reward after"]) > float(printed["held-out reward before"]) + 0.05
    assert float(printed["step 1"].split()[-1]) < 1e-4  # The trainer repeats the logprobs of masked draws.
    assert float(printed["step 15"].split()[-1]) < 1e-4  # The sampler has the trainer's weights.
    assert (tmp_path / "out/adapter_config.json").is_file()


def test_own_model(example):
    first, last = map(float, example("own_model.py").removeprefix("loss: ").split(" -> "))
    assert last < first / 4


def test_torch_in_jit(example):
    # Factorials, and the digamma function at 1, 2 and 5.
    assert json.loads(example("torch_in_jit.py")) == [1, 1, 24, -0.5772, 0.4228, 1.5061]
